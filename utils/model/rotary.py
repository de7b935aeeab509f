"""Puts the rotary kernel in place of a family's own `apply_rotary_pos_emb`, which takes ten or twelve launches."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dschat.utils.model.families import family_code
from dschat.utils.overriding import overridden_in_thread


def _turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Tensor]:
    from dschat.utils.model.kernels.rotary_kernel import turn  # CPU builds of torch bring no Triton

    return turn(query, key, cos, sin, direction)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _turn(query, key, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (by_query, by_key), (cos, sin) = gradients, ctx.saved_tensors
        return *_turn(by_query, by_key, cos, sin, -1.0), None, None


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """For a pack, in transformers' layout: [1, heads, tokens, dim]."""
    by_token = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key))
    return tuple(tensor.transpose(0, 1)[None] for tensor in _Rotation.apply(*by_token, cos[0], sin[0]))


def own_rotary(model: PreTrainedModel) -> AbstractContextManager[None]:
    return overridden_in_thread(family_code(model), apply_rotary_pos_emb=rotate)
