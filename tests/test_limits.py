"""Past a stated limit comes a quick refusal that names it. All are tried under a cap on memory and time."""

import gzip
import json

import forked
import pytest
import tiny

from dschat.utils import log

# This script caps its memory and time, reads each file that it is given, and prints the outcomes as JSON.
TRY_ALL = """
import json, resource, sys, time
from dschat.recipes import RECIPES
from dschat.utils.flags.shared import DataFlags
from dschat.utils.data.layout import Layout
from dschat.utils.data.sources import find_tables
from dschat.utils.errors import UserError
import psutil

resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 40,) * 2)
results = {}
for file in sys.argv[1:]:
    try:
        if file.endswith(".yaml"):
            RECIPES["sft"][0].parse(["--model_name_or_path=m", "--config", file])
        else:
            (table,) = find_tables(file, "utf-8", {"prompt", "chosen", "rejected"})["train"]
            layout = Layout(file, (row for _, row in table()), DataFlags(), None, 2)
            results[file] = layout.describe()
            [layout.conversation(*placed) for placed in table()]
    except UserError as error:
        results[file] = str(error)
print(json.dumps(results))
"""
# The "billion laughs": each YAML alias stands for nine of the alias before it.
LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12)
)
WIDE = ",".join(["prompt", "chosen", "rejected", *(f"c{n}" for n in range(60_000))])
# Each file has its text, or None for a compressed line of a gigabyte, and a part of the message that it must give.
CASES = {
    "line.jsonl.gz": (None, "line 1 is longer than the limit of 4,000,000 characters"),
    "line.json.gz": (None, "line 1 is longer than the limit of 4,000,000 characters"),
    "number.jsonl": ('{"prompt": ' + "9" * 5000 + "}", "a number of thousands of digits"),
    "deep.jsonl": ('{"prompt": ' + "[" * 500 + "]" * 500 + "}", "deeper than the limit of 100 levels"),
    "deeper.jsonl": ('{"prompt": ' + "[" * 10**5 + "]" * 10**5 + "}", "deeper than the limit of 100 levels"),
    "deep.csv": ("prompt,chosen,rejected,tools\na,b,c," + "[" * 150 + "]" * 150, "deeper than the limit"),
    "wide.csv": (WIDE + "\n" + "a,b,c" + ",1" * 60_000, "c39 and 59960 more"),
    "aliases.yaml": (LAUGHS, "with its aliases, the file is larger than the limit"),
    "circle.yaml": ("chat_template_kwargs: &a {b: *a}", "an alias inside the value"),
    "large.yaml": ("#" * 2**21, "larger than the limit of 1,048,576 bytes"),
    "deep.yaml": ("seed: " + "[" * 10**5, "deeper than the limit of 20 levels"),
    "tag.yaml": ("chat_template_kwargs: {a: !!python/name:os.system b}", "has the YAML tag"),
    "date.yaml": ("chat_template_kwargs: {day: 2026-13-45}", "Put quotes around dates"),
    "key.yaml": ("chat_template_kwargs: {2026-01-02: a}", "Put quotes around dates"),
    "number.yaml": ("seed: " + "9" * 5000, "takes a whole number"),
    "shorter number.yaml": ("max_steps: " + "9" * 400, "too large a number"),
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    gigabyte = gzip.compress(b'{"prompt": "') + gzip.compress(b"a" * 2**20) * 2**10
    for name, (text, _) in CASES.items():
        (folder / name).write_bytes(gigabyte if text is None else text.encode())
    (folder / "try_all.py").write_text(TRY_ALL)
    argv, environment = [folder / "try_all.py", *(folder / name for name in CASES)], {"PYTHONPATH": str(tiny.ROOT)}
    result = forked.Script(folder, argv, tiny.ROOT, tiny.fresh_environment(**environment))
    assert result.wait() == 0, result.stderr
    outcomes = json.loads(result.stdout.splitlines()[-1])
    return {file.rpartition("/")[2]: outcome for file, outcome in outcomes.items()}


@pytest.mark.xdist_group("limits")
@pytest.mark.parametrize("name", CASES)
def test_it_ends_in_a_short_message(results, name):
    _, message = CASES[name]
    assert message in results[name]
    assert len(results[name]) < 1000


def test_users_text_cannot_steer_the_terminal(tmp_path, capsys, start_script):
    log.say("a\x1b]0;title\x07\r\x9bb\tc")
    assert capsys.readouterr().out == "a\\x1b]0;title\\x07\\r\\x9bb\tc\n"
    (tmp_path / "c.yaml").write_text('"\\e[2J": 1')
    result = start_script("dschat.py", "sft", "--config", tmp_path / "c.yaml")
    assert result.wait() == 2 and "\\x1b[2J" in result.stderr and "\x1b" not in result.stderr
