"""What the pretend card holds and what it has seen."""

import os
import sys
import weakref
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

CPU = torch.device("cpu")
CUDA = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
SEQUENCES = (list, tuple)
CONTAINERS = (*SEQUENCES, dict)
PLAIN = {int, float, bool, type(None), torch.dtype}
storage_of = torch._C.TensorBase.untyped_storage
real_device = torch._C.TensorBase.device.__get__


@dataclass
class Card:
    is_installed: bool = False
    total: int = 80 * 2**30
    limit: float = 80 * 2**30
    used: int = 0
    peak: int = 0
    capability: tuple = (9, 0)
    held_by_nccl: int = 0  # bytes outside torch's allocator, beyond what any job takes
    workspaces_freed: int = 0  # times that cuBLAS has lost its workspace on the stream that captures
    pinned: int = 0  # bytes that torch's host allocator has taken, which it never gives back
    idle_pinned_blocks: Counter = field(default_factory=Counter)  # by size
    capturing: object = None  # the graph
    forbids_syncs: bool = False
    counts: Counter = field(default_factory=Counter)  # of kernels, captures, replays and graph pools
    syncs: Counter = field(default_factory=Counter)  # by the line that made the host wait


card = Card()


@contextmanager
def unseen():
    """Plain CPU torch, for work that a real card would do inside one kernel."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def tensors_in(tree):
    """Every operation calls this, so it makes no call for a leaf."""
    found = []
    for part in tree.values() if isinstance(tree, dict) else tree if isinstance(tree, SEQUENCES) else [tree]:
        if type(part) in PLAIN:
            continue
        if isinstance(part, torch.Tensor):
            found.append(part)
        elif isinstance(part, CONTAINERS) and part:
            found += tensors_in(part)
    return found


def side_of(tensor):
    """ "cuda", "cpu", or None for a tensor that C++ made with another's options, which fits either side."""
    with torch._C.DisableTorchFunction():
        return getattr(storage_of(tensor), "side", None) if tensor.layout == torch.strided else None


def place(tensor, side):
    """Marks a new storage. One that has a side keeps it."""
    with torch._C.DisableTorchFunction():
        if not side or tensor.layout != torch.strided or real_device(tensor) != CPU:
            return
        storage = storage_of(tensor)
    if not hasattr(storage, "side"):
        storage.side = side
        if side == "cuda":
            if card.used + storage.nbytes() > card.limit:
                raise torch.OutOfMemoryError("The pretend card is out of memory.")
            _use(storage.nbytes())
            weakref.finalize(storage, _use, -storage.nbytes())


def _use(size):
    card.used += size
    card.peak = max(card.peak, card.used)


def pin(tensor):
    """As torch does it: in blocks of a power of two, which are kept for reuse when freed."""
    storage = storage_of(tensor)
    storage.in_pinned_block, block = True, 1 << (max(1, storage.nbytes()) - 1).bit_length()
    if card.idle_pinned_blocks[block]:
        card.idle_pinned_blocks[block] -= 1
    else:
        card.pinned += block
    weakref.finalize(storage, card.idle_pinned_blocks.update, [block])
    return tensor


def sync(cause):
    """The host waits for the card."""
    if card.capturing or card.forbids_syncs:
        raise RuntimeError(f"The host waits for the card ({cause}) under graph capture or sync debug mode.")
    frame = sys._getframe()
    while frame.f_back and {"torch", "pretend_card"} & set(frame.f_code.co_filename.split(os.sep)):
        frame = frame.f_back
    card.syncs[f"{'/'.join(frame.f_code.co_filename.split(os.sep)[-2:])}:{frame.f_lineno} {cause}"] += 1
