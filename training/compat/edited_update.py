"""An update whose rewards, advantages or losses come from a trainer's own methods.

Those see each batch whole, so our chunks cannot change their result. A pass with no gradients gives them the present
log-probs and values, and the training pass then follows their slopes, one micro-batch at a time.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dschat.compat.learner import Learner, Sample
from dschat.compat.padded_maths import STOCK_METHODS, Linearised, PaddedBatch, PaddedMaths, changed_methods, last_tokens
from dschat.step3_rlhf_finetuning import ppo_math
from dschat.step3_rlhf_finetuning.advantages import old_policy
from dschat.utils.errors import UserError
from dschat.utils.job import ranks

CRITIC_METHODS = {"get_advantages_and_returns", "critic_loss_fn"}


class EditedBatch:
    """`samples` are those of all ranks, and `own` is where this rank's `experience` stands among them."""

    def __init__(
        self, trainer: PaddedMaths, learner: Learner, experience: Mapping[str, Tensor], samples: list[Sample],
        own: slice,
    ) -> None:  # fmt: skip
        self.learner, self.samples, self.own, engine = learner, samples, own, learner.engine
        if not engine.critic and (idle := sorted(changed_methods(trainer) & CRITIC_METHODS)):
            raise UserError(
                f"{idle[0]} is overridden, but would never be called: "
                f"--advantage_estimator {learner.config.advantage_estimator} has no critic."
            )
        weights = {weight for model in engine.trained for weight in model.module.parameters()}
        self.batch = batch = PaddedBatch(trainer, experience, weights)
        rewards = batch.rewards(trainer.compute_rewards)
        if engine.critic:
            penalty = learner.config.missing_eos_penalty or 0.0
            penalties = rewards.new_tensor([[-penalty * (not sample.stopped)] for sample in samples[own]])
            rewards = rewards.scatter_add(1, last_tokens(batch.is_answer), penalties)
            self.advantages, self.returns = batch.advantages_and_returns(rewards)
        else:  # groups compare whole answers, so each score changes by the sum of the changes to its rewards
            changes = (rewards - batch.rewards(partial(STOCK_METHODS["compute_rewards"], trainer))).sum(1)
            for sample, change in zip(samples, ranks.concatenate(changes.tolist()), strict=True):
                sample.reward += change
            learner.compare_answers(samples)
            self.advantages = batch.padded([np.full(len(sample.answer), sample.advantage) for sample in samples[own]])
        self.logprobs, self.values = zip(*old_policy(engine, samples)[own], strict=True)
        self.linearise_actor_loss()
        if engine.critic:
            self._hand_over("critic_loss", batch.linearised("critic_loss_fn", self.values, "value", self.returns))

    def _hand_over(self, name: str, own: list[Linearised]) -> None:
        for sample, loss in zip(self.samples, ranks.concatenate(own), strict=True):
            self.learner.given_losses.setdefault(sample, {})[name] = loss

    def linearise_actor_loss(self) -> None:
        self._hand_over(
            "actor_loss", self.batch.linearised("actor_loss_fn", self.logprobs, "logprobs", self.advantages)
        )


def whiten(batches: Sequence[EditedBatch]) -> None:
    """--whiten_advantages spans the whole update, so the actor's loss is asked for again once that is complete."""
    own = [part for edited in batches for part in edited.batch.by_answer(edited.advantages)]
    by_rank = ranks.gather(np.concatenate(own))
    whitened = ppo_math.whiten(torch.from_numpy(np.concatenate(by_rank))).split(list(map(len, by_rank)))[ranks.rank()]
    parts = iter(whitened.split(list(map(len, own))))
    for edited in batches:
        edited.advantages = edited.batch.padded([next(parts).numpy() for _ in edited.logprobs])
        edited.linearise_actor_loss()
