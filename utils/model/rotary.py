"""Puts the rotary kernel in place of a family's `apply_rotary_pos_emb`, which takes ten or twelve launches."""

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
    """The rotary kernel, whose backward is the same rotation in the other direction."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _turn(query, key, cos, sin, 1.0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad_query, grad_key = gradients
        cos, sin = ctx.saved_tensors
        return *_turn(grad_query, grad_key, cos, sin, -1.0), None, None


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    """Rotates a pack's queries and keys, in transformers' layout: [1, heads, tokens, dim]."""
    query = query.squeeze(0).transpose(0, 1)
    key = key.squeeze(0).transpose(0, 1)
    query, key = _Rotation.apply(query, key, cos[0], sin[0])
    return query.transpose(0, 1)[None], key.transpose(0, 1)[None]


def rotary_by_kernel(model: PreTrainedModel) -> AbstractContextManager[None]:
    """Inside this block, and in this thread, the model's family uses the rotary kernel."""
    return overridden_in_thread(family_code(model), apply_rotary_pos_emb=rotate)
