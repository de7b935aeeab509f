"""Installing it, starting it, and editing a copy."""

import re
import shutil
import sys
import zipfile

import pytest
import tiny

from dschat.utils.errors import UserError
from dschat.utils.packages import require


def test_a_wheel_installs_one_name_and_runs_the_demo_outside_the_checkout(tmp_path, actor, reward):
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
    result = tiny.shell(sys.executable, "-c", code, "demo", *flags, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert "Mean probability of positive" in result.stdout and (tmp_path / "output/demo/report.html").exists(), (
        result.stderr
    )


def test_the_docs_example_edits_a_copy_of_step_3_and_nothing_else(tmp_path, rlhf):
    """In another checkout, which is not the installed one."""
    for name in ("training", "utils"):
        shutil.copytree(tiny.ROOT / name, tmp_path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("dschat.py", "requirements.txt"):
        shutil.copy(tiny.ROOT / name, tmp_path)
    copy = shutil.copytree(tmp_path / "training/step3_rlhf_finetuning", tmp_path / "training/my-step3")
    edits = re.findall(r"```diff\n--- (\S+)\n (.*)\n((?:\+.*\n)+)", (tiny.ROOT / "docs/architecture.md").read_text())
    assert len(edits) == 3
    for name, anchor, added in edits:
        text = (copy / name).read_text()
        assert text.count(anchor) == 1
        (copy / name).write_text(text.replace(f"{anchor}\n", f"{anchor}\n" + re.sub(r"(?m)^\+", "", added)))
    flags = rlhf | {"max_steps": 1, "lam": 1}
    edited = tiny.argv(**flags, length_penalty=100, entropy_bonus=1000, output_dir=tmp_path / "edited")
    result = tiny.shell("deepspeed", f"--master_port={tiny.free_port()}", "main.py", *edited, cwd=copy)
    assert result.returncode == 0, result.stderr
    (row,) = tiny.metrics(tmp_path / "edited")
    assert row["critic_loss"] > 1e5 and row["actor_loss"] < -1000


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
