"""From samples to rewards. To add a term to the reward, add a scorer in `make_scorers`."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dschat.api import Experience, Models, RewardSources, Sample, Scorer, run_scorers

from . import ppo_math
from .flags import RLHFConfig


def make_scorers(sources: RewardSources, models: Models, config: RLHFConfig) -> list[Scorer]:
    """A scorer gives each sample a number, or a number for each token of `sample.answer`.

    `models.actor.tokenizer` decodes those tokens.
    """
    scorers = []
    if sources.model:
        scorers.append(sources.model)
    scorers += sources.functions
    if sources.environment:
        scorers.append(sources.environment)
    return scorers


def score_samples(
    samples: Sequence[Sample], scorers: Sequence[Scorer], models: Models, config: RLHFConfig
) -> list[Experience]:
    """Gives each sample its reward, and the reference's and the teacher's log-probs."""
    return [shaped(sample, config) for sample in run_scorers(samples, scorers, models)]


def shaped(sample: Experience, config: RLHFConfig) -> Experience:
    """Clips and penalises the reward, which comes in as the weighted sum of the scorers' clipped scores."""
    if not math.isfinite(sample.score):  # clipping must not hide an infinity
        return replace(sample, reward=math.nan)
    clipped = sample.reward
    if config.clip_reward_value:
        clipped = float(np.clip(sample.score, -config.clip_reward_value, config.clip_reward_value))
    penalty = 0.0
    if not sample.stopped and config.missing_eos_penalty:
        penalty += config.missing_eos_penalty
    penalty += ppo_math.overlong_penalty(len(sample.after_prompt), config.max_answer_seq_len, config.overlong_tokens)
    return replace(sample, reward=clipped - penalty, was_clipped=clipped != sample.score)
