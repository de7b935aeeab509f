"""The estimators: how much better each answer, or each token of it, was than expected. See docs/algorithms.md.

To add one that compares the answers to a prompt, subclass `GroupEstimator`, and name it in `ESTIMATORS` and flags.py.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dschat.api import (
    Batch,
    Experience,
    LearningState,
    Models,
    answer_lengths,
    in_groups,
    joined,
    log,
    on_device,
    split_answers,
)

from . import ppo_math
from .flags import RLHFConfig

CPU = torch.device("cpu")


class Estimator(ABC):
    """From rewards to advantages, in two parts.

    `estimate` runs once, on new samples. `token_targets` runs in each training pass. That pass is usually on the very
    weights that sampled the answers, so its own log-probs and values serve as the old ones, which saves a pass.
    """

    def __init__(self, config: RLHFConfig, models: Models, state: LearningState) -> None:
        self.config = config
        self.models = models
        self.state = state

    @abstractmethod
    def estimate(self, samples: list[Experience], outliving: Collection[int]) -> list[Experience]:
        """`outliving` are the numbers of the samples that a later update will train on."""

    @abstractmethod
    def token_targets(
        self, samples: Sequence[Experience], old_logprobs: Tensor, old_values: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The advantage and the return of each action, with the answers end to end."""

    def inseparable(self, samples: Sequence[Experience]) -> list[list[Experience]]:
        """Cuts samples into the runs that `token_targets` must see together."""
        return [[sample] for sample in samples]

    def needing_old_pass(self, samples: Sequence[Experience], outliving: Collection[int]) -> list[Experience]:
        """The samples for whose old log-probs and values the training pass cannot stand in."""
        config = self.config
        if config.actor_dropout or config.critic_dropout or config.whiten_advantages:
            return list(samples)
        return [sample for number, sample in enumerate(samples) if number in outliving]

    def whitened_advantages(self, samples: Sequence[Experience]) -> dict[Experience, np.ndarray]:
        """Each action's advantage, scaled over a whole update, which no micro-batch could do alone."""
        old_values = joined(samples, "old_values", CPU) if self.models.critic else None
        # A flat group from before a resumed run asked for whitening has no old log-probs, and its advantages need none.
        old_logprobs = joined(samples, "old_logprobs", CPU, otherwise=torch.zeros(sum(answer_lengths(samples))))
        advantages, _ = self.token_targets(samples, old_logprobs, old_values)
        is_scored = scored_actions(samples, CPU)
        if is_scored.any():
            advantages = advantages.masked_scatter(is_scored, ppo_math.whiten(advantages[is_scored]))
        return dict(zip(samples, split_answers(advantages, samples), strict=True))


