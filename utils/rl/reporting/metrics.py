"""What an update measures beside its losses: the time of each phase, and its answers. Nothing here changes a run."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from dschat.utils.engine.trainer import StepResult
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks
from dschat.utils.rl.models import Models
from dschat.utils.rl.samples import Experience, answer_lengths, in_groups, scores_of
from dschat.utils.rl.schedule import Round
from dschat.utils.rl.state import LearningState

PHASES = ("rollout_s", "score_s", "train_s")


class Stopwatch:
    """Sums the seconds of each phase of an update."""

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
    """The mean turns, calls and failed calls of an episode."""
    if not (models.tool_use and models.tool_use.turns):
        return {}
    episodes = [sample.episode for sample in samples if sample.episode]
    turns = [sum(message["role"] == "assistant" for message in episode.messages) for episode in episodes]
    return {
        "turns": float(np.mean(turns)),
        "tool_calls": float(np.mean([episode.calls for episode in episodes])),
        "tool_failures": float(np.mean([episode.failures for episode in episodes])),
    }


def flat_share(rounds: Sequence[Round], config: RLConfig) -> float | None:
    """The share of these rounds' groups whose rewards are all equal; None where no rewards are compared."""
    if config.has_critic or not config.has_reward or config.samples_per_prompt == 1:
        return None
    groups = in_groups([sample for round in rounds for sample in round.samples], config.samples_per_prompt)
    distinct_rewards = [{sample.reward for sample in group if sample.is_scored} for group in groups]
    return sum(len(rewards) < 2 for rewards in distinct_rewards) / len(groups)


def update_metrics(
    samples: Sequence[Experience], means: Mapping[str, float], step: StepResult, models: Models, state: LearningState
) -> dict[str, Any]:
    """`means` are those of the update's losses and of their metrics."""
    return {
        **answer_metrics(samples),
        "unsupervised_loss": 0.0,
        **means,
        "kl": means.get("kl") if models.reference else None,
        "critic_loss": means.get("critic_loss"),
        "reward_texts_cut": state.texts_cut,
        "learning_rate": step.learning_rate,
        "grad_norm": step.grad_norm,
    }
