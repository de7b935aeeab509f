"""Puts the rotary kernel in place of a family's own `apply_rotary_pos_emb`, which takes ten or twelve launches."""

import sys
import threading
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dschat.utils.model.families import backbone_of
from dschat.utils.overriding import overridden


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


def family_code(model: PreTrainedModel) -> ModuleType:
    return sys.modules[type(backbone_of(model)).__module__]


def own_rotary(model: PreTrainedModel) -> AbstractContextManager[None]:
    """For this thread alone: a reward function may be running a model of the same family in another."""
    stock, thread = family_code(model).apply_rotary_pos_emb, threading.get_ident()

    def choose(*tensors: Tensor) -> tuple[Tensor, ...]:
        return (rotate if threading.get_ident() == thread else stock)(*tensors)

    return overridden(family_code(model), apply_rotary_pos_emb=choose)
