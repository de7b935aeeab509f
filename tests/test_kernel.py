import sys

import pytest
import tiny

pytest.importorskip("triton", "3.7.1")
CASES = "tests/kernel_cases.py"


def test_kernels_match_their_twins_under_the_interpreter():
    """In a fresh Python, because Triton reads TRITON_INTERPRET when a kernel is defined, and its own are at import."""
    result = tiny.shell(sys.executable, CASES, "interpret", TRITON_INTERPRET="1", PYTHONPATH=str(tiny.ROOT))
    assert "agreed" in result.stdout, result.stderr[-3000:]


def test_kernels_compile_for_sm80_and_sm90(start_script):
    result = start_script(CASES, "compile", TRITON_INTERPRET="0", PYTHONPATH=str(tiny.ROOT))
    assert result.wait(1200) == 0 and "agreed" in result.stdout, result.stderr[-3000:]
