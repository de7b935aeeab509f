"""Dealing items to ranks and micro-batches so that those with a common start stay together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dschat.utils.packing import deal
from dschat.utils.prefixes import LEAST_SAVING, Tokens, computed_tokens, distinct_tokens, is_worth_sharing, neighbours

Texts = Sequence[Tokens]  # of one item, which is never split: a row, a pair, or a group
Dealt = list[list[list[int]]]  # indices, by rank and micro-batch

EVEN_ENOUGH = 1.1  # the busiest rank's tokens, over an equal share


def flattened(items: Sequence[Texts]) -> list[Tokens]:
    return [text for texts in items for text in texts]


def fits(texts: Texts, budget: int, keys_per_token: int) -> bool:
    """In one pack. Attention gathers the keys of every whole sequence, so those have a limit too."""
    return computed_tokens(texts) <= budget and sum(map(len, texts)) <= keys_per_token * budget


@dataclass
class _Branch:
    items: list[int]
    distinct: int  # tokens, without the root
    keys: float  # all its tokens, scaled so that their limit is the same number as that of the distinct ones

    @property
    def weight(self) -> int:
        return max(self.distinct, math.ceil(self.keys))


class _Dealer:
    def __init__(self, items: Sequence[Texts], budget: int, keys_per_token: int) -> None:
        self.items = items
        order, self.shared = neighbours([texts[0] for texts in items])
        self.root = min(self.shared[1:], default=0)  # the start that all have, which every micro-batch computes once
        self.room = max(1, budget - self.root)
        per_key = self.room / (keys_per_token * budget)
        self.leaves = [
            _Branch([index], distinct_tokens(items[index]) - self.root, per_key * sum(map(len, items[index])))
            for index in order
        ]

    def branches(self, limit: int) -> list[_Branch]:
        """Joins neighbours, first those that share most, while they weigh no more than `limit`."""
        by_start, other_end = dict(enumerate(self.leaves)), list(range(len(self.leaves)))
        for at in sorted(range(1, len(self.leaves)), key=lambda at: -self.shared[at]):
            first, last, saved = other_end[at - 1], other_end[at], self.shared[at] - self.root
            left, right = by_start[first], by_start[at]
            both = _Branch(left.items + right.items, left.distinct + right.distinct - saved, left.keys + right.keys)
            if is_worth_sharing(saved, self.leaves[at].distinct) and both.weight <= limit:
                by_start[first], other_end[first], other_end[last] = both, last, first
                del by_start[at]
        return list(by_start.values())

    def tokens(self, batch: list[int]) -> int:
        return computed_tokens(flattened([self.items[index] for index in batch])) if batch else 0

    def deal(self, ranks: int) -> Dealt:
        """Branches stay whole, unless cutting them smaller spares the busiest rank some work."""
        limit = self.room
        tried: list[tuple[int, Dealt]] = []
        while True:
            branches = self.branches(limit)
            weights = [branch.weight for branch in branches]
            dealt = [
                [sorted(index for at in batch for index in branches[at].items) for batch in own]
                for own in deal(weights, self.room, ranks)
            ]
            loads = [sum(map(self.tokens, own)) for own in dealt]
            tried.append((max(loads), dealt))
            largest = max((branch.weight for branch in branches if len(branch.items) > 1), default=0)
            if not largest or max(loads) <= EVEN_ENOUGH * sum(loads) / ranks:
                return min(tried, key=lambda pair: pair[0])[1]
            limit = largest * 3 // 4


def deal_trees(items: Sequence[Texts], budget: int, ranks: int, keys_per_token: int) -> Dealt:
    """As `deal`, by the tokens that are computed. Only a micro-batch of one item may fail `fits`."""
    lengths = [sum(map(len, texts)) for texts in items]
    if computed_tokens(flattened(items)) == sum(lengths):
        return deal(lengths, budget, ranks)
    dealer = _Dealer(items, budget, keys_per_token)
    dealt = dealer.deal(ranks)
    if all(len(batch) == 1 or dealer.tokens(batch) <= budget for own in dealt for batch in own):
        return dealt
    # A pack that shares too little stays flat, so leave room for that.
    return _Dealer(items, max(1, int(budget * (1 - LEAST_SAVING))), keys_per_token).deal(ranks)
