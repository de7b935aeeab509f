"""Pinned host memory: DeepSpeed pins what it offloads, and torch rounds each pinned block up to a power of two."""

import math
from collections.abc import Iterable

import torch

from dschat.utils.engine.optimizers import grouped
from dschat.utils.memory.footprint import Footprint


def shard_blocks(shapes: Iterable[torch.Size], ranks: int, size: int) -> list[int]:
    """Under ZeRO-3, the shard of each frozen tensor is a block of its own. `size` is the bytes of a weight."""
    return [math.ceil(shape.numel() / ranks) * size for shape in shapes]


def optimizer_blocks(model: Footprint, ranks: int, stage: int, size: int, summed: int, accumulates: bool) -> list[int]:
    """The bytes of each block that one rank's offloaded optimizer pins. Adam's moments are not pinned."""
    shapes = model.trainable_shapes
    shares = [math.ceil(sum(shapes[name].numel() for name in names) / ranks) for names in grouped(shapes, ranks)]
    # For each group: master weights, their gradients, and the weights in the run's type.
    blocks = [share * width for share in shares for width in (4, 4, size)]
    if stage == 3:
        return [*blocks, sum(shares) * summed]
    sums_on_host = accumulates and stage == 2
    return [*blocks, model.largest_trainable * size, *(share * size for share in shares if sums_on_host)]


def rounding(blocks: Iterable[int]) -> int:
    """What the blocks take beyond their own bytes."""
    return sum((1 << (block - 1).bit_length()) - block for block in blocks if block)
