import shutil

import pytest
import tiny
import torch
from tiny import scores
from transformers import AutoModelForSequenceClassification

from dschat.api import Predictor
from dschat.utils.errors import UserError
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import find_tokenizer
from dschat.utils.model.reward_reader import RewardReader
from dschat.utils.user_code import load_from_file


def rollouts(folder, flags):
    tiny.run("rlhf", **flags | {"max_steps": 1}, save_rollouts=True, output_dir=folder)
    rows = tiny.read_jsonl(folder / "rollouts.jsonl")
    return [row["prompt"] + row["answer"] for row in rows], [row["score"] for row in rows]


@pytest.mark.parametrize(("name", "closing"), [("reward_opt", "<|endoftext|>"), ("reward_gpt2", "")])
def test_the_originals_folders_read_rollouts_through_their_own_tokenizer_and_closing_text(
    tmp_path, rlhf, capsys, name, closing
):
    folder = tiny.FIXTURES / "checkpoints" / name
    texts, found = rollouts(tmp_path, rlhf | {"critic_model_name_or_path": folder})
    assert found == pytest.approx(scores(capsys, folder, [text + closing for text in texts]), abs=1e-4)


def test_shared_tokens_are_closed_like_the_text_and_a_closing_eos_is_not_read(capsys):
    source = ModelSource(str(tiny.FIXTURES / "checkpoints/reward_opt"), "--critic")
    reader = RewardReader(source, find_tokenizer(source))
    ids = reader.tokens_of_text("the cat is red")
    assert reader.tokens_of_rollout("the cat is red", ids) == reader.tokens_of_text("the cat is red<|endoftext|>")
    assert len(reader.tokens_of_rollout("the cat is red", ids[:-1])) == len(ids) - 1 + 13
    first, second = scores(capsys, source.name, ["the cat", "the cat</s>"])
    assert first == second


@pytest.mark.parametrize(
    ("family", "labels", "label"),
    [("distilbert", 2, None), ("bert", 3, "label_1"), ("llama", 1, None), ("gpt2", 2, "0")],
)
def test_any_sequence_classifier_scores_the_log_odds_of_its_label(tmp_path, rlhf, capsys, family, labels, label):
    small = {"distilbert": {"hidden_dim": 64}, "bert": {"intermediate_size": 64}}.get(family, {})
    classifier = AutoModelForSequenceClassification.from_config(tiny.config(family, num_labels=labels, **small)).eval()
    classifier.save_pretrained(tmp_path / "r")
    (tokenizer := tiny.tokenizer("tiny-gpt2")).save_pretrained(tmp_path / "r")
    texts, found = rollouts(
        tmp_path / "out", rlhf | {"critic_model_name_or_path": tmp_path / "r", "reward_label": label}
    )
    with torch.no_grad():
        logits = torch.cat([classifier(torch.tensor([tokenizer.encode(text)])).logits for text in texts])
    wanted = logits[:, 0] if labels == 1 else logits.softmax(1)[:, int(label[-1]) if label else -1].logit()
    assert found == pytest.approx(wanted.tolist(), abs=1e-3)
    assert scores(capsys, tmp_path / "r", texts, reward_label=label) == pytest.approx(found, abs=1e-4)


def test_a_causal_classifier_with_the_actors_tokens_is_a_whole_critic(tmp_path, rlhf, capsys):
    AutoModelForSequenceClassification.from_config(tiny.config("llama", num_labels=2)).save_pretrained(tmp_path / "r")
    tiny.tokenizer().save_pretrained(tmp_path / "r")
    rollouts(tmp_path / "out", rlhf | {"critic_model_name_or_path": tmp_path / "r", "critic_learning_rate": 0})
    assert scores(capsys, tmp_path / "out/critic", ["the cat"]) == pytest.approx(
        scores(capsys, tmp_path / "r", ["the cat"]), abs=1e-5
    )


def test_a_language_model_is_no_reward_model(rlhf, actor, reward):
    with pytest.raises(UserError, match="has no value head or classifier"):
        tiny.run("rlhf", **rlhf | {"critic_model_name_or_path": actor})
    with pytest.raises(UserError, match="is a reward model"):
        tiny.run("rlhf", **rlhf | {"actor_model_name_or_path": reward})


