"""Faster linear layers for a decode step, which has few rows.

On a card, q, k and v become one matrix product, since small products leave most of it idle. On CPU the weights come
first in each product, since BLAS handles few columns far better than few rows.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dschat.utils.model.families import family_of
from dschat.utils.model.packed import PackedModel
from dschat.utils.overriding import overridden


class JoinedProjections:
    """Linear layers with the same input, run as one product.

    Whichever projection is called first computes all of them, and the others collect their part.
    """

    def __init__(self, layers: list[nn.Linear]) -> None:
        self.weight = torch.cat([layer.weight for layer in layers])
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self.widths = [layer.out_features for layer in layers]
        self.input: Tensor | None = None
        self.parts: dict[int, Tensor] = {}

    def part(self, index: int, input: Tensor) -> Tensor:
        """The output of the layer at `index`. Each layer may ask once for each input."""
        if input is not self.input:
            self.input = input
            output = F.linear(input, self.weight, self.bias)
            self.parts = dict(enumerate(output.split(self.widths, -1)))
        part = self.parts.pop(index)
        if not self.parts:
            self.input = None
        return part


def projection_groups(model: PackedModel) -> list[list[Any]]:
    """The q, k and v projections of each attention layer that has more than one of them."""
    names = family_of(model.model).qkv
    groups = []
    for module in model.modules():
        # Some layers lack a projection: they share another layer's keys, or use their keys as values.
        candidates = [getattr(module, name, None) for name in names]
        group = [layer for layer in candidates if layer]
        if len(group) > 1:
            groups.append(group)
    return groups


def _plain_linears(group: list[Any]) -> list[nn.Linear] | None:
    """The layers whose forward would run for these projections, or None unless all of those are plain.

    While an adapter is fused, its base layer runs. An adapter that is not fused is not plain.
    """
    linears = []
    for layer in group:
        running = getattr(layer.forward, "__self__", None)
        if type(running) is not nn.Linear:
            return None
        linears.append(running)
    return linears


@contextmanager
def joined_projections(model: PackedModel) -> Iterator[None]:
    """Joins each layer's q, k and v projections for the length of the block. That takes a copy of their weights."""
    with ExitStack() as stack:
        for group in projection_groups(model):
            if linears := _plain_linears(group):
                joined = JoinedProjections(linears)
                for index, layer in enumerate(group):
                    stack.enter_context(overridden(layer, forward=partial(joined.part, index)))
        yield


# With fewer or more rows than these, the usual order of the product is as fast or faster.
FEW_ROWS = range(8, 33)


def _forward_weight_first(layer: nn.Linear, input: Tensor) -> Tensor:
    rows = input.reshape(-1, input.shape[-1])
    if len(rows) not in FEW_ROWS:
        return nn.Linear.forward(layer, input)
    output = (layer.weight @ rows.T).T.contiguous().view(*input.shape[:-1], -1)
    return output if layer.bias is None else output.add_(layer.bias)


@contextmanager
def weights_first(model: nn.Module) -> Iterator[None]:
    """Within the block, the plain fp32 linear layers on CPU compute `weight @ rows.T` when there are few rows."""
    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.element_size() == 4:
                stack.enter_context(overridden(layer, forward=MethodType(_forward_weight_first, layer)))
        yield
