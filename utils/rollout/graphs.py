"""CUDA graph capture: replaying a decode step costs one launch instead of hundreds."""

from collections.abc import Callable
from functools import cache

import torch

CAPTURE_ROOM_BYTES = 4 * 2**30
# Each new pool reserves over twice the card's size in address space, so all graphs share one. A pool ends with the
# last of its graphs, so the first is kept, and never replayed after its caller has let it go.
_first: list[torch.cuda.CUDAGraph] = []


@cache
def _side_stream() -> torch.cuda.Stream:
    """The stream for all captures. There is only one, because cuBLAS keeps a workspace for every stream it has seen."""
    return torch.cuda.Stream()


def _make_room() -> None:
    """Releases the allocator's cached blocks, which a graph cannot use, but only if memory is short.

    `torch.cuda.graph` would release them for every capture, and training must map again whatever is released.
    """
    free, total = torch.cuda.mem_get_info()
    below_cap = torch.cuda.get_per_process_memory_fraction() * total - torch.cuda.memory_reserved()
    if min(free, below_cap) < CAPTURE_ROOM_BYTES:
        torch.cuda.empty_cache()


def run_and_capture(step: Callable[[], None]) -> Callable[[], None]:
    """Runs `step` once, which compiles and warms its kernels, and returns its replay.

    All graphs work in the same memory, so a step must leave its results in tensors that were made before it.
    The end of any graph frees the cuBLAS workspace that the others use, so a caller must drop all its replays together,
    before the next capture.
    """
    side = _side_stream()
    graph = torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
        side.synchronize()
        _make_room()
        pool = _first[0].pool() if _first else None
        # The mode is thread_local so that NCCL's watchdog thread cannot break the capture.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
    if not _first:
        _first.append(graph)
    return graph.replay
