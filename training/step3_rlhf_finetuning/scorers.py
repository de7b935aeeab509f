"""The second stage: from samples to rewards. To add a term to the reward, add a scorer in `make_scorers`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dschat.utils import log
from dschat.utils.config import DEFAULT_SCORE_CLIP
from dschat.utils.data.conversation import Conversation
from dschat.utils.job import ranks
from dschat.utils.packing import Pack

from .flags import RLHFConfig
from .inputs import Inputs
from .models import Models
from .reward_function import RewardFunction
from .samples import Experience, Group, Sample, in_groups, members, pack_answers, split_answers
from .schedule import LearningState


@dataclass(frozen=True)
class Scorer:
    """`scores` gives a number for each sample, the same on every rank. Or it gives a function that will give them,
    which is called once all scorers have started and the reference has run, so that background work overlaps."""

    name: str
    weight: float
    scores: Callable[[Sequence[Sample]], Sequence[float] | Callable[[], Sequence[float]]]
    clip: float = math.inf  # on its own scores, unless --clip_reward_value clips the sum


class Reward(NamedTuple):
    score: float
    reward: float
    was_clipped: bool


def make_scorers(
    config: RLHFConfig, inputs: Inputs, models: Models, function: RewardFunction | None, state: LearningState
) -> list[Scorer]:
    scorers = []
    if models.reward:  # its pass is put off until the reward function has been started

        def by_model(samples: Sequence[Sample]) -> Callable[[], list[float]]:
            return partial(reward_model_scores, models, inputs, state, samples)

        scorers.append(Scorer("model", 1.0, by_model, DEFAULT_SCORE_CLIP))
    if function:
        scorers.append(Scorer("function", 1.0, function.start))
    return scorers


def score(
    groups: list[Group[Sample]], scorers: Sequence[Scorer], models: Models, config: RLHFConfig
) -> list[Group[Experience]]:
    """Each sample with its reward and its reference log-probs."""
    samples, scored = members(groups), []
    started = [scorer.scores(samples) for scorer in scorers]  # a reward function runs beside the reference pass
    reference = reference_logprobs(models, samples)
    columns = [scores() if callable(scores) else scores for scores in started]
    for sample, logprobs, *row in zip(samples, reference, *columns, strict=True):
        parts = list(zip(scorers, map(float, row), strict=True))
        total = sum(scorer.weight * part for scorer, part in parts)
        clipped = sum(scorer.weight * float(np.clip(part, -scorer.clip, scorer.clip)) for scorer, part in parts)
        reward, by_name = reward_of(sample, total, clipped, config), {scorer.name: part for scorer, part in parts}
        scored.append(Experience(**vars(sample), **reward._asdict(), ref_logprobs=logprobs, scores=by_name))
    return in_groups(scored, [len(group.samples) for group in groups])


def reward_of(sample: Sample, score: float, clipped: float, config: RLHFConfig) -> Reward:
    """`clipped` is the score with each scorer's own clip applied."""
    if not math.isfinite(score):  # clipping must not hide an infinity
        return Reward(score, math.nan, False)
    if limit := config.clip_reward_value:
        clipped = float(np.clip(score, -limit, limit))
    penalty = 0.0 if sample.stopped else config.missing_eos_penalty or 0.0
    return Reward(score, clipped - penalty, clipped != score)


def reference_logprobs(models: Models, samples: Sequence[Sample]) -> Sequence[np.ndarray | None]:
    if (reference := models.reference) is None:
        return [None] * len(samples)

    def logprobs(batch: list[Sample]) -> list[np.ndarray]:
        return split_answers(reference(pack_answers(batch, ranks.device())).logprobs, batch)

    return models.without_gradients("reference pass", samples, [reference], logprobs)


def reward_model_scores(models: Models, inputs: Inputs, state: LearningState, samples: Sequence[Sample]) -> list[float]:
    model, reader, texts = models.reward, inputs.reader, []
    assert model and reader
    for sample in ranks.own_share(samples):
        if sample.conversation and inputs.reward_format:
            texts.append(inputs.reward_format.tokens(Conversation.from_json(sample.conversation), sample.answer_text))
            continue
        ids = sample.tokens[: -1 if sample.tokens[-1] in inputs.stop_ids else None]
        own_ids = ids if inputs.reads_actor_tokens else None
        texts.append(reader.tokens_of_rollout(sample.prompt_text + sample.answer_text, own_ids))
    texts = ranks.concatenate(texts)
    if cut := sum(len(text) > reader.limit for text in texts):
        state.texts_cut += cut
        log.warn(
            f"Some texts exceed the reward model's {reader.limit} positions and lose their "
            "start; reward_texts_cut counts them."
        )

    def scores(batch: list[list[int]]) -> list[float]:
        return model(Pack.ending(batch, ranks.device())).tolist()

    return models.without_gradients("reward pass", [reader.fitted(text) for text in texts], [model], scores)
