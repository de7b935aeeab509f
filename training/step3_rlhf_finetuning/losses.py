"""The fourth stage: the losses, as pure functions. To add one, write a function and name it in `compute_losses`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from . import ppo_math
from .flags import RLHFConfig


@dataclass(frozen=True)
class TokenBatch:
    """A micro-batch. Each tensor has an entry for every token that the actor chose, with the answers end to end."""

    lengths: list[int]  # of the answers
    # From the training pass, with gradients:
    logprobs: Tensor
    entropy: Tensor
    values: Tensor | None  # None with no critic
    # Without gradients:
    old_logprobs: Tensor
    old_values: Tensor | None
    ref_logprobs: Tensor  # the old ones, if there is no reference
    sampler_logprobs: Tensor
    advantages: Tensor
    returns: Tensor
    teacher_logprobs: Tensor | None = None  # the advantages include its term already


@dataclass(frozen=True)
class Loss:
    """The terms are summed over all micro-batches and ranks, and divided by the update's tokens or answers."""

    terms: Tensor
    per: Literal["token", "answer"] = "token"
    trains: Literal["actor", "critic"] | None = "actor"  # None for one that is only logged
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # each is logged as the mean of all its entries


def actor_loss(batch: TokenBatch, config: RLHFConfig) -> Loss:
    new, old, advantages, (low, high) = batch.logprobs, batch.old_logprobs, batch.advantages, config.clips
    log_ratio = new.detach() - old
    if config.policy_loss == "cispo":
        terms, clipped = ppo_math.cispo_loss(new, old, advantages, 1 + high), log_ratio.exp() > 1 + high
    elif config.policy_loss == "gspo":
        terms = ppo_math.gspo_loss(new, old, advantages, batch.lengths, low, high)
        clipped = ppo_math.is_clipped(ppo_math.answer_means(log_ratio, batch.lengths), advantages, low, high)
    else:
        terms = ppo_math.policy_loss(new, old, advantages, low, high)
        clipped = ppo_math.is_clipped(log_ratio, advantages, low, high)
    if cap := config.sampler_weight_cap:
        terms = terms * ppo_math.sampler_weights(old, batch.sampler_logprobs, cap)
    return Loss(terms, "answer" if config.policy_loss == "gspo" else "token", metrics={"clip_fraction": clipped})


def critic_loss(batch: TokenBatch, config: RLHFConfig) -> Loss:
    assert batch.values is not None and batch.old_values is not None
    terms = ppo_math.value_loss(batch.values, batch.old_values, batch.returns, config.cliprange_value)
    return Loss(terms, trains="critic")


def compute_losses(batch: TokenBatch, config: RLHFConfig) -> dict[str, Loss]:
    """Each is logged under its name, and each model trains on the sum of its own."""
    losses = {"actor_loss": actor_loss(batch, config)}
    if batch.values is not None:
        losses["critic_loss"] = critic_loss(batch, config)
    if batch.teacher_logprobs is not None:
        losses["teacher_kl"] = Loss(batch.old_logprobs - batch.teacher_logprobs, per="answer", trains=None)
    return losses | {
        "entropy": Loss(batch.entropy, trains=None),
        "logprob_gap": Loss((batch.old_logprobs - batch.sampler_logprobs).abs(), trains=None),
        "kl": Loss(batch.old_logprobs - batch.ref_logprobs, per="answer", trains=None),
    }
