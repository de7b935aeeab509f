"""--config, and the run.yaml that repeats a run."""

import re

import pytest
import tiny

from dschat.recipes import RECIPES
from dschat.tools import pipeline
from dschat.utils.errors import UserError
from dschat.utils.flags.hints import EQUIVALENTS

SETTINGS = """\
# Each of these is something else to YAML's own types.
actor_model_name_or_path: ~/my model
reward_function: f.py:f
actor_learning_rate: 1e-6
gather_actor: no
actor_zero_stage: 3
data_split: 0,0,1
data_path: [007, 한글.jsonl]
stop_strings:
  - '---'
max-steps: 5
whiten_advantages: True
greedy: no
disable_actor_dropout: yes
lam:
chat_template_kwargs: {enable_thinking: false}
"""


def parse(folder, text, *arguments, encoding="utf-8"):
    (folder / "c.yaml").write_bytes(text.encode(encoding))
    return RECIPES["rlhf"][0].parse(["--config", str(folder / "c.yaml"), *arguments])


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_means_what_its_flags_would(tmp_path, monkeypatch, encoding, line_end):
    monkeypatch.setenv("HOME", "/home/me")
    config = parse(tmp_path, SETTINGS.replace("\n", line_end), encoding=encoding)
    assert {name: getattr(config, name) for name in config.given} == {
        "actor_model_name_or_path": "/home/me/my model", "reward_function": ("f.py:f",),
        "actor_learning_rate": 1e-6,
        "gather_actor": "no", "actor_zero_stage": 3, "data_split": "0,0,1", "data_path": ("007", "한글.jsonl"),
        "stop_strings": ("---",), "max_steps": 5, "whiten_advantages": True, "greedy": False, "actor_dropout": 0,
        "chat_template_kwargs": '{"enable_thinking": false}',
    }  # fmt: skip


def test_the_command_line_wins_and_says_so(tmp_path, capsys):
    config = parse(tmp_path, SETTINGS, "--max_steps=9", "--no_whiten_advantages", "--reward_function", "g.py:g")
    assert (config.max_steps, config.whiten_advantages, config.reward_function) == (9, False, ("g.py:g",))
    assert "c.yaml in: --max_steps, --whiten_advantages, --reward_function." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nmax_stepz: 3", "line 2: max_stepz: did you mean --max_steps"),
        ("bf16: true", "equivalent here is --dtype bf16"),
        ("seed: 1\nseed: 2", "line 2: seed is set for the second time"),
        ("seed: 1.5", "takes a whole number"),
        ("seed: [1, 2]", "takes one value"),
        ("greedy: maybe", "takes true or false"),
        ("dtype: half", "takes one of auto, fp32"),
        ("prompt_template: {question}", "quote text with braces"),
        ("seed: 1\n\tlam: 1", "line 2 is not valid YAML"),
        ("--seed 1", "must hold lines like"),
        ("", "must hold lines like"),
        ("seed: 1", "required: --actor_model_name_or_path"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        parse(tmp_path, text)


def test_all_of_another_trainers_settings_are_reported_at_once_with_their_true_equivalents(tmp_path):
    text = "learning_rate: 4.0e-6\nmax_completion_length: 24\nnum_generations: 4\nbeta: 0\nlora_r: 4\nmax_steps: -1"
    with pytest.raises(UserError) as error:
        parse(tmp_path, text)
    assert re.findall(r"line (\d): \w+: its equivalent here is (\S+)", str(error.value)) == [
        ("2", "--max_answer_seq_len"), ("3", "--samples_per_prompt"), ("4", "--kl_ctl"), ("5", "--lora_dim"),
    ]  # fmt: skip
    assert "line 6: max_steps must be at least 1, not -1. Leave it out" in str(error.value)


def test_every_equivalent_is_a_flag_of_some_command():
    flags = {name for recipe in RECIPES.values() for name in recipe.flags.parser()._option_string_actions}
    assert {name for text in EQUIVALENTS.values() for name in re.findall(r"--\w+", text)} <= flags


@pytest.mark.parametrize("command", ["sft", "reward", "dpo", "rlhf"])
def test_run_yaml_repeats_a_run_from_another_folder(tmp_path, monkeypatch, supervised, rlhf, command):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl("rows.jsonl", tiny.pairs(20, seed=3))
    flags = {"data_path": "rows.jsonl", "seed": 7, "adam_betas": [0.5, 0.6], "prompt_template": "no: {prompt}\\n#"}
    tiny.run(command, **(rlhf if command == "rlhf" else supervised) | flags, output_dir="first")
    monkeypatch.chdir("first")
    tiny.run(command, config="run.yaml", output_dir=tmp_path / "again")
    below = "actor" if command == "rlhf" else ""
    tiny.assert_same_weights(tmp_path / "first" / below, tmp_path / "again" / below)


def test_the_driver_hands_each_setting_to_the_steps_that_know_it(tmp_path):
    (tmp_path / "c.yaml").write_text("lora_dim: 4\nkl_ctl: 0\ngreedy: true\noffload: false\nseed: 1")
    routed = pipeline.route_flags(["--seed", "2", "--config", str(tmp_path / "c.yaml")])
    assert routed[1] == ["--lora_dim", "4", "--no_offload", "--seed", "2", "--data_split", "2,4,4"]
    assert routed[3] == ["--kl_ctl", "0", "--greedy", "--no_offload", "--seed", "2", "--data_split", "2,4,4"]
