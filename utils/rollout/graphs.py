"""CUDA graph capture: replaying a decode step costs one launch instead of hundreds."""

from collections.abc import Callable
from functools import cache

import torch


@cache
def _side_stream() -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream()


def run_and_capture(step: Callable[[], None]) -> Callable[[], None]:
    """Runs `step` once, which compiles and warms its kernels, and returns its replay."""
    side, graph = _side_stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    # thread_local, so that NCCL's watchdog thread cannot break the capture.
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        step()
    return graph.replay
