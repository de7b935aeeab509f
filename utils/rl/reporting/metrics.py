"""What an update measures beside its losses: the time of each phase, and its answers. Nothing here changes a run."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import numpy as np

from dschat.utils.engine.trainer import StepResult
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks
from dschat.utils.rl.models import Models
from dschat.utils.rl.reporting.outcomes import Outcome
from dschat.utils.rl.rewards.marks import TIMED_OUT
from dschat.utils.rl.samples import Experience, answer_lengths, by_prompt, scores_of
from dschat.utils.rl.schedule import Round
from dschat.utils.rl.state import LearningState
from dschat.utils.rollout.decode_loop import DecodeCounts

JUDGE_COUNTS = ("prompt_tokens", "completion_tokens", "failures")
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
    with np.errstate(invalid="ignore", over="ignore"):
        return {
            "reward": float(scores.mean()),
            "reward_std": float(scores.std()),
            "clipped_share": sum(sample.was_clipped for sample in samples) / len(samples),
            "stopped_share": sum(sample.stopped for sample in samples) / len(samples),
            "answer_len": sum(answer_lengths(samples)) / len(samples),
        }


def scorer_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """A curve for each scorer, and for each other number that one has given. A judge's counts are summed."""
    columns: defaultdict[str, list[float]] = defaultdict(list)
    for outcome in outcomes:
        for name, value in {**outcome.scores, **outcome.details}.items():
            if isinstance(value, int | float) and math.isfinite(value) and not name.endswith(f"/{TIMED_OUT}"):
                columns[name].append(value)
    has_judge = all(f"judge/{name}" in columns for name in JUDGE_COUNTS)  # A user's function may be called judge too.
    totals = {f"judge_{name}": sum(columns.pop(f"judge/{name}")) for name in JUDGE_COUNTS} if has_judge else {}
    curves = {f"reward/{name}": sum(map(float, values)) / len(values) for name, values in columns.items()}
    return curves | totals | {"unscored_share": fmean(outcome.score is None for outcome in outcomes)}


def episode_metrics(outcomes: Sequence[Outcome]) -> dict[str, float]:
    """The mean turns, calls and failed calls of an episode, in a run that has tools."""
    if outcomes[0].turns is None:
        return {}
    return {
        "turns": fmean(outcome.turns or 0 for outcome in outcomes),
        "tool_calls": fmean(outcome.tool_calls or 0 for outcome in outcomes),
        "tool_failures": fmean(len(outcome.tool_failures or ()) for outcome in outcomes),
    }


def decode_metrics(before: DecodeCounts, after: DecodeCounts) -> dict[str, float | None]:
    """Of a rollout: the steps of the rank that took most, and the tokens that a row drew in a step."""
    counts = ranks.gather(
        (after.steps - before.steps, after.row_steps - before.row_steps, after.tokens - before.tokens)
    )
    steps, row_steps, tokens = zip(*counts, strict=True)
    return {"decode_steps": max(steps), "tokens_per_step": sum(tokens) / sum(row_steps) if any(row_steps) else None}


def flat_share(rounds: Sequence[Round], config: RLConfig) -> float | None:
    """The share of these rounds' groups whose rewards are all equal; None where no rewards are compared."""
    if config.has_critic or not config.has_reward or config.samples_per_prompt == 1:
        return None
    groups = by_prompt(sample for round in rounds for sample in round.samples)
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
