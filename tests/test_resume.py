import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import tiny
import torch
from torch.utils.file_baton import FileBaton

from dschat.utils.engine import optimizers, zero
from dschat.utils.errors import RunError, UserError
from dschat.utils.runtime import checkpoints

SFT = "training/step1_supervised_finetuning/main.py"


def steps_saved(folder):
    return [checkpoint.manifest["step"] for checkpoint in checkpoints.list_checkpoints(folder)]


@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
def test_max_runtime_saves_and_resume_ends_where_an_unbroken_run_does(tmp_path, supervised, command):
    flags = supervised | {"max_steps": 5, "dropout": 0.1, "lr_scheduler_type": "cosine", "lora_dim": 2, "resume": True}
    tiny.run(command, **flags, output_dir=tmp_path / "whole")
    with pytest.raises(SystemExit, match="0"):
        tiny.run(command, **flags, max_runtime=1e-3, output_dir=tmp_path / "cut")
    assert steps_saved(tmp_path / "cut") == [1] and not (tmp_path / "cut/config.json").exists()
    saved = checkpoints.list_checkpoints(tmp_path / "cut")[0].weights("model")
    assert any("lora_A" in name for name in saved) and not any("base_layer.weight" in name for name in saved)
    with (tmp_path / "cut/metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "loss": 0}\n{"step": 3, "lo')
    tiny.run(command, **flags, save_steps=1, output_dir=tmp_path / "cut")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    assert tiny.metrics(tmp_path / "whole", "loss") == tiny.metrics(tmp_path / "cut", "loss") and steps_saved(
        tmp_path / "cut"
    ) == [4, 5]


def test_changes_that_make_resuming_wrong_are_refused_by_name(tmp_path, supervised, actor):
    flags = supervised | {"save_steps": 1, "resume": True, "output_dir": tmp_path / "out"}
    tiny.run("sft", **flags)
    other = tiny.language_model(tmp_path / "other")
    for change, name in (
        ({"model_name_or_path": other}, "the model in --model_name_or_path"),
        ({"data_path": tiny.write_jsonl(tmp_path / "d.jsonl", tiny.pairs(48, seed=9))}, "the data in --data_path"),
        ({"seed": 1}, "--seed was 1234"),
        ({"resume": False}, "holds the checkpoints of an earlier run"),
    ):
        with pytest.raises(UserError, match=name):
            tiny.run("sft", **flags | change)
    copies = {
        "model_name_or_path": shutil.copytree(actor, tmp_path / "copy", copy_function=shutil.copy),
        "max_steps": 3,
    }
    tiny.run("sft", **flags | copies | {"data_path": shutil.copy(flags["data_path"], tmp_path)})
    assert tiny.metrics(tmp_path / "out", "step") == [1, 2, 3]

    file = tmp_path / "out/checkpoints/step-3/checkpoint.json"
    manifest = json.loads(file.read_text())
    for change, name in (
        ({"identity": {"the number of ranks": 2}}, "number of ranks was 2"),
        ({"format_version": 99}, "Upgrade dschat"),
    ):
        file.write_text(json.dumps(manifest | change))
        with pytest.raises(UserError, match=name):
            tiny.run("sft", **flags)


def test_a_full_disk_or_a_damaged_checkpoint_leaves_one_that_resumes(tmp_path, supervised, monkeypatch):
    flags, save = supervised | {"save_steps": 1, "resume": True, "max_steps": 4}, torch.save
    tiny.run("sft", **flags, output_dir=tmp_path / "whole")
    with monkeypatch.context() as patch, pytest.raises(RunError, match="step-3 could not be written"):
        patch.setattr(torch, "save", lambda state, file: save(state, "/dev/full" if "step-3" in str(file) else file))
        tiny.run("sft", **flags, output_dir=tmp_path / "cut")
    assert [path.name for path in sorted((tmp_path / "cut/checkpoints").iterdir())] == ["step-1", "step-2"]
    os.truncate(tmp_path / "cut/checkpoints/step-2/rank-0.pt", 100)
    tiny.run("sft", **flags, output_dir=tmp_path / "cut")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def test_bad_output_folders_are_refused_at_the_start(tmp_path, supervised, actor, capsys):
    (tmp_path / "file").touch()
    for folder, message in ((tmp_path / "file/below", "cannot be written"), (actor, "would overwrite the input")):
        with pytest.raises(UserError, match=message):
            tiny.run("sft", **supervised, output_dir=folder)
    assert not Path(actor, ".lock").exists()
    tiny.run("sft", **supervised)
    assert "Warning: There is no --output_dir" in capsys.readouterr().out


def started(command, folder, updates, **options):
    """Once it has logged this many updates."""
    process = subprocess.Popen(command, cwd=tiny.ROOT, env=tiny.fresh_environment(), start_new_session=True, **options)
    file, deadline = folder / "metrics.jsonl", time.monotonic() + 200
    while not (file.exists() and file.read_bytes().count(b"\n") >= updates):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    return process


def test_sigkills_during_saves_leave_a_checkpoint_that_resumes(tmp_path, supervised):
    flags, out = supervised | {"save_steps": 1, "resume": True, "max_steps": 10**6}, tmp_path / "out"
    for kill in range(2):
        process = started(
            [sys.executable, SFT, *tiny.argv(**flags, output_dir=out)], out, 3 + 8 * kill, stdout=subprocess.DEVNULL
        )
        if kill == 0:
            while not list(out.glob("checkpoints/*.partial")):
                assert process.poll() is None
        process.kill(), process.wait()
    for folder in (out, tmp_path / "whole"):
        tiny.run("sft", **flags | {"max_steps": max(steps_saved(out)) + 2 * (folder == out)}, output_dir=folder)
    tiny.assert_same_weights(out, tmp_path / "whole")


@pytest.mark.parametrize(
    ("launcher", "number", "whole_group"),
    [("python", signal.SIGHUP, True), ("deepspeed", signal.SIGTERM, False), ("torchrun", signal.SIGINT, True)],
)
def test_a_signal_saves_and_exits_even_when_the_log_pipe_has_closed(
    tmp_path, supervised, launcher, number, whole_group
):
    port = f"--master_port={tiny.free_port()}"
    prefix = {
        "python": [sys.executable],
        "deepspeed": ["deepspeed", port],
        "torchrun": ["torchrun", "--nproc_per_node=2", port],
    }[launcher]
    flags = supervised | {
        "max_steps": 10**6,
        "print_loss": True,
        "output_dir": tmp_path,
        "status_file": tmp_path / "status",
    }
    process = started(
        [*prefix, SFT, *tiny.argv(**flags)], tmp_path, 2, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    try:
        with pytest.raises(UserError, match="in use by a run"):
            tiny.run("sft", **flags)
        process.stdout.close()
        (os.killpg if whole_group else os.kill)(process.pid, number)
        assert process.wait(60) != 0
        deadline = time.monotonic() + 30
        while not (tmp_path / "status").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert steps_saved(tmp_path) == tiny.metrics(tmp_path, "step")[-1:]
        assert json.loads((tmp_path / "status").read_text())["ended"] == "stopped"
    finally:
        subprocess.run(["pkill", "-9", "-s", str(process.pid)])


def test_the_released_format_still_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(tiny.FIXTURES / "resume-v1", tmp_path / "run"))
    recorded = json.loads(Path("expected.json").read_text())
    tiny.run(
        "export", "out", output_dir="exported", actor_model_name_or_path="actor", critic_model_name_or_path="reward"
    )
    assert Path("exported/actor_ema/model.safetensors").exists()
    tiny.run("rlhf", *recorded["argv"], dtype="fp32", resume=True, data_output_path=tmp_path / "cache")
    for name in ("reward", "actor_loss", "critic_loss"):
        assert tiny.metrics("out", name) == pytest.approx(recorded[name], abs=1e-3)


def test_the_lock_of_a_killed_build_does_not_hold_up_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "cpu_adam").mkdir()
    (tmp_path / "cpu_adam/lock").touch()

    def build(*_, **__):
        return FileBaton(tmp_path / "cpu_adam/lock").try_acquire()

    monkeypatch.setattr(zero.library().ops.adam, "DeepSpeedCPUAdam", build)
    assert optimizers.adamw([], on_host_of_gpu=True) is True
