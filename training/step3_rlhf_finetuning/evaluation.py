"""Reward, pass@k and KL on prompts that the run does not train on."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from dschat.utils import log
from dschat.utils.data.rows import Rows
from dschat.utils.data.tokenizing import Encoded

from .advantages import with_old_policy
from .flags import RLHFConfig
from .logs import answer_row
from .metrics import scorer_metrics
from .models import Models
from .rollouts import roll_out_groups
from .samples import Experience, by_prompt, members, scores_of
from .scorers import Scorer, score

FIRST_INDEX = 2**40  # draws of their own, and the same at every evaluation


def numbered(prompts: Rows, most: int, first: int = 0) -> list[tuple[int, Encoded]]:
    return [(FIRST_INDEX + row, prompts[row]) for row in range(first, min(len(prompts), most))]


def sample_prompts(
    models: Models, scorers: Sequence[Scorer], prompts: Sequence[tuple[int, Encoded]], config: RLHFConfig
) -> list[Experience]:
    samples = members(score(roll_out_groups(models, prompts, config.eval_samples), scorers, models, config))
    return with_old_policy(models, samples, [bool(models.reference or models.teacher)] * len(samples))  # for the KLs


def sample_held_out(models: Models, scorers: Sequence[Scorer], prompts: Rows, config: RLHFConfig) -> list[Experience]:
    return sample_prompts(models, scorers, numbered(prompts, config.eval_prompts), config)


def pass_at(k: int, answers: int, passes: int) -> float:
    """The chance that k of these answers, drawn without replacement, hold one that passes. This has no bias."""
    return 1 - math.comb(answers - passes, k) / math.comb(answers, k)


def _estimate(name: str, by_prompt: Iterable[float]) -> dict[str, float | None]:
    """The error is over prompts, since the answers to one prompt are not independent."""
    values = np.array(list(by_prompt) or [math.nan])
    with np.errstate(invalid="ignore"):
        error = float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None
        return {name: float(values.mean()), f"{name}_se": error}


def measures(samples: Sequence[Experience]) -> dict[str, float | None]:
    """A prompt for which no answer has a score is left out."""
    groups = [group.samples for group in by_prompt(samples)]
    size, scored = len(groups[0]), [scores_of(group) for group in groups if any(s.is_scored for s in group)]
    found = _estimate("reward", (scores.mean() for scores in scored))
    for k in sorted({size, *(2**power for power in range(size.bit_length()))}) if samples[0].scores else ():
        found |= _estimate(f"pass_at_{k}", (pass_at(k, size, int((scores > 0).sum())) for scores in scored))
    found["kl"] = None if samples[0].ref_logprobs is None else fmean(sample.kl for sample in samples)
    if samples[0].teacher_logprobs is not None:
        found |= _estimate("teacher_kl", (fmean(sample.teacher_kl for sample in group) for group in groups))
    return found | scorer_metrics(samples) | {"answer_len": fmean(len(sample.chosen) for sample in samples)}


def in_words(found: dict[str, float | None]) -> str:
    names = {name: name.replace("_at_", "@") for name in found if name.startswith("pass") and not name.endswith("_se")}
    parts = [
        f"{label} {value:.4f}" + (f" +- {error:.4f}" if (error := found.get(f"{name}_se")) is not None else "")
        for name, label in {"reward": "reward", **names, "kl": "KL", "teacher_kl": "KL to the teacher"}.items()
        if (value := found.get(name)) is not None
    ]
    return ", ".join(parts)


def answer_rows(samples: Sequence[Experience]) -> list[dict[str, Any]]:
    return [{"row": sample.index - FIRST_INDEX} | answer_row(sample) for sample in samples]


def held_out_metrics(samples: Sequence[Experience], updates_done: int, prefix: str = "eval") -> dict[str, float | None]:
    found = measures(samples)
    kl = "" if found["kl"] is None else f", KL {found['kl']:.3f}"
    log.say(f"Held-out prompts after {updates_done} updates: reward {found['reward']:.4f}{kl}")
    log.say(f"  With standard errors: {in_words(found | {'kl': None})}")
    return {f"{prefix}_{name}": value for name, value in found.items()}
