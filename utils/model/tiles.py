"""Runs a feed-forward block on a few thousand tokens at a time, since its wide tensors are most of a layer's memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

BLOCK_NAMES = ("mlp", "feed_forward", "shared_mlp", "block_sparse_moe")


def feed_forward_blocks(layers: nn.ModuleList) -> list[nn.Module]:
    return [block for layer in layers for name, block in layer.named_children() if name in BLOCK_NAMES]


def in_tiles(block: Callable[[Tensor], Any], hidden: Tensor, tile_tokens: int) -> Any:
    """A tile keeps only its input, and runs again in backward.

    Autograd sums a weight's gradient over the tiles before ZeRO's hooks see it.
    """
    outputs = []
    for tile in hidden.split(tile_tokens, -2):
        outputs.append(checkpoint(block, tile, use_reentrant=False) if torch.is_grad_enabled() else block(tile))
    return tree_map(lambda *parts: torch.cat(parts, -2), *outputs)
