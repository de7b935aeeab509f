"""--round_tokens in whole runs, and the checkpoints that hold what is unfinished. The oracle has its maths."""

import json
import sys

import numpy as np
import pytest
import tiny

from dschat.utils import log
from dschat.utils.errors import Stopped, UserError
from dschat.utils.rl.samples import Experience
from dschat.utils.rl.schedule import Round
from dschat.utils.runtime import checkpoints
from dschat.utils.runtime.progress_files import read_progress, snapshot, write_progress

GROUPS = {"advantage_estimator": "grpo", "samples_per_prompt": 2, "per_device_generation_batch_size": 4}


@pytest.fixture
def flags(rlhf):
    return rlhf | {"round_tokens": 3, "max_answer_seq_len": 12, "max_steps": 5, "save_rollouts": True, "resume": True}


def rollouts(folder):
    return tiny.read_jsonl(folder / "rollouts.jsonl")


def stop_after_an_update(folder, flags):
    with pytest.raises(Stopped):
        tiny.run("rlhf", **flags, max_runtime=1e-3, output_dir=folder)
    return read_progress(checkpoints.list_checkpoints(folder)[-1].folder)["carry_over"]["groups"]


@pytest.mark.parametrize("changes", [{"dtype": "bf16"}, GROUPS | {"ppo_epochs": 2, "draft_tokens": 2}])
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(tmp_path, flags, changes):
    flags |= changes
    tiny.run("rlhf", **flags, output_dir=tmp_path / "whole")
    for _ in range(3):
        groups = stop_after_an_update(tmp_path / "cut", flags)
        assert any(answer["finish_reason"] == "paused" for group in groups for answer in group["answers"])
    tiny.run("rlhf", **flags, output_dir=tmp_path / "cut")
    assert rollouts(tmp_path / "cut") == rollouts(tmp_path / "whole")
    tiny.assert_same_weights(tmp_path / "whole/actor", tmp_path / "cut/actor")
    assert not [warning for warning in log.warnings if "logprob_gap" in warning]


def test_with_weights_at_rest_an_epoch_trains_on_the_plain_runs_answers_in_fewer_steps(tmp_path, flags):
    flags |= {"max_steps": None, "actor_learning_rate": 0, "dtype": "fp32", "stop_strings": ["a", "e"]}
    flags |= {"max_answer_seq_len": 40, "round_tokens": 8, "per_device_generation_batch_size": 5}
    found = {}
    for name, changes in {"carried": {}, "plain": {"round_tokens": 0}, "one slot": {"rollout_batch_size": 1}}.items():
        tiny.run("rlhf", **flags | changes, output_dir=tmp_path / name)
        found[name] = [(row["prompt"], row["answer"]) for row in rollouts(tmp_path / name)]
    assert found["one slot"] == found["carried"] != found["plain"] and sorted(found["carried"]) == sorted(
        found["plain"]
    )
    carried, plain = (tiny.metrics(tmp_path / name, "decode_steps") for name in ("carried", "plain"))
    assert len(carried) == len(plain) and sum(carried) < sum(plain)


@pytest.mark.parametrize(
    "changes",
    [
        {"round_tokens": 0},
        {"max_answer_seq_len": 2},
        {"max_answer_seq_len": 20},
        {"samples_per_prompt": 3, "per_device_training_batch_size": 12},
    ],
)
def test_what_was_begun_is_trained_on_once_when_a_run_is_resumed_with_other_sizes(tmp_path, flags, changes):
    flags |= GROUPS | {"max_steps": None, "data_path": tiny.write_jsonl(tmp_path / "d.jsonl", tiny.pairs(24))}
    assert stop_after_an_update(tmp_path, flags)
    tiny.run("rlhf", **flags | changes, output_dir=tmp_path)
    size, longest = ((flags | changes)[name] for name in ("samples_per_prompt", "max_answer_seq_len"))
    first, later = rollouts(tmp_path)[:8], rollouts(tmp_path)[8:]
    prompts = [row["prompt"] for row in first[::2] + later[::size]]
    assert sorted(prompts) == sorted(row["prompt"] for row in tiny.pairs(24)) and len(later) == 20 * size
    assert max(tiny.metrics(tmp_path, "answer_len")[1:]) <= longest


def test_old_tokens_keep_their_weight_in_a_run_that_is_resumed_without_carry_over(tmp_path, flags):
    flags |= GROUPS | {"dtype": "fp32", "actor_learning_rate": 1e-2, "max_steps": 2}
    for name, cap in {"default": None, "weighed": 2, "unweighed": 0}.items():
        stop_after_an_update(tmp_path / name, flags)
        tiny.run("rlhf", **flags | {"round_tokens": 0}, sampler_weight_cap=cap, output_dir=tmp_path / name)
    default, weighed, unweighed = (tiny.metrics(tmp_path / n, "grad_norm") for n in ("default", "weighed", "unweighed"))
    assert default == weighed != unweighed


def test_a_budget_that_no_answer_can_use_up_gets_a_warning(tmp_path, flags):
    tiny.run("rlhf", **flags | {"round_tokens": 12, "max_steps": 1}, output_dir=tmp_path)
    assert "--round_tokens 12 has no effect, since --max_answer_seq_len is 12" in " ".join(log.warnings)


def test_episodes_are_refused(flags, tmp_path):
    with pytest.raises(UserError, match="--round_tokens cannot be used with --tools"):
        tiny.run("rlhf", **flags, tools="tool_world.py:add", output_dir=tmp_path)


def test_a_waiting_round_is_noted_without_reading_its_tokens_and_stored_as_arrays(tmp_path, monkeypatch):
    tokens, logprobs = list(range(1000, 9000)), np.linspace(-9, 0, 7990, dtype=np.float32)
    samples = [Experience(tokens, range(10, 8000), True, sampler_logprobs=logprobs) for _ in range(20)]
    round = Round(0, samples, [[0, 20]], [{"loss": 1.0}])
    with monkeypatch.context() as patch:
        patch.delattr(Experience, "to_json")
        noted = snapshot({"round": vars(round)})
    round.batches.clear(), round.history[0].clear()
    write_progress(noted, tmp_path)
    assert len((tmp_path / "progress.json").read_text()) < 20 * 1000
    assert json.loads((tmp_path / "progress.json").read_text())["round"]["history"] == [{"loss": 1.0}]
    stored = read_progress(tmp_path)["round"]
    first, *_, last = map(Experience.from_json, stored["samples"])
    assert (
        stored["batches"] == [[0, 20]] and last.tokens == tokens and last.sampler_logprobs.tolist() == logprobs.tolist()
    )
    assert first.tokens[5000] is last.tokens[5000] and sys.getsizeof(last.tokens) < 9 * len(tokens)
