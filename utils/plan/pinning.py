"""Pinned host memory: DeepSpeed pins what it offloads, and torch rounds each pinned block up to a power of two."""

import math
from collections.abc import Iterable

import torch

from dschat.utils.engine.optimizers import grouped
from dschat.utils.plan.footprint import Footprint


def shard_blocks(shapes: Iterable[torch.Size], ranks: int, itemsize: int) -> list[int]:
    """Returns the bytes of each frozen tensor's shard, which ZeRO-3 pins as a separate block."""
    return [math.ceil(shape.numel() / ranks) * itemsize for shape in shapes]


def optimizer_blocks(
    model: Footprint, *, ranks: int, stage: int, itemsize: int, sum_itemsize: int, accumulates: bool
) -> list[int]:
    """Returns the bytes of each block that a rank's offloaded optimizer pins. Adam's moments are not pinned."""
    shapes = model.trainable_shapes
    shards = []
    blocks = []
    for names in grouped(shapes, ranks):
        shard = math.ceil(sum(shapes[name].numel() for name in names) / ranks)
        shards.append(shard)
        # Each group has master weights, their gradients, and the weights in the run's type.
        blocks += [shard * 4, shard * 4, shard * itemsize]
    if stage == 3:
        return [*blocks, sum(shards) * sum_itemsize]
    blocks.append(model.largest_trainable * itemsize)
    if accumulates and stage == 2:  # The gradients are then summed on the host.
        blocks += [shard * itemsize for shard in shards]
    return blocks


def rounding(blocks: Iterable[int]) -> int:
    """Returns the bytes that rounding each block up to a power of two adds."""
    return sum((1 << (block - 1).bit_length()) - block for block in blocks if block)
