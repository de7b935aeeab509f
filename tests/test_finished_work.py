"""A finished model is skipped, made longer, set aside, or chosen by its evaluation."""

import re
import shutil
from pathlib import Path
from types import SimpleNamespace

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


def test_a_finished_run_that_is_in_the_way_moves_whole_and_the_users_own_files_stay(tmp_path, supervised, rlhf):
    for name in ("README.md", "notes.txt"):
        (tmp_path / name).write_text("mine")
    tiny.run("rlhf", **rlhf, lora_dim=2, output_dir=tmp_path)
    before = {file.relative_to(tmp_path): content for file, content in contents(tmp_path).items()}
    with pytest.raises(UserError, match="would displace the input"):
        tiny.run("sft", **supervised | {"model_name_or_path": tmp_path / "actor"}, output_dir=tmp_path)
    tiny.run("sft", **supervised, output_dir=tmp_path)
    kept = tmp_path / "earlier-runs/1"
    stayed = {name: before.pop(Path(name)) for name in ("README.md", "notes.txt", ".lock")}
    assert {file.relative_to(kept): content for file, content in contents(kept).items()} == before
    assert all((tmp_path / name).read_bytes() == content for name, content in stayed.items())
    tiny.run("rlhf", **rlhf | {"max_steps": 3}, resume=True, output_dir=kept)
    assert tiny.metrics(kept, "step") == [1, 2, 3]


def test_a_finished_run_is_made_longer_and_never_started_afresh(tmp_path, supervised):
    tiny.run("sft", **supervised | {"max_steps": 5}, output_dir=tmp_path / "five")
    tiny.run("sft", **supervised | {"max_steps": 3}, output_dir=tmp_path / "out")
    three = tiny.weights(tmp_path / "out")
    tiny.run("sft", **supervised | {"max_steps": 5}, resume=True, output_dir=tmp_path / "out")
    tiny.assert_same_weights(tmp_path / "five", tmp_path / "out")
    torch.testing.assert_close(tiny.weights(tmp_path / "out/earlier-runs/1"), three, atol=0, rtol=0)
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path / "out")] == [5]

    shutil.rmtree(tmp_path / "out/checkpoints")
    with pytest.raises(UserError, match="has finished after 5 updates, and has no checkpoint"):
        tiny.run("sft", **supervised | {"max_steps": 9}, resume=True, output_dir=tmp_path / "out")


def test_export_and_eval_destroy_nothing(tmp_path, supervised, rlhf):
    for command in ("sft", "dpo"):
        tiny.run(command, **supervised, output_dir=tmp_path / command)
    before = tiny.weights(tmp_path / "dpo")
    for number, source in enumerate(("sft", "sft/checkpoints/step-2"), 1):
        tiny.run("export", tmp_path / source, output_dir=tmp_path / "dpo")
        assert (tmp_path / f"dpo/earlier-runs/{number}/model.safetensors").exists()
    torch.testing.assert_close(tiny.weights(tmp_path / "dpo/earlier-runs/1"), before, atol=0, rtol=0)
    with pytest.raises(UserError, match="the folder that is to be exported"):
        tiny.run("export", tmp_path / "sft", output_dir=tmp_path / "sft")
    for _ in range(2):
        tiny.run("eval", **rlhf, output_dir=tmp_path / "eval")
    assert (tmp_path / "eval/earlier-runs/1/answers.jsonl").exists()


def test_with_no_output_dir_each_run_is_saved_in_a_new_folder(supervised, capsys):
    for _ in range(2):
        tiny.run("sft", **supervised)
    folders = re.findall(r"this run is saved in (\S+)\.\n", capsys.readouterr().out)
    assert len(set(folders)) == 2
    tiny.assert_same_weights(*folders)


def test_a_run_saves_by_the_clock_and_goes_on_where_the_disk_has_no_room(tmp_path, supervised, monkeypatch, capsys):
    flags = supervised | {"max_steps": 3}
    tiny.run("sft", **flags, save_minutes=1e-9, output_dir=tmp_path / "often")
    tiny.run("sft", **flags, output_dir=tmp_path / "usual")
    assert re.findall(r"Saved the checkpoint .*/(\w+)/checkpoints", capsys.readouterr().out) == [
        *["often"] * 3,
        "usual",
    ]
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    tiny.run("sft", **flags, save_minutes=1e-9, output_dir=tmp_path / "full")
    assert not list_checkpoints(tmp_path / "full") and "without a new checkpoint" in log.warnings[-1]
    tiny.assert_same_weights(tmp_path / "usual", tmp_path / "full")


def test_a_save_that_fails_loses_nothing(tmp_path, supervised, monkeypatch):
    def full_disk(*_, **__):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="(?s)could not be saved.*--resume"):
        patch.setattr(portable, "write_tokenizer", full_disk)
        tiny.run("reward", **supervised, output_dir=tmp_path)
    tiny.run("reward", **supervised, output_dir=tmp_path, resume=True)
    assert "score.weight" in tiny.weights(tmp_path) and "eval_acc" in tiny.metrics(tmp_path)[-1]
    assert "usual_scores" in tiny.fixture_json(tmp_path / "config.json")["dschat"]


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
    assert [checkpoint.step for checkpoint in list_checkpoints(tmp_path)] == [2, 3]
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
