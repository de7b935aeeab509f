"""Data files of every kind and form give the same texts, or an error that names the line."""

import csv
import gzip
import io
import json
import random
from functools import partial

import datasets
import pandas
import pyarrow
import pytest
import tiny

from dschat.utils import log
from dschat.utils.data.format import Format
from dschat.utils.data.sources import SourceReader
from dschat.utils.data.text_lines import MAX_ROW_CHARACTERS
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import DataFlags

ROWS = [("007", "NA"), ('얼음은, "왜";', "1e3"), ("two\nlines {x} \\n", " null")]
WANTED = [
    ("007", "007\nNA"),
    ('얼음은, "왜";', '얼음은, "왜";\n1e3'),
    ("two\nlines {x} \\n", "two\nlines {x} \\n null"),
]


def read(path, answers=1, tokenizer=None, split="train", **flags):
    """The prompt and the answered texts of each row in a split of the data."""
    flags = DataFlags(**flags)
    source = SourceReader(flags, Format(tokenizer).with_flags(flags), answers).open(str(path))
    examples = getattr(source, split)()
    return [(example.prompt, example.chosen, example.rejected)[: answers + 1] for _, example in examples]


def delimited(rows, delimiter=",", header=("Question", "ANSWER")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *rows])
    return text.getvalue()


def objects(rows):
    return [{"prompt": prompt, "response": answer} for prompt, answer in rows]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in objects(rows))


