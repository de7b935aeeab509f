"""Puts our functions in place of the two through which such a layer mixes tokens, in its family's module."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from transformers import PreTrainedModel
from transformers.activations import ACT2FN

from dschat.utils.model.families import family_code
from dschat.utils.overriding import overridden_in_thread

CONVOLUTION, DELTA_RULE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"


class Deltas(NamedTuple):
    """One layer's call. A key head may serve several value heads, each of which has a [key_dim, value_dim] state."""

    query: Tensor  # [tokens, key_heads, key_dim], not yet of unit length
    key: Tensor
    value: Tensor  # [tokens, heads, value_dim]
    log_decay: Tensor  # [tokens, heads], of the state before each token
    rate: Tensor  # [tokens, heads], how far the key's stored value moves to the new one


class Recur(Protocol):
    """What `Attend` is for attention. A pass calls each method once for each such layer, in order."""

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        """[tokens, channels] by [channels, taps], the last of which meets the token itself."""

    def delta_rule(self, deltas: Deltas) -> Tensor: ...


def is_recurrent(backbone: PreTrainedModel) -> bool:
    return all(hasattr(family_code(backbone), name) for name in (CONVOLUTION, DELTA_RULE))


def own_recurrence(backbone: PreTrainedModel, recur: Recur) -> AbstractContextManager[None]:
    def convolve(
        inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, **_: Any
    ) -> Tensor:
        outputs = recur.convolve(inputs.squeeze(0).T, weight)
        outputs = outputs if bias is None else outputs + bias
        return (ACT2FN[activation](outputs) if activation else outputs).T[None]

    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
        return recur.delta_rule(Deltas(*(own.squeeze(0) for own in (query, key, value, g, beta))))[None], None

    functions: dict[str, Any] = {CONVOLUTION: convolve, DELTA_RULE: delta_rule}
    return overridden_in_thread(family_code(backbone), **functions)
