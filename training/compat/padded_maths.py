"""PPO's maths as the methods of DeepSpeed-Chat's trainer, and what follows when a subclass changes them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dschat.step3_rlhf_finetuning import ppo_math
from dschat.step3_rlhf_finetuning.flags import RLHFConfig
from dschat.step3_rlhf_finetuning.losses import TokenBatch, actor_loss
from dschat.utils.errors import UserError


class PaddedMaths:
    """The methods that a subclass of the trainer may override.

    Per-token tensors are [rows, tokens - 1], and answers begin at `start`, which is the prompts' width less one.
    """

    config: RLHFConfig
    kl_ctl: float
    clip_reward_value: float
    cliprange: float
    cliprange_value: float
    gamma: float
    lam: float

    def _score_limits(self) -> tuple[float, float]:
        limit = self.clip_reward_value or math.inf
        return -limit, limit

    def compute_rewards(
        self, prompts: Tensor, log_probs: Tensor, ref_log_probs: Tensor, reward_score: Tensor, action_mask: Tensor
    ) -> Tensor:
        """The KL penalty on every token, and the clipped score on each answer's last."""
        scores = torch.where(reward_score.isfinite(), reward_score.clamp(*self._score_limits()), math.nan)
        penalties = -self.kl_ctl * (log_probs - ref_log_probs)
        return penalties.scatter_add(1, last_tokens(action_mask), scores.to(penalties).view(-1, 1))

    def get_advantages_and_returns(self, values: Tensor, rewards: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Gives both from `start` on. Values and rewards are 0 past the end of each answer."""
        values = values[:, start:]
        rewards = rewards[:, start:]
        lengths = [values.shape[1]] * len(values)
        advantages, returns = ppo_math.gae(rewards.flatten(), values.flatten(), lengths, self.gamma, self.lam)
        return advantages.view_as(values).detach(), returns.view_as(values)

    def actor_loss_fn(self, logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor) -> Tensor:
        """The loss that `args.policy_loss` names."""
        is_action = mask.bool()
        old = old_logprobs[is_action]
        batch = TokenBatch(
            lengths=[length for length in is_action.sum(1).tolist() if length],
            logprobs=logprobs[is_action],
            entropy=torch.zeros_like(old),
            values=None,
            old_logprobs=old,
            old_values=None,
            ref_logprobs=old,
            sampler_logprobs=old,
            advantages=advantages[is_action],
            returns=advantages[is_action],
        )
        loss = actor_loss(batch, replace(self.config, cliprange=float(self.cliprange)))
        return loss.terms.sum() / (len(batch.lengths) if loss.per == "answer" else len(old))

    def critic_loss_fn(self, values: Tensor, old_values: Tensor, returns: Tensor, mask: Tensor) -> Tensor:
        return (ppo_math.value_loss(values, old_values, returns, self.cliprange_value) * mask).sum() / mask.sum()


STOCK_METHODS = {name: method for name, method in vars(PaddedMaths).items() if callable(method) and name[0] != "_"}


def changed_methods(trainer: PaddedMaths) -> set[str]:
    """The methods that a subclass has overridden, or that were assigned on the instance or the class."""
    return {
        name for name, stock in STOCK_METHODS.items() if getattr(getattr(trainer, name), "__func__", None) is not stock
    }


def last_tokens(mask: Tensor) -> Tensor:
    """[rows, 1]: the column of each row's last real token."""
    return mask.long().cumsum(1).argmax(1, keepdim=True)


class Linearised(NamedTuple):
    """A loss over a whole batch, for one of its answers. With the slopes, micro-batches give that loss's gradient."""

    value: float
    slopes: np.ndarray  # by each token's log-prob or value, times the batch's tokens


class PaddedBatch:
    """This rank's batch, on its way through a trainer's own methods."""

    def __init__(self, trainer: PaddedMaths, experience: Mapping[str, Tensor], weights: set[Tensor]) -> None:
        self.trainer = trainer
        self.weights = weights
        self.experience = {name: value.detach() for name, value in experience.items() if isinstance(value, Tensor)}
        self.start = experience["prompts"].shape[1] - 1
        self.action_mask = experience["attention_mask"][:, 1:]
        self.is_answer = self.action_mask.bool().clone()
        self.is_answer[:, : self.start] = False

    def _checked(self, method: str, result: object, shape: Sequence[int]) -> Tensor:
        if not isinstance(result, Tensor) or list(result.shape) != list(shape):
            found = f"one of shape {list(result.shape)}" if isinstance(result, Tensor) else f"{result!r:.60}"
            raise UserError(f"{method} must give a tensor of shape {list(shape)}, not {found}.")
        return result.detach().float()

    def rewards(self, compute_rewards: Callable[..., Tensor]) -> Tensor:
        """The per-token rewards, which are 0 outside the answers.

        DeepSpeed-Chat's own method, which people copy, puts the score one column past an answer's end. So what that
        column holds beyond the level of the padding goes to the answer's last token.
        """
        given = [self.experience[name].clone() for name in ("prompts", "logprobs", "ref_logprobs", "rewards")]
        rewards = self._checked("compute_rewards", compute_rewards(*given, self.action_mask), self.is_answer.shape)
        last = last_tokens(self.is_answer)
        width = rewards.shape[1]
        following = torch.where(last + 1 < width, rewards.gather(1, (last + 1).clamp(max=width - 1)), 0)
        level = torch.where(self.is_answer, 0, rewards).gather(1, torch.where(last + 2 < width, last + 2, 0))
        strays = torch.where(following == 0, 0, following - level)
        return torch.where(self.is_answer, rewards, 0).scatter_add(1, last, strays)

    def advantages_and_returns(self, rewards: Tensor) -> list[Tensor]:
        values = torch.where(self.is_answer, self.experience["value"], 0)
        results = self.trainer.get_advantages_and_returns(values, rewards, self.start)
        return [self._checked("get_advantages_and_returns", part, values[:, self.start :].shape) for part in results]

    def padded(self, by_answer: Sequence[np.ndarray]) -> Tensor:
        """Lays the answers' arrays out as a padded tensor that begins at `start`."""
        mask = self.is_answer[:, self.start :]
        flat = torch.from_numpy(np.concatenate(by_answer)).to(mask.device, torch.float32)
        return flat.new_zeros(mask.shape).masked_scatter(mask, flat)

    def by_answer(self, padded: Tensor) -> list[np.ndarray]:
        masks = self.is_answer[:, self.start :].cpu()
        return [row[mask].numpy() for row, mask in zip(padded.cpu(), masks, strict=True)]

    @torch.enable_grad()
    def linearised(self, method: str, outputs: Sequence[np.ndarray], old: str, targets: Tensor) -> list[Linearised]:
        """Calls a loss on the model's present `outputs`, the experience's entry `old`, and advantages or returns."""
        leaf = self.padded(outputs).requires_grad_()
        mask = self.action_mask[:, self.start :]
        loss = getattr(self.trainer, method)(leaf.clone(), self.experience[old][:, self.start :], targets, mask)
        value = float(self._checked(method, loss.squeeze() if isinstance(loss, Tensor) else loss, []))
        if not loss.requires_grad or _leaves(loss) & self.weights:
            raise UserError(
                f"{method} must reach the model through its first argument, and in no other way. For a loss that "
                "needs more, edit losses.py in a copy of step 3's folder (see docs/migration.md)."
            )
        leaf.grad = torch.zeros_like(leaf)
        torch.autograd.backward(loss)  # which also reaches any parameters that the subclass itself has
        gradient = leaf.grad
        return [Linearised(value, slopes) for slopes in self.by_answer(gradient * self.is_answer.sum())]


def _leaves(loss: Tensor) -> set[Tensor]:
    """The tensors that a backward pass from the loss would give gradients to."""
    seen = set()
    waiting = [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {node.variable for node in seen if hasattr(node, "variable")}
