"""CUDA graph capture: replaying a decode step costs one launch instead of hundreds."""

from collections.abc import Callable
from functools import cache

import torch

CAPTURE_ROOM_BYTES = 4 * 2**30
# Each new pool reserves over twice the card's size in address space, so all graphs share one. A pool ends with the
# last of its graphs, so the newest is kept.
_newest: list[torch.cuda.CUDAGraph] = []


@cache
def _side_stream() -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for every stream that it has seen."""
    return torch.cuda.Stream()


def _make_room() -> None:
    """A graph cannot use the allocator's cached blocks. But training must map again whatever is released here, which
    `torch.cuda.graph` would do for every capture."""
    free, total = torch.cuda.mem_get_info()
    below_cap = torch.cuda.get_per_process_memory_fraction() * total - torch.cuda.memory_reserved()
    if min(free, below_cap) < CAPTURE_ROOM_BYTES:
        torch.cuda.empty_cache()


def run_and_capture(step: Callable[[], None]) -> Callable[[], None]:
    """Runs `step` once, which compiles and warms its kernels, and returns its replay.

    All graphs work in the same memory, so a step must leave its results in tensors that were made before it.
    """
    side, graph = _side_stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        side.synchronize()
        _make_room()
        # thread_local, so that NCCL's watchdog thread cannot break the capture.
        graph.capture_begin(_newest[0].pool() if _newest else None, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    _newest[:] = [graph]
    return graph.replay
