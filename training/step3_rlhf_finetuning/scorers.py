"""The second stage: from samples to rewards. To add a term to the reward, add a scorer in `make_scorers`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from dschat.utils import log
from dschat.utils.config import DEFAULT_SCORE_CLIP
from dschat.utils.data.conversation import Conversation
from dschat.utils.engine.frozen import Frozen
from dschat.utils.job import ranks
from dschat.utils.packing import Pack

from . import ppo_math
from .flags import RLHFConfig
from .inputs import Inputs
from .models import Models
from .reward_function import Mark, RewardFunction
from .samples import Experience, Group, Sample, in_groups, members, pack_answers, split_answers
from .schedule import LearningState, Schedule

Score = float | Mark | None  # None passes over a sample, and a dict holds a "score" and more to log


@dataclass(frozen=True)
class Scorer:
    """`scores` gives one for each sample, the same on every rank. Or it gives a function that will give them,
    which is called once all scorers have started and the reference has run, so that background work overlaps."""

    name: str
    weight: float
    scores: Callable[[Sequence[Sample]], Sequence[Score] | Callable[[], Sequence[Score]]]
    clip: float = math.inf  # on its own scores, unless --clip_reward_value clips the sum


class Reward(NamedTuple):
    score: float
    reward: float
    was_clipped: bool


def make_scorers(
    config: RLHFConfig, inputs: Inputs, models: Models, function: RewardFunction | None, state: LearningState,
    schedule: Schedule,
) -> list[Scorer]:  # fmt: skip
    scorers = []
    if models.reward:  # its pass is put off until the reward functions have been started

        def by_model(samples: Sequence[Sample]) -> Callable[[], list[float]]:
            return partial(reward_model_scores, models, inputs, state, samples)

        scorers.append(Scorer("model", 1.0, by_model, DEFAULT_SCORE_CLIP))
    if function:
        scorers += _function_scorers(function, state, schedule)
    if models.tool_use and (name := models.tool_use.toolbox.reward_name):
        scorers.append(Scorer(name, 1.0, lambda samples: [s.episode.reward if s.episode else None for s in samples]))
    return scorers


def _function_scorers(function: RewardFunction, state: LearningState, schedule: Schedule) -> list[Scorer]:
    """Whichever is asked first starts them all."""

    @cache
    def started(*samples: Sample) -> Callable[[], list[tuple[Mark, ...]]]:
        progress = {"global_step": state.updates_done, "max_steps": schedule.updates}
        trainer_state = SimpleNamespace(**progress, epoch=schedule.position / schedule.prompts)
        return cache(function.start_each(samples, trainer_state))

    def scores(number: int, samples: Sequence[Sample]) -> Callable[[], list[Mark]]:
        marks = started(*samples)

        def own() -> list[Mark]:
            started.cache_clear()
            return [row[number] for row in marks()]

        return own

    named = zip(function.names, function.weights, strict=True)
    return [Scorer(name, weight, partial(scores, number)) for number, (name, weight) in enumerate(named)]


def score(
    groups: list[Group[Sample]], scorers: Sequence[Scorer], models: Models, config: RLHFConfig
) -> list[Group[Experience]]:
    """Each sample with its reward, and with the reference's and the teacher's log-probs."""
    samples = members(groups)
    started = [scorer.scores(samples) for scorer in scorers]  # reward functions run beside the passes
    frozen = reference_logprobs(models, samples), frozen_logprobs(models, models.teacher, "teacher pass", samples)
    columns = [scores() if callable(scores) else scores for scores in started]
    scored = [
        replace(_scored(sample, scorers, row, config), ref_logprobs=reference, teacher_logprobs=teacher)
        for sample, reference, teacher, *row in zip(samples, *frozen, *columns, strict=True)
    ]
    return in_groups(scored, [len(group.samples) for group in groups])


def _scored(sample: Sample, scorers: Sequence[Scorer], given: Sequence[Score], config: RLHFConfig) -> Experience:
    marks = [(s, own if isinstance(own, dict) else {"score": own}) for s, own in zip(scorers, given, strict=True)]
    parts = [(scorer, float(mark["score"])) for scorer, mark in marks if mark["score"] is not None]
    total = sum((scorer.weight * part for scorer, part in parts), 0.0)
    clipped = sum(scorer.weight * float(np.clip(part, -scorer.clip, scorer.clip)) for scorer, part in parts)
    return Experience(
        **vars(replace(sample, environment=None)),
        **reward_of(sample, total, clipped, config)._asdict(),
        scores=dict.fromkeys(scorer.name for scorer in scorers) | {scorer.name: part for scorer, part in parts},
        details={f"{scorer.name}/{key}": mark[key] for scorer, mark in marks for key in mark if key != "score"},
        is_scored=bool(parts) or not scorers,
    )


def reward_of(sample: Sample, score: float, clipped: float, config: RLHFConfig) -> Reward:
    """`clipped` is the score with each scorer's own clip applied."""
    if not math.isfinite(score):  # clipping must not hide an infinity
        return Reward(score, math.nan, False)
    if limit := config.clip_reward_value:
        clipped = float(np.clip(score, -limit, limit))
    penalty = 0.0 if sample.stopped else config.missing_eos_penalty or 0.0
    length = len(sample) - sample.chosen[0]
    penalty += ppo_math.overlong_penalty(length, config.max_answer_seq_len, config.overlong_tokens)
    return Reward(score, clipped - penalty, clipped != score)


def reference_logprobs(models: Models, samples: Sequence[Sample]) -> Sequence[np.ndarray | None]:
    return frozen_logprobs(models, models.reference, "reference pass", samples)


def frozen_logprobs(
    models: Models, model: Frozen | None, phase: str, samples: Sequence[Sample]
) -> Sequence[np.ndarray | None]:
    if model is None:
        return [None] * len(samples)

    def logprobs(batch: list[Sample]) -> list[np.ndarray]:
        return split_answers(model(pack_answers(batch, ranks.device())).logprobs, batch)

    return models.without_gradients(phase, samples, [model], logprobs)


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
