"""What each layer must remember for decoding. The decoder allocates by this account, and the plan counts by it."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from dschat.utils.model.attention import Heads
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.recurrence.hooks import Deltas

RECURRENT = -1  # among the sliding windows by which pages are pooled: a row has one page, which holds all its states


class _StandIn(torch.autograd.Function):
    """Keeps for backward what the real function keeps."""

    @staticmethod
    def forward(ctx: Any, shape: torch.Size, keeps_output: bool, *inputs: Tensor) -> Tensor:
        output = inputs[0].new_zeros(shape)
        ctx.save_for_backward(*inputs, *[output] * keeps_output)
        return output


class LayerStates:
    """It stands in for attention and recurrence during one pass, and notes their calls."""

    def __init__(self) -> None:
        self.attention: dict[nn.Module, Heads] = {}
        self.owners: dict[nn.Module, nn.Module] = {}  # for each of those, the first layer that has the same keys
        self.convolutions: list[Tensor] = []  # like one row's last inputs
        self.deltas: list[Deltas] = []

    def attend(self, heads: Heads) -> Tensor:
        def memory(of: Heads) -> list[object]:
            return [(id(own.untyped_storage()), own.storage_offset()) for own in (of.key, of.value)]

        self.attention[heads.layer] = heads
        alike = (own for own in self.attention.values() if (own.window, memory(own)) == (heads.window, memory(heads)))
        self.owners[heads.layer] = next(alike).layer
        shape = (*heads.query.shape[:2], heads.value.shape[2])
        return _StandIn.apply(shape, True, heads.query, heads.key, heads.value)

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        self.convolutions.append(inputs.new_empty(weight.shape[1] - 1, len(weight)))
        return _StandIn.apply(inputs.shape, False, inputs, weight)

    def delta_rule(self, deltas: Deltas) -> Tensor:
        self.deltas.append(deltas)
        return _StandIn.apply(deltas.value.shape, False, *deltas)

    @property
    def state_shapes(self) -> list[tuple[int, int, int]]:
        """Of one row's matrices, which are in fp32."""
        return [(own.value.shape[1], own.key.shape[2], own.value.shape[2]) for own in self.deltas]

    @property
    def bytes_by_window(self) -> Counter[int]:
        """For a token, and under RECURRENT for a row."""
        sizes: Counter[int] = Counter()
        for heads in map(self.attention.__getitem__, set(self.owners.values())):
            sizes[heads.window] += heads.pair_bytes
        states = sum(4 * heads * keys * values for heads, keys, values in self.state_shapes)
        return sizes + Counter({RECURRENT: states + sum(own.nbytes for own in self.convolutions)})

    def covers(self, layers: int) -> bool:
        """Whether each of so many layers mixed its tokens here. A lone convolution has an unknown scan after it."""
        has_calls = bool(self.attention) and len(self.attention) + len(self.deltas) >= layers
        return has_calls and bool(self.convolutions) == bool(self.deltas)


def trace_layers(
    model: PackedModel, tokens: int, device: torch.device, states: LayerStates | None = None
) -> LayerStates:
    zeros, states = torch.zeros(tokens, dtype=torch.long, device=device), states or LayerStates()
    model.run_backbone(zeros, zeros, states.attend, states)
    return states
