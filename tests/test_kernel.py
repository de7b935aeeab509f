import sys

import pytest
import tiny


@pytest.mark.parametrize(("mode", "interpret"), [("interpret", "1"), ("compile", "0")])
def test_kernels_match_their_twins_and_compile_for_sm80_and_sm90(mode, interpret):
    """In a process of its own, because Triton reads TRITON_INTERPRET when a kernel is defined."""
    pytest.importorskip("triton", "3.7.1")
    code = (
        f"import runpy, sys; sys.path.append('tests'); sys.argv[1:] = [{mode!r}]; "
        "runpy.run_module('kernel_cases', run_name='__main__')"
    )
    result = tiny.shell(sys.executable, "-c", code, TRITON_INTERPRET=interpret)
    assert "agreed" in result.stdout, result.stderr[-3000:]