FORMS = {
    "a.jsonl": lines,
    "lines.json": lines,
    "blank.jsonl": lambda rows: "\n" + lines(rows).replace("}\n", "}\n  \n"),
    "array.json": lambda rows: json.dumps(objects(rows)),
    "pretty.JSON": lambda rows: json.dumps(objects(rows), indent=2, ensure_ascii=False),
    "no_brackets.json": lambda rows: json.dumps(objects(rows), indent=2)[1:-1],
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": objects(rows)}, indent=1),
    "a.csv": delimited,
    "a.tsv": lambda rows: delimited(rows, "\t"),
    "semicolons.csv": lambda rows: delimited(rows, ";") + ";\n\n",
    "title.csv": lambda rows: "Question\nOur data, March\n\n" + delimited(rows, ";", (" Question", "Answer ", "")),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_files_as_people_save_them_give_the_same_text(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(FORMS[name](ROWS), encoding, newline=newline)
    assert read(tmp_path / name) == WANTED


@pytest.mark.parametrize("seed", range(10))
def test_any_text_survives_every_form(tmp_path, seed):
    draw = random.Random(seed)

    def text():
        return "x" + "".join(draw.choices(" ,;\t\"'\n\\{}[]|가0\u2028", k=draw.randint(0, 9))) + "y"

    rows = [(text(), text()) for _ in range(9)]
    for name, form in FORMS.items():
        (tmp_path / name).write_text(form(rows), "utf-8")
        assert read(tmp_path / name) == [(prompt, f"{prompt}\n{answer}") for prompt, answer in rows], name


def test_parquet_saved_sets_and_folders_with_their_evaluation_files(tmp_path):
    table = datasets.Dataset.from_list(objects(ROWS))
    (tmp_path / "folder").mkdir()
    table.to_parquet(tmp_path / "folder/train-0.parquet")
    (tmp_path / "folder/dev.csv").write_text(delimited(ROWS[:1]))
    (tmp_path / "folder/._train.json").write_bytes(b"\0")
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk(tmp_path / "saved")
    for name in ("folder", "saved"):
        assert read(tmp_path / name) == WANTED and read(tmp_path / name, split="eval") == WANTED[:1]


def zstandard(table, file):
    with pyarrow.output_stream(file) as stream:
        stream.write(table.to_json(orient="records", lines=True).encode())


def json_lines(table, file):
    table.to_json(file, orient="records", lines=True)  # pandas compresses as the suffix says


ORIENTS = ("columns", "index", "split", "table", "records")
WRITERS = {
    **{f"a.jsonl.{suffix}": json_lines for suffix in ("gz", "bz2", "xz")},
    **{f"{orient}.json": partial(pandas.DataFrame.to_json, orient=orient) for orient in ORIENTS},
    "a.jsonl.zst": zstandard,
    "lists.json": lambda table, file: file.write_text(json.dumps(table.to_dict("list"))),
    "indexed.csv": pandas.DataFrame.to_csv,
    "a.csv.gz": pandas.DataFrame.to_csv,
    "a.xlsx": pandas.DataFrame.to_excel,
    "lower.xlsx": lambda table, file: table.to_excel(file, startrow=2, startcol=1, index=False),
    "part-00000-1f-c000.csv": lambda table, file: table.to_csv(
        file, index=False, doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL
    ),
    "a.snappy.parquet": pandas.DataFrame.to_parquet,
}


@pytest.mark.parametrize("name", WRITERS)
def test_what_pandas_spark_and_excel_write_gives_the_same_text(tmp_path, name):
    WRITERS[name](pandas.DataFrame(objects(ROWS)), tmp_path / name)
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / f".{name}.crc").write_bytes(b"\0")
    assert read(tmp_path / name) == read(tmp_path) == WANTED


def test_a_workbooks_sheets_are_splits(tmp_path, capsys):
    with pandas.ExcelWriter(tmp_path / "a.xlsx") as book:
        pandas.DataFrame({"About": ["Our data"]}).to_excel(book, sheet_name="Notes")
        pandas.DataFrame({"Prompt": [7, "b"], "Answer": [True, 2.5]}).to_excel(book, sheet_name="First try")
        pandas.DataFrame(objects(ROWS)).to_excel(book, sheet_name="Second")
    with pytest.raises(UserError, match="as in .*a.xlsx@First try"):
        read(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx@First try") == [("7", "7\ntrue"), ("b", "b\n2.5")]
    assert "no known column: Notes" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        (
            "a.jsonl",
            '{"instruction": "a", "output": "b"}\n{"instruction": "c", "input": "d", "output": true}\n'
            '{"instruction": "e"}',
            [("a", "a\nb"), ("c\nd", "c\nd\ntrue"), ("e", None)],
        ),
        ("a.jsonl", '{"problem": "a", "answer": "b", "tests": [{"input": "1", "output": "2"}]}', [("a", "a\nb")]),
        ("a.json", '["a b", "c"]', [("a b", "a b"), ("c", "c")]),
        ("a.txt", "a b\n\nc\n", [("a b", "a b"), ("c", "c")]),
        ("a.csv", "text,label\na b,0\n", [("a b", "a b")]),
        ("a.csv", "prompt,reply\na,b\nquestion,answer\n", [("a", None), ("question", None)]),
        (
            "a.csv",
            'q2,prompt,output\n1,"a\n| question | answer | input |\n",b\n',
            [("a\n| question | answer | input |\n", "a\n| question | answer | input |\nb")],
        ),
        (
            "a.jsonl",
            '{"chosen": "The sky is blue", "rejected": "The sky is black"}',
            [("The sky is", "The sky is blue")],
        ),
    ],
)
def test_rows_that_were_misread_or_refused(tmp_path, name, text, wanted):
    (tmp_path / name).write_text(text)
    assert read(tmp_path / name, 0) == [(prompt,) for prompt, _ in wanted]
    assert "reply" in text or read(tmp_path / name) == wanted


def test_a_dialogue_pair_gives_its_shared_start_as_the_prompt_whatever_the_flags(tmp_path):
    prompt = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Yes?\n\nAssistant:"
    row = {"chosen": f"{prompt} Yes, it is", "rejected": f"{prompt} Yes, no"}
    found = []
    for extra, flags in (({}, {}), ({}, {"prompt_column": "chosen"}), ({"prompt": prompt}, {})):
        found += read(tiny.write_jsonl(tmp_path / "a.jsonl", [row | extra]), 2, **flags)
    assert found == [(prompt, row["chosen"], row["rejected"])] * 3


