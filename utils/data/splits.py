"""Which rows each step gets, and in what order they come."""

from collections.abc import Sequence

import numpy as np


def shuffled(size: int, seed: int) -> np.ndarray:
    # The legacy generator gives DeepSpeed-Chat's rows, so its checkpoints and ours can be mixed across steps.
    return np.random.RandomState(seed).permutation(size)


def split_rows(size: int, shares: Sequence[float], seed: int) -> list[np.ndarray]:
    """Disjoint parts that cover `range(size)`. The first absorbs the rounding; if it cannot, the largest does."""
    counts = [round(share / sum(shares) * size) for share in shares]
    surplus = sum(counts) - size
    counts[0 if counts[0] >= surplus else int(np.argmax(counts))] -= surplus
    return np.split(shuffled(size, seed), np.cumsum(counts)[:-1])


class RowOrder:
    """One endless seeded order of `size` rows, shuffled anew for each epoch and the same on every rank."""

    def __init__(self, size: int, seed: int) -> None:
        self.size, self.seed = size, seed
        self._epoch, self._rows = -1, np.arange(0)

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self.size)
        if epoch != self._epoch:
            self._epoch, self._rows = epoch, np.random.RandomState([self.seed, epoch]).permutation(self.size)
        return int(self._rows[offset])
