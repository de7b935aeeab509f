"""The maths of PPO, RLOO and GRPO. Per-token tensors are [tokens]: the answers laid end to end, with `lengths`."""

from collections.abc import Sequence

import torch
from torch import Tensor


def tokens_to_go(lengths: Sequence[int], device: torch.device) -> Tensor:
    """For each token, how many follow it in its own answer."""
    return torch.cat([torch.arange(length - 1, -1, -1) for length in lengths]).to(device, non_blocking=True)


def token_rewards(
    logprobs: Tensor, ref_logprobs: Tensor, scores: Tensor, lengths: Sequence[int], kl_ctl: float
) -> Tensor:
    """The KL penalty on every token, and each answer's score on its last."""
    is_last = tokens_to_go(lengths, logprobs.device) == 0
    return torch.zeros_like(logprobs).masked_scatter(is_last, scores) - kl_ctl * (logprobs - ref_logprobs)


def gae(rewards: Tensor, values: Tensor, lengths: Sequence[int], gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Advantages and returns. The sum over later tokens doubles its reach in each round of the loop."""
    to_go = tokens_to_go(lengths, rewards.device)
    advantages = rewards + gamma * torch.where(to_go > 0, values.roll(-1), 0) - values
    reach = 1
    while reach < max(lengths):
        advantages = advantages + (gamma * lam) ** reach * torch.where(to_go >= reach, advantages.roll(-reach), 0)
        reach *= 2
    return advantages, advantages + values


def rloo_advantages(returns: Tensor) -> Tensor:
    """Each answer against the mean of the others to its prompt. `returns` is [prompts, samples]."""
    return returns - (returns.sum(1, keepdim=True) - returns) / (returns.shape[1] - 1)


def grpo_advantages(returns: Tensor, penalties: Tensor | None = None, scales: bool = True) -> Tensor:
    """Each answer's score in deviations from its prompt's mean, less its centred penalty. Both are [prompts, samples].

    The penalties are not scaled: in a group of equal scores, that would turn their noise into full-size advantages.
    """
    advantages = returns - returns.mean(1, keepdim=True)
    if scales:
        advantages = advantages / (returns.std(1, keepdim=True) + 1e-6)
    if penalties is not None:
        advantages = advantages - (penalties - penalties.mean(1, keepdim=True))
    return advantages


def whiten(advantages: Tensor) -> Tensor:
    return (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    """Clipped PPO loss per token; the caller reduces."""
    ratio = (logprobs - old_logprobs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + (clip_high or clip)) * advantages)


def is_clipped(log_ratio: Tensor, advantages: Tensor, clip: float, clip_high: float) -> Tensor:
    """The tokens from which the clip of `policy_loss` takes the gradient."""
    ratio = log_ratio.exp()
    return ((ratio < 1 - clip) & (advantages < 0)) | ((ratio > 1 + clip_high) & (advantages > 0))


def answer_means(values: Tensor, lengths: Sequence[int]) -> Tensor:
    """For each token, the mean over its answer."""
    return torch.cat([part.mean().expand(len(part)) for part in values.split(list(lengths))])


def gspo_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, lengths: Sequence[int], clip: float, clip_high: float
) -> Tensor:
    """PPO's loss with each answer's geometric mean ratio in place of its tokens' own. An answer's terms add up to its
    loss. The ratio's slope is each token's own, so that advantages may differ within an answer."""
    shifted_old = (logprobs - answer_means(logprobs - old_logprobs, lengths)).detach()
    terms = policy_loss(logprobs, shifted_old, advantages, clip, clip_high)
    return torch.cat([part / len(part) for part in terms.split(list(lengths))])


def cispo_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, cap: float) -> Tensor:
    """The ratio is only a capped weight, so every token keeps a gradient."""
    return -(logprobs - old_logprobs).exp().clamp(max=cap).detach() * advantages * logprobs


def sampler_weights(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float) -> Tensor:
    """Corrects for a sampler whose rounding differs from the trainer's. Both log-probs are of the whole distribution,
    so what top-k or top-p has cut off is not taken for a gap."""
    return (old_logprobs - sampler_logprobs).exp().clamp(max=cap)


def overlong_penalty(length: int, limit: int, tokens: int) -> float:
    """A penalty that grows from 0, `tokens` short of the limit, to 1 at the limit."""
    return max(0, length - (limit - tokens)) / tokens if tokens else 0.0


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Clipped squared error per token, halved; the caller reduces."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def adapted_kl_ctl(kl_ctl: float, kl: float, target: float) -> float:
    """The weight rises while the KL is above its target and falls while below, by at most a tenth in one update."""
    return kl_ctl * (1 + 0.5 * min(0.2, max(-0.2, kl / target - 1)))
