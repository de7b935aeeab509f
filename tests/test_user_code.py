"""Users' functions load as they would anywhere, and nothing that they do harms the run."""

import os
import signal
import sqlite3
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import tiny
import tool_world
from test_failures import scores_of
from tool_world import call

import dschat
from dschat.utils import log
from dschat.utils.errors import RunError, UserError
from dschat.utils.job.callers import InWorker
from dschat.utils.job.calls import Call
from dschat.utils.rl.rewards.functions import RewardFunctions
from dschat.utils.rl.samples import Sample
from dschat.utils.user_code import UserCode


def write(folder, **files):
    for name, text in files.items():
        file = Path(folder, name.replace("__", "/").replace("/init", "/__init__") + ".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


@pytest.fixture(autouse=True)
def own_modules(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith(("checks", "helper"))]:
        del sys.modules[name]


@pytest.fixture
def grpo(common, actor):
    lengths = {"max_prompt_seq_len": 16, "max_answer_seq_len": 4, "per_device_generation_batch_size": 2}
    return common | lengths | {"model_name_or_path": actor, "max_steps": 2, "samples_per_prompt": 2}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "name",
    [
        "checks/deep/rewards.py:f",
        "checks.deep.rewards:f",
        "json/rewards.py:f",
        "loose/rewards.py:f",
        "heavy/rewards.py:f",
    ],
)
def test_a_file_loads_inside_its_package_and_a_module_by_its_name(tmp_path, name, workers):
    function = "\ndef f(answers): return [SEVEN] * len(answers)"
    write(tmp_path, checks__init="BASE = 3", checks__text="from checks import BASE\nSEVEN = BASE + 4")
    write(tmp_path, checks__deep__init="", checks__deep__rewards="from ..text import SEVEN" + function)
    write(tmp_path, json__init="SEVEN = 7", json__rewards="from . import SEVEN" + function)  # a library has that name
    write(tmp_path, loose__text="SEVEN = 7", loose__rewards="from .text import SEVEN" + function)
    write(tmp_path, heavy__init="import not_installed", heavy__rewards="SEVEN = 7" + function)
    assert scores_of(name, "ab", workers=workers) == [7, 7]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("f.py:make", r"returned <.*Brief.*is a function and no score.*`reward = make\(...\)`"),
        ("f.py:Brief", r"takes 'most'.*`reward = Brief\(...\)`"),
        ("f.py:objects", "returned <.*Brief.*which is not a number"),
        ("no_such_module:f", "importing no_such_module raised ModuleNotFoundError"),
        ("f.make", "takes file.py:name or module:name"),
    ],
)
def test_what_is_no_reward_function_is_refused_in_words(tmp_path, name, message, workers):
    source = "class Brief:\n    def __init__(self, most): pass\n    def __call__(self, answers): pass\n"
    write(tmp_path, f=f"{source}def make(most=8): return Brief(most)\ndef objects(answers): return [Brief(1)] * 2")
    with pytest.raises(UserError, match=message):
        scores_of(name, "ab", workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
def test_results_mean_what_they_mean_in_trl_and_a_huge_one_is_infinite(tmp_path, workers):
    values = "float('nan'), np.nan, None, True, Decimal(2), Fraction(1, 2), np.int8(3), 10**400, -(10**5000)"
    imports = "import numpy as np\nfrom decimal import Decimal\nfrom fractions import Fraction\n"
    write(tmp_path, f=f"{imports}def f(completions): return (value for value in ({values}))")
    assert scores_of("f.py:f", "abcdefghi", workers=workers) == [None] * 3 + [1, 2, 0.5, 3, float("inf"), -float("inf")]


def test_nan_passes_over_an_answer_and_a_function_of_weight_0_spoils_nothing(tmp_path, grpo):
    write(
        tmp_path,
        f="def right(answers): return list(range(len(answers)))\n"
        "def judge(answers): return [float('nan'), 10, 10, 10]\n"
        "def watched(answers): return [{'score': 10**400, 'size': 10**5000}] * len(answers)",
    )
    flags = {"reward_function": ["f.py:right", "f.py:judge", "f.py:watched"], "reward_weights": [1, 1, 0]}
    tiny.run("grpo", **grpo | flags, save_rollouts=True, output_dir="out")
    assert [row["score"] for row in tiny.read_jsonl("out/rollouts.jsonl")] == [0, 11, 12, 13] * 2
    assert tiny.metrics("out", "skipped_updates") == [0, 0] and tiny.metrics("out", "reward/judge") == [10, 10]


def test_verls_batch_manager_and_its_extra_info(tmp_path):
    write(
        tmp_path,
        f="def f(data_sources, solution_strs, ground_truths, extra_infos):\n"
        "    assert extra_infos == [{'n': 1, 'num_turns': 2, 'rollout_reward_scores': {}}] * 2\n"
        "    return [text == truth for text, truth in zip(solution_strs, ground_truths)]",
    )
    columns = '{"reward_model": {"ground_truth": "b"}, "extra_info": {"n": 1}}'
    samples = [Sample([1, 2], [1], True, answer_text=text, columns=columns) for text in "ab"]
    assert RewardFunctions(["f.py:f"], 20).start(samples)() == [({"score": 0},), ({"score": 1},)]


def test_rlhf_runs_a_function_where_it_can_use_signals_and_seeds_it(tmp_path, rlhf, function):
    name = function("import random, signal; signal.signal(14, print); return [random.random() for _ in answers]")
    for folder in ("first", "second"):
        tiny.run("rlhf", **rlhf | {"critic_model_name_or_path": None}, reward_function=name, output_dir=folder)
    rewards = tiny.metrics("first", "reward")
    assert rewards == tiny.metrics("second", "reward") and len(set(rewards)) == 2


@pytest.mark.parametrize("command", ["grpo", "eval"])
def test_a_change_of_folder_moves_nothing(tmp_path, grpo, command):
    (tmp_path / "elsewhere").mkdir()
    leave = f"os.chdir({str(tmp_path / 'elsewhere')!r})"
    write(tmp_path, f=f"import os\n{leave}\ndef f(answers):\n    {leave}\n    return list(map(len, answers))")
    data = {"data_path": "rows.jsonl", "eval_data_path": "rows.jsonl", "data_output_path": "cache"}
    tiny.write_jsonl("rows.jsonl", tiny.pairs(8))
    flags = {"reward_function": "f.py:f", "reward_workers": 0, "enable_tensorboard": True, "eval_steps": 1}
    result = dschat.train(command, **grpo | data | flags, output_dir="out")
    assert result.output_dir == str(tmp_path / "out") == os.path.abspath("out") and not os.listdir("elsewhere")
    assert (tmp_path / "out" / {"grpo": "checkpoints/step-2", "eval": "eval.json"}[command]).exists()


@pytest.mark.parametrize("workers", [0, 1])
def test_an_edit_during_the_run_waits_for_the_next(tmp_path, workers):
    body = "    import helper\n    if answers == ['die']: os._exit(1)\n    return [NUMBER + helper.NUMBER]"
    write(tmp_path, f=f"import os\nNUMBER = 1\ndef f(answers):\n{body}", helper="NUMBER = 10")
    functions = RewardFunctions(["f.py:f"], 20, workers=workers)
    write(tmp_path, f="def f(answers): return [0]")
    (tmp_path / "helper.py").unlink()
    with pytest.raises(UserError):  # the worker that takes over loads the files again
        functions.start([Sample([1, 2], [1], True, answer_text="die")])()
    assert functions.start([Sample([1, 2], [1], True)])() == [({"score": 11},)]
    assert scores_of("f.py:f", "a", workers=workers) == [0]


HANGS = "def f(answers):\n    while 'x' in answers: pass\n    return [len(answers)] * len(answers)"


@pytest.mark.parametrize("workers", [0, 1])
def test_an_answer_that_hangs_its_checker_is_named_and_the_rest_of_its_group_is_scored_together(
    tmp_path, workers, capsys
):
    write(tmp_path, f=HANGS)
    samples = [Sample([1, 2], [1], True, number // 3, answer_text=text) for number, text in enumerate("abcdxf")]
    threads = threading.active_count()
    marks = RewardFunctions(["f.py:f"], 0.5, workers=workers).start(samples)()
    assert [mark["score"] for (mark,) in marks] == [3, 3, 3, 2, None, 2]
    assert "hung, so this answer has no score (row 4 of the call: prompt '', answer 'x')" in capsys.readouterr().out
    assert threading.active_count() <= threads + 3  # a lane, the guard's thread and the one that has just scored
    with pytest.raises(UserError, match="took longer than --reward_timeout 0.3 s on most answers"):
        scores_of("f.py:f", "xxxa", workers=workers, timeout=0.3)


def test_a_run_goes_on_past_a_hang_and_gives_that_answer_no_partial_score(tmp_path, grpo):
    write(
        tmp_path,
        f="import time\ndef bonus(answers): return [5] * len(answers)\n"
        "def penalty(answers, n):\n    time.sleep(99 * (0 in n))\n    return [-1] * len(answers)",
    )
    data = tiny.write_jsonl("rows.jsonl", [{"prompt": "cat", "n": n} for n in range(3)])
    flags = {"data_path": data, "per_device_generation_batch_size": 3, "max_steps": 1, "reward_timeout": 0.5}
    tiny.run("grpo", **grpo | flags, reward_function=["f.py:bonus", "f.py:penalty"], output_dir="out")
    (metrics,) = tiny.metrics("out")
    assert (metrics["reward"], metrics["unscored_share"]) == (4, 1 / 3) and "hangs on some" in str(log.warnings)


SPAWNS = """
import os, subprocess, sys, time
def f(answers):
    sleeper = [sys.executable, "-c", "import time; time.sleep(300)"]
    children = [subprocess.Popen(sleeper, start_new_session=new).pid for new in (False, True)]
    orphan = subprocess.check_output("setsid sleep 300 > /dev/null 2>&1 & echo $!", shell=True).decode()
    with open(f"{os.environ['PIDS']}.partial{os.environ['RANK']}", "w") as file:
        print(os.getpid(), os.getppid(), *children, orphan, file=file)
    os.rename(file.name, os.environ["PIDS"] + os.environ["RANK"])
    if os.environ["RANK"] == "1":
        while not os.path.exists(os.environ["PIDS"] + "0"): time.sleep(0.05)
        raise KeyError("only here")
    return 9 ** 9 ** (9 + 0 * len(answers))
"""


def is_alive(pid):
    return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL", "another rank's error"])
def test_no_worker_and_no_child_of_one_outlives_the_run(tmp_path, grpo, start_ranks, ending):
    write(tmp_path, f=SPAWNS)
    flags = tiny.argv(**grpo, reward_function=f"{tmp_path}/f.py:f", output_dir=tmp_path / "out")
    count = 1 if ending.startswith("SIG") else 2
    ranks = start_ranks(count, "dschat.py", "grpo", *flags, PIDS=str(tmp_path / "pids"))
    files = [tmp_path / f"pids{rank}" for rank in range(count)]
    while not all(file.exists() for file in files):
        assert ranks[0].poll() is None, ranks[0].stderr
        time.sleep(0.05)
    if count == 1:
        assert all(is_alive(int(pid)) for pid in files[0].read_text().split())
        ranks[0].send_signal(getattr(signal, ending))
    assert all(rank.wait() for rank in ranks) and "Traceback" not in ranks[0].stderr
    deadline = time.monotonic() + 10
    while any(is_alive(int(pid)) for file in files for pid in file.read_text().split()):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture(scope="module")
def looking(tmp_path_factory):
    folder = tmp_path_factory.mktemp("looking")
    flags, _ = tool_world.make(folder, [call("look")], ["look"], edit=tool_world.favour(0, 10))
    return flags | {"max_steps": 1}


class Database:
    """Its connection refuses any thread but the one that has made it."""

    def reset(self, **row):
        self.connection = sqlite3.connect(":memory:")

    def look(self) -> int:
        """Asks."""
        return self.connection.execute("select 3").fetchone()[0]

    def get_reward(self):
        return self.look()


def test_environments_start_and_score_side_by_side_within_a_bound_and_each_keeps_its_thread(looking):
    together = threading.Barrier(4, timeout=20)
    threads = set()

    class Meeting(Database):
        def reset(self, **row):
            together.wait()
            threads.add(threading.get_ident())
            super().reset()

        def get_reward(self):
            together.wait()
            return super().get_reward()

    (metrics,) = dschat.train("grpo", **looking, environment=Meeting, episode_threads=4).metrics
    assert len(threads) == 4 and metrics["reward"] == 3 and metrics["tool_calls"] > 0 == metrics["tool_failures"]


def test_an_environment_whose_reward_hangs_loses_that_episode_and_one_that_mostly_does_stops_the_run(looking):
    def hanging(secrets):
        class Slow(Database):
            def reset(self, secret, **row):
                self.secret = secret

            def get_reward(self):
                while self.secret in secrets:
                    time.sleep(0.01)
                return 1

        return {
            "environment": Slow,
            "reward_timeout": 0.5,
            "data_path": [{"prompt": "1", "secret": n} for n in range(3)],
        }

    (metrics,) = dschat.train("grpo", **looking | hanging([0])).metrics
    assert (metrics["reward"], metrics["unscored_share"]) == (1, 1 / 3)
    with pytest.raises(RunError, match="get_reward took longer than --reward_timeout 0.5 s on 8 of 12 episodes"):
        dschat.train("grpo", **looking | hanging([0, 1]))


@pytest.mark.parametrize("rows", [[{"prompt": [{"role": "user", "content": ""}]}], [{"prompt": ""}], [{"n": 1}], None])
@pytest.mark.parametrize("prompt_format", ["chat", "plain"])
def test_an_environment_may_give_the_whole_task(looking, rows, prompt_format):
    class Task:
        def reset(self, **row):
            return [{"type": "text", "text": "4217"}]

        def get_reward(self):
            return 1

    flags = looking | {"data_path": rows, "eval_data_path": None, "prompt_format": prompt_format}
    result = dschat.train("grpo", **flags, environment=Task)
    prompts = {row["prompt"] for row in tiny.read_jsonl(Path(result.output_dir, "rollouts.jsonl"))}
    is_chat = prompt_format == "chat" or "role" in str(rows)
    assert prompts == {"user 4217 <eos> assistant" if is_chat else "4217"}


def test_an_episode_needs_a_task_from_somewhere_and_a_run_without_data_a_length(looking):
    flags = looking | {"environment": Database, "data_path": None, "eval_data_path": None}
    with pytest.raises(UserError, match="A row has no prompt, and the environment's reset gave none"):
        dschat.train("grpo", **flags)
    with pytest.raises(UserError, match="Add --max_steps"):
        dschat.train("grpo", **flags | {"max_steps": None})


def test_a_worker_that_imports_torch_gets_its_ranks_card(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(
        "class cuda:\n    current = 0\n    is_available = lambda: True\n"
        "    def set_device(index): cuda.current = index\n"
    )
    (tmp_path / "judge.py").write_text("import torch\ncard = torch.cuda.current\ndef f(): return card\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LOCAL_RANK", "3")
    (returned,) = InWorker(UserCode([f"{tmp_path}/judge.py:f"], "--reward_function")).call([Call(0, {})], 60)
    assert returned.result == 3
