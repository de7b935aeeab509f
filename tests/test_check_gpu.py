"""The command for a first card, as far as it can be tried without one."""

import re
import sys
import time
from dataclasses import replace

import check_gpu
import psutil
import pytest
import tiny
from benchmark.counting import count_sharing
from benchmark.sharing_workloads import SHARING_WORKLOADS
from check_gpu import Part


@pytest.mark.parametrize(
    "command", [["scripts/check_gpu.sh"], ["scripts/test.sh", "-m", "gpu", "tests/test_gpu.py", "-x"]]
)
def test_without_a_card_it_fails(command):
    result = tiny.shell("bash", *command, CUDA_VISIBLE_DEVICES="", PYTHON=sys.executable)
    assert result.returncode and "CUDA card" in result.stdout + result.stderr


def test_a_part_that_fails_or_hangs_costs_no_other_result(tmp_path):
    hangs = "import subprocess, time; print('child', subprocess.Popen(['sleep', '600']).pid); time.sleep(600)"
    parts = [
        Part("fails", 100, ["-c", "print('so far'); raise OSError('the cause')"]),
        Part("hangs", 1, ["-c", hangs]),
        Part("works", 30, ["-c", "print('a figure')"]),
    ]
    assert check_gpu.run_parts(parts, time.monotonic() + 60, tmp_path) == ["fails", "hangs"]
    results = (tmp_path / "results.md").read_text()
    assert re.search("so far.*fails: FAILED.*child.*hangs: STOPPED.*a figure.*works: passed", results, re.DOTALL)
    assert "the cause" in (tmp_path / "log.txt").read_text()
    child = int(re.search(r"child (\d+)", results)[1])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.pretend
@pytest.mark.parametrize("workload", ["P", "L", "M", "G", "D", "steps"])
def test_the_benchmark_runs_at_tiny_sizes(workload, capsys, monkeypatch, tmp_path):
    from benchmark import run, sharing

    monkeypatch.setattr(sharing, "TRL_FOLDER", tmp_path / "absent")
    assert run.main(["--tiny", "--updates", "1", "--only", workload]) == 0
    out = capsys.readouterr().out
    assert "Pretend card" in out and ("Fallbacks: none." in out or workload == "steps")
    # TRL is no requirement, and DeepSpeed's own graphs use parts of CUDA that are not pretended.
    assert set(re.findall(r"^\| (\w+).* not measured", out, re.M)) <= {"TRL", "HybridEngineRollout"}, out


def test_the_counted_products_of_a_small_update_are_the_floors():
    small = replace(SHARING_WORKLOADS["G"], prompts=2, answers=2, prompt_tokens=32, answer_tokens=32)
    excess = re.search(r"\(([-+][\d.]+)%\)", count_sharing(small)["TFLOP of the training pass's products"])
    assert abs(float(excess[1])) < 5
