import os
import random

import pytest
import tiny

from dschat.utils.data import purposes
from dschat.utils.data.format import Format
from dschat.utils.data.purposes import Purpose
from dschat.utils.data.rows import Data
from dschat.utils.data.splits import split_rows
from dschat.utils.data.tokenizing import RowEncoder
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import DataFlags, parse_shares

RECORDED = tiny.fixture_json("splits.json")

PURPOSES = {value.key: value for value in vars(purposes).values() if isinstance(value, Purpose)}


@pytest.fixture
def load(tmp_path):
    def rows(data, purpose="prompts", max_tokens=32, vocabulary="tiny-neox", literal=False, **flags):
        file = tiny.write_jsonl(tmp_path / "data.jsonl", data)
        os.utime(file, (0, 0))
        flags = {
            "data_path": (file,),
            "eval_data_path": (file,),
            "data_split": "0,0,1"
            if purpose == "prompts"
            else "1,0,0"
            if purpose in ("sft", "answers_only")
            else "0,1,0",
        } | flags
        encoder = RowEncoder(tiny.tokenizer(vocabulary), PURPOSES[purpose], max_tokens, literal)
        flags = DataFlags(data_output_path=str(tmp_path / "cache"), **flags)
        return [
            list(part) for part in Data(flags, encoder, Format(encoder.tokenizer).with_flags(flags)).rows(max_tokens)
        ]

    return rows


@pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: f"{case['size']} by {case['data_split']}")
def test_splits_give_the_originals_rows(case):
    parts = [part.tolist() for part in split_rows(case["size"], parse_shares(case["data_split"]), case["seed"])]
    assert sorted(sum(parts, [])) == list(range(case["size"]))
    assert parts == case["phases"] or (case["anomaly"] and not parts[0])


@pytest.mark.parametrize("seed", range(50))
def test_splits_never_overlap_or_lose_rows(seed):
    draw = random.Random(seed)
    size, shares = draw.randint(0, 40), draw.sample([0, 0, 1, 1, 2, 0.3, 7], 3)
    parts = split_rows(size, shares, seed)
    assert sorted(row for part in parts for row in part) == list(range(size))
    assert all(abs(len(part) - size * share / sum(shares)) <= 1.5 for part, share in zip(parts, shares, strict=True))


@pytest.mark.parametrize("case", RECORDED["carved"])
def test_a_tenth_is_held_back_as_the_original_does(load, case):
    data = [{"prompt": str(row)} for row in range(case["size"])]
    parts = load(data, seed=case["seed"], data_split=case["data_split"], eval_data_path=(), hold_out="original")
    assert [[int(row.text) for row in part] for part in parts] == [case["train_phases"][2], case["eval_phases"][2]]


def test_several_sources_blend_in_the_originals_order(load, tmp_path):
    second = tiny.write_jsonl(tmp_path / "second.jsonl", [{"prompt": f"b{row}"} for row in range(5)])
    first = [{"prompt": f"a{row}"} for row in range(7)]
    apart = [row.text for path in (tmp_path / "data.jsonl", second) for row in load(first, data_path=(str(path),))[0]]
    blended = [row.text for row in load(first, data_path=(str(tmp_path / "data.jsonl"), second))[0]]
    assert blended == [apart[index] for index in RECORDED["blend_order"][0]["order"]]


def test_an_edit_takes_effect_and_the_same_content_is_tokenized_once(load, tmp_path):
    texts = [load([{"prompt": text}])[0][0].text for text in ("cat", "red", "cat")]
    assert texts == ["cat", "red", "cat"] and len(list(tmp_path.glob("cache/*.arrow"))) == 2
    assert load([{"prompt": "cat"}], vocabulary="tiny-opt")[0][0].tokens[0] == 2


def test_only_the_running_steps_share_must_have_rows(load):
    with pytest.raises(
        UserError, match="of the 2 rows read; --data_split 1,1,0 gives step 3 0 of them.*--data_split 0,0,1"
    ):
        load([{"prompt": "a"}, {"prompt": "b"}], data_split="1,1,0")


def test_dropped_and_cut_rows_are_counted(load, capsys):
    data = [
        {"prompt": p, "chosen": c}
        for p, c in (("cat", " red"), (" ", "x"), (None, "x"), ("cat", ""), ("cat", " red" * 20))
    ]
    short, cut = sorted(load(data, "sft", 8)[0], key=len)
    assert short.tokens[-1] == 0 and len(cut) == 8 and 0 not in cut.tokens
    out = capsys.readouterr().out
    assert "2 of 5 rows" in out and "2 dropped for an empty prompt; 1 dropped for a missing answer; 1 cut" in out
    assert "prompt <- prompt, chosen <- chosen" in out and "as the model sees it" in out


def test_pairs_that_are_identical_after_the_cut_are_skipped_and_counted(load, capsys):
    useless = [
        {"prompt": "cat", "chosen": " a", "rejected": " a"},
        {"prompt": "cat " * 20, "chosen": "a", "rejected": "b"},
    ]
    assert len(load([*useless, *tiny.pairs(1)], "reward", 20)[0]) == 1
    assert "2 skipped as pairs that are identical" in capsys.readouterr().out
    with pytest.raises(UserError, match="no pairs to train on.*2 skipped"):
        load(useless, "dpo", 20)


def test_a_literal_eos_in_the_data_is_that_token_or_text_and_never_ends_the_row(load, capsys):
    data = [{"prompt": "print(", "chosen": " '<|endoftext|>') red"}]
    as_token, as_text = (load(data, "sft", 64, literal=literal)[0][0].tokens for literal in (False, True))
    assert (as_token.count(0), as_text.count(0)) == (2, 1) and as_token[-2:] == as_text[-2:]
    assert capsys.readouterr().out.count("1 with a literal special token") == 1


def test_long_rows_are_tokenized_a_few_at_a_time(load, monkeypatch):
    encode, sizes = RowEncoder.encode, []
    monkeypatch.setattr(RowEncoder, "encode", lambda self, rows: sizes.append(len(rows)) or encode(self, rows))
    monkeypatch.setattr("dschat.utils.data.token_cache.BATCH_CHARACTERS", 1000)
    assert len(load([{"prompt": "cat " * 100}] * 7)[0]) == 7 and sizes == [3, 3, 1]


@pytest.mark.parametrize("purpose", ["answers_only", "dpo"])
def test_long_rows_open_with_the_tokens_of_their_whole_text_which_is_never_tokenized(load, monkeypatch, purpose):
    draw, own = random.Random(0), tiny.tokenizer()

    def text(words):
        return "".join(f" {word}" for word in draw.choices(tiny.WORDS, k=words))

    data = [{"prompt": text(3), "chosen": " red" + text(3000), "rejected": " lamp" + text(n)} for n in (1, 250, 3000)]
    lengths, call = [], type(own).__call__
    monkeypatch.setattr(type(own), "__call__", lambda *a, **k: lengths.extend(map(len, a[1])) or call(*a, **k))
    _, rows = load(data, purpose)
    assert max(lengths) < 2000
    for row, given in zip(rows, data, strict=True):
        assert row.tokens == own(given["prompt"] + given["chosen"])["input_ids"][:32]
        assert purpose != "dpo" or row.rejected == [*own(given["prompt"] + given["rejected"])["input_ids"], 0][:32]
