"""The losses, as pure functions. To add one, write a function and name it in `compute_losses`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from dschat.api import Batch, Experience, Loss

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
    samples: Sequence[Experience] = ()  # for anything else about the answers


def actor_loss(batch: TokenBatch, config: RLHFConfig) -> Loss:
    new = batch.logprobs
    old = batch.old_logprobs
    advantages = batch.advantages
    low, high = config.clips
    log_ratio = new.detach() - old
    if config.policy_loss == "cispo":
        terms = ppo_math.cispo_loss(new, old, advantages, cap=1 + high)
        is_clipped = log_ratio.exp() > 1 + high
    elif config.policy_loss == "gspo":
        terms = ppo_math.gspo_loss(new, old, advantages, batch.lengths, clip=low, clip_high=high)
        answer_log_ratio = ppo_math.answer_means(log_ratio, batch.lengths)
        is_clipped = ppo_math.is_clipped(answer_log_ratio, advantages, clip=low, clip_high=high)
    else:
        terms = ppo_math.policy_loss(new, old, advantages, clip=low, clip_high=high)
        is_clipped = ppo_math.is_clipped(log_ratio, advantages, clip=low, clip_high=high)
    if config.weight_cap:
        terms = terms * ppo_math.sampler_weights(old, batch.sampler_logprobs, config.weight_cap)
    return Loss(terms, per="answer" if config.policy_loss == "gspo" else "token", metrics={"clip_fraction": is_clipped})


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
    losses["entropy"] = Loss(batch.entropy, trains=None)
    losses["logprob_gap"] = Loss((batch.old_logprobs - batch.sampler_logprobs).abs(), trains=None)
    losses["kl"] = Loss(batch.old_logprobs - batch.ref_logprobs, per="answer", trains=None)
    return losses


def text_losses(batch: Batch, config: RLHFConfig) -> Loss:
    """The next-token loss on unsupervised text. It joins the same update, divided by its own number of tokens."""
    return Loss(-config.unsup_coef * batch.logprobs, metrics={"unsupervised_loss": -batch.logprobs})
