"""What each layer must remember for decoding. The decoder allocates by this account, and the plan counts by it."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from dschat.utils.model.attention import Heads
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.recurrence.hooks import Deltas

# The cache pools its pages by sliding window, and this key stands among the windows for recurrent
# states. In that pool a row has one page, which holds all its states.
RECURRENT = -1


class _StandIn(torch.autograd.Function):
    """Gives zeros in place of a real function's output, and saves for backward what that saves."""

    @staticmethod
    def forward(ctx: Any, shape: torch.Size, keeps_output: bool, *inputs: Tensor) -> Tensor:
        output = inputs[0].new_zeros(shape)
        if keeps_output:
            ctx.save_for_backward(*inputs, output)
        else:
            ctx.save_for_backward(*inputs)
        return output


def _key_memory(heads: Heads) -> list[object]:
    """Identifies the memory that holds a call's keys and values."""
    return [(id(tensor.untyped_storage()), tensor.storage_offset()) for tensor in (heads.key, heads.value)]


def _share_cache(first: Heads, second: Heads) -> bool:
    return first.window == second.window and _key_memory(first) == _key_memory(second)


class LayerStates:
    """A stand-in for attention and recurrence during one pass, which records their calls."""

    def __init__(self) -> None:
        self.attention: dict[nn.Module, Heads] = {}
        # This maps each attention layer to the first layer that has the same keys and values.
        self.owners: dict[nn.Module, nn.Module] = {}
        self.convolutions: list[Tensor] = []  # each has the shape and type of a row's last inputs
        self.deltas: list[Deltas] = []

    def attend(self, heads: Heads) -> Tensor:
        self.attention[heads.layer] = heads
        owner = next(call for call in self.attention.values() if _share_cache(call, heads))
        self.owners[heads.layer] = owner.layer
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
        """The shape of a row's fp32 state in each recurrent layer: [heads, key_dim, value_dim]."""
        return [(call.value.shape[1], call.key.shape[2], call.value.shape[2]) for call in self.deltas]

    @property
    def bytes_by_window(self) -> Counter[int]:
        """The cache's bytes for a token, by sliding window. Under RECURRENT they are for a row."""
        sizes: Counter[int] = Counter()
        for layer in set(self.owners.values()):
            heads = self.attention[layer]
            sizes[heads.window] += heads.pair_bytes
        state_bytes = sum(torch.float32.itemsize * math.prod(shape) for shape in self.state_shapes)
        convolution_bytes = sum(last_inputs.nbytes for last_inputs in self.convolutions)
        # Adding counters drops the entries that are zero.
        return sizes + Counter({RECURRENT: state_bytes + convolution_bytes})

    @property
    def flops_by_window(self) -> Counter[int]:
        """What attention computes for a pair of a query and a key, by sliding window."""
        flops: Counter[int] = Counter()
        for heads in self.attention.values():
            _, query_heads, key_dim = heads.query.shape
            flops[heads.window] += 2 * query_heads * (key_dim + heads.value.shape[2])
        return flops

    def covers(self, layers: int) -> bool:
        """Whether each of so many layers mixed its tokens through this object.

        A convolution with no delta rule has some unknown scan after it, which does not count.
        """
        has_calls = bool(self.attention) and len(self.attention) + len(self.deltas) >= layers
        return has_calls and bool(self.convolutions) == bool(self.deltas)


def trace_layers(
    model: PackedModel, tokens: int, device: torch.device, states: LayerStates | None = None
) -> LayerStates:
    """Runs the backbone on so many dummy tokens, and returns the record of its layers' calls."""
    zeros = torch.zeros(tokens, dtype=torch.long, device=device)
    states = states or LayerStates()
    model.run_backbone(zeros, zeros, states.attend, states)
    return states
