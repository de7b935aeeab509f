"""Folding adapters into the frozen weights for a rollout, and getting every bit of those weights back.

Subtracting an update does not undo adding it wherever the sum was rounded more coarsely than the
weight. Those elements are saved while the weight is fused. A first pass counts them for all
matrices, so there is only one host sync.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.model.lora import lora_layers
from dschat.utils.model.merging import adapter_matrices, slices, update_of
from dschat.utils.model.parameter_adapters import AdaptedParameter
from dschat.utils.model.small_sums import Update
from dschat.utils.overriding import overridden

INDEX_BYTES = 4  # a saved element's index is an int32

WeightSlices = list[tuple[Tensor, Update]]  # views of one weight, each with its part of the update


def _fuse(weight: Tensor, update: Update) -> tuple[Tensor, Tensor]:
    """Returns the fused slice, and a mask of the elements that subtraction would not bring back."""
    summed = update.added_to(weight)
    bits = torch.int32 if weight.element_size() == 4 else torch.int16
    # Bits are compared, since -0.0 == 0.0.
    is_lost = update.added_to(summed, sign=-1).view(bits) != weight.view(bits)
    return summed, is_lost


def _unfuse(weight: Tensor, update: Update, places: Tensor, originals: Tensor) -> None:
    """Subtracts the update, and puts the saved elements back at their flat indices."""
    weight.copy_(update.added_to(weight, sign=-1))
    weight.view(-1)[places] = originals


def fusable_layers(model: nn.Module) -> dict[str, Any]:
    """Returns the adapted linear layers by path. Adapters on experts and routers are never fused."""
    layers = lora_layers(model)
    return {path: layer for path, layer in layers.items() if not isinstance(layer, AdaptedParameter)}


def _slices_by_layer(model: nn.Module) -> dict[Any, WeightSlices]:
    by_layer = {}
    for path, layer in fusable_layers(model).items():
        weight = layer.base_layer.weight
        if weight.is_floating_point():  # a 4-bit weight is stored as bytes
            update = update_of(path, layer, *adapter_matrices(layer))
            by_layer[layer] = list(slices(weight, update))
    return by_layer


def _count_lost_elements(slices_by_layer: dict[Any, WeightSlices]) -> list[int]:
    """Counts the elements to save for each slice of each layer, in order, with one host sync."""
    counts = []
    for weight_slices in slices_by_layer.values():
        for weight, update in weight_slices:
            counts.append(_fuse(weight, update)[1].sum(dtype=torch.int32))
    return torch.stack(counts).tolist() if counts else []


@contextmanager
def fused(model: nn.Module, budget_bytes: int) -> Iterator[None]:
    """Inside this block the adapters are part of the weights, and their layers run as plain ones.

    Matrices whose saved elements would exceed the budget stay unfused, as do 4-bit ones and experts.
    """
    with torch.no_grad(), ExitStack() as undo:
        slices_by_layer = _slices_by_layer(model)
        lost_counts = iter(_count_lost_elements(slices_by_layer))
        for layer, weight_slices in slices_by_layer.items():
            counts = [next(lost_counts) for _ in weight_slices]
            needed_bytes = sum(counts) * (INDEX_BYTES + layer.base_layer.weight.element_size())
            if needed_bytes > budget_bytes:
                log.say_once("Some adapters have outgrown the memory kept for exact unfusing; they now decode unfused.")
                continue
            budget_bytes -= needed_bytes
            for (weight, update), count in zip(weight_slices, counts, strict=True):
                summed, is_lost = _fuse(weight, update)
                places = torch.nonzero_static(is_lost.view(-1), size=count)[:, 0].int()
                undo.callback(_unfuse, weight, update, places=places, originals=weight.view(-1)[places])
                weight.copy_(summed)
            undo.enter_context(overridden(layer, forward=layer.base_layer.forward))
        yield