def test_a_folders_own_tokenizer_comes_first_and_a_flag_names_a_lost_one(tmp_path, capsys):
    folder = shutil.copytree(tiny.FIXTURES / "checkpoints/reward_neox", tmp_path / "moved")
    with pytest.raises(UserError, match="base-tokenizers/tiny-neox.*cannot be found.*--tokenizer_name_or_path"):
        scores(capsys, folder, ["the cat"])
    base = tiny.FIXTURES / "checkpoints/base-tokenizers"
    named = scores(capsys, folder, ["the cat"], tokenizer_name_or_path=base / "tiny-gpt2")
    shutil.copytree(base, tmp_path / "base-tokenizers")
    assert scores(capsys, folder, ["the cat"]) != named
    tiny.tokenizer("tiny-gpt2").save_pretrained(folder)
    assert scores(capsys, folder, ["the cat"]) == named


def test_a_function_gets_the_columns_and_adds_to_the_model_unclipped(tmp_path, rlhf, function):
    data = tiny.write_jsonl(
        tmp_path / "d.jsonl", [{"prompt": f"cat {n}", "bonus": 100 + n, "answers": [n]} for n in range(8)]
    )
    body = "assert [[b - 100] for b in columns['bonus']] == columns['data_answers']; return columns['bonus']"
    _, alone = rollouts(tmp_path / "alone", rlhf | {"data_path": data})
    _, added = rollouts(tmp_path / "added", rlhf | {"data_path": data, "reward_function": function(body)})
    assert sorted(round(b - a) for a, b in zip(alone, added, strict=True)) == list(range(100, 108))
    assert tiny.metrics(tmp_path / "added", "critic_loss")[0] > 1000
    (row,) = tiny.metrics(tmp_path / "added")
    assert (row["reward/reward"], row["reward/model"]) == pytest.approx((103.5, sum(alone) / 8))


def test_a_function_with_star_args_and_no_kwargs_gets_only_what_it_names(tmp_path, rlhf):
    file = tmp_path / "star_args.py"
    file.write_text("def reward(answers, *args):\n    return [7] * len(answers)\n")
    flags = {"critic_model_name_or_path": None, "reward_function": f"{file}:reward"}
    _, found = rollouts(tmp_path / "out", rlhf | flags)
    assert found == [7] * 8


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return [1]", "one number for each of 8 answers, not 1 values"),
        ("return [1, 2, 'x'] + [0] * 5", r"returned 'x', which is not a number \(row 2"),
        (
            "return [1 / (p != 'cat 5') for p in prompts]",
            r"raised ZeroDivisionError.*row \d of the call: prompt 'cat 5'",
        ),
        ("time.sleep(20)", r"longer than --reward_timeout 0.5 s on most answers.*\(row 0"),
    ],
)
def test_a_faulty_function_is_named_with_the_row(tmp_path, rlhf, function, body, message):
    data = tiny.write_jsonl(tmp_path / "d.jsonl", [{"prompt": f"cat {n}"} for n in range(8)])
    with pytest.raises(UserError, match=f"reward_file.py:reward .*{message}"):
        tiny.run("rlhf", **rlhf | {"data_path": data}, reward_function=function(body), reward_timeout=0.5)


def test_a_slow_function_runs_beside_the_reference_pass(tmp_path, rlhf, function, monkeypatch):
    """Each waits for the other to have started, so in sequence they would time out."""
    passing, original = tmp_path / "passing", Predictor.forward

    def announced(self, data, phase):
        if phase == "reference pass":
            passing.touch()
        return original(self, data, phase)

    monkeypatch.setattr(Predictor, "forward", announced)
    body = (
        f"assert not os.path.exists('{tmp_path}/out/metrics.jsonl')\n    while not "
        f"os.path.exists('{passing}'): time.sleep(0.01)\n    return [7] * 8"
    )
    flags = {"critic_model_name_or_path": None, "reward_function": function(body), "reward_timeout": 20}
    assert rollouts(tmp_path / "out", rlhf | flags)[1] == [7] * 8


def example(name):
    return load_from_file(str(tiny.ROOT / "examples" / f"{name}.py"), "reward", "--reward_function")


def test_example_checks_an_answer():
    answers = ["12", " 12.", "It is 12.", "3 + 9 = 12", "112", "12 or 13", "twelve", ""]
    assert example("checkable_answer")(answers=answers, solution=[12] * 8) == [1, 1, 0.5, 0.5, 0, 0, 0, 0]


def test_example_checks_code_without_running_it(tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    answers = [
        f"{trap}def add(a, b):\n    return a + b",
        "```python\ndef add(a): return a\n```",
        "def other(): pass",
        "def add(",
        "\0",
        "",
    ]
    found = example("python_function")(prompts=["Write add."] * 6, answers=answers, function_name=["add"] * 6)
    assert found == [1, 1, 0.3, 0, 0, 0] and not (tmp_path / "ran").exists()
    assert example("python_function")(
        prompts=["def add(a, b):\n"], answers=["    return a + b"], function_name=["add"]
    ) == [1]
