"""An update whose rewards, advantages or losses come from a trainer's own methods.

Those see each batch whole, so our chunks cannot change their result. A pass with no gradients gives them the present
log-probs and values, and the training pass then follows their slopes, one micro-batch at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dschat.compat.padded_maths import STOCK_METHODS, Linearised, PaddedBatch, PaddedMaths, changed_methods, last_tokens
from dschat.step3_rlhf_finetuning import ppo_math
from dschat.step3_rlhf_finetuning.advantages import Estimator
from dschat.step3_rlhf_finetuning.losses import compute_losses
from dschat.step3_rlhf_finetuning.objective import Objective
from dschat.utils.engine.batches import Batch, Loss
from dschat.utils.errors import UserError
from dschat.utils.job import ranks
from dschat.utils.packing import on_device
from dschat.utils.rl.samples import Experience

CRITIC_METHODS = {"get_advantages_and_returns", "critic_loss_fn"}


class EditedBatch:
    """One batch with its losses. `samples` are those of all ranks, and `share` says which are this rank's."""

    def __init__(
        self,
        trainer: PaddedMaths,
        estimator: Estimator,
        experience: Mapping[str, Tensor],
        samples: list[Experience],
        share: slice,
    ) -> None:
        models = estimator.models
        never_called = [] if models.critic else sorted(changed_methods(trainer) & CRITIC_METHODS)
        if never_called:
            raise UserError(
                f"{never_called[0]} is overridden, but would never be called: "
                f"--advantage_estimator {estimator.config.advantage_estimator} has no critic."
            )
        self.share = share
        self.losses: dict[str, list[Linearised]] = {}  # by name, for each of the samples
        weights = {weight for model in models.trainer.models for weight in model.module.parameters()}
        self.batch = batch = PaddedBatch(trainer, experience, weights)

        rewards = batch.rewards(trainer.compute_rewards)
        if models.critic:
            penalty = estimator.config.missing_eos_penalty or 0.0
            penalties = rewards.new_tensor([[0.0 if sample.stopped else -penalty] for sample in samples[share]])
            rewards = rewards.scatter_add(1, last_tokens(batch.is_answer), penalties)
            self.advantages, returns = batch.advantages_and_returns(rewards)
        else:  # groups compare whole answers, so each reward changes by the sum of the changes to its tokens'
            stock_rewards = batch.rewards(partial(STOCK_METHODS["compute_rewards"], trainer))
            changes = ranks.concatenate((rewards - stock_rewards).sum(1).tolist())
            samples = [
                replace(sample, reward=sample.reward + change) for sample, change in zip(samples, changes, strict=True)
            ]
            samples = estimator.estimate(samples, outliving=range(len(samples)))
            self.advantages = batch.padded([np.full(len(sample.answer), sample.advantage) for sample in samples[share]])
        self.samples = samples

        present = models.actor.forward([models.datum([sample]) for sample in samples], "old log-prob pass")[share]
        self.logprobs = [prediction.logprobs[0] for prediction in present]
        self.linearise_actor_loss()
        if models.critic:
            values = [prediction.values[0] for prediction in present]
            self.losses["critic_loss"] = ranks.concatenate(batch.linearised("critic_loss_fn", values, "value", returns))

    def linearise_actor_loss(self) -> None:
        experience = self.batch.experience
        advantages = self.advantages
        if "teacher_logprobs" in experience:
            advantages = advantages + (experience["teacher_logprobs"] - experience["logprobs"])[:, self.batch.start :]
        losses = self.batch.linearised("actor_loss_fn", self.logprobs, "logprobs", advantages)
        self.losses["actor_loss"] = ranks.concatenate(losses)


def whiten(batches: Sequence[EditedBatch]) -> None:
    """--whiten_advantages spans the whole update, so the actor's loss is asked for again once that is complete."""
    by_answer = [part for edited in batches for part in edited.batch.by_answer(edited.advantages)]
    by_rank = ranks.gather(np.concatenate(by_answer))
    whitened = ppo_math.whiten(torch.from_numpy(np.concatenate(by_rank)))
    share = whitened.split([len(advantages) for advantages in by_rank])[ranks.rank()]
    parts = iter(share.split([len(advantages) for advantages in by_answer]))
    for edited in batches:
        edited.advantages = edited.batch.padded([next(parts).numpy() for _ in edited.logprobs])
        edited.linearise_actor_loss()


@dataclass(frozen=True)
class EditedObjective(Objective):
    """Step 3's losses, with those of the actor and the critic replaced by the trainer's own."""

    given: Mapping[Experience, Mapping[str, Linearised]] = field(default_factory=dict)

    @staticmethod
    def of(estimator: Estimator, batches: Sequence[EditedBatch]) -> "EditedObjective":
        given = {}
        for edited in batches:
            for number, sample in enumerate(edited.samples):
                given[sample] = {name: losses[number] for name, losses in edited.losses.items()}
        return EditedObjective(estimator, given=given)

    def losses(self, batch: Batch) -> dict[str, Loss]:
        config = self.estimator.config
        tokens = self.token_batch(batch)
        losses = compute_losses(tokens, config)
        for name in self.given[tokens.samples[0]]:
            given = [self.given[sample][name] for sample in tokens.samples]
            outputs = tokens.logprobs if name == "actor_loss" else tokens.values
            assert outputs is not None
            slopes = on_device(np.concatenate([loss.slopes for loss in given]), batch.device)
            if name == "actor_loss" and config.weight_cap:
                slopes = slopes * ppo_math.sampler_weights(
                    tokens.old_logprobs, tokens.sampler_logprobs, config.weight_cap
                )
            values = np.repeat(np.array([loss.value for loss in given], np.float32), batch.lengths)
            terms = on_device(values, batch.device) + slopes * (outputs - outputs.detach())
            losses[name] = Loss(terms, trains=losses[name].trains)
        return losses
