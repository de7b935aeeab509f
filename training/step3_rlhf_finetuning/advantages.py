"""The third stage: how much better each answer, or each token of it, was than expected. See docs/algorithms.md."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import compress, groupby

import numpy as np
import torch
from torch import Tensor

from dschat.utils.engine.passes import fits_one_micro_batch
from dschat.utils.job import ranks
from dschat.utils.packing import on_device

from . import ppo_math
from .flags import RLHFConfig
from .models import Models
from .samples import Experience, Group, answer_lengths, in_groups, joined, members, pack_answers, split_answers

CPU = torch.device("cpu")
Whitened = Mapping[Experience, np.ndarray]
Selection = Callable[[Sequence[Experience]], Collection[Experience]]


def needs_old_pass(config: RLHFConfig, outlives_update: bool) -> bool:
    """Whether a sample needs a pass of its own for its old log-probs and values. Otherwise the training pass stands in,
    since it runs on the very weights that sampled the answer."""
    return bool(outlives_update or config.actor_dropout or config.critic_dropout or config.whiten_advantages)


def estimate_advantages(
    groups: list[Group[Experience]], outliving: Collection[int], models: Models, config: RLHFConfig, kl_ctl: float,
    idle_among: Selection = lambda _: (),
) -> list[Experience]:  # fmt: skip
    """`outliving` are the numbers of the samples that a later update will train on, and `idle_among` finds those that
    no update will.

    Under RLOO and GRPO each answer gets its advantage here, unless its KL can wait for the training pass. Under PPO
    each token gets its own in `token_targets`, because the critic's values may come from that pass too.
    """
    samples, sizes = members(groups), [len(group.samples) for group in groups]
    calibrate_value_head(models, samples, config, kl_ctl)
    wanted = [needs_old_pass(config, number in outliving) for number in range(len(samples))]
    if config.advantage_estimator == "gae":
        return with_old_policy(models, samples, wanted)
    if not config.kl_ctl:
        samples = members(with_advantages(group, config, kl_ctl) for group in groups)
        idle = idle_among(samples) if any(wanted) and not config.whiten_advantages else ()
        return with_old_policy(models, samples, [own and s not in idle for s, own in zip(samples, wanted, strict=True)])

    needy = set(compress(samples, wanted))
    waits = [needy.isdisjoint(group.samples) and _trains_whole(group, models, config) for group in groups]
    samples = with_old_policy(models, samples, np.repeat(np.logical_not(waits), sizes).tolist())
    return members(
        group if is_waiting else with_advantages(group, config, kl_ctl)
        for group, is_waiting in zip(in_groups(samples, sizes), waits, strict=True)
    )


def _trains_whole(group: Group[Experience], models: Models, config: RLHFConfig) -> bool:
    """Whether it can be trained on once, in one micro-batch."""
    if config.ppo_epochs > 1 or not all(math.isfinite(sample.reward) for sample in group.samples):
        return False
    return fits_one_micro_batch([sample.tokens for sample in group.samples], models.chunks, models.trained)


def old_policy(models: Models, samples: Sequence[Experience]) -> list[tuple[np.ndarray, np.ndarray | None]]:
    """Each sample's log-probs and values under the present weights."""

    def old(batch: list[Experience]) -> list[tuple[np.ndarray, np.ndarray | None]]:
        scores, values = models.forward(batch)
        by_answer = [None] * len(batch) if values is None else split_answers(values, batch)
        return list(zip(split_answers(scores.logprobs, batch), by_answer, strict=True))

    return models.without_gradients("old log-prob pass", samples, models.trained, old) if samples else []


def with_old_policy(models: Models, samples: Sequence[Experience], wanted: Sequence[bool]) -> list[Experience]:
    chosen = [sample for sample, is_wanted in zip(samples, wanted, strict=True) if is_wanted]
    old = dict(zip(chosen, old_policy(models, chosen), strict=True))
    return [replace(s, old_logprobs=old[s][0], old_values=old[s][1]) if s in old else s for s in samples]


def group_advantages(samples: Sequence[Experience], kls: Tensor, config: RLHFConfig, kl_ctl: float) -> Tensor:
    """Of the answers to one prompt. `kls` may be on the card, and nothing here should wait for it."""
    advantages, scored = torch.zeros_like(kls, dtype=torch.float64), np.flatnonzero([s.is_scored for s in samples])
    if len(scored) < 2:
        return advantages
    rewards, places = np.array([[s.reward for s in samples if s.is_scored]]), on_device(scored, kls.device)
    # Less the first, which changes no advantage, but makes those of equal rewards exactly 0.
    gains, penalties = on_device(rewards - rewards[0, 0], kls.device), kl_ctl * kls[places][None].double()
    if config.advantage_estimator == "rloo":
        compared = ppo_math.rloo_advantages(gains - penalties)
    else:
        compared = ppo_math.grpo_advantages(gains, penalties, config.advantage_scale == "group")
    return advantages.index_copy(0, places, compared[0])


