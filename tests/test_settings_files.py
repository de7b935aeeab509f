"""--config, and the run.yaml that repeats a run."""

from dataclasses import dataclass

import pytest
import tiny

from dschat.recipes import RECIPES
from dschat.tools import pipeline
from dschat.utils.errors import UserError
from dschat.utils.flags import flag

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
    assert parse(tmp_path, SETTINGS.replace("\n", line_end), encoding=encoding).chosen_values() == {
        "actor_model_name_or_path": "/home/me/my model", "reward_function": "f.py:f", "actor_learning_rate": 1e-6,
        "gather_actor": "no", "actor_zero_stage": 3, "data_split": "0,0,1", "data_path": ("007", "한글.jsonl"),
        "stop_strings": ("---",), "max_steps": 5, "whiten_advantages": True, "greedy": False, "actor_dropout": 0,
        "chat_template_kwargs": '{"enable_thinking": false}',
    }  # fmt: skip


def test_the_command_line_wins_and_says_so(tmp_path, capsys):
    config = parse(tmp_path, SETTINGS, "--max_steps=9", "--no_whiten_advantages", "--reward_function", "g.py:g")
    assert (config.max_steps, config.whiten_advantages, config.reward_function) == (9, False, "g.py:g")
    assert "c.yaml in: --max_steps, --whiten_advantages, --reward_function." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nmax_stepz: 3", "line 2: max_stepz is no setting of dschat rlhf; did you mean --max_steps"),
        ("bf16: true", "Trainer.*--dtype bf16"),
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
    assert routed[1] == ["--lora_dim", "4", "--no_offload", "--seed", "2"]
    assert routed[3] == ["--kl_ctl", "0", "--greedy", "--no_offload", "--seed", "2"]


def test_a_recipe_keeps_flags_of_its_own_that_have_these_names():
    @dataclass(frozen=True, kw_only=True)
    class Own(RECIPES["sft"][0]):
        config: str = flag("", "Its own.")
        no_offload: int = flag(0, "Its own.")

    own = Own.parse(["--model_name_or_path=m", "--config=large", "--no_offload=3"])
    assert (own.config, own.no_offload) == ("large", 3)
