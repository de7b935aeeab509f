"""Whether drafts pay. That is decided by counts, never by a clock, so a run can be repeated bit for bit.

A step's *width* is the tokens that each row feeds: its last one, and a draft of the next.
"""

from dschat.utils.model.cost import ModelCost
from dschat.utils.model.rates import Rates

WIDTHS = (1, 2, 4)
MOST_STEP_TOKENS = {"cuda": 512, "cpu": 32}  # past these a step is bound by its products, so no draft is tried
LEAST_GAIN = 1.05  # that is worth a change of width, which may cost a new graph
REMEMBERED_GUESSES = 2048
PRIOR_MISSES = 16


def most_step_tokens(slots: int, draft_tokens: int | None, device_type: str) -> int:
    """The most tokens that one step feeds. With `draft_tokens` None, the counts decide."""
    if draft_tokens is not None:
        return slots * (1 + draft_tokens)
    return max(slots, min(slots * WIDTHS[-1], MOST_STEP_TOKENS[device_type]))


class DraftPolicy:
    """Chooses the width at which a token costs least, from the share of recent guesses that were right.

    The drafter guesses at every width, so that share is known while drafts are off, too.
    """

    def __init__(self, cost: ModelCost, rates: Rates, draft_tokens: int | None = None) -> None:
        self.cost = cost
        self.rates = rates
        self.draft_tokens = draft_tokens  # if given, every step drafts so many
        self._width = 1
        self._guesses = 0.0
        self._hits = 0.0

    def count(self, guesses: int, hits: int) -> None:
        kept = 0.5 ** (guesses / REMEMBERED_GUESSES)
        self._guesses = kept * self._guesses + guesses
        self._hits = kept * self._hits + hits

    def tokens_per_step(self, width: int) -> float:
        """A drafted token is kept only if all before it are."""
        hit_rate = self._hits / (self._guesses + PRIOR_MISSES)
        return sum(hit_rate**ahead for ahead in range(width))

    def width(self, rows: int, mean_length: float) -> int:
        if self.draft_tokens is not None:
            return 1 + self.draft_tokens
        most_tokens = most_step_tokens(rows, None, "cuda" if self.rates.is_card else "cpu")
        speeds = {}
        for width in WIDTHS:
            if rows * width <= most_tokens:
                seconds = self.rates.seconds(self.cost.decode_step(rows, mean_length, width))
                speeds[width] = self.tokens_per_step(width) / seconds
        fastest = max(speeds, key=lambda width: speeds[width])
        loses = speeds.get(self._width, 0) < speeds[1]
        if loses or speeds[fastest] > LEAST_GAIN * speeds[self._width]:
            self._width = fastest
        return self._width
