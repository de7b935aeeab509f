"""Which rows each step gets, and in what order they come."""

from collections.abc import Sequence

import numpy as np

HELD_OUT_SHARE = 1 / 20
MOST_HELD_OUT = 500


def shuffled(size: int, seed: int) -> np.ndarray:
    # The legacy generator gives DeepSpeed-Chat's rows, so its checkpoints and ours can be mixed across steps.
    return np.random.RandomState(seed).permutation(size)


def split_rows(size: int, shares: Sequence[float], seed: int) -> list[np.ndarray]:
    """Splits `range(size)` into disjoint, shuffled parts, in proportion to the shares.

    The first part absorbs the rounding. If it is too small for that, the largest part does.
    """
    counts = [round(share / sum(shares) * size) for share in shares]
    surplus = sum(counts) - size
    absorber = 0 if counts[0] >= surplus else int(np.argmax(counts))
    counts[absorber] -= surplus
    return np.split(shuffled(size, seed), np.cumsum(counts)[:-1])


def is_held_out(prompts: np.ndarray) -> np.ndarray:
    """Marks the rows to hold out, given a seeded hash of each row's prompt. A prompt's rows stay on the same side."""
    wanted = min(MOST_HELD_OUT, int(HELD_OUT_SHARE * len(prompts)))
    distinct, sizes = np.unique(prompts, return_counts=True)
    is_small = sizes <= min(MOST_HELD_OUT, 2 * wanted)
    prompts_that_fit = int(np.searchsorted(np.cumsum(sizes[is_small]), wanted, side="right"))
    return np.isin(prompts, distinct[is_small][: max(1, prompts_that_fit)])


class RowOrder:
    """One endless seeded order of `size` rows, shuffled anew for each epoch and the same on every rank."""

    def __init__(self, size: int, seed: int) -> None:
        self.size = size
        self.seed = seed
        self._epoch = -1
        self._rows = np.arange(0)  # the order within that epoch

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, self.size)
        if epoch != self._epoch:
            self._epoch = epoch
            self._rows = np.random.RandomState([self.seed, epoch]).permutation(self.size)
        return int(self._rows[offset])
