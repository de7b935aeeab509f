"""A finished model is skipped, replaced with care, or chosen by its evaluation."""

import pytest
import tiny
import torch
from launchers import command_of

from dschat.tools import pipeline
from dschat.utils import log
from dschat.utils.engine.building import Builder
from dschat.utils.errors import RunError, UserError
from dschat.utils.model.files import portable
from dschat.utils.runtime.checkpoints import list_checkpoints


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_resume_skips_a_finished_run_before_its_weights_load(tmp_path, supervised, monkeypatch, capsys):
    flags = supervised | {"output_dir": tmp_path, "resume": True}
    tiny.run("sft", **flags)
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(Builder, "trained")
        tiny.run("sft", **flags | {"learning_rate": 0.5})
        with pytest.raises(UserError, match="the data in --data_path is not what that run used"):
            tiny.run("sft", **flags | {"data_path": flags["eval_data_path"]})
    assert "no effect: --learning_rate from 0.001 to 0.5" in capsys.readouterr().out and contents(tmp_path) == before
    (tmp_path / "model.safetensors").unlink()
    tiny.run("sft", **flags)
    assert (tmp_path / "model.safetensors").read_bytes() == before[tmp_path / "model.safetensors"]


def test_a_finished_model_stays_until_its_replacement_is_whole(tmp_path, supervised, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    tiny.run("sft", **supervised, output_dir=tmp_path)
    weights, metrics = tiny.weights(tmp_path), tiny.metrics(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(RunError, match="(?s)could not be saved.*--resume"):
        patch.setattr(portable, "write_tokenizer", full_disk)
        tiny.run("reward", **supervised, output_dir=tmp_path)
    assert any("holds a finished model" in warning for warning in log.warnings)
    torch.testing.assert_close(tiny.weights(tmp_path), weights, atol=0, rtol=0)
    tiny.run("reward", **supervised, output_dir=tmp_path, resume=True)
    assert "v_head.weight" in tiny.weights(tmp_path) and "eval_acc" in tiny.metrics(tmp_path)[-1]
    assert tiny.metrics(tmp_path / "earlier-runs/1") == metrics


@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
def test_eval_steps_works_in_every_step(tmp_path, supervised, command):
    tiny.run(
        command, **supervised | {"max_steps": 5, "per_device_train_batch_size": 2}, eval_steps=2, output_dir=tmp_path
    )
    assert [row["step"] for row in tiny.metrics(tmp_path) if "eval_loss" in row] == [2, 4, 5]


def test_keep_best_keeps_the_lowest_loss_through_a_resume(tmp_path, supervised, capsys):
    flags = supervised | {"eval_steps": 1, "keep_best": True, "save_steps": 2, "save_total_limit": 1, "resume": True}
    tiny.run("sft", **flags | {"max_steps": 3}, output_dir=tmp_path)
    tiny.run("sft", **flags | {"max_steps": 8, "learning_rate": 1}, output_dir=tmp_path)
    losses = tiny.metrics(tmp_path, "eval_loss")
    assert min(losses) == losses[2] and [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == [3, 8]
    assert f"dschat export {tmp_path}/checkpoints/step-3 " in capsys.readouterr().out.rpartition("Resumed")[2]

    tiny.run("export", tmp_path / "checkpoints/step-3", output_dir=tmp_path / "best")
    tiny.run("sft", **supervised | {"max_steps": 3}, output_dir=tmp_path / "three")
    tiny.assert_same_weights(tmp_path / "best", tmp_path / "three")


def test_keep_best_keeps_the_highest_reward(tmp_path, rlhf, function):
    """Every other call is an evaluation, and the one after update 2 is the fifth."""
    own = {
        "critic_model_name_or_path": None,
        "reward_function": function("return [-abs(len(calls) - 5)] * len(answers)"),
    }
    tiny.run("rlhf", **rlhf | own | {"max_steps": 3}, eval_steps=1, keep_best=True, output_dir=tmp_path)
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == [2]
    assert tiny.fixture_json(tmp_path / "run.json")["best"] == {"step": 2, "metric": "eval_reward", "value": 0}


def test_the_driver_resumes_step_3_on_the_models_that_it_started_from(tmp_path, actor, common, function, monkeypatch):
    """Each step runs in this process, with the flags that its launcher would have passed."""
    ran = []

    def run_job(job, _):
        ran.append(job.step)
        command = command_of(*job.command[1:])
        tiny.run(pipeline.STEPS[job.step][0], *command[command.index("main.py") + 1 :])

    monkeypatch.setattr(pipeline, "run_job", run_job)
    flags = common | {"max_prompt_seq_len": 16, "max_answer_seq_len": 4, "max_steps": 2, "output_dir": tmp_path}
    flags |= {
        "reward_function": function(
            f"assert len(calls) == 1 or os.path.exists('{tmp_path}/up'); return [0] * len(answers)"
        )
    }
    argv = ["--actor-model", actor, "--reward-model", actor, *tiny.argv(**flags)]
    with pytest.raises(UserError, match="--resume"):
        pipeline.main(argv)
    before = contents(tmp_path / "actor-models") | contents(tmp_path / "reward-models")
    with pytest.raises(UserError, match="step3-models.* holds the checkpoints of an earlier run"):
        pipeline.main(argv)
    (tmp_path / "up").touch()
    pipeline.main([*argv, "--resume"])
    assert ran == [1, 2, 3, 3] and contents(tmp_path / "actor-models") | contents(tmp_path / "reward-models") == before
    assert tiny.metrics(tmp_path / "step3-models/actor", "step") == [1, 2]
