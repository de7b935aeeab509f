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
from torch.utils.file_baton import FileBaton

from dschat.utils import log
from dschat.utils.engine import optimizers, zero
from dschat.utils.errors import RunError, Stopped, UserError
from dschat.utils.model.files import weight_files
from dschat.utils.runtime import checkpoints

SFT = "training/step1_supervised_finetuning/main.py"


def steps_saved(folder):
    return [checkpoint.manifest["step"] for checkpoint in checkpoints.list_checkpoints(folder)]


@pytest.mark.parametrize("command", ["sft", "reward", "dpo"])
def test_max_runtime_saves_and_resume_ends_where_an_unbroken_run_does(tmp_path, supervised, command):
    flags = supervised | {"max_steps": 5, "dropout": 0.1, "lr_scheduler_type": "cosine", "lora_dim": 2, "resume": True}
    tiny.run(command, **flags, output_dir=tmp_path / "whole")
    with pytest.raises(Stopped, match="--max_runtime after update 1"):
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
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="Upgrade dschat"):
        tiny.run("sft", **flags)


def test_a_resumed_run_lists_what_has_changed_and_keeps_the_global_batch(tmp_path, rlhf, function):
    flags = rlhf | {"save_steps": 1, "resume": True, "output_dir": tmp_path, "max_steps": 1}
    tiny.run("rlhf", **flags, reward_function=function("return [0] * len(answers)"))
    with pytest.raises(UserError, match="was 8 in that run and is 4 now. Pass --per_device_training_batch_size 8"):
        tiny.run("rlhf", **flags | {"per_device_training_batch_size": 4, "gradient_accumulation_steps": 2})
    changed = {"max_steps": 2, "per_device_generation_batch_size": 4, "generation_batches": 2, "temperature": 0.5}
    tiny.run("rlhf", **flags | changed, reward_function=function("return [1] * len(answers)"))
    (listed,) = [warning for warning in log.warnings if warning.startswith("Changed after update 1: ")]
    assert listed.count(";") == 4 and "--temperature from 1.0 to 0.5" in listed
    assert "the code in --reward_function" in listed


def test_a_full_disk_leaves_a_checkpoint_that_resumes(tmp_path, supervised, monkeypatch):
    flags, save = supervised | {"save_steps": 1, "resume": True, "max_steps": 4}, weight_files.save_file
    tiny.run("sft", **flags, output_dir=tmp_path / "whole")

    def save_until_full(tensors, file, metadata):
        return Path("/dev/full").write_text("x") if "step-3" in str(file) else save(tensors, file, metadata)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="(?s)step-3 could not be written.*of update 2"):
        patch.setattr(weight_files, "save_file", save_until_full)
        tiny.run("sft", **flags, output_dir=tmp_path / "cut")
    assert [path.name for path in sorted((tmp_path / "cut/checkpoints").iterdir())] == ["step-1", "step-2"]
    tiny.run("sft", **flags, output_dir=tmp_path / "cut")
    tiny.assert_same_weights(tmp_path / "whole", tmp_path / "cut")


