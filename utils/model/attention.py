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
UNSUPPORTED_ARGUMENTS = ("softcap", "s_aux", "position_bias")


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


Attend = Callable[[Heads], Tensor]


def _registered(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *, attend: Attend, **options: Any
) -> tuple[Tensor, None]:
    if unsupported := [name for name in UNSUPPORTED_ARGUMENTS if options.get(name) is not None]:
        raise NotImplementedError(f"its attention uses {unsupported[0]}")
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    scale, window = options.get("scaling") or query.shape[-1] ** -0.5, options.get("sliding_window") or 0
    return attend(Heads(module, query, key, value, scale, window, options.get("dropout", 0.0)))[None], None


AttentionInterface.register(NAME, _registered)


def own_attention(config: PreTrainedConfig) -> AbstractContextManager[None]:
    """Outside this block the model is a stock one. No mask function is registered, so no mask is built inside."""
    # Given a pad id and no mask, GPT-2 looks for padding on the host, which a CUDA graph cannot capture.
    return overridden(config, _attn_implementation_internal=NAME, pad_token_id=None)


def _causal(query: Tensor, key: Tensor, value: Tensor, heads: Heads) -> Tensor:
    """Rows of equal length, as [rows, tokens, heads, dim]."""
    tokens, mask = query.shape[1], None
    if 0 < heads.window < tokens:
        mask = torch.ones(tokens, tokens, dtype=torch.bool, device=query.device).tril().triu(1 - heads.window)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    mixed = F.scaled_dot_product_attention(
        query, key, value, mask, heads.dropout, mask is None, scale=heads.scale, enable_gqa=query.shape != key.shape
    )
    return mixed.transpose(1, 2).flatten(0, 1)


def attend_each(pack: Pack, heads: Heads) -> Tensor:
    """Plain torch, sequence by sequence."""
    tensors = heads.query, heads.key, heads.value
    if len(set(pack.lengths)) == 1:
        query, key, value = (tensor.unflatten(0, (len(pack.lengths), -1)) for tensor in tensors)
        return _causal(query, key, value, heads)
    sequences = zip(*(tensor.split(pack.lengths) for tensor in tensors), strict=True)
    return torch.cat([_causal(query[None], key[None], value[None], heads) for query, key, value in sequences])


def attend_varlen(pack: Pack, heads: Heads) -> Tensor:
    """One flash-attention call for the pack, on CUDA in 16 bits. torch's `varlen_attn` makes it with no dropout."""
    longest = max(pack.lengths)
    return torch.ops.aten._flash_attention_forward(
        heads.query, heads.key, heads.value, pack.bounds, pack.bounds, longest, longest, heads.dropout,
        is_causal=not heads.window, return_debug_mask=False, scale=heads.scale,
        window_size_left=heads.window - 1, window_size_right=0,
    )[0]  # fmt: skip
