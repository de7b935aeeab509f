"""The states of a long chain or tree of blocks, in twice the logarithm of its depth in steps (Brent and Kung 1982).

A block takes its parent's state S to `transition @ S + update`. Going up, the blocks at every second depth take in
their parents, then those at every fourth take in the pair before, and so on. Going down, the others catch up.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dschat.utils.packing import on_device


class Step(NamedTuple):
    """Adds to each of some blocks the state of an ancestor, moved on by the transition over the blocks between."""

    level: int  # the ancestors are 2**level blocks back
    blocks: slice
    ancestors: Tensor


class Doubling(NamedTuple):
    """The steps for blocks that are in the order of `order_for`."""

    up: list[Step]
    down: list[Step]
    level_starts: list[int]  # the blocks from here on have a transition over 2**level blocks
    parents: Tensor  # of the blocks after the roots, which come first


def _levels(depths: np.ndarray) -> np.ndarray:
    """How often 2 divides each depth. A root has the depth 1."""
    return np.log2(depths & -depths).astype(int)


def order_for(depths: np.ndarray) -> np.ndarray:
    """An order in which the blocks of every step lie side by side."""
    return np.lexsort((depths, _levels(depths)))


def plan_doubling(depths: np.ndarray, parents: np.ndarray, device: torch.device) -> Doubling:
    """A root's parent may be any block."""
    levels = _levels(depths)
    starts = np.searchsorted(levels, np.arange(levels[-1] + 2)).tolist()
    up: list[Step] = []
    down: list[Step] = []
    ancestors = parents
    for level in range(levels[-1] + 1):
        higher = slice(starts[level + 1], len(depths))
        unfinished = slice(starts[level] + int((depths == 2**level).sum()), starts[level + 1])
        for steps, blocks in ((up, higher), (down, unfinished)):
            if blocks.start < blocks.stop:
                steps.append(Step(level, blocks, on_device(ancestors[blocks], device)))
        ancestors = ancestors[ancestors]
    return Doubling(up, down[::-1], starts, on_device(parents[depths > 1], device))


def _transitions_of(step: Step, plan: Doubling, by_level: list[Tensor]) -> Tensor:
    first = plan.level_starts[step.level]
    return by_level[step.level][step.blocks.start - first : step.blocks.stop - first]


class EndStates(torch.autograd.Function):
    """Each block's state at its end, from [blocks, ..., dim, dim] transitions and [blocks, ..., dim, width] updates."""

    @staticmethod
    def forward(ctx: Any, transitions: Tensor, updates: Tensor, plan: Doubling) -> Tensor:
        by_level = [transitions]
        for step in plan.up:
            earlier = by_level[-1].index_select(0, step.ancestors - plan.level_starts[step.level])
            by_level.append(_transitions_of(step, plan, by_level) @ earlier)
        states = updates.clone(memory_format=torch.contiguous_format)
        for step in plan.up + plan.down:
            moves = _transitions_of(step, plan, by_level).flatten(0, -3)
            ancestors = states.index_select(0, step.ancestors).flatten(0, -3)
            states[step.blocks].flatten(0, -3).baddbmm_(moves, ancestors)
        ctx.plan = plan
        ctx.save_for_backward(states, *by_level)
        return states

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        """The states are linear in the updates, so the same steps run backwards, transposed."""
        plan: Doubling = ctx.plan
        states, *by_level = ctx.saved_tensors
        by_update = gradients[0].clone(memory_format=torch.contiguous_format)
        for step in reversed(plan.up + plan.down):
            by_update.index_add_(0, step.ancestors, _transitions_of(step, plan, by_level).mT @ by_update[step.blocks])
        roots = len(states) - len(plan.parents)
        by_transition = torch.zeros_like(by_level[0], memory_format=torch.contiguous_format)
        torch.matmul(by_update[roots:], states.index_select(0, plan.parents).mT, out=by_transition[roots:])
        return by_transition, by_update, None
