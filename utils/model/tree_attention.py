"""Attention over a prefix tree, in which sequences share the tokens of a common prefix.

A sequence has queries only for its unshared suffix, and they meet the keys of all its tokens. The
queries are the last of their sequence, so the causal mask is aligned at the bottom right. Backward
gathers the keys and values again, since they can be several times as many as the tokens.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dschat.utils.model.attention import FlashAttention, Heads, attend_rows, sum_by_place
from dschat.utils.packing import Pack, Tree


class _Gather(torch.autograd.Function):
    """`index_select` of rows, with a gradient that is summed in fp32."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, places: Tensor) -> Tensor:
        ctx.places = places
        ctx.count = len(tensor)
        return tensor.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return sum_by_place(gradients[0], ctx.places, ctx.count), None


def attend_tree_each(pack: Pack, tree: Tree, heads: Heads) -> Tensor:
    """Attends in plain torch, sequence by sequence."""
    # The closure must not keep the tensors of a layer that is to be recomputed.
    nothing = torch.empty(0)
    settings = replace(heads, query=nothing, key=nothing, value=nothing)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Gather and split once: for each slice, backward would fill a tensor as large as the pack.
        keys = _Gather.apply(key, tree.places)[None].split(pack.lengths, 1)
        values = _Gather.apply(value, tree.places)[None].split(pack.lengths, 1)
        queries = query[None].split(tree.lengths, 1)
        sequences = zip(queries, keys, values, strict=True)
        return torch.cat([attend_rows(*sequence, settings) for sequence in sequences])

    return checkpoint(attend, heads.query, heads.key, heads.value, use_reentrant=False, preserve_rng_state=False)


def attend_tree_varlen(pack: Pack, tree: Tree, heads: Heads) -> Tensor:
    """Attends over the whole tree in one flash-attention call, which needs CUDA and 16 bits."""
    layout = (tree.bounds, pack.bounds, max(tree.lengths), max(pack.lengths))
    return FlashAttention.apply(heads.query, heads.key, heads.value, heads.sinks, tree.places, layout, heads)
