"""Keeps the input of a recomputed layer in host RAM until backward needs it."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

# torch rounds a pinned block up to a power of two. Pieces of this size waste nothing, and suit rows of any length.
PIECE_BYTES = 2**26


class _HostCopy:
    """Both copies are queued on the stream that computes, so the host never waits for them."""

    def __init__(self, tensor: Tensor) -> None:
        self._shape = tensor.shape
        self._device = tensor.device
        self._piece_elements = PIECE_BYTES // tensor.element_size()
        self._pieces = []
        for piece in tensor.detach().reshape(-1).split(self._piece_elements):
            on_host = torch.empty(len(piece), dtype=piece.dtype, device="cpu", pin_memory=piece.is_cuda)
            self._pieces.append(on_host.copy_(piece, non_blocking=True))

    def restored(self) -> Tensor:
        tensor = torch.empty(self._shape, dtype=self._pieces[0].dtype, device=self._device)
        for piece, on_host in zip(tensor.view(-1).split(self._piece_elements), self._pieces, strict=True):
            piece.copy_(on_host, non_blocking=True)
        return tensor


def _unpack(saved: Tensor | _HostCopy) -> Tensor:
    return saved.restored() if isinstance(saved, _HostCopy) else saved


def saved_on_host(hidden: Tensor) -> AbstractContextManager[None]:
    """Where autograd saves `hidden` inside this block, it saves a copy in host RAM."""
    wanted = id(hidden)  # Autograd keeps the hooks, so they must not hold the tensor.

    def pack(tensor: Tensor) -> Tensor | _HostCopy:
        return _HostCopy(tensor) if id(tensor) == wanted else tensor.detach()

    return torch.autograd.graph.saved_tensors_hooks(pack, _unpack)
