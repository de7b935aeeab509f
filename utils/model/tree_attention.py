"""Attention over a prefix tree: each sequence's own queries meet the keys of all its tokens, borrowed ones included.

The queries are the last of their sequence, so the causal mask is aligned at the bottom right. Backward gathers the keys
and values again, since they can be several times as many as the tokens.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dschat.utils.model.attention import Heads
from dschat.utils.packing import Pack, Tree


def _attend_end(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
    mask, borrowed = None, len(key) - len(query)
    if borrowed or 0 < window < len(key):
        mask = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril_(borrowed)
        mask = mask.triu_(borrowed + 1 - window) if window else mask
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    options = {"is_causal": mask is None, "enable_gqa": query.shape[1] != key.shape[1]}
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale, **options)[0].transpose(0, 1)


def attend_tree_each(pack: Pack, tree: Tree, heads: Heads) -> Tensor:
    """Plain torch, sequence by sequence."""
    scale, window = heads.scale, heads.window

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # One gather and one split: for each slice, backward would fill a tensor as large as the pack.
        keys, values = (tensor.index_select(0, tree.places).split(pack.lengths) for tensor in (key, value))
        ends = zip(query.split(tree.lengths), keys, values, strict=True)
        return torch.cat([_attend_end(*end, scale, window) for end in ends])

    return checkpoint(attend, heads.query, heads.key, heads.value, use_reentrant=False, preserve_rng_state=False)


class _FlashOverTree(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, pack: Pack, tree: Tree, scale: float, window: int
    ) -> Tensor:
        ctx.places = tree.places
        ctx.layout = tree.bounds, pack.bounds, max(tree.lengths), max(pack.lengths), 0.0, not window
        ctx.options = {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}
        gathered = (tensor.index_select(0, tree.places) for tensor in (key, value))
        mixed, *state, _ = torch.ops.aten._flash_attention_forward(query, *gathered, *ctx.layout, False, **ctx.options)
        ctx.save_for_backward(query, key, value, mixed, *state)
        return mixed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mixed, log_sums, *random_state = ctx.saved_tensors
        gathered = (tensor.index_select(0, ctx.places) for tensor in (key, value))
        by_query, *by_gathered = torch.ops.aten._flash_attention_backward(
            gradients[0].contiguous(), query, *gathered, mixed, log_sums, *ctx.layout, *random_state, **ctx.options
        )
        # In fp32, because a system prompt's key has a part from every row.
        by_key, by_value = (
            own.new_zeros(own.shape, dtype=torch.float32).index_add_(0, ctx.places, parts.float()).to(own.dtype)
            for own, parts in zip((key, value), by_gathered, strict=True)
        )
        return by_query, by_key, by_value, None, None, None, None


def attend_tree_varlen(pack: Pack, tree: Tree, heads: Heads) -> Tensor:
    """One flash-attention call, on CUDA in 16 bits."""
    return _FlashOverTree.apply(heads.query, heads.key, heads.value, pack, tree, heads.scale, heads.window)