def known_advantages(samples: Sequence[Experience], config: RLHFConfig, kl_ctl: float) -> list[float]:
    """Of a group that has its old log-probs, or needs none."""
    kls = torch.tensor([sample.kl for sample in samples], dtype=torch.float64)
    return group_advantages(samples, kls, config, kl_ctl).tolist()


def with_advantages(group: Group[Experience], config: RLHFConfig, kl_ctl: float) -> Group[Experience]:
    pairs = zip(group.samples, known_advantages(group.samples, config, kl_ctl), strict=True)
    return Group([replace(sample, advantage=advantage) for sample, advantage in pairs])


def inseparable(samples: Sequence[Experience], models: Models) -> list[list[Experience]]:
    """A group whose advantages wait for the training pass must be whole in it. Any other sample stands alone."""
    if models.critic:
        return [[sample] for sample in samples]
    runs = groupby(samples, lambda sample: sample.index if sample.advantage is None else object())
    return [list(run) for _, run in runs]


def answer_advantages(
    samples: Sequence[Experience], token_kls: Tensor, models: Models, config: RLHFConfig, kl_ctl: float
) -> Tensor:
    """In the training pass, under RLOO and GRPO: each token has its answer's."""
    lengths, device = answer_lengths(samples), token_kls.device
    advantages, first = on_device(np.array([sample.advantage or 0 for sample in samples], np.float32), device), 0
    by_answer = token_kls.split(lengths)
    for run in inseparable(samples, models):
        own, first = slice(first, first + len(run)), first + len(run)
        if run[0].advantage is None:
            if len(run) != config.samples_per_prompt:
                raise ValueError(
                    "A group whose advantages wait for the training pass must be whole in its micro-batch."
                )
            advantages[own] = group_advantages(run, torch.stack([kl.sum() for kl in by_answer[own]]), config, kl_ctl)
    return advantages[on_device(np.repeat(np.arange(len(samples)), lengths), device)]


def gae_lambda(config: RLHFConfig, models: Models) -> float:
    return config.lam if config.lam is not None else 1.0 if models.has_value_head else 0.95


def token_targets(
    samples: Sequence[Experience], old_logprobs: Tensor, old_values: Tensor | None, kl_ctl: float, gamma: float,
    lam: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Advantages and returns. With no values, every token has its answer's advantage."""
    lengths, device = answer_lengths(samples), old_logprobs.device
    if old_values is None:
        advantages = on_device(np.repeat(np.array([s.advantage for s in samples], np.float32), lengths), device)
        return advantages, advantages
    scores = on_device(np.array([sample.reward for sample in samples], np.float32), device)
    ref_logprobs = joined(samples, "ref_logprobs", device, old_logprobs)
    rewards = ppo_math.token_rewards(old_logprobs, ref_logprobs, scores, lengths, kl_ctl)
    advantages, _ = ppo_math.gae(rewards, old_values, lengths, gamma, lam)
    advantages = advantages * _is_scored(samples, device)
    return advantages, advantages + old_values


def _is_scored(samples: Sequence[Experience], device: torch.device) -> Tensor:
    return on_device(np.repeat([sample.is_scored for sample in samples], answer_lengths(samples)), device)


def whitened_advantages(
    samples: Sequence[Experience], models: Models, config: RLHFConfig, kl_ctl: float
) -> dict[Experience, np.ndarray] | None:
    """With --whiten_advantages: each token's, scaled over the whole update, which no micro-batch could do alone."""
    if not config.whiten_advantages:
        return None
    old = joined(samples, "old_logprobs", CPU), joined(samples, "old_values", CPU) if models.critic else None
    advantages, _ = token_targets(samples, *old, kl_ctl, config.gamma, gae_lambda(config, models))
    if (is_scored := _is_scored(samples, CPU)).any():
        advantages = advantages.masked_scatter(is_scored, ppo_math.whiten(advantages[is_scored]))
    return dict(zip(samples, split_answers(advantages, samples), strict=True))


def calibrate_value_head(models: Models, samples: Sequence[Experience], config: RLHFConfig, kl_ctl: float) -> None:
    """Once, on the first samples with finite rewards: the features' mean and deviation, and the mean return."""
    head = models.critic.module if models.critic and models.has_value_head else None
    if head is None or head.is_calibrated or not all(math.isfinite(sample.reward) for sample in samples):
        return

    def moments(batch: list[Experience]) -> list[tuple[np.ndarray, np.ndarray]]:
        scores = models.actor(pack_answers(batch, ranks.device()))
        parts = scores.hidden.split(answer_lengths(batch))
        sums = torch.stack([torch.stack([part.double().sum(0), part.double().square().sum(0)]) for part in parts])
        return list(zip(split_answers(scores.logprobs, batch), sums.cpu().numpy(), strict=True))

    results = models.without_gradients("value head's calibration", samples, [models.actor], moments)
    logprobs = torch.from_numpy(np.concatenate([own for own, _ in results]))
    mean, mean_square = torch.from_numpy(sum(sums for _, sums in results) / len(logprobs))
    _, returns = token_targets(samples, logprobs, torch.zeros_like(logprobs), kl_ctl, config.gamma, lam=1.0)
    head.calibrate(mean, (mean_square - mean**2).clamp(min=0).sqrt(), float(returns.mean()))
