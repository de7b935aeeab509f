"""`dschat sample`: what it keeps, that the steps read that as it is, and resuming."""

from itertools import groupby

import chats
import pytest
import tiny

import dschat
from dschat.recipes import RECIPES
from dschat.utils.errors import UserError

SYSTEM = {"role": "system", "content": "be red"}
USER = {"role": "user", "content": "the cat"}
# Each has columns that would mislead a step, if they were only copied.
ROWS = {
    "gold answer and label": {"question": "the cat", "answer": "gold", "label": 0, "id": 7},
    "alpaca": {"instruction": "tell me", "input": "the cat", "output": "gold", "system": "be red"},
    "pair": {"prompt": "the cat", "chosen": "old", "rejected": "older", "Score": 3},
    "whole chat": {"messages": [SYSTEM, USER, {"role": "assistant", "content": "gold"}]},
    "history": {"prompt": "the cat", "history": [["a lamp", "no idea"]]},
    "prefill": {"prompt": [USER, {"role": "assistant", "content": "it is"}]},
    "transcripts": {
        "chosen": "\n\nHuman: the cat\n\nAssistant: red",
        "rejected": "\n\nHuman: the cat\n\nAssistant: no",
    },
}


def length(answers):
    return [len(answer) for answer in answers]


@pytest.fixture(scope="module")
def chatter(tmp_path_factory, favour_eos):
    folder = tiny.language_model(tmp_path_factory.mktemp("chatter"), edit=favour_eos)
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = chats.PLAIN
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def flags(actor, common):
    data = {"data_path": common["eval_data_path"], "max_answer_seq_len": 6}
    return data | {"model_name_or_path": actor, "reward_function": length}


def test_the_best_and_the_pairs_are_those_of_all_the_answers(tmp_path, flags):
    kept = {}
    for keep in ("all", "best", "pairs"):
        dschat.train("sample", **flags, keep=keep, samples_per_prompt=4, output_dir=tmp_path / keep)
        kept[keep] = tiny.read_jsonl(tmp_path / keep / "rows.jsonl")
    answers = tiny.read_jsonl(tmp_path / "all/answers.jsonl")
    assert [(row["chosen"], row["score"], row["finish_reason"]) for row in kept["all"]] == [
        (row["answer"], len(row["answer"]), row["ending"]) for row in answers
    ]
    best, pairs = [], []
    for _, group in groupby(answers, lambda row: row["row"]):
        said = [row for row in group if row["answer"].strip()]
        finished = sorted((row for row in said if row["ending"] == "stop"), key=lambda row: -row["score"])
        best += [(row["prompt"], row["answer"]) for row in finished[:1]]
        if finished and finished[0]["score"] > min(row["score"] for row in said):
            pairs.append((*best[-1], min(row["score"] for row in said)))
    assert [(row["prompt"], row["chosen"]) for row in kept["best"]] == best and 2 < len(pairs) < len(best) < 16
    assert [(row["prompt"], row["chosen"], len(row["rejected"])) for row in kept["pairs"]] == pairs


@pytest.mark.parametrize("name", ROWS)
def test_the_steps_read_the_very_prompt_that_was_answered_and_the_answers(tmp_path, chatter, name):
    row = ROWS[name]
    flags = {"model_name_or_path": chatter, "reward_function": length, "max_answer_seq_len": 30}
    dschat.train("sample", **flags, data_path=[row], keep="pairs", samples_per_prompt=16, output_dir=tmp_path)
    (kept,) = tiny.read_jsonl(tmp_path / "rows.jsonl")
    prompt = tiny.read_jsonl(tmp_path / "answers.jsonl")[0]["prompt"]
    assert all(value in kept.values() for value in row.values())
    for command in ("sft", "reward", "dpo"):
        recipe = RECIPES[command]
        config = recipe.flags.parse(tiny.argv(model_name_or_path=chatter, data_path=tmp_path / "rows.jsonl"))
        read = recipe.inputs(config).data(()).rows(config.max_seq_len)[0][0]
        texts = [tiny.tokenizer().decode(tokens).removesuffix("<|endoftext|>") for tokens in read.texts]
        wanted = [prompt + kept[side] for side in ("chosen", "rejected")]
        assert texts == wanted[: 1 if command == "sft" else 2]


