"""What an update measures beside its losses: the time of each phase, and its answers. Nothing here changes a run."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dschat.utils.job import ranks

from .models import Models
from .samples import Experience, answer_lengths, scores_of
from .schedule import LearningState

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


def answer_metrics(samples: Sequence[Experience]) -> dict[str, float]:
    scores = scores_of(samples)
    with np.errstate(invalid="ignore"):
        return {
            "reward": float(scores.mean()),
            "reward_std": float(scores.std()),
            "clipped_share": sum(sample.was_clipped for sample in samples) / len(samples),
            "stopped_share": sum(sample.stopped for sample in samples) / len(samples),
            "answer_len": sum(answer_lengths(samples)) / len(samples),
        }


def scorer_metrics(samples: Sequence[Experience]) -> dict[str, float]:
    """A curve for each scorer, and for each other number that one has given."""
    columns: defaultdict[str, list[float]] = defaultdict(list)
    for sample in samples:
        for name, value in {**sample.scores, **sample.details}.items():
            if isinstance(value, int | float):
                columns[name].append(value)
    return {f"reward/{name}": sum(values) / len(values) for name, values in columns.items()}


def episode_metrics(samples: Sequence[Experience], models: Models) -> dict[str, float]:
    """Means for each episode."""
    if not (models.tool_use and models.tool_use.turns):
        return {}
    counts = [
        (sum(one["role"] == "assistant" for one in episode.messages), episode.calls, episode.failures)
        for sample in samples
        if (episode := sample.episode)
    ]
    return dict(zip(("turns", "tool_calls", "tool_failures"), np.mean(counts, 0).tolist(), strict=True))


def update_metrics(
    samples: Sequence[Experience], means: Mapping[str, float], models: Models, state: LearningState
) -> dict[str, Any]:
    """`means` are those of the update's losses and of their metrics."""
    return {
        **answer_metrics(samples),
        "unsupervised_loss": 0.0,
        **means,
        "kl": means["kl"] if models.reference else None,
        "critic_loss": means["critic_loss"] if models.critic else None,
        "kl_ctl": state.kl_ctl,
        "reward_texts_cut": state.texts_cut,
        "learning_rate": models.actor.learning_rate,
        "grad_norm": models.actor.grad_norm,
    }