class GAE(Estimator):
    """PPO's estimator. Each action has a reward, and a critic says what to expect after it."""

    @property
    def lam(self) -> float:
        if self.config.lam is not None:
            return self.config.lam
        # The sequences of an agent's episode are in no order of time, so nothing may fade along them.
        return 1.0 if self.models.value_head or self.config.agent else 0.95

    def estimate(self, samples: list[Experience], outliving: Collection[int]) -> list[Experience]:
        """The advantages need the critic's values, so they all wait for the training pass."""
        self.calibrate_value_head(samples)
        return samples

    def token_rewards(self, samples: Sequence[Experience], old_logprobs: Tensor) -> Tensor:
        """Each action gets its KL penalty and any reward of its own. The last also gets the rest of the answer's."""
        device = old_logprobs.device
        final_rewards = np.array([sample.reward for sample in samples], np.float32)
        for number, sample in enumerate(samples):
            if sample.token_rewards is not None:
                final_rewards[number] -= sample.token_rewards.sum()
        ref_logprobs = joined(samples, "ref_logprobs", device, otherwise=old_logprobs)
        rewards = ppo_math.token_rewards(
            old_logprobs, ref_logprobs, on_device(final_rewards, device), answer_lengths(samples), self.state.kl_ctl
        )
        return rewards + joined(samples, "token_rewards", device, otherwise=torch.zeros_like(rewards))

    def token_targets(
        self, samples: Sequence[Experience], old_logprobs: Tensor, old_values: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        assert old_values is not None
        return self._targets(samples, old_logprobs, old_values, self.lam)

    def _targets(
        self, samples: Sequence[Experience], old_logprobs: Tensor, old_values: Tensor, lam: float
    ) -> tuple[Tensor, Tensor]:
        rewards = self.token_rewards(samples, old_logprobs)
        advantages, _ = ppo_math.gae(rewards, old_values, answer_lengths(samples), self.config.gamma, lam)
        advantages = advantages * scored_actions(samples, rewards.device)
        return advantages, advantages + old_values

    def calibrate_value_head(self, samples: Sequence[Experience]) -> None:
        """A value head starts from the features' mean and deviation, and the mean return, of the first finite round."""
        head = self.models.value_head
        if head is None or head.is_calibrated or not has_finite_rewards(samples):
            return

        def logprobs_and_moments(batch: Batch) -> list[tuple[Tensor, Tensor]]:
            assert batch.hidden is not None
            lengths = answer_lengths([sample for datum in batch.data for sample in datum.info])
            moments = []
            for states in batch.hidden.split(lengths):
                moments.append(torch.stack([states.double().sum(0), states.double().square().sum(0)]))
            return list(zip(batch.logprobs.float().cpu().split(lengths), torch.stack(moments).cpu(), strict=True))

        data = [self.models.datum([sample]) for sample in samples]
        results = self.models.actor.map(data, logprobs_and_moments, phase="value head's calibration", with_critic=False)
        logprobs = torch.cat([answer_logprobs for answer_logprobs, _ in results])
        mean, mean_square = torch.stack([moments for _, moments in results]).sum(0) / len(logprobs)
        _, returns = self._targets(samples, logprobs, torch.zeros_like(logprobs), lam=1.0)
        head.calibrate(mean, (mean_square - mean**2).clamp(min=0).sqrt(), float(returns.mean()))


class GroupEstimator(Estimator):
    """Gives each answer one advantage, from the rewards of all the answers to its prompt. It needs no critic.

    With a KL penalty, a group that fits one micro-batch waits for the log-probs of the training pass. Until then, its
    samples' `advantage` is None.
    """

    @abstractmethod
    def compare(self, rewards: Tensor, penalties: Tensor) -> Tensor:
        """The advantages of one group's scored answers, from their rewards and weighted KLs. All are [answers], fp64.

        They may be on the card, so nothing here should read a number on the host.
        """

    def estimate(self, samples: list[Experience], outliving: Collection[int]) -> list[Experience]:
        size = self.config.samples_per_prompt
        waits = [False] * len(in_groups(samples, size))
        if self.config.kl_ctl:
            needy = set(self.needing_old_pass(samples, outliving))
            groups = in_groups(samples, size)
            waits = [needy.isdisjoint(group) and self._trains_whole(group) for group in groups]
            cannot_wait = [sample for group, wait in zip(groups, waits, strict=True) if not wait for sample in group]
            samples = self.models.with_old_policy(samples, cannot_wait)
        estimated = []
        for group, wait in zip(in_groups(samples, size), waits, strict=True):
            estimated += group if wait else self._with_advantages(group)
        return estimated

    def _trains_whole(self, group: Sequence[Experience]) -> bool:
        """Whether the group can be trained on once, in one micro-batch."""
        if self.config.ppo_epochs > 1 or not has_finite_rewards(group):
            return False
        return self.models.trainer.fits_one_micro_batch(self.models.datum(group))

    def _with_advantages(self, group: Sequence[Experience]) -> list[Experience]:
        kls = torch.tensor([sample.kl for sample in group], dtype=torch.float64)
        advantages = self._advantages(group, kls).tolist()
        if has_finite_rewards(group) and kls.isfinite().all() and not np.isfinite(advantages).all():
            log.warn(
                f"{type(self).__name__}.compare gives non-finite advantages for finite rewards, which skips updates. "
                "It also gets groups whose rewards are all equal, or all 0."
            )
        return [replace(sample, advantage=advantage) for sample, advantage in zip(group, advantages, strict=True)]

    def _advantages(self, group: Sequence[Experience], kls: Tensor) -> Tensor:
        """An answer that has no score is left out of the comparison, and gets 0."""
        advantages = torch.zeros_like(kls, dtype=torch.float64)
        scored = np.flatnonzero([sample.is_scored for sample in group])
        if len(scored) < (2 if self.config.compares_answers else 1):
            return advantages
        places = on_device(scored, kls.device)
        rewards = on_device(np.array([sample.reward for sample in group if sample.is_scored], np.float64), kls.device)
        return advantages.index_copy(0, places, self.compare(rewards, self.state.kl_ctl * kls[places].double()))

    def inseparable(self, samples: Sequence[Experience]) -> list[list[Experience]]:
        runs: list[list[Experience]] = []
        for sample in samples:
            before = runs[-1][-1] if runs else None
            if before and before.advantage is None and sample.advantage is None and before.index == sample.index:
                runs[-1].append(sample)
            else:
                runs.append([sample])
        return runs

    def token_targets(
        self, samples: Sequence[Experience], old_logprobs: Tensor, old_values: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Each action has its answer's advantage."""
        device = old_logprobs.device
        lengths = answer_lengths(samples)
        advantages = on_device(np.array([sample.advantage or 0 for sample in samples], np.float32), device)
        token_kls = (old_logprobs - joined(samples, "ref_logprobs", device, otherwise=old_logprobs)).split(lengths)
        first = 0
        for run in self.inseparable(samples):
            members = slice(first, first + len(run))
            first += len(run)
            if run[0].advantage is not None:
                continue
            if len(run) != self.config.samples_per_prompt:
                raise ValueError(
                    "A group whose advantages wait for the training pass must be whole in its micro-batch."
                )
            advantages[members] = self._advantages(run, torch.stack([kls.sum() for kls in token_kls[members]]))
        per_action = advantages[on_device(np.repeat(np.arange(len(samples)), lengths), device)]
        return per_action, per_action


class RLOO(GroupEstimator):
    """Each answer against the mean of the others."""

    def compare(self, rewards: Tensor, penalties: Tensor) -> Tensor:
        gains = rewards - rewards[0]  # which changes no advantage, but makes those of equal rewards exactly 0
        return ppo_math.rloo_advantages((gains - penalties)[None])[0]


class GRPO(GroupEstimator):
    """Each answer against the group's mean, in units of its deviation."""

    def compare(self, rewards: Tensor, penalties: Tensor) -> Tensor:
        gains = rewards - rewards[0]  # which changes no advantage, but makes those of equal rewards exactly 0
        scales = self.config.advantage_scale == "group"
        return ppo_math.grpo_advantages(gains[None], penalties[None], scales)[0]


ESTIMATORS: dict[str, type[Estimator]] = {
    "gae": GAE,
    "rloo": RLOO,
    "grpo": GRPO,
}


def make_estimator(config: RLHFConfig, models: Models, state: LearningState) -> Estimator:
    return ESTIMATORS[config.advantage_estimator](config, models, state)


def has_finite_rewards(samples: Sequence[Experience]) -> bool:
    return all(math.isfinite(sample.reward) for sample in samples)


def scored_actions(samples: Sequence[Experience], device: torch.device) -> Tensor:
    """For each action, whether its answer has a score."""
    return on_device(np.repeat([sample.is_scored for sample in samples], answer_lengths(samples)), device)
