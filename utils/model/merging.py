"""Adding adapters to their weights. A rollout, a save and a load all get the same bits from the same adapter."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from dschat.utils.model.lora import ADAPTER, adapted_weight, factors, lora_layers, unwrapped
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.rounding import key_of
from dschat.utils.model.small_sums import Update, row_slices

SLICE_ELEMENTS = 2**24
MIN_SLICES = 4  # a matrix is cut into at least this many, so that no temporary comes near its size


def update_of(path: str, layer: Any, down: Tensor, up: Tensor) -> Update:
    """Returns what the matrices `down` and `up` add to a layer's weight.

    `path` is the layer's name in its `PackedModel`. For experts, the update's factors have one more
    dimension in front.
    """
    weight_name = f"{unwrapped(path)}.{getattr(layer, 'parameter_name', 'weight')}"
    left, right = factors(layer, down, up)
    return Update(left, right, scale=layer.scaling[ADAPTER], key=key_of(weight_name))


def adapter_matrices(layer: Any) -> tuple[nn.Parameter, nn.Parameter]:
    """Returns the down and up matrices of the layer's adapter."""
    return layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight


def slices(weight: Tensor, update: Update) -> Iterator[tuple[Tensor, Update]]:
    """Yields views of the weight, each with its part of the update."""
    if weight.ndim == 2:
        for rows in row_slices(weight, MIN_SLICES, SLICE_ELEMENTS):
            yield weight[rows], update.of_rows(rows)
        return
    for expert, matrix in enumerate(weight):
        expert_update = Update(
            left=update.left[expert],
            right=update.right[expert],
            scale=update.scale,
            key=update.key,
            start=expert * matrix.numel(),
        )
        yield from slices(matrix, expert_update)


@torch.no_grad()
def merge_into(weight: Tensor, path: str, layer: Any, down: Tensor, up: Tensor) -> None:
    """Adds an adapter to `weight` in place.

    The adapter's matrices are first rounded to the weight's type, in which a run holds them.
    """
    update = update_of(path, layer, down=down.to(weight), up=up.to(weight))
    for weight_slice, slice_update in slices(weight.data, update):
        weight_slice.copy_(slice_update.added_to(weight_slice))


def merge_adapters(model: PackedModel, dtype: torch.dtype) -> None:
    """Each adapted weight becomes a merged copy in `dtype`. The adapters are still to be removed."""
    for path, layer in lora_layers(model).items():
        weight = adapted_weight(layer)
        weight.data = weight.data.to(dtype, copy=True, memory_format=torch.contiguous_format)
        merge_into(weight, path, layer, *adapter_matrices(layer))
