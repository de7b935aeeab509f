"""Attention over packs, plugged into stock transformers modules as a registered attention function."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig

from dschat.utils.overriding import overridden
from dschat.utils.packing import Pack

NAME = "dschat"
UNSUPPORTED_ARGUMENTS = ("softcap", "position_bias")
WIDEST_FLASH_HEAD = 256
ALIGNMENT = 8  # of a head's width, for the fused kernels


@dataclass(frozen=True)
class Heads:
    """One layer's call. `query` is [tokens, heads, dim]; `key` and `value` are [tokens, kv_heads, dim]."""

    layer: nn.Module
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    window: int  # 0 for none
    dropout: float
    sinks: Tensor | None = None  # [heads] in fp32: the score of one more key, whose value is zero

    @property
    def pair_bytes(self) -> int:
        """Of one token's key and value."""
        return self.key[0].nbytes + self.value[0].nbytes


Attend = Callable[[Heads], Tensor]


def _registered(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if (attend := options.get("attend")) is None:
        raise NotImplementedError("its layers pass no arguments on to a registered attention function")
    if unsupported := [name for name in UNSUPPORTED_ARGUMENTS if options.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {unsupported[0]}")
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    scale, window = options.get("scaling") or query.shape[-1] ** -0.5, options.get("sliding_window") or 0
    # A copy, since ZeRO-3 takes a Parameter's data away between forward and backward.
    sinks = None if options.get("s_aux") is None else options["s_aux"].to(torch.float32, copy=True)
    return attend(Heads(module, query, key, value, scale, window, options.get("dropout", 0.0), sinks))[None], None


AttentionInterface.register(NAME, _registered)


def own_attention(config: PreTrainedConfig) -> AbstractContextManager[None]:
    """Outside this block the model is a stock one. No mask function is registered, so no mask is built inside."""
    # Given a pad id and no mask, GPT-2 looks for padding on the host, which a CUDA graph cannot capture.
    return overridden(config, _attn_implementation_internal=NAME, pad_token_id=None)


def attend_masked(
    query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, sinks: Tensor | None, scale: float,
    dropout: float = 0.0,
) -> Tensor:  # fmt: skip
    """On [rows, heads, tokens, dim], causal unless `visible` is given. `sinks` broadcasts to one for each query."""
    dim = value.shape[3]
    if sinks is not None:  # the sink's key alone has one more feature, which each query meets with its sink
        assert visible is not None
        query, key, value = F.pad(query, (0, ALIGNMENT)), *(F.pad(own, (0, ALIGNMENT, 1, 0)) for own in (key, value))
        query[..., -1], key[:, :, 0, -1], visible = sinks / scale, 1, F.pad(visible, (1, 0), value=True)
    if query.is_cuda and query.shape[1] != key.shape[1]:  # or torch would write out every score
        key, value = (own.repeat_interleave(query.shape[1] // own.shape[1], 1) for own in (key, value))
    mixed = F.scaled_dot_product_attention(
        query, key, value, visible, dropout, visible is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )
    return mixed if sinks is None else mixed[..., :dim]


def attend_rows(query: Tensor, key: Tensor, value: Tensor, heads: Heads) -> Tensor:
    """Rows of equal length, as [rows, tokens, heads, dim]. The queries are those of a row's last tokens."""
    (queries, keys), visible = (query.shape[1], key.shape[1]), None
    if queries < keys or 0 < heads.window < keys or heads.sinks is not None:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril_(keys - queries)
        visible = visible.triu_(keys - queries + 1 - heads.window) if heads.window else visible
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    sinks = None if heads.sinks is None else heads.sinks[:, None]
    return attend_masked(query, key, value, visible, sinks, heads.scale, heads.dropout).transpose(1, 2).flatten(0, 1)


def attend_each(pack: Pack, heads: Heads) -> Tensor:
    """Plain torch, sequence by sequence."""
    tensors = heads.query, heads.key, heads.value
    if len(set(pack.lengths)) == 1:
        query, key, value = (tensor.unflatten(0, (len(pack.lengths), -1)) for tensor in tensors)
        return attend_rows(query, key, value, heads)
    sequences = zip(*(tensor.split(pack.lengths) for tensor in tensors), strict=True)
    return torch.cat([attend_rows(query[None], key[None], value[None], heads) for query, key, value in sequences])


def suits_flash(heads: Heads) -> bool:
    dim = heads.query.shape[2]
    return dim == heads.value.shape[2] and dim <= WIDEST_FLASH_HEAD and dim % ALIGNMENT == 0


class FlashAttention(torch.autograd.Function):
    """With sinks, and with keys and values that are gathered from `places`. Backward gathers them again, since they can
    be several times as many as the tokens. `layout` has the queries' and keys' bounds, and the longest of each."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, places: Tensor | None,
        layout: tuple[Tensor, Tensor, int, int], heads: Heads,
    ) -> Tensor:  # fmt: skip
        ctx.places, ctx.layout = places, (*layout, heads.dropout, not heads.window)
        ctx.options = {"scale": heads.scale, "window_size_left": heads.window - 1, "window_size_right": 0}
        gathered = (own if places is None else own.index_select(0, places) for own in (key, value))
        flash = torch.ops.aten._flash_attention_forward
        mixed, log_sums, *random_state, _ = flash(query, *gathered, *ctx.layout, False, **ctx.options)
        if sinks is not None:  # given the sums and the output with the sinks in them, flash's own backward is exact
            mixed.mul_((log_sums - sinks[:, None]).sigmoid().T[..., None])
            log_sums = torch.logaddexp(log_sums, sinks[:, None])
        ctx.save_for_backward(query, key, value, sinks, mixed, log_sums, *random_state)
        return mixed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (query, key, value, sinks, mixed, log_sums, *random_state), places = ctx.saved_tensors, ctx.places
        gathered = (own if places is None else own.index_select(0, places) for own in (key, value))
        by_query, *by_pair = torch.ops.aten._flash_attention_backward(
            gradients[0].contiguous(), query, *gathered, mixed, log_sums, *ctx.layout, *random_state, **ctx.options
        )
        if places is not None:  # in fp32, because a system prompt's key has a part from every row
            by_pair = [
                own.new_zeros(own.shape, dtype=torch.float32).index_add_(0, places, parts.float()).to(own.dtype)
                for own, parts in zip((key, value), by_pair, strict=True)
            ]
        by_sinks = None
        if ctx.needs_input_grad[3]:
            by_sinks = -((gradients[0].float() * mixed).sum(2).T * (sinks[:, None] - log_sums).exp()).sum(1)
        return by_query, *by_pair, by_sinks, None, None, None


def attend_varlen(pack: Pack, heads: Heads) -> Tensor:
    """One flash-attention call for the pack, on CUDA in 16 bits."""
    layout = pack.bounds, pack.bounds, max(pack.lengths), max(pack.lengths)
    return FlashAttention.apply(heads.query, heads.key, heads.value, heads.sinks, None, layout, heads)
