"""Attention over a prefix tree: each sequence's own queries meet the keys of all its tokens, borrowed ones included.

The queries are the last of their sequence, so the causal mask is aligned at the bottom right. Backward gathers the keys
and values again, since they can be several times as many as the tokens.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dschat.utils.model.attention import FlashAttention, Heads, attend_rows
from dschat.utils.packing import Pack, Tree


def attend_tree_each(pack: Pack, tree: Tree, heads: Heads) -> Tensor:
    """Plain torch, sequence by sequence."""
    nothing = torch.empty(0)  # or the closure would keep the tensors of a layer that is to be recomputed
    settings = replace(heads, query=nothing, key=nothing, value=nothing)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # One gather and one split: for each slice, backward would fill a tensor as large as the pack.
        keys, values = (tensor.index_select(0, tree.places)[None].split(pack.lengths, 1) for tensor in (key, value))
        ends = zip(query[None].split(tree.lengths, 1), keys, values, strict=True)
        return torch.cat([attend_rows(*end, settings) for end in ends])

    return checkpoint(attend, heads.query, heads.key, heads.value, use_reentrant=False, preserve_rng_state=False)


def attend_tree_varlen(pack: Pack, tree: Tree, heads: Heads) -> Tensor:
    """One flash-attention call, on CUDA in 16 bits."""
    layout = tree.bounds, pack.bounds, max(tree.lengths), max(pack.lengths)
    return FlashAttention.apply(heads.query, heads.key, heads.value, heads.sinks, tree.places, layout, heads)
