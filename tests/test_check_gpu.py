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


def test_small_parts_run_at_once_share_their_compiled_code_and_report_apart(tmp_path):
    meets = (
        "import os, pathlib, sys, time; print('before', os.environ['TRITON_CACHE_DIR']); "
        "pathlib.Path(sys.argv[1]).touch()\nwhile not os.path.exists(sys.argv[2]): time.sleep(0.01)\nprint('after')"
    )
    files = [str(tmp_path / name) for name in "ab"]
    parts = [Part(name, 1, ["-c", meets, *own], False) for name, own in (("a", files), ("b", files[::-1]))]
    assert check_gpu.run_parts(parts, time.monotonic() + 60, tmp_path) == []
    reports = re.findall(r"## (\w)\n\nbefore (\S+)\nafter\n\n\1: passed", (tmp_path / "results.md").read_text())
    assert len(reports) == 2 and reports[0][1] == reports[1][1]


def test_each_choice_of_tests_for_a_first_card_finds_some(start_script):
    result = start_script(*check_gpu.parts("", False)[0].arguments[:-2], "--collect-only")
    assert result.wait() == 0, result.stdout
    names = [line for line in result.stdout.splitlines() if "::" in line]
    for choice in sum(check_gpu.TWINS.values(), []):
        words = [word for word in choice.split(" and ") if not word.startswith("not ")]
        assert [name for name in names if all(word in name for word in words)], choice


@pytest.mark.pretend
def test_the_main_job_takes_its_tuned_path(capsys):
    import check_main_job

    assert check_main_job.main(["--tiny"]) == 0, capsys.readouterr().out


@pytest.mark.pretend
def test_long_answers_get_their_lengths_from_a_model_that_is_built_on_the_card(capsys, tmp_path):
    from benchmark import run

    assert run.main(["--tiny", "--updates=1", "--only=R", "--contenders=dschat", f"--folder={tmp_path}"]) == 0
    assert re.search("Fallbacks: none. Seconds in .*fusing.*decode steps took", capsys.readouterr().out)
    assert len({len(row["answer"].split()) for row in tiny.read_jsonl(tmp_path / "out/rollouts.jsonl")}) > 2
    assert [file.stat().st_size < 200 for file in tmp_path.rglob("model.safetensors")] == [True]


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