def test_one_long_line_that_wraps_its_rows(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"data": objects([("a" * 2**20, "b")] * 5)}))
    assert len(read(tmp_path / "a.json")) == 5


def test_a_folders_files_go_to_the_split_that_their_own_name_says_and_the_log_lists_them(tmp_path, capsys):
    (tmp_path / "train_data").mkdir()
    for name in ("train_data/test.jsonl", "train_data/a.jsonl", "unit_test_writing.jsonl", "qa_test_v2.jsonl"):
        tiny.write_jsonl(tmp_path / name, [{"prompt": name}])
    (tmp_path / "more.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "more"}'))
    (tmp_path / "dataset_infos.json").write_text("{}")
    (tmp_path / "old.xls").touch()
    assert read(tmp_path, 0) == [("more",), ("train_data/a.jsonl",), ("unit_test_writing.jsonl",)]
    assert read(tmp_path, 0, split="eval") == [("qa_test_v2.jsonl",), ("train_data/test.jsonl",)]
    assert "not used: dataset_infos.json, old.xls" in capsys.readouterr().out and "unit_test" in log.warnings[0]


def test_a_download_keeps_its_configurations_and_splits_apart(tmp_path, capsys):
    card = "---\nconfigs:\n"
    for name in ("main", "socratic"):
        (tmp_path / name).mkdir()
        card += f"- config_name: {name}\n  data_files:\n"
        for split in ("train_sft", "train_prefs"):
            pandas.DataFrame({"prompt": [f"{name} {split}"]}).to_parquet(
                tmp_path / name / f"{split}-00000-of-00001.parquet"
            )
            card += f"  - split: {split}\n    path: {name}/{split}-*\n"
    (tmp_path / "README.md").write_text(card + "---\n")
    for name, advice in (
        (tmp_path, ":NAME.*main.*socratic"),
        (f"{tmp_path}:main", ":main@train_sft"),
        (tmp_path / "main", "@train"),
    ):
        with pytest.raises(UserError, match=advice):
            read(name, 0)
    assert read(f"{tmp_path}:main@train_sft", 0) == read(tmp_path / "main@train_sft", 0) == [("main train_sft",)]


def test_a_hub_set_that_had_a_script_is_read_from_the_hubs_converted_copy(monkeypatch):
    def load(name, config=None, revision=None, data_dir=None):
        if revision != "refs/convert/parquet":
            raise RuntimeError("Dataset scripts are no longer supported, but found set.py")
        return {"train": [{"prompt": data_dir}]}

    entries = [{"name": f"datasets/owner/set@x/{name}", "type": "directory"} for name in ("easy", "hard")]
    monkeypatch.setattr(datasets, "load_dataset", load)
    monkeypatch.setattr("huggingface_hub.HfFileSystem.ls", lambda *_: entries)
    assert read("owner/set:hard", 0) == [("hard",)]
    with pytest.raises(UserError, match="owner/set:NAME.*easy, hard"):
        read("owner/set", 0)


def test_a_footer_under_a_table_is_not_taken_for_a_prompt(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,answer\nWhy?,\nExported on Monday\n")
    with pytest.raises(UserError, match="line 3 lacks the field 'answer'"):
        read(tmp_path / "a.csv", 0)


def test_one_of_several_splits_is_chosen_by_name(tmp_path):
    table = datasets.Dataset.from_list(objects(ROWS))
    datasets.DatasetDict(train_sft=table.select([0]), train_prefs=table).save_to_disk(tmp_path / "saved")
    with pytest.raises(UserError, match="as in .*saved@train_sft"):
        read(tmp_path / "saved")
    with pytest.raises(UserError, match="no split prefs, only train_sft, train_prefs"):
        read(tmp_path / "saved@prefs")
    assert read(tmp_path / "saved@train_prefs") == WANTED


def test_a_hub_sets_configuration_follows_its_id(tmp_path, monkeypatch):
    """The datasets library reads a folder laid out like a hub repository, in place of the hub."""
    card = "---\nconfigs:\n"
    for name, rows in (("main", ROWS), ("short", ROWS[:1])):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", objects(rows))
        card += f"- config_name: {name}\n  data_files: {name}.jsonl\n"
    (tmp_path / "README.md").write_text(card + "---\n")
    load = datasets.load_dataset
    hub = {"owner/set": str(tmp_path)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *rest: load(hub[name], *rest, cache_dir=tmp_path / ".c"))
    with pytest.raises(UserError, match="owner/set:NAME.*main.*short"):
        read("owner/set")
    assert read("owner/set:main") == WANTED and read("owner/set:short@train") == WANTED[:1]


@pytest.mark.parametrize("encoding", ["utf-16", "cp949"])
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_other_encodings_are_named_not_guessed(tmp_path, name, encoding):
    (tmp_path / name).write_text(FORMS[name](ROWS), encoding)
    with pytest.raises(UserError, match="--data_encoding"):
        read(tmp_path / name)
    assert read(tmp_path / name, data_encoding=encoding) == WANTED


GOOD = '{"prompt": "a", "chosen": "b"}'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", f'[\n{GOOD},\n{{"prompt": {{}}, "chosen": ""}}]', "a.json, line 3: the field 'prompt' must be text"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "a', "a.jsonl, line 2 is not valid JSON"),
        ("a.json", f"[{GOOD},\n{GOOD}", "a.json, line 2 is not valid JSON"),
        ("a.json", "[7]", "line 1: a row must be an object"),
        ("a.csv", 'prompt,chosen\n"a\nb",c\nd,e,f', "a.csv, line 4 has 3 fields"),
        ("a.csv", "prompt,chosen\na,b\nc", "a.csv, line 3 lacks the field 'chosen'"),
        ("a.csv", 'prompt,chosen\na,"b\nc,d', "line 2 has a stray or unclosed quote"),
        ("a.csv", "prompt,answer,output\na,b,c", "both 'answer' and 'output'.*--chosen_column"),
        ("a.csv", "q,a\n1,2", "Found: q, a.*--prompt_column"),
        ("a.csv", "q,a\n1,2\nquestion,answer\n3,4", "line 3 reads like the header.*--prompt_column"),
        ("a.csv", "messages\n\"[{'role': 'user', 'content': 'cut sh...\"", "line 2.*may have been cut short"),
        ("a.json", '{"task": "Add.", "tests": [{"input": "1", "output": "2"}]}', "rename it to data"),
        ("a.json", f'{{"train": [{GOOD}], "test": [{GOOD}]}}', "also the list 'test'"),
        ("a.jsonl", '{"q": "Why?", "chosen": "It is so", "rejected": "It is not"}', "no field for the prompt"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "other than text"),
        ("a.jsonl", '{"messages": [{"role": "Helper", "content": "x"}]}', "ends with the role 'Helper'"),
        ("a.jsonl.gz", GOOD, "a.jsonl.gz cannot be read: Not a gzipped file"),
        ("a.xlsx", "", "not a readable Excel workbook"),
        ("a.zip", "", "of no known kind.*Unpack it"),
    ],
)
def test_malformed_files_are_named_by_line_and_field(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        read(tmp_path / name)


def test_a_huge_row_is_refused(tmp_path):
    with pytest.raises(UserError, match="line 1 is longer than the limit"):
        read(tiny.write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a" * MAX_ROW_CHARACTERS}]))


def test_column_flags_templates_and_alpaca_rows(tmp_path):
    file = tiny.write_jsonl(
        tmp_path / "a.jsonl", [{"Instruction": "Do {input}", "input": "this", "output": 7, "q": "Q", "bad": "B"}]
    )
    assert read(file) == [("Do {input}\nthis", "Do {input}\nthis\n7")]
    assert read(file, 2, prompt_column="Q", rejected_column="bad") == [("Q", "Q\n7", "Q\nB")]
    assert read(file, prompt_template="{instruction}\\n{{{q}}}:") == [("Do {input}\n{Q}:", "Do {input}\n{Q}:7")]
    with pytest.raises(UserError, match="--prompt_template uses {context}"):
        read(file, prompt_template="{context}")
    with pytest.raises(UserError, match="no pairs.*--rejected_column"):
        read(file, 2)


def test_chat_rows_use_the_tokenizers_template(tmp_path):
    tokenizer = tiny.tokenizer()
    ask = {"role": "user", "content": "hi"}
    good = {"role": "assistant", "content": "yes"}
    bad = {"role": "assistant", "content": "no"}
    file = tiny.write_jsonl(tmp_path / "sft.jsonl", [{"messages": [ask, good]}])
    with pytest.raises(UserError, match="no chat template"):
        read(file, tokenizer=tokenizer)
    tokenizer.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}\n{% endfor %}{{ "
        "'<assistant>' if add_generation_prompt }}"
    )
    prompt = "<user>hi<|endoftext|>\n<assistant>"
    assert read(file, tokenizer=tokenizer) == [(prompt, prompt + "yes")]
    for row in (
        {"prompt": [ask], "chosen": [good], "rejected": "no"},
        {"chosen": [ask, good], "rejected": [ask, bad]},
        {"prompt": "hi", "chosen": [ask, good], "rejected": [ask, bad]},
    ):
        assert read(tiny.write_jsonl(tmp_path / "pairs.jsonl", [row]), 2, tokenizer) == [
            (prompt, prompt + "yes", prompt + "no")
        ]


@pytest.mark.parametrize(("name", "recorded"), tiny.fixture_json("datasets.json")["datasets"].items())
def test_named_sets_give_the_originals_strings(tmp_path, monkeypatch, name, recorded):
    monkeypatch.chdir(tmp_path)
    for number, example in enumerate(recorded["examples"]):
        splits = ["train", recorded["eval_split"] or "unused"]
        if name == "local/jsonfile":
            (tmp_path / "data").mkdir(exist_ok=True)
            path = name
            for split in splits:
                tiny.write_jsonl(f"data/{split}.json", [example["row"]])
        else:
            path = f"{number}/{name}"
            table = datasets.Dataset.from_list([example["row"]])
            datasets.DatasetDict(dict.fromkeys(splits, table)).save_to_disk(path)
        wanted = [
            example[key] if isinstance(example[key], str) else None
            for key in ("prompt", "prompt_and_chosen", "prompt_and_rejected")
        ]
        assert read(path, 2) == [tuple(wanted)]
        assert (SourceReader(DataFlags(), Format(None), 2).open(path).eval is None) == (recorded["eval_split"] is None)


SUBCLASS = """
from dschat.utils.data.raw_datasets import PromptRawDataset
class Mine(PromptRawDataset):
    {init}
    def get_train_data(self): return self.raw_datasets["train"]
    def get_prompt(self, sample): return "Q: " + sample["q"]
    def get_prompt_and_chosen(self, sample): return self.get_prompt(sample) + "!"
"""


def test_a_subclass_loads_from_a_file_or_the_table(tmp_path, monkeypatch):
    from dschat.utils.data.named import NAMED_SETS

    datasets.Dataset.from_list([{"q": "x"}]).save_to_disk(tmp_path / "saved")
    (tmp_path / "base.py").write_text(SUBCLASS.format(init=""))
    with_init = SUBCLASS.format(init="def __init__(self, a, b, c, path): self.raw_datasets = {'train': [{'q': path}]}")
    (tmp_path / "with_init.py").write_text(with_init)
    assert read(f"{tmp_path}/base.py:Mine:{tmp_path}/saved") == [("Q: x", "Q: x!")]
    assert read(f"{tmp_path}/with_init.py:Mine:a:b", 2) == [("Q: a:b", "Q: a:b!", None)]
    namespace = {}
    exec(with_init, namespace)
    monkeypatch.setitem(NAMED_SETS, "my/set", namespace["Mine"])
    assert read("my/set", 0) == [("Q: my/set",)]
