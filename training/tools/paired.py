"""The statistics of two models' scores on the same prompts. docs/comparing.md has the method."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev
from typing import Literal, NamedTuple

import mpmath

CONFIDENCE = 0.95
# On fewer prompts, even one model's winning them all is chance more than one time in twenty.
LEAST_DIFFERING_PROMPTS = 6


class Scores(NamedTuple):
    """One look at two answers to a prompt."""

    row: int
    a: float
    b: float


class Estimate(NamedTuple):
    """A mean over prompts. One prompt alone gives it no error and no interval."""

    mean: float
    error: float | None = None
    low: float | None = None
    high: float | None = None


@cache
def t_quantile(degrees: int) -> float:
    """The number of standard errors that an interval reaches to either side, by Student's distribution."""

    def beyond(t: float) -> float:
        return mpmath.betainc(degrees / 2, 0.5, 0, degrees / (degrees + t * t), regularized=True) - (1 - CONFIDENCE)

    return float(mpmath.findroot(beyond, (1.9, 13 if degrees < 5 else 2.6), solver="bisect", tol=1e-12))


def estimate(values: Sequence[float], least: float = -math.inf, most: float = math.inf) -> Estimate:
    mean = fmean(values)
    if len(values) < 2:
        return Estimate(mean)
    error = stdev(values) / math.sqrt(len(values))
    reach = t_quantile(len(values) - 1) * error
    return Estimate(mean, error, max(least, mean - reach), min(most, mean + reach))


def _win(scores: Scores) -> float:
    if scores.a == scores.b:
        return 0.5
    return 1.0 if scores.b > scores.a else 0.0


@dataclass(frozen=True)
class Comparison:
    """B against A by one measure. The prompt is the unit, since the answers to one are not independent."""

    prompts: int
    differing_prompts: int
    a: float
    b: float
    difference: Estimate  # B less A
    win_rate: Estimate  # B's, with a tie as half a win

    @staticmethod
    def of(all_scores: Iterable[Scores]) -> "Comparison":
        by_prompt = defaultdict(list)
        for scores in all_scores:
            by_prompt[scores.row].append(scores)
        means_a = [fmean(scores.a for scores in looks) for looks in by_prompt.values()]
        means_b = [fmean(scores.b for scores in looks) for looks in by_prompt.values()]
        differences = [b - a for a, b in zip(means_a, means_b, strict=True)]
        return Comparison(
            prompts=len(by_prompt),
            differing_prompts=sum(difference != 0 for difference in differences),
            a=fmean(means_a),
            b=fmean(means_b),
            difference=estimate(differences),
            win_rate=estimate([fmean(map(_win, looks)) for looks in by_prompt.values()], least=0, most=1),
        )

    @property
    def winner(self) -> Literal["A", "B", "tie"]:
        _, _, low, high = self.difference
        if low is None or high is None or low <= 0 <= high or self.differing_prompts < LEAST_DIFFERING_PROMPTS:
            return "tie"
        return "B" if low > 0 else "A"

    @property
    def verdict(self) -> str:
        mean, error, _, _ = self.difference
        if self.winner != "tie":
            by = f"by {abs(mean) / error:.1f} standard errors" if error else "by the same amount on every prompt"
            return f"{self.winner} is better, {by}."
        if not self.differing_prompts:
            return "It is a tie: the two score the same on every prompt."
        if self.differing_prompts < LEAST_DIFFERING_PROMPTS:
            return f"It is a tie: they differ on {self.differing_prompts} prompt(s), which is within noise."
        return "It is a tie: the difference is within noise."

    @property
    def figures(self) -> dict[str, str]:
        """By heading."""
        return {
            "A": f"{self.a:.4g}",
            "B": f"{self.b:.4g}",
            "B - A": _with_interval(self.difference, "+.3g"),
            "B wins": _with_interval(self.win_rate, ".1%"),
            "Prompts": f"{self.prompts:,}",
        }


def _with_interval(found: Estimate, style: str) -> str:
    interval = "" if found.low is None else f" ({found.low:{style}} to {found.high:{style}})"
    return f"{found.mean:{style}}{interval}"
