"""Puts our functions in place of the two through which such a layer mixes tokens, in its family's module."""

import sys
import threading
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from transformers.activations import ACT2FN

from dschat.utils.overriding import overridden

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


def is_recurrent(backbone: nn.Module) -> bool:
    return all(hasattr(sys.modules[type(backbone).__module__], name) for name in (CONVOLUTION, DELTA_RULE))


def own_recurrence(backbone: nn.Module, recur: Recur) -> AbstractContextManager[None]:
    """For this thread alone: a reward function may be running a model of the same family in another."""
    code, thread = sys.modules[type(backbone).__module__], threading.get_ident()

    def convolve(
        inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, **_: Any
    ) -> Tensor:
        outputs = recur.convolve(inputs.squeeze(0).T, weight)
        outputs = outputs if bias is None else outputs + bias
        return (ACT2FN[activation](outputs) if activation else outputs).T[None]

    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
        return recur.delta_rule(Deltas(*(own.squeeze(0) for own in (query, key, value, g, beta))))[None], None

    def in_this_thread(own: Any, stock: Any) -> Any:
        return lambda *args, **kwargs: (own if threading.get_ident() == thread else stock)(*args, **kwargs)

    functions = {CONVOLUTION: convolve, DELTA_RULE: delta_rule}
    return overridden(code, **{name: in_this_thread(own, getattr(code, name)) for name, own in functions.items()})
