"""One matrix product for q, k and v while decoding: with few rows, small products leave most of a card idle."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dschat.utils.model.families import family_of
from dschat.utils.model.packed import PackedModel
from dschat.utils.overriding import overridden


class JoinedProjections:
    """Whichever projection is called first computes all of them; the others collect their part."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self.weight = torch.cat([layer.weight for layer in layers])
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self.widths = [layer.out_features for layer in layers]
        self.input: Tensor | None = None
        self.parts: dict[int, Tensor] = {}

    def part(self, index: int, input: Tensor) -> Tensor:
        if input is not self.input:
            self.input = input
            self.parts = dict(enumerate(F.linear(input, self.weight, self.bias).split(self.widths, -1)))
        part = self.parts.pop(index)
        if not self.parts:
            self.input = None
        return part


def projection_groups(model: PackedModel) -> list[list[Any]]:
    names = family_of(model.model).qkv
    groups = ([own for name in names if (own := getattr(module, name, None))] for module in model.modules())
    return [group for group in groups if len(group) > 1]  # some layers share another's keys, or use them as values


def _plain_linear(layer: Any) -> nn.Linear | None:
    """The layer whose forward would run: an adapter's base while it is fused, and nothing while it is not."""
    runs = getattr(layer.forward, "__self__", None)
    return runs if type(runs) is nn.Linear else None


@contextmanager
def joined_projections(model: PackedModel) -> Iterator[None]:
    """Holds a copy of the q, k and v weights for the length of the block."""
    with ExitStack() as stack:
        for group in projection_groups(model):
            linear = [plain for layer in group if (plain := _plain_linear(layer))]
            if len(linear) == len(group):
                joined = JoinedProjections(linear)
                for index, layer in enumerate(group):
                    stack.enter_context(overridden(layer, forward=partial(joined.part, index)))
        yield