def zero_a_block(file):
    with open(file, "r+b") as stream:
        size = stream.seek(0, os.SEEK_END)
        stream.seek(size // 3)
        stream.write(bytes(min(2**16, size // 3)))


def test_zeros_in_any_file_of_the_newest_checkpoint_are_named_and_change_nothing(tmp_path, rlhf):
    flags = rlhf | {"save_steps": 1, "resume": True, "max_steps": 3, "enable_ema": True, "ppo_epochs": 2}
    flags["round_tokens"] = 2  # so that unfinished answers fill the file of arrays
    tiny.run("rlhf", **flags, output_dir=tmp_path / "whole")
    tiny.run("rlhf", **flags | {"max_steps": 2}, output_dir=tmp_path / "two")
    files = [file.relative_to(tmp_path / "two") for file in tmp_path.glob("two/checkpoints/step-2/**/*.*")]
    assert {file.suffix for file in files} == {".json", ".safetensors", ".bin"} and len(files) == 5
    for number, file in enumerate(files):
        zero_a_block((out := shutil.copytree(tmp_path / "two", tmp_path / str(number))) / file)
        tiny.run("rlhf", **flags | {"save_steps": 3}, output_dir=out)
        assert f"{out / file} is missing or damaged" in " ".join(log.warnings) and steps_saved(out) == [1, 3]
        assert tiny.metrics(out, "actor_loss") == tiny.metrics(tmp_path / "whole", "actor_loss")
        for role in ("actor", "critic", "actor_ema"):
            tiny.assert_same_weights(tmp_path / "whole" / role, out / role)
    manifest = tmp_path / "two/checkpoints/step-2/checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"updates_applied": 2', '"updates_applied": 3'))
    with pytest.raises(UserError, match="checkpoint.json is missing or damaged"):
        tiny.run("export", manifest.parent, output_dir=tmp_path / "exported")


@pytest.mark.parametrize("damage", [zero_a_block, lambda file: os.truncate(file, 100)])
def test_a_damaged_cache_is_rebuilt(tmp_path, supervised, damage):
    flags = supervised | {"data_output_path": tmp_path / "cache"}
    tiny.run("sft", **flags, output_dir=tmp_path / "first")
    for file in tmp_path.glob("cache/*.arrow"):
        damage(file)
    tiny.run("sft", **flags, output_dir=tmp_path / "second")
    assert sum("is damaged, so its rows are tokenized again" in warning for warning in log.warnings) == 2
    tiny.assert_same_weights(tmp_path / "first", tmp_path / "second")


def test_a_checkpoint_cannot_switch_on_remote_code(tmp_path, supervised, actor):
    own, trace = shutil.copytree(actor, tmp_path / "own"), tmp_path / "ran"
    (own / "mine.py").write_text(
        f"open({str(trace)!r}, 'w').close()\nimport transformers\n"
        "class Config(transformers.GPTNeoXConfig):\n    model_type = 'mine'\n"
    )
    settings = tiny.fixture_json(own / "config.json") | {
        "model_type": "mine",
        "auto_map": {"AutoConfig": "mine.Config"},
    }
    (own / "config.json").write_text(json.dumps(settings))
    tiny.run("sft", **supervised, save_steps=2, trust_remote_code=True, output_dir=tmp_path / "out")
    with pytest.raises(UserError, match="pass --trust_remote_code"):
        tiny.run(
            "export", tmp_path / "out/checkpoints/step-2", model_name_or_path=own, output_dir=tmp_path / "exported"
        )
    assert not trace.exists()


def test_bad_output_folders_are_refused_at_the_start(tmp_path, supervised, actor):
    (tmp_path / "file").touch()
    for folder, message in ((tmp_path / "file/below", "cannot be written"), (actor, "would displace the input")):
        with pytest.raises(UserError, match=message):
            tiny.run("sft", **supervised, output_dir=folder)
    assert not Path(actor, ".lock").exists()


def wait_for_updates(process, folder, updates):
    file, deadline = folder / "metrics.jsonl", time.monotonic() + 200
    while not (file.exists() and file.read_bytes().count(b"\n") >= updates):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)


def test_sigkills_during_saves_leave_a_checkpoint_that_resumes(tmp_path, supervised, start_script):
    flags, out = supervised | {"save_steps": 1, "resume": True, "max_steps": 10**6, "loss_on": "all"}, tmp_path / "out"
    for kill in range(2):
        process = start_script(SFT, *tiny.argv(**flags, output_dir=out))
        wait_for_updates(process, out, 3 + 8 * kill)
        if kill == 0:
            while not list(out.glob("checkpoints/*.partial")):
                assert process.poll() is None
        process.kill()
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
    hears_hangups = ["env", "--default-signal=HUP"]  # even where the tests run under nohup
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "start_new_session": True}
    command = [*hears_hangups, *prefix, SFT, *tiny.argv(**flags)]
    process = subprocess.Popen(command, cwd=tiny.ROOT, env=tiny.fresh_environment(), **options)
    try:
        wait_for_updates(process, tmp_path, 2)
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


@pytest.fixture
def recorded(tmp_path, monkeypatch, request):
    """A copy of a format's fixture as the current folder. All start from the models and prompts of version 1's."""
    monkeypatch.chdir(shutil.copytree(tiny.FIXTURES / "resume-v1", tmp_path / "run"))
    if request.param != "resume-v1":
        shutil.rmtree("out")
        shutil.copytree(tiny.FIXTURES / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("recorded", ["resume-v1", "resume-v2"], indirect=True)
def test_every_format_still_resumes(tmp_path, recorded):
    tiny.run(
        "export", "out", output_dir="exported", actor_model_name_or_path="actor", critic_model_name_or_path="reward"
    )
    assert Path("exported/actor_ema/model.safetensors").exists()
    tiny.run("rlhf", *recorded["argv"], dtype="fp32", resume=True, data_output_path=tmp_path / "cache")
    for name in ("reward", "actor_loss", "critic_loss"):
        assert tiny.metrics("out", name) == pytest.approx(recorded[name], abs=1e-3)


@pytest.mark.parametrize("recorded", ["resume-v1"], indirect=True)
def test_version_1_is_checked_as_far_as_it_can_be_and_keeps_its_sharding(tmp_path, recorded):
    flags = {"dtype": "fp32", "resume": True, "data_output_path": tmp_path / "cache"}
    with pytest.raises(UserError, match="--critic_zero_stage was 2 .* format version 2"):
        tiny.run("rlhf", *recorded["argv"], **flags, critic_zero_stage=3)
    (checkpoint,) = checkpoints.list_checkpoints(Path("out"))
    for name in ("rank-0.pt", "progress.json"):
        zero_a_block(checkpoint.folder / name)
    assert sorted(checkpoint.damaged_files()) == ["progress.json", "rank-0.pt"]


def test_the_lock_of_a_killed_build_does_not_hold_up_the_next(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "cpu_adam").mkdir()
    (tmp_path / "cpu_adam/lock").touch()

    def build(*_, **__):
        return FileBaton(tmp_path / "cpu_adam/lock").try_acquire()

    monkeypatch.setattr(zero.library().ops.adam, "DeepSpeedCPUAdam", build)
    assert optimizers.adamw([], on_host_of_gpu=True, betas=(0.9, 0.95)) is True
