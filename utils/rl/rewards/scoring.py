"""Running scorers over samples, while the reference and any teacher give their log-probs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dschat.utils.engine.predictor import Predictor
from dschat.utils.errors import UserError
from dschat.utils.rl.models import Models
from dschat.utils.rl.rewards.marks import FAILURE_KEYS
from dschat.utils.rl.samples import Experience, Sample

# A number for the whole answer; a number for each action; None to pass over the sample; or a dict that has one of
# those under "score", and more to log.
Score = float | Sequence[float] | np.ndarray | None | dict[str, Any]


@dataclass(frozen=True)
class Scorer:
    """One term of the reward, with a curve of its own.

    `scores` gives a `Score` for each sample, the same on every rank. Or it gives a function that will give them, which
    is called once all scorers have started and the reference has run, so that background work overlaps.
    """

    name: str
    weight: float
    scores: Callable[[Sequence[Sample]], Sequence[Score] | Callable[[], Sequence[Score]]]
    # The greatest size of its scores, or a function that clips one. --clip_reward_value clips the sum instead.
    clip: float | Callable[[float], float] = math.inf

    def clipped(self, score: float) -> float:
        return self.clip(score) if callable(self.clip) else float(np.clip(score, -self.clip, self.clip))


def run_scorers(samples: Sequence[Sample], scorers: Sequence[Scorer], models: Models) -> list[Experience]:
    """Each sample's `score` is the weighted sum over the scorers, and its `reward` is that with each scorer's clip."""
    started = [scorer.scores(samples) for scorer in scorers]
    ref_logprobs = _logprobs(models, models.reference, samples, "reference pass")
    teacher_logprobs = _logprobs(models, models.teacher, samples, "teacher pass")
    columns = [scores() if callable(scores) else scores for scores in started]
    for scorer, column in zip(scorers, columns, strict=True):
        if len(column) != len(samples):
            raise UserError(f"The scorer {scorer.name} gave {len(column)} scores for {len(samples)} samples.")
    scored = []
    for number, sample in enumerate(samples):
        experience = _scored(sample, scorers, [column[number] for column in columns])
        scored.append(replace(experience, ref_logprobs=ref_logprobs[number], teacher_logprobs=teacher_logprobs[number]))
    return scored


def _logprobs(
    models: Models, model: Predictor | None, samples: Sequence[Sample], phase: str
) -> Sequence[np.ndarray | None]:
    if model is None:
        return [None] * len(samples)
    predictions = model.forward([models.datum([sample]) for sample in samples], phase)
    return [np.concatenate(prediction.logprobs) for prediction in predictions]


def _scored(sample: Sample, scorers: Sequence[Scorer], results: Sequence[Score]) -> Experience:
    total = 0.0
    clipped_total = 0.0
    token_rewards = None
    has_failed = False
    scores: dict[str, float | None] = dict.fromkeys(scorer.name for scorer in scorers)
    details: dict[str, Any] = {}
    for scorer, result in zip(scorers, results, strict=True):
        entries = result if isinstance(result, dict) else {"score": result}
        details |= {f"{scorer.name}/{key}": value for key, value in entries.items() if key != "score"}
        score: Any = entries["score"]
        has_failed = has_failed or any(entries.get(key) for key in FAILURE_KEYS)
        if score is None:
            continue
        if np.ndim(score):
            weighted = scorer.weight * _per_action(scorer, sample, score)
            token_rewards = weighted if token_rewards is None else token_rewards + weighted
            score = np.sum(np.asarray(score, np.float64))
        scores[scorer.name] = float(score)
        if scorer.weight:  # A scorer that is only watched cannot spoil the sum.
            total += scorer.weight * float(score)
            clipped_total += scorer.weight * scorer.clipped(float(score))
    has_a_score = not scorers or any(score is not None for score in scores.values())
    return Experience(
        **vars(replace(sample, environment=None)),
        score=total,
        reward=clipped_total,
        token_rewards=token_rewards,
        scores=scores,
        details=details,
        is_scored=has_a_score and not has_failed,  # a partial sum would reward an answer for breaking its penalty
    )


def _per_action(scorer: Scorer, sample: Sample, rewards: Any) -> np.ndarray:
    actions = sample.action_count
    if np.shape(rewards) != (actions,):
        raise UserError(
            f"The scorer {scorer.name} gave {len(rewards)} numbers for an answer of {actions} tokens. "
            "It needs one for each token of sample.answer."
        )
    return np.asarray(rewards, np.float32)
