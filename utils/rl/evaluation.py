"""Reward, pass@k and KL on prompts that a run does not train on."""

import math
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from dschat.utils.data.rows import Rows
from dschat.utils.rl.models import Models
from dschat.utils.rl.reporting.logs import answer_row
from dschat.utils.rl.reporting.metrics import scorer_metrics
from dschat.utils.rl.rollouts import roll_out
from dschat.utils.rl.samples import Experience, Sample, answer_lengths, by_prompt, scores_of

FIRST_INDEX = 2**40  # so that held-out prompts have draws of their own, which are the same at every evaluation

ScoreSamples = Callable[[Sequence[Sample]], list[Experience]]  # a recipe's way from samples to rewards


def answer_held_out(
    models: Models, score: ScoreSamples, prompts: Rows, rows: range, group_size: int
) -> list[Experience]:
    """Scored answers to these `rows` of the prompts."""
    numbered = [(FIRST_INDEX + row, prompts[row]) for row in rows]
    samples = score(roll_out(models, numbered, group_size))
    has_kl = models.reference or models.teacher
    return models.with_old_policy(samples, samples if has_kl else ())


def pass_at(k: int, answers: int, passes: int) -> float:
    """The chance that k of these answers, drawn without replacement, hold one that passes. This has no bias."""
    return 1 - math.comb(answers - passes, k) / math.comb(answers, k)


def _estimate(name: str, by_prompt: Iterable[float]) -> dict[str, float | None]:
    """A mean with its standard error. That is over prompts, since the answers to one prompt are not independent."""
    values = np.array(list(by_prompt) or [math.nan])
    with np.errstate(invalid="ignore"):
        error = float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None
        return {name: float(values.mean()), f"{name}_se": error}


def measures(samples: Sequence[Experience]) -> dict[str, float | None]:
    """An evaluation's figures. A prompt for which no answer has a score is left out."""
    groups = by_prompt(samples)
    size = len(groups[0])
    first = samples[0]
    group_scores = [scores_of(group) for group in groups if any(sample.is_scored for sample in group)]
    found = _estimate("reward", (scores.mean() for scores in group_scores))
    if first.scores:
        passes = [int((scores > 0).sum()) for scores in group_scores]
        powers_of_two = [2**power for power in range(size.bit_length())]
        for k in sorted({size, *powers_of_two}):
            found |= _estimate(f"pass_at_{k}", (pass_at(k, size, count) for count in passes))
    found["kl"] = None if first.ref_logprobs is None else fmean(sample.kl for sample in samples)
    if first.teacher_logprobs is not None:
        found |= _estimate("teacher_kl", (fmean(sample.teacher_kl for sample in group) for group in groups))
    return found | scorer_metrics(samples) | {"answer_len": fmean(answer_lengths(samples))}


def in_words(found: dict[str, float | None]) -> str:
    labels = {"reward": "reward"}
    for name in found:
        if name.startswith("pass") and not name.endswith("_se"):
            labels[name] = name.replace("_at_", "@")
    labels |= {"kl": "KL", "teacher_kl": "KL to the teacher"}
    parts = []
    for name, label in labels.items():
        value = found.get(name)
        error = found.get(f"{name}_se")
        if value is not None:
            parts.append(f"{label} {value:.4f}" if error is None else f"{label} {value:.4f} +- {error:.4f}")
    return ", ".join(parts)


def answer_rows(samples: Sequence[Experience]) -> list[dict[str, Any]]:
    return [{"row": sample.index - FIRST_INDEX} | answer_row(sample) for sample in samples]
