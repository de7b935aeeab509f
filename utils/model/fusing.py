"""Folding adapters into the frozen weights for a rollout, and getting every bit of those weights back.

Subtracting an update does not undo adding it wherever the sum was rounded more coarsely than the weight. Those
elements are kept aside while fused. A first pass counts them for all matrices, so the host waits only once.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.model.lora import ADAPTER, factors, lora_layers
from dschat.utils.model.parameter_adapters import AdaptedParameter
from dschat.utils.overriding import overridden

SLICE_ELEMENTS = 2**24
MIN_SLICES = 4  # so that no temporary comes near a matrix's size
INDEX_BYTES = 4


def _slices(weight: Tensor) -> list[slice]:
    step = max(1, min(math.ceil(len(weight) / MIN_SLICES), SLICE_ELEMENTS // weight.shape[1]))
    return [slice(start, start + step) for start in range(0, len(weight), step)]


def _with_update(layer: Any, rows: slice, weight: Tensor, sign: int) -> Tensor:
    """One product, summed in fp32 and rounded once. The count and the undoing make the very same call."""
    left, right = factors(layer, layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight)
    return torch.addmm(weight, left[rows], right, alpha=sign * layer.scaling[ADAPTER])


def _fuse(layer: Any, rows: slice) -> tuple[Tensor, Tensor]:
    """The fused slice, and where subtraction would not bring the weight back. Bits, since -0.0 == 0.0."""
    weight = layer.base_layer.weight[rows]
    summed, bits = _with_update(layer, rows, weight, 1), torch.int32 if weight.element_size() == 4 else torch.int16
    return summed, _with_update(layer, rows, summed, -1).view(bits) != weight.view(bits)


def _unfuse(layer: Any, rows: slice, places: Tensor, originals: Tensor) -> None:
    weight = layer.base_layer.weight[rows]
    weight.copy_(_with_update(layer, rows, weight, -1))
    weight.view(-1)[places] = originals


def fusable_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in lora_layers(model).values() if not isinstance(layer, AdaptedParameter)]


@contextmanager
def fused(model: nn.Module, budget_bytes: int) -> Iterator[None]:
    """Matrices whose kept elements would exceed the budget stay unfused, as do 4-bit ones and experts."""
    layers = [layer for layer in fusable_layers(model) if layer.base_layer.weight.is_floating_point()]
    with torch.no_grad(), ExitStack() as undo:
        totals = [
            _fuse(layer, rows)[1].sum(dtype=torch.int32)
            for layer in layers
            for rows in _slices(layer.base_layer.weight)
        ]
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
