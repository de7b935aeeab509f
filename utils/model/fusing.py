"""Folding adapters into the frozen weights for a rollout, and getting every bit of those weights back.

Subtracting an update does not undo adding it wherever the sum was rounded more coarsely than the weight. Those
elements are kept aside while fused. A first pass counts them for all matrices, so the host waits only once.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.model.lora import ADAPTER, lora_layers, weight_update
from dschat.utils.overriding import overridden

SLICE_ELEMENTS = 2**23
MIN_SLICES = 8  # so that an fp32 slice stays well below a 16-bit matrix
INDEX_BYTES = 4


def _slices(weight: Tensor) -> list[slice]:
    step = max(1, min(len(weight) // MIN_SLICES, SLICE_ELEMENTS // weight.shape[1]))
    return [slice(start, start + step) for start in range(0, len(weight), step)]


def _update(layer: Any, rows: slice) -> Tensor:
    return weight_update(layer, layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight, rows)


def _add(weight: Tensor, update: Tensor, sign: int) -> Tensor:
    return torch.add(weight, update, alpha=sign, out=torch.empty_like(weight))


def _fuse(layer: Any, rows: slice) -> tuple[Tensor, Tensor]:
    """The fused slice, and where subtraction would not bring the weight back. Bits, since -0.0 == 0.0."""
    weight, update = layer.base_layer.weight[rows], _update(layer, rows)
    summed, bits = _add(weight, update, 1), torch.int32 if weight.element_size() == 4 else torch.int16
    return summed, _add(summed, update, -1).view(bits) != weight.view(bits)


def _unfuse(layer: Any, rows: slice, places: Tensor, originals: Tensor) -> None:
    weight = layer.base_layer.weight[rows]
    torch.add(weight, _update(layer, rows), alpha=-1, out=weight)
    weight.view(-1)[places] = originals


@contextmanager
def fused(model: nn.Module, budget_bytes: int) -> Iterator[None]:
    """Matrices whose kept elements would exceed the budget stay unfused, as do 4-bit ones."""
    layers = [layer for layer in lora_layers(model).values() if layer.base_layer.weight.is_floating_point()]
    with torch.no_grad(), ExitStack() as undo:
        totals = [_fuse(layer, rows)[1].sum() for layer in layers for rows in _slices(layer.base_layer.weight)]
        counts = iter(torch.stack(totals).tolist() if totals else [])
        for layer in layers:
            weight = layer.base_layer.weight
            slices = [(rows, next(counts)) for rows in _slices(weight)]
            needed = sum(count for _, count in slices) * (INDEX_BYTES + weight.element_size())
            if needed > budget_bytes:
                log.say_once("Some adapters have outgrown the memory kept for exact unfusing; they now decode unfused.")
                continue
            budget_bytes -= needed
            for rows, count in slices:
                summed, lost = _fuse(layer, rows)
                places = torch.nonzero_static(lost.view(-1), size=count)[:, 0].int()
                undo.callback(_unfuse, layer, rows, places, weight[rows].view(-1)[places])
                weight[rows] = summed
            undo.enter_context(overridden(layer, forward=layer.base_layer.forward))
        yield
