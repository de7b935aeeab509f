"""An evaluation's figures: reward, pass@k and KL, each with its standard error and the prompts that it is over."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean

import numpy as np

from dschat.utils.rl.reporting.metrics import episode_metrics, scorer_metrics
from dschat.utils.rl.reporting.outcomes import Outcome

Figures = dict[str, float | None]
FULL_MARKS = 1.0


def pass_at(k: int, answers: int, passes: int) -> float:
    """The chance that k of these answers, drawn without replacement, hold one that passes. This has no bias."""
    return 1 - math.comb(answers - passes, k) / math.comb(answers, k)


def _estimate(name: str, by_prompt: Iterable[float]) -> Figures:
    """A mean with its standard error. That is over prompts, since the answers to one prompt are not independent."""
    values = np.array(list(by_prompt) or [math.nan])
    with np.errstate(invalid="ignore", over="ignore"):
        error = float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else None
        return {name: float(values.mean()), f"{name}_se": error}


def _by_prompt(outcomes: Sequence[Outcome], values: Iterable[float | None]) -> dict[int, list[float]]:
    """Groups a value of each answer. A prompt for which no answer has one is left out."""
    groups = defaultdict(list)
    for outcome, value in zip(outcomes, values, strict=True):
        if value is not None:
            groups[outcome.row].append(value)
    return groups


def means_by_prompt(outcomes: Sequence[Outcome], name: str) -> dict[int, float]:
    """The mean `score` or `teacher_kl` of each prompt that has one."""
    groups = _by_prompt(outcomes, (getattr(outcome, name) for outcome in outcomes))
    return {row: float(np.mean(values)) for row, values in groups.items()}


def _pass_score(scores: Iterable[float | None], is_alone: bool) -> float:
    """A pass takes full marks. Only a bonus beside other rewards, given whole or not at all, may be smaller."""
    positive = {score for score in scores if score is not None and score > 0}
    is_bonus = len(positive) == 1 and not is_alone
    return min(FULL_MARKS, *positive) if is_bonus else FULL_MARKS


def _passes(groups: Mapping[int, list[float]], size: int, pass_score: float, suffix: str) -> Figures:
    passes = [sum(score >= pass_score for score in scores) for scores in groups.values()]
    found: Figures = {f"scored_prompts{suffix}": len(groups), f"pass_score{suffix}": pass_score}
    powers_of_two = [2**power for power in range(size.bit_length())]
    for k in sorted({size, *powers_of_two}):
        found |= _estimate(f"pass_at_{k}{suffix}", (pass_at(k, size, count) for count in passes))
    return found


def figures_of(outcomes: Sequence[Outcome]) -> Figures:
    first = outcomes[0]
    size = sum(outcome.row == first.row for outcome in outcomes)
    rewards = means_by_prompt(outcomes, "score")
    found = _estimate("reward", rewards.values()) | {"scored_prompts": len(rewards)}
    for name in first.scores:
        scores = [outcome.scores[name] for outcome in outcomes]
        is_alone = len(first.scores) == 1
        suffix = "" if is_alone else f"/{name}"
        found |= _passes(_by_prompt(outcomes, scores), size, _pass_score(scores, is_alone), suffix)
    found["kl"] = None if first.kl is None else fmean(outcome.kl or 0.0 for outcome in outcomes)
    if first.teacher_kl is not None:
        found |= _estimate("teacher_kl", means_by_prompt(outcomes, "teacher_kl").values())
    found["answer_len"] = fmean(outcome.tokens for outcome in outcomes)
    found["stopped_share"] = fmean(outcome.ending == "stop" for outcome in outcomes)
    return found | scorer_metrics(outcomes) | episode_metrics(outcomes)


def _in_words(found: Figures, labels: Mapping[str, str]) -> str:
    parts = []
    for name, label in labels.items():
        value = found.get(name)
        error = found.get(f"{name}_se")
        if value is not None:
            parts.append(f"{label} {value:.4f}" if error is None else f"{label} {value:.4f} +- {error:.4f}")
    return ", ".join(parts)


def describe(found: Figures, outcomes: Sequence[Outcome]) -> str:
    """The figures for the log, with a line for each set of prompts that some are over."""
    prompts = len({outcome.row for outcome in outcomes})

    def over(count: float | None) -> str:
        asked = f"{prompts:,} prompts"
        if count != prompts:
            asked = f"the {count:,} of {asked} that were scored,"
        return f"{asked} with {len(outcomes) // prompts} answer(s) each"

    def pass_labels(suffix: str) -> dict[str, str]:
        labels = {f"pass_at_{k}{suffix}": f"pass@{k}" for k in range(1, len(outcomes) // prompts + 1)}
        return {name: label for name, label in labels.items() if name in found}

    def pass_rule(suffix: str) -> str:
        score = found.get(f"pass_score{suffix}")
        return "" if score is None else f" (a score of {score:g} or more passes)"

    totals = _in_words(found, {"reward": "reward"} | pass_labels("")) + pass_rule("")
    lines = [f"On {over(found['scored_prompts'])}, +- one standard error: {totals}"]
    for name in outcomes[0].scores:
        if f"scored_prompts/{name}" in found:
            text = _in_words(found, {f"reward/{name}": "mean"} | pass_labels(f"/{name}")) + pass_rule(f"/{name}")
            lines.append(f"  {name}, on {over(found[f'scored_prompts/{name}'])}: {text}")
    if divergences := _in_words(found, {"kl": "KL", "teacher_kl": "KL to the teacher"}):
        lines.append(f"  On all {prompts:,} prompts: {divergences}")
    if "judge_failures" in found:
        lines.append(
            f"  The judge read {found['judge_prompt_tokens']:,} tokens and wrote {found['judge_completion_tokens']:,}. "
            f"It gave no verdict on {found['judge_failures']:,} prompt(s)."
        )
    return "\n".join(lines)
