"""The preference losses, as pure functions. docs/algorithms.md has their equations.

An answer's *reward* is beta times its log-ratio to the reference, or under SimPO beta times its own log-prob.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def dpo_loss(chosen_rewards: Tensor, rejected_rewards: Tensor, label_smoothing: float) -> Tensor:
    """The loss of each pair. Given rewards that are means over the tokens, it is DPO normalised by length."""
    margin = chosen_rewards - rejected_rewards
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def ipo_loss(chosen_rewards: Tensor, rejected_rewards: Tensor, beta: float) -> Tensor:
    """The loss of each pair, which is least where the log-ratios are 1 / (2 beta) apart."""
    gap = (chosen_rewards - rejected_rewards) / beta
    return (gap - 1 / (2 * beta)) ** 2


def simpo_loss(chosen_rewards: Tensor, rejected_rewards: Tensor, gamma: float, label_smoothing: float) -> Tensor:
    """The loss of each pair. The chosen answer must win by the margin `gamma`."""
    return dpo_loss(chosen_rewards - gamma, rejected_rewards, label_smoothing)


def kto_loss(rewards: Tensor, is_good: Tensor, baseline: float, weights: tuple[float, float]) -> Tensor:
    """The loss of each answer, which should be above the baseline if it is good, and below if it is bad.

    `weights` are those of a good answer and of a bad one.
    """
    good_weight, bad_weight = weights
    above = rewards - baseline
    return torch.where(is_good, good_weight * torch.sigmoid(-above), bad_weight * torch.sigmoid(above))


def sft_loss(logprob_sums: Tensor, mean_length: float) -> Tensor:
    """A term for each answer, whose mean over the answers is the next-token loss over all their tokens."""
    return -logprob_sums / mean_length
