"""Replaces the two functions through which a gated delta net mixes tokens, in its family's module."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from dschat.utils.model.families import family_code
from dschat.utils.overriding import overridden_in_thread

CONVOLUTION = "causal_conv1d_fn"
DELTA_RULE = "torch_chunk_gated_delta_rule"


class Deltas(NamedTuple):
    """The arguments of one layer's call to the delta rule.

    A key head may serve several value heads, each of which has a [key_dim, value_dim] state.
    """

    query: Tensor  # [tokens, key_heads, key_dim], not yet of unit length
    key: Tensor  # [tokens, key_heads, key_dim], not yet of unit length
    value: Tensor  # [tokens, heads, value_dim]
    log_decay: Tensor  # [tokens, heads], how much the state decays before each token
    rate: Tensor  # [tokens, heads], how far the key's stored value moves to the new one


class Recur(Protocol):
    """Mixes tokens for the recurrent layers, as an `Attend` does for attention.

    A pass calls each method once for each recurrent layer, in order.
    """

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """Convolves [tokens, channels] with [channels, taps]. The last tap meets the token itself."""

    def delta_rule(self, deltas: Deltas) -> Tensor:
        """Returns the rule's outputs, as [tokens, heads, value_dim]."""


def is_recurrent(backbone: PreTrainedModel) -> bool:
    return all(hasattr(family_code(backbone), name) for name in (CONVOLUTION, DELTA_RULE))


def packed_recurrence(backbone: PreTrainedModel, recur: Recur) -> AbstractContextManager[None]:
    """Inside this block, and in this thread, the family's recurrent layers call `recur`."""

    def convolve(
        inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, **_: Any
    ) -> Tensor:
        outputs = recur.convolve(inputs.squeeze(0).T, weight)
        if bias is not None:
            outputs = outputs + bias
        if activation:
            outputs = ACT2FN[activation](outputs)
        return outputs.T[None]

    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
        deltas = Deltas(
            query=query.squeeze(0),
            key=key.squeeze(0),
            value=value.squeeze(0),
            log_decay=g.squeeze(0),
            rate=beta.squeeze(0),
        )
        return recur.delta_rule(deltas)[None], None

    functions: dict[str, Any] = {CONVOLUTION: convolve, DELTA_RULE: delta_rule}
    return overridden_in_thread(family_code(backbone), **functions)
