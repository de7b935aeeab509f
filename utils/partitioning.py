"""Partitions items over ranks and micro-batches, so that items with a common prefix stay together."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

from dschat.utils.prefixes import LEAST_SAVING, Tokens, computed_tokens, distinct_tokens, is_worth_sharing, neighbours

# An item is a row, a pair or a group. Its texts are never split between micro-batches.
Texts = Sequence[Tokens]
Partition = list[list[list[int]]]  # indices, by rank and micro-batch

EVEN_ENOUGH = 1.1  # The busiest rank may have this many times an equal share of the tokens.


def balanced(lengths: Sequence[int], bins: int) -> list[list[int]]:
    """Partitions indices into bins of nearly equal token counts, heaviest bin first."""
    heap: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(bins)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, number, members = heap[0]
        members.append(index)
        heapq.heapreplace(heap, (load + lengths[index], number, members))
    return [sorted(members) for _, _, members in sorted(heap, key=lambda entry: (-entry[0], entry[1]))]


def partition(lengths: Sequence[int], budget: int, ranks: int = 1) -> Partition:
    """Returns indices by rank and micro-batch. All ranks get as many micro-batches, of which some may be empty.

    Only a micro-batch of one sequence may exceed `budget` tokens.
    """

    def is_within_budget(members: list[int]) -> bool:
        return len(members) == 1 or sum(lengths[index] for index in members) <= budget

    tokens = sum(min(length, budget) for length in lengths)
    batches_per_rank = max(1, math.ceil(tokens / (budget * ranks)))
    while True:
        bins = balanced(lengths, batches_per_rank * ranks)
        if all(is_within_budget(members) for members in bins):
            return [bins[rank::ranks] for rank in range(ranks)]
        batches_per_rank += 1 + batches_per_rank // 16


def _total_length(texts: Texts) -> int:
    return sum(len(text) for text in texts)


def flattened(items: Sequence[Texts]) -> list[Tokens]:
    return [text for texts in items for text in texts]


def fits(texts: Texts, budget: int, keys_per_token: int) -> bool:
    """Whether the texts fit in one pack. Attention gathers every whole sequence's keys, so those have a limit too."""
    return computed_tokens(texts) <= budget and _total_length(texts) <= keys_per_token * budget


@dataclass
class _Branch:
    """Items with a common prefix, which go into the same micro-batch."""

    items: list[int]
    distinct: int  # the distinct tokens, without the root
    keys: float  # all its tokens, scaled so that their limit is the same number as that of the distinct ones

    @property
    def weight(self) -> int:
        return max(self.distinct, math.ceil(self.keys))


class _Partitioner:
    """Joins items that share a prefix into branches, and balances the branches over ranks and micro-batches."""

    def __init__(self, items: Sequence[Texts], budget: int, keys_per_token: int) -> None:
        self.items = items
        order, self.shared = neighbours([texts[0] for texts in items])
        # The root is the prefix that all items have. Every micro-batch computes it once.
        self.root = min(self.shared[1:], default=0)
        self.room = max(1, budget - self.root)
        weight_per_key = self.room / (keys_per_token * budget)
        self.leaves = [
            _Branch(
                items=[index],
                distinct=distinct_tokens(items[index]) - self.root,
                keys=weight_per_key * _total_length(items[index]),
            )
            for index in order
        ]

    def branches(self, limit: int) -> list[_Branch]:
        """Joins neighbours, first those that share most, while they weigh no more than `limit`."""
        # A branch is a run of leaves. For a leaf at either end of a run, `other_end` has the opposite end.
        by_first_leaf = dict(enumerate(self.leaves))
        other_end = list(range(len(self.leaves)))
        seams = sorted(range(1, len(self.leaves)), key=lambda seam: -self.shared[seam])
        for seam in seams:
            first = other_end[seam - 1]
            last = other_end[seam]
            left = by_first_leaf[first]
            right = by_first_leaf[seam]
            saved = self.shared[seam] - self.root
            joined = _Branch(
                items=left.items + right.items,
                distinct=left.distinct + right.distinct - saved,
                keys=left.keys + right.keys,
            )
            if is_worth_sharing(saved, self.leaves[seam].distinct) and joined.weight <= limit:
                by_first_leaf[first] = joined
                del by_first_leaf[seam]
                other_end[first] = last
                other_end[last] = first
        return list(by_first_leaf.values())

    def tokens(self, batch: list[int]) -> int:
        """Returns the tokens that a micro-batch of these items computes."""
        if not batch:
            return 0
        return computed_tokens(flattened([self.items[index] for index in batch]))

    def _partition_branches(self, branches: list[_Branch], ranks: int) -> Partition:
        def items_of(batch: list[int]) -> list[int]:
            return sorted(item for index in batch for item in branches[index].items)

        by_rank = []
        for batches in partition([branch.weight for branch in branches], self.room, ranks):
            by_rank.append([items_of(batch) for batch in batches])
        return by_rank

    def partition(self, ranks: int) -> Partition:
        """Branches stay whole, unless cutting them smaller spares the busiest rank some work."""
        limit = self.room
        best: Partition = []
        best_load = math.inf
        while True:
            branches = self.branches(limit)
            by_rank = self._partition_branches(branches, ranks)
            loads = [sum(map(self.tokens, batches)) for batches in by_rank]
            if max(loads) < best_load:
                best = by_rank
                best_load = max(loads)
            largest = max((branch.weight for branch in branches if len(branch.items) > 1), default=0)
            if not largest or max(loads) <= EVEN_ENOUGH * sum(loads) / ranks:
                return best
            limit = largest * 3 // 4


def partition_trees(items: Sequence[Texts], budget: int, ranks: int, keys_per_token: int) -> Partition:
    """Partitions as `partition` does, but by computed tokens. Only a micro-batch of one item may fail `fits`."""
    lengths = [_total_length(texts) for texts in items]
    if computed_tokens(flattened(items)) == sum(lengths):
        return partition(lengths, budget, ranks)
    partitioner = _Partitioner(items, budget, keys_per_token)
    by_rank = partitioner.partition(ranks)
    micro_batches = [batch for batches in by_rank for batch in batches]
    if all(len(batch) == 1 or partitioner.tokens(batch) <= budget for batch in micro_batches):
        return by_rank
    # A pack that shares too little stays flat, so leave room for that.
    smaller_budget = max(1, int(budget * (1 - LEAST_SAVING)))
    return _Partitioner(items, smaller_budget, keys_per_token).partition(ranks)
