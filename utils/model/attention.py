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
ALIGNMENT = 8  # the fused kernels need a head's width to be a multiple of this


@dataclass(frozen=True)
class Heads:
    """The arguments of one layer's call to attention."""

    layer: nn.Module
    query: Tensor  # [tokens, heads, dim]
    key: Tensor  # [tokens, kv_heads, dim]
    value: Tensor  # [tokens, kv_heads, dim]
    scale: float
    window: int  # the length of the sliding window, or 0 if there is none
    dropout: float
    sinks: Tensor | None = None  # [heads] in fp32: the score of one more key, whose value is zero

    @property
    def pair_bytes(self) -> int:
        """The size of one token's key and value."""
        return self.key[0].nbytes + self.value[0].nbytes


Attend = Callable[[Heads], Tensor]


def _registered(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Hands a layer's call to the `attend` function that was passed to the model's forward."""
    attend = options.get("attend")
    if attend is None:
        raise NotImplementedError("its layers pass no arguments on to a registered attention function")
    for name in UNSUPPORTED_ARGUMENTS:
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention uses {name}")
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    sinks = options.get("s_aux")
    if sinks is not None:
        # ZeRO-3 takes a Parameter's data away between forward and backward, so keep a copy.
        sinks = sinks.to(torch.float32, copy=True)
    heads = Heads(
        layer=module,
        query=query,
        key=key,
        value=value,
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=options.get("sliding_window") or 0,
        dropout=options.get("dropout", 0.0),
        sinks=sinks,
    )
    return attend(heads)[None], None


AttentionInterface.register(NAME, _registered)


def packed_attention(config: PreTrainedConfig) -> AbstractContextManager[None]:
    """Inside this block the model calls dschat's attention. Outside it, the model is a stock one.

    No mask function is registered, so the model builds no mask inside the block.
    """
    # Given a pad id and no mask, GPT-2 looks for padding on the host, which a CUDA graph cannot capture.
    return overridden(config, _attn_implementation_internal=NAME, pad_token_id=None)


def attend_masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    dropout: float = 0.0,
) -> Tensor:
    """Attends over [rows, heads, tokens, dim], causally unless the mask `visible` is given.

    `sinks` must broadcast to one score for each query.
    """
    dim = value.shape[3]
    if sinks is not None:
        # The sink becomes a first key. That key alone has one more feature, and in that feature
        # each query holds its sink's score.
        assert visible is not None
        query = F.pad(query, (0, ALIGNMENT))
        key = F.pad(key, (0, ALIGNMENT, 1, 0))
        value = F.pad(value, (0, ALIGNMENT, 1, 0))
        sink_features = sinks / scale
        visible = F.pad(visible, (1, 0), value=True)
        query[..., -1] = sink_features
        key[:, :, 0, -1] = 1
    if query.is_cuda and query.shape[1] != key.shape[1]:
        # Given grouped heads on CUDA, torch would write out every score.
        key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
        value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    output = F.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=visible,
        dropout_p=dropout,
        is_causal=visible is None,
        scale=scale,
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output if sinks is None else output[..., :dim]


def attend_rows(query: Tensor, key: Tensor, value: Tensor, heads: Heads) -> Tensor:
    """Attends within rows of equal length, given as [rows, tokens, heads, dim].

    The queries are those of a row's last tokens. `heads` gives only the settings.
    """
    query_count = query.shape[1]
    key_count = key.shape[1]
    earlier_keys = key_count - query_count
    visible = None
    if earlier_keys > 0 or 0 < heads.window < key_count or heads.sinks is not None:
        visible = torch.ones(query_count, key_count, dtype=torch.bool, device=query.device)
        visible.tril_(earlier_keys)
        if heads.window:
            visible.triu_(earlier_keys + 1 - heads.window)
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    sinks = None if heads.sinks is None else heads.sinks[:, None]
    output = attend_masked(query, key, value, visible=visible, sinks=sinks, scale=heads.scale, dropout=heads.dropout)
    return output.transpose(1, 2).flatten(0, 1)


def attend_each(pack: Pack, heads: Heads) -> Tensor:
    """Attends in plain torch, sequence by sequence, or in one batch if all are equally long."""
    tensors = (heads.query, heads.key, heads.value)
    if len(set(pack.lengths)) == 1:
        query, key, value = (tensor.unflatten(0, (len(pack.lengths), -1)) for tensor in tensors)
        return attend_rows(query, key, value, heads)
    queries, keys, values = (tensor.split(pack.lengths) for tensor in tensors)
    outputs = []
    for query, key, value in zip(queries, keys, values, strict=True):
        outputs.append(attend_rows(query[None], key[None], value[None], heads))
    return torch.cat(outputs)


def suits_flash(heads: Heads) -> bool:
    dim = heads.query.shape[2]
    return dim == heads.value.shape[2] and dim <= WIDEST_FLASH_HEAD and dim % ALIGNMENT == 0


def sum_by_place(parts: Tensor, places: Tensor, count: int) -> Tensor:
    """Returns the gradient of a gather from `places` among `count` rows.

    The sum is in fp32, because a system prompt's key has a part from every sequence.
    """
    sums = parts.new_zeros(count, *parts.shape[1:], dtype=torch.float32)
    return sums.index_add_(0, places, parts.float()).to(parts.dtype)


def _gather_keys(key: Tensor, value: Tensor, places: Tensor | None) -> tuple[Tensor, Tensor]:
    if places is None:
        return key, value
    return key.index_select(0, places), value.index_select(0, places)


class FlashAttention(torch.autograd.Function):
    """Flash attention with sinks, and with keys and values that are gathered from `places`.

    Backward gathers them again, since they can be several times as many as the tokens. `layout`
    holds the queries' bounds, the keys' bounds, and the most queries and keys of any sequence.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        places: Tensor | None,
        layout: tuple[Tensor, Tensor, int, int],
        heads: Heads,
    ) -> Tensor:
        is_causal = not heads.window  # a window ends at its query, so it is causal already
        return_debug_mask = False
        ctx.places = places
        ctx.layout = (*layout, heads.dropout, is_causal)
        ctx.options = {"scale": heads.scale, "window_size_left": heads.window - 1, "window_size_right": 0}
        output, log_sums, *random_state, _ = torch.ops.aten._flash_attention_forward(
            query, *_gather_keys(key, value, places), *ctx.layout, return_debug_mask, **ctx.options
        )
        if sinks is not None:
            # Once the output and the sums include the sinks, flash attention's backward is exact.
            output.mul_((log_sums - sinks[:, None]).sigmoid().T[..., None])
            log_sums = torch.logaddexp(log_sums, sinks[:, None])
        ctx.save_for_backward(query, key, value, sinks, output, log_sums, *random_state)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = gradients
        query, key, value, sinks, output, log_sums, *random_state = ctx.saved_tensors
        grad_query, grad_key, grad_value = torch.ops.aten._flash_attention_backward(
            grad_output.contiguous(),
            query,
            *_gather_keys(key, value, ctx.places),
            output,
            log_sums,
            *ctx.layout,
            *random_state,
            **ctx.options,
        )
        if ctx.places is not None:
            grad_key = sum_by_place(grad_key, ctx.places, len(key))
            grad_value = sum_by_place(grad_value, ctx.places, len(key))
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            along_output = (grad_output.float() * output).sum(2).T  # [heads, tokens]
            sink_weights = (sinks[:, None] - log_sums).exp()
            grad_sinks = -(along_output * sink_weights).sum(1)
        return grad_query, grad_key, grad_value, grad_sinks, None, None, None


def attend_varlen(pack: Pack, heads: Heads) -> Tensor:
    """Attends over the whole pack in one flash-attention call, which needs CUDA and 16 bits."""
    longest = max(pack.lengths)
    layout = (pack.bounds, pack.bounds, longest, longest)
    return FlashAttention.apply(heads.query, heads.key, heads.value, heads.sinks, None, layout, heads)
