"""Installing it, starting it, and editing a copy."""

import re
import shutil
import sys
import zipfile

import pytest
import tiny
import torch

from dschat.utils.errors import UserError
from dschat.utils.packages import require


def test_a_wheel_installs_one_name_and_runs_the_demo_outside_the_checkout(tmp_path, actor, reward, start_script):
    ignored = shutil.ignore_patterns(".*", "build", "output", "tests", "*.egg-info", "__pycache__")
    source = shutil.copytree(tiny.ROOT, tmp_path / "source", symlinks=True, ignore=ignored)
    built = tiny.shell(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source
    )
    assert built.returncode == 0, built.stderr
    wheel = zipfile.ZipFile(next(tmp_path.glob("*.whl")))
    assert {re.split("[/-]", name)[0] for name in wheel.namelist()} == {"dschat"}
    assert not [name for name in wheel.namelist() if "step2_reward_model_finetuning" in name]
    assert (
        len(set(wheel.namelist())) == len(wheel.namelist())
        and "dschat/utils/model/files/shapes.json" in wheel.namelist()
    )
    wheel.extractall(tmp_path / "site")
    code = "import dschat.cli, dschat.utils; assert '/site/' in dschat.utils.__file__; dschat.cli.main()"
    flags = tiny.argv(
        actor_model_name_or_path=actor, critic_model_name_or_path=reward, max_steps=1, data_output_path="cache"
    )
    (tmp_path / "start.py").write_text(code)
    result = start_script("start.py", "demo", *flags, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert result.wait() == 0, result.stderr
    assert "Mean probability of positive" in result.stdout and (tmp_path / "output/demo/report.html").exists()


def test_the_manuals_edits_work_in_a_copy_of_step_3_through_its_launcher_on_a_terminal(tmp_path, rlhf, start_script):
    """In another checkout, which is not the installed one."""
    for name in ("training", "utils"):
        shutil.copytree(tiny.ROOT / name, tmp_path / name, symlinks=True)
    for name in ("dschat.py", "requirements.txt"):
        shutil.copy(tiny.ROOT / name, tmp_path)
    copy = shutil.copytree(tmp_path / "training/step3_rlhf_finetuning", tmp_path / "training/my-step3")
    sections = [part for part in (tiny.ROOT / "docs/editing.md").read_text().split("\n## ") if "```diff" in part]
    assert len(sections) == 5
    for section in sections:
        edits = re.findall(r"```diff\n--- (\w+\.py)\n (.*)\n((?:\+.*\n)+)", section)
        assert 0 < sum(added.count("\n") for _, _, added in edits) <= 10
        for name, anchor, added in edits:
            text = (copy / name).read_text()
            assert text.count(f"{anchor}\n") == 1
            (copy / name).write_text(text.replace(f"{anchor}\n", f"{anchor}\n" + re.sub(r"(?m)^\+", "", added)))

    out, launcher = tmp_path / "edited", copy / "training_scripts/any_model/single_gpu/run.sh"
    launcher.write_text(launcher.read_text().replace("--num_gpus 1", f"--num_gpus 1 --master_port {tiny.free_port()}"))
    flags = tiny.argv(**rlhf, lam=1, length_penalty=100, entropy_bonus=1000, max_grad_norm=0)
    command = ["bash", launcher, "actor", "critic", "", "", out, *flags]
    planned = tiny.shell(*command, cwd=copy, DRY_RUN="1")
    assert planned.returncode == 0 and "It fits" in planned.stdout, planned.stderr
    status, screen = tiny.on_terminal(*command, cwd=copy)
    assert status == 0, screen

    first, second = tiny.metrics(out)
    assert first["reward/length"] == first["answer_len"] and first["critic_loss"] > 1e5
    assert first["entropy_loss"] == pytest.approx(-1000 * first["entropy"]) and 0.5 < first["unsure_share"] <= 1
    assert len(re.findall(r"Update \d/2  reward -[\d.]{3,5} .*kl .* [\d.]+ s", screen)) == 2 and "Epoch: " not in screen
    assert f"Average reward score: {second['reward']} | EMA" in (out / "training.log").read_text()
    tiny.run("report", out)
    for name in ("entropy_loss", "unsure_share", "reward/length"):
        shown = f"{name}: {first[name]:.3g}." if first[name] == second[name] else f'<img alt="{name}"'
        assert shown in (out / "report.html").read_text()

    flags = rlhf | {"advantage_estimator": "median", "samples_per_prompt": 3, "kl_ctl": 0, "save_rollouts": True}
    flags |= {
        "per_device_training_batch_size": 24,
        "max_steps": 1,
        "clip_reward_value": 99,
        "output_dir": tmp_path / "median",
    }
    result = start_script("grpo.py", *tiny.argv(**flags), "--max_answer_seq_len", 1, cwd=copy)
    assert result.wait() == 0, result.stderr
    rows = tiny.read_jsonl(tmp_path / "median/rollouts.jsonl")
    assert [row["scores"]["digits"] for row in rows] == [row["answer"].strip().isdigit() for row in rows]
    scores = torch.tensor([row["score"] for row in rows]).view(-1, 3)
    wanted = -(scores - scores.median(1, keepdim=True).values).mean()
    assert tiny.metrics(tmp_path / "median", "actor_loss") == [pytest.approx(wanted.item(), abs=1e-5)]


def test_a_copy_from_before_the_public_names_is_told_where_the_upgrade_step_is(tmp_path):
    preamble = (tiny.ROOT / "training/step2_reward_model/rw_eval.py").read_text().partition("from dschat.api")[0]
    (tmp_path / "main.py").write_text(preamble + "from dschat.utils.config import SupervisedConfig\n")
    result = tiny.shell(sys.executable, tmp_path / "main.py", PYTHONPATH=str(tiny.ROOT))
    assert result.returncode == 2 and "dschat.utils.config" in result.stderr and "CHANGELOG.md" in result.stderr


def test_a_terminal_gets_one_rounded_line_an_update_and_a_pipe_also_the_originals_lines(
    supervised, capsys, monkeypatch
):
    tiny.run("sft", **supervised, print_loss=True)
    out = capsys.readouterr().out
    assert len(re.findall(r"(?m)^Epoch: 0, Step: \d, Rank: 0, loss = \d\.\d{6}", out)) == 2 and "Update 1/2" in out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    tiny.run("sft", **supervised, print_loss=True)
    out = capsys.readouterr().out
    line = r"Update \d/2  loss \d\.\d{1,3} +grad_norm \S+ +\S+ s"
    first, last = re.findall(r"(?m)^Update .*", out)
    assert re.fullmatch(rf"{line}, \S+ s left", first) and re.fullmatch(line, last) and "Epoch" not in out


def test_a_mistake_exits_2_with_no_traceback_and_score_prints_only_numbers(reward):
    mistake = tiny.shell(sys.executable, "dschat.py", "sft", "--model_name_or_path", "./nowhere")
    assert (mistake.returncode, mistake.stderr) == (
        2,
        "dschat: error: --model_name_or_path ./nowhere: there is no such folder.\n",
    )
    result = tiny.shell(
        sys.executable, "dschat.py", "score", "--model_name_or_path", reward, "--text", "a", "--text", "cat " * 999
    )
    assert len([float(line) for line in result.stdout.splitlines()]) == 2 and "lose their start" in result.stderr


def test_a_missing_or_old_package_comes_with_the_command_that_fixes_it():
    with pytest.raises(
        UserError, match=r"(?s)torch \S+ is older than 99.*no-such is not installed.*pip install 'torch>=99' no-such"
    ):
        require(["torch>=99", "numpy>=1.2", "no-such"])


def test_a_package_that_is_too_new_is_named():
    require(["deepspeed<99,>=0.1"])
    with pytest.raises(UserError, match=r"(?s)is not older than 0\.2.*pip install 'deepspeed>=0\.1,<0\.2'"):
        require(["deepspeed>=0.1,<0.2"])
