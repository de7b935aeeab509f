"""Finds the prefixes that sequences share. A shared token needs computing only once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

Tokens = Sequence[int] | np.ndarray

# Saving a smaller share of the tokens than this would not repay gathering the keys.
LEAST_SAVING = 1 / 16


def _common_length(earlier: np.ndarray, later: np.ndarray) -> int:
    """The common prefix is never the whole of `later`, so that attention has a query in every sequence."""
    most = max(0, min(len(earlier), len(later) - 1))
    differences = np.flatnonzero(earlier[:most] != later[:most])
    return int(differences[0]) if len(differences) else most


def neighbours(sequences: Sequence[Tokens]) -> tuple[list[int], list[int]]:
    """Sorts sequences so that those with a common prefix are adjacent.

    Returns their indices in that order, and how many tokens each shares with the one before it.
    """
    arrays = [np.asarray(sequence, np.int32) for sequence in sequences]
    order = sorted(range(len(arrays)), key=lambda index: arrays[index].tobytes())
    shared = [0]
    for earlier, later in pairwise(order):
        shared.append(_common_length(arrays[earlier], arrays[later]))
    return order, shared


def distinct_tokens(sequences: Sequence[Tokens]) -> int:
    """Counts the sequences' tokens, with each shared token once."""
    _, shared = neighbours(sequences)
    return sum(map(len, sequences)) - sum(shared)


def is_worth_sharing(saved: int, tokens: int) -> bool:
    return saved > LEAST_SAVING * tokens


def computed_tokens(sequences: Sequence[Tokens]) -> int:
    """Counts the tokens that a model which takes trees computes for one pack of these sequences."""
    tokens = sum(map(len, sequences))
    distinct = distinct_tokens(sequences)
    return distinct if is_worth_sharing(tokens - distinct, tokens) else tokens


def common_prefix(first: list[int], second: list[int]) -> int:
    """How many tokens the two lists share at their start."""
    for position, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return position
    return min(len(first), len(second))
