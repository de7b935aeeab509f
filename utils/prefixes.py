"""Which tokens sequences have in common, from their starts. Such a token needs computing only once."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

Tokens = Sequence[int] | np.ndarray

LEAST_SAVING = 1 / 16  # of the tokens; a smaller one would not repay gathering the keys


def _common_length(earlier: np.ndarray, later: np.ndarray) -> int:
    """Never the whole of `later`, so that attention has a query in every sequence."""
    most = max(0, min(len(earlier), len(later) - 1))
    differences = np.flatnonzero(earlier[:most] != later[:most])
    return int(differences[0]) if len(differences) else most


def neighbours(sequences: Sequence[Tokens]) -> tuple[list[int], list[int]]:
    """An order in which like starts are adjacent, and in it, how many tokens each shares with the one before."""
    arrays = [np.asarray(sequence, np.int32) for sequence in sequences]
    order = sorted(range(len(arrays)), key=lambda index: arrays[index].tobytes())
    return order, [0, *(_common_length(arrays[earlier], arrays[later]) for earlier, later in pairwise(order))]


def distinct_tokens(sequences: Sequence[Tokens]) -> int:
    return sum(map(len, sequences)) - sum(neighbours(sequences)[1])


def is_worth_sharing(saved: int, tokens: int) -> bool:
    return saved > LEAST_SAVING * tokens


def computed_tokens(sequences: Sequence[Tokens]) -> int:
    """In one pack of them, for a model that takes trees."""
    tokens, distinct = sum(map(len, sequences)), distinct_tokens(sequences)
    return distinct if is_worth_sharing(tokens - distinct, tokens) else tokens