def test_no_step_imitates_a_cut_answer_and_a_least_score_makes_thumbs(tmp_path, flags, actor):
    def read(command, **more):
        config = RECIPES[command].flags.parse(
            tiny.argv(model_name_or_path=actor, data_path=tmp_path, hold_out="none", **more)
        )
        rows, _ = RECIPES[command].inputs(config).data(()).rows(config.max_seq_len)
        return [rows[index].is_good for index in range(len(rows))]

    flags |= {"reward_function": lambda answers: [len(answer) % 2 for answer in answers], "samples_per_prompt": 4}
    dschat.train("sample", **flags, min_score=1, output_dir=tmp_path)
    answers = [row for row in tiny.read_jsonl(tmp_path / "answers.jsonl") if row["answer"].strip()]
    is_good = [row["ending"] == "stop" and row["score"] == 1 for row in answers]
    assert read("dpo", preference_loss="kto") == is_good and len(read("sft")) == sum(is_good) > 0
    by_score = read("dpo", preference_loss="kto", label_column="score")
    assert sum(by_score) == sum(is_good) < sum(row["score"] for row in answers)


def test_with_no_reward_rows_have_no_score_and_nothing_can_be_chosen(tmp_path, flags):
    flags["reward_function"] = None
    dschat.train("sample", **flags, output_dir=tmp_path)
    rows = tiny.read_jsonl(tmp_path / "rows.jsonl")
    assert len(rows) == 16 and not any("score" in row for row in rows)
    assert {row["score"] for row in tiny.read_jsonl(tmp_path / "answers.jsonl")} == {None}
    with pytest.raises(UserError, match="--keep best needs a reward"):
        dschat.train("sample", **flags, keep="best")


def test_answers_that_all_score_0_are_no_best_unless_that_is_asked_for(tmp_path, flags):
    flags |= {"reward_function": lambda answers: [0] * len(answers), "keep": "best", "output_dir": tmp_path}
    with pytest.raises(UserError, match="No row is kept"):
        dschat.train("sample", **flags)
    dschat.train("sample", **flags, min_score=0)
    assert tiny.read_jsonl(tmp_path / "rows.jsonl")


def test_the_rows_of_a_run_with_few_flags_train_in_bf16(tmp_path, chatter, flags):
    model = {"model_name_or_path": chatter, "dtype": "bf16"}
    dschat.train(
        "sample",
        **model,
        data_path=flags["data_path"],
        reward_function=length,
        keep="pairs",
        output_dir=tmp_path / "rows",
    )
    for loss in ("ipo", "normalized"):
        run = dschat.train(
            "dpo", **model, data_path=tmp_path / "rows", preference_loss=loss, output_dir=tmp_path / loss
        )
        assert 0 < run.metrics[0]["loss"] < float("inf") and run.metrics[0]["grad_norm"] > 0


def test_sampling_resumes_to_the_same_rows(tmp_path, flags, capsys):
    calls = []

    def length(answers):
        calls.append(answers)
        assert len(calls) < 3 or len(calls) > 20
        return [len(answer) for answer in answers]

    flags |= {"reward_function": length, "keep": "best", "samples_per_prompt": 4, "rollout_batch_size": 4}
    with pytest.raises(UserError):
        dschat.train("sample", **flags, output_dir=tmp_path / "cut")
    with (tmp_path / "cut/rows.jsonl").open("a") as stream:
        stream.write('{"prompt": "half a li')
    calls += [None] * 20
    with pytest.raises(UserError, match="there is a change in --keep"):
        dschat.train("sample", **flags | {"keep": "pairs"}, resume=True, output_dir=tmp_path / "cut")
    capsys.readouterr()
    dschat.train("sample", reward_function=length, rollout_batch_size=4, resume=True, output_dir=tmp_path / "cut")
    resumed = capsys.readouterr().out
    dschat.train("sample", **flags, output_dir=tmp_path / "whole")
    assert (tmp_path / "cut/rows.jsonl").read_bytes() == (tmp_path / "whole/rows.jsonl").read_bytes()
    assert "Resumed after 8 of 16" in resumed
    assert resumed.splitlines()[-2] == capsys.readouterr().out.splitlines()[-2]  # the count of prompts with no row
