"""What an update measures beside its losses: the time of each phase, and its answers."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from dschat.utils.job import ranks

from .experience import Sample, answer_lengths

PHASES = ("rollout_s", "score_s", "train_s")


class Stopwatch:
    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += ranks.seconds_since(started)

    def take(self, sequences: int) -> dict[str, float]:
        """The metrics of the time since the last call."""
        seconds = {phase: self.seconds.pop(phase, 0.0) for phase in PHASES}
        return seconds | {"samples_per_s": sequences / sum(seconds.values())}


def answer_metrics(samples: Sequence[Sample]) -> dict[str, float]:
    scores = np.array([sample.score for sample in samples])
    with np.errstate(invalid="ignore"):
        return {
            "reward": float(scores.mean()),
            "reward_std": float(scores.std()),
            "clipped_share": sum(sample.was_clipped for sample in samples) / len(samples),
            "stopped_share": sum(sample.stopped for sample in samples) / len(samples),
            "answer_len": sum(answer_lengths(samples)) / len(samples),
        }
