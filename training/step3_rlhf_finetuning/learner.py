"""From samples to an update, for main.py and the Python API. To change the loss, edit `Learner.losses`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dschat.utils.engine import passes
from dschat.utils.engine.trained import Outcome, Trained, step_together
from dschat.utils.job import ranks, watchdog
from dschat.utils.packing import Pack, on_device

from . import ppo_math
from .experience import Sample, answer_lengths, joined, pack_answers, split_answers
from .flags import RLHFConfig
from .metrics import Stopwatch, answer_metrics
from .reward_function import RewardFunction
from .rewards import Rewards
from .rlhf_engine import DeepSpeedRLHFEngine

CPU = torch.device("cpu")
PER_TOKEN_SUMS = ("actor_loss", "critic_loss", "entropy", "logprob_gap", "kl")


class Learner:
    """Its methods take and give lists that are the same on every rank; each rank works on a share."""

    def __init__(self, engine: DeepSpeedRLHFEngine, config: RLHFConfig, function: RewardFunction | None = None) -> None:
        self.engine, self.config, self.device = engine, config, ranks.device()
        self.rewards = Rewards(engine, config, function)
        self.kl_ctl, self.updates_done = config.kl_ctl, 0
        self.lam = config.lam if config.lam is not None else 1.0 if engine.has_value_head else 0.95
        self.clock = Stopwatch()

    def score(self, samples: list[Sample]) -> None:
        """Gives each sample its reward and its reference log-probs."""
        with self.clock.timing("score_s"):
            complete_rewards = self.rewards.start(samples)
            if reference := self.engine.ref:

                def logprobs(batch: list[Sample]) -> list[np.ndarray]:
                    return split_answers(reference(pack_answers(batch, self.device)).logprobs, batch)

                results = self.without_gradients("reference pass", samples, [reference], logprobs)
                for sample, result in zip(samples, results, strict=True):
                    sample.ref_logprobs = result
            complete_rewards()

    def without_gradients(self, phase: str, samples: Sequence[Any], models: passes.Runnables, work: Any) -> list[Any]:
        return passes.run_without_gradients(phase, samples, list(map(len, samples)), self.engine.chunks, models, work)

    @property
    def trained(self) -> list[Trained]:
        return [model for model in (self.engine.actor, self.engine.critic) if model]

    def _forward(self, samples: list[Sample], with_entropy: bool = False) -> tuple[Any, Tensor | None]:
        pack, critic = pack_answers(samples, self.device), self.engine.critic
        scores = self.engine.actor(pack, with_entropy)
        return scores, critic(scores.hidden if self.engine.has_value_head else pack) if critic else None

    def remember_old(self, samples: Sequence[Sample]) -> None:
        """The two passes that PPO needs when an update's own forward pass cannot stand in for them."""
        if not (samples := [sample for sample in dict.fromkeys(samples) if sample.old_logprobs is None]):
            return

        def old(batch: list[Sample]) -> list[tuple[np.ndarray, np.ndarray | None]]:
            scores, values = self._forward(batch)
            by_answer = [None] * len(batch) if values is None else split_answers(values, batch)
            return list(zip(split_answers(scores.logprobs, batch), by_answer, strict=True))

        with self.clock.timing("score_s"):
            results = self.without_gradients("old log-prob pass", samples, self.trained, old)
        for sample, result in zip(samples, results, strict=True):
            sample.old_logprobs, sample.old_values = result

    def calibrate_value_head(self, samples: Sequence[Sample]) -> None:
        """Once, on the first samples with finite rewards: the features' mean and deviation, and the mean return."""
        head = self.engine.critic.module if self.engine.critic and self.engine.has_value_head else None
        if head is None or head.is_calibrated or not all(math.isfinite(sample.reward) for sample in samples):
            return

        def moments(batch: list[Sample]) -> list[tuple[np.ndarray, np.ndarray]]:
            scores = self.engine.actor(pack_answers(batch, self.device))
            parts = scores.hidden.split(answer_lengths(batch))
            sums = torch.stack([torch.stack([part.double().sum(0), part.double().square().sum(0)]) for part in parts])
            return list(zip(split_answers(scores.logprobs, batch), sums.cpu().numpy(), strict=True))

        with self.clock.timing("score_s"):
            results = self.without_gradients("value head's calibration", samples, [self.engine.actor], moments)
        logprobs, sums = zip(*results, strict=True)
        for sample, own in zip(samples, logprobs, strict=True):
            sample.old_logprobs, sample.old_values = own, np.zeros_like(own)
        mean, mean_square = torch.from_numpy(sum(sums) / sum(answer_lengths(samples)))
        mean_return = float(self._targets(samples, CPU, lam=1.0)[1].mean())
        head.calibrate(mean, (mean_square - mean**2).clamp(min=0).sqrt(), mean_return)
        for sample in samples:
            sample.old_values = np.full(len(sample.answer), mean_return, np.float32)

    def compare_answers(self, samples: list[Sample]) -> None:
        """Under RLOO and GRPO: each answer's advantage among the answers to its prompt, which must be adjacent."""
        if self.config.advantage_estimator == "gae":
            return
        if self.engine.ref:
            self.remember_old(samples)
        pairs = torch.tensor([(sample.reward, self.kl_ctl * sample.kl) for sample in samples], dtype=torch.float64)
        rewards, penalties = pairs.view(-1, self.config.samples_per_prompt, 2).unbind(2)
        if self.config.advantage_estimator == "rloo":
            advantages = ppo_math.rloo_advantages(rewards - penalties)
        else:
            advantages = ppo_math.grpo_advantages(rewards, penalties)
        for sample, advantage in zip(samples, advantages.flatten().tolist(), strict=True):
            sample.advantage = advantage

    def _targets(
        self, samples: Sequence[Sample], device: torch.device, logprobs: Tensor | None = None,
        values: Tensor | None = None, lam: float | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Advantages and returns. `logprobs` and `values` stand in for old ones that the samples lack."""
        lengths = answer_lengths(samples)
        if self.engine.critic is None:
            advantages = on_device(np.repeat(np.array([s.advantage for s in samples], np.float32), lengths), device)
            return advantages, advantages
        old_logprobs, old_values = (
            joined(samples, "old_logprobs", device, logprobs),
            joined(samples, "old_values", device, values),
        )
        scores = on_device(np.array([sample.reward for sample in samples], np.float32), device)
        ref_logprobs = joined(samples, "ref_logprobs", device, old_logprobs)
        rewards = ppo_math.token_rewards(old_logprobs, ref_logprobs, scores, lengths, self.kl_ctl)
        return ppo_math.gae(rewards, old_values, lengths, self.config.gamma, self.lam if lam is None else lam)

    def losses(self, samples: list[Sample], whitened: dict[Sample, np.ndarray] | None = None) -> dict[str, Tensor]:
        """One micro-batch's per-token values. The update trains on `actor_loss` and `critic_loss`."""
        scores, values = self._forward(samples, with_entropy=True)
        old_logprobs = joined(samples, "old_logprobs", self.device, scores.logprobs)
        advantages, returns = self._targets(samples, self.device, scores.logprobs, values)
        if whitened:
            advantages = on_device(np.concatenate([whitened[sample] for sample in samples]), self.device)
        actor_loss = ppo_math.policy_loss(scores.logprobs, old_logprobs, advantages, self.config.cliprange)
        critic_loss = torch.zeros_like(actor_loss)
        if values is not None:
            old_values = joined(samples, "old_values", self.device, values)
            critic_loss = ppo_math.value_loss(values, old_values, returns, self.config.cliprange_value)
        return {
            "actor_loss": actor_loss,
            "critic_loss": critic_loss,
            "entropy": scores.entropy,
            "logprob_gap": (old_logprobs - joined(samples, "sampler_logprobs", self.device, old_logprobs)).abs(),
            "kl": old_logprobs - joined(samples, "ref_logprobs", self.device, old_logprobs),
        }

    def update(
        self,
        batches: list[list[Sample]],
        later: Sequence[Sample] = (),
        blocks: Sequence[list[int]] = (),
        unsup_coef: float = 0,
    ) -> tuple[Outcome, dict[str, Any]]:
        """One optimizer step. `later` are samples that will outlive it; `blocks` are unsupervised text."""
        samples = [sample for batch in batches for sample in batch]
        whitened, engine = self._prepare(samples, later), self.engine
        actor_learns = self.updates_done >= self.config.critic_warmup_steps
        blocks, tokens = blocks if actor_learns else (), sum(answer_lengths(samples))
        sums = torch.zeros(len(PER_TOKEN_SUMS) + 1, device=self.device)
        with self.clock.timing("train_s"), passes.training(engine.chunks):
            budget = engine.chunks.micro_batch_tokens
            for micro in passes.micro_batches(samples, list(map(len, samples)), budget, self.trained):
                watchdog.beat()
                own = {name: part.sum() * micro.weight for name, part in self.losses(micro.items, whitened).items()}
                engine.actor.backward(own["actor_loss"] / tokens, micro.last and not blocks)
                if engine.critic:
                    engine.critic.backward(own["critic_loss"] / tokens, micro.last)
                sums[:-1] += torch.stack([own[name].detach() for name in PER_TOKEN_SUMS])
            if blocks:
                sums[-1] = self._learn_from_text(blocks, unsup_coef)
            outcome = step_together(self.trained, held=[] if actor_learns else [engine.actor])
            if engine.actor_ema and outcome == "applied" and actor_learns:
                engine.actor_ema.update(len(batches))
        self.updates_done += 1
        return outcome, self._metrics(samples, ranks.total(sums).tolist())

    def _prepare(self, samples: list[Sample], later: Sequence[Sample]) -> dict[Sample, np.ndarray] | None:
        """Runs the old passes if any sample needs them. Returns whitened advantages, if those are wanted."""
        config = self.config
        has_old = set(later) & set(samples) or any(sample.old_logprobs is not None for sample in samples)
        needs_old = has_old or config.whiten_advantages or config.actor_dropout or config.critic_dropout
        self.remember_old([*samples, *later] if needs_old else later)
        if not config.whiten_advantages:
            return None
        return dict(zip(samples, split_answers(ppo_math.whiten(self._targets(samples, CPU)[0]), samples), strict=True))

    def text_losses(self, blocks: Sequence[list[int]]) -> Tensor:
        return -self.engine.actor(Pack.predicting(blocks, [1] * len(blocks), self.device)).logprobs

    def _learn_from_text(self, blocks: Sequence[list[int]], coefficient: float) -> Tensor:
        """It joins the same update, with its own token count as denominator."""
        actor, lengths, total = self.engine.actor, list(map(len, blocks)), torch.zeros((), device=self.device)
        for micro in passes.micro_batches(blocks, lengths, self.engine.chunks.micro_batch_tokens, [actor]):
            watchdog.beat()
            loss = self.text_losses(micro.items).sum() * micro.weight / (sum(lengths) - len(lengths))
            actor.backward(coefficient * loss, micro.last)
            total += loss.detach()
        return total

    def state(self) -> dict[str, Any]:
        return {"kl_ctl": self.kl_ctl, "updates_done": self.updates_done, "texts_cut": self.rewards.texts_cut}

    def load_state(self, state: dict[str, Any]) -> None:
        self.kl_ctl = state["kl_ctl"] if self.config.target_kl else self.config.kl_ctl
        self.updates_done, self.rewards.texts_cut = state["updates_done"], state["texts_cut"]

    def _metrics(self, samples: list[Sample], sums: list[float]) -> dict[str, Any]:
        tokens, totals = sum(answer_lengths(samples)), dict(zip(PER_TOKEN_SUMS, sums, strict=False))
        kl, kl_ctl = totals["kl"] / len(samples), self.kl_ctl
        if self.config.target_kl and math.isfinite(kl) and self.updates_done > self.config.critic_warmup_steps:
            self.kl_ctl = ppo_math.adapted_kl_ctl(kl_ctl, kl, self.config.target_kl)
        return answer_metrics(samples) | {
            "kl": kl if self.engine.ref else None,
            "kl_ctl": kl_ctl,
            "entropy": totals["entropy"] / tokens,
            "actor_loss": totals["actor_loss"] / tokens,
            "critic_loss": totals["critic_loss"] / tokens if self.engine.critic else None,
            "unsupervised_loss": sums[-1],
            "logprob_gap": totals["logprob_gap"] / tokens,
            "reward_texts_cut": self.rewards.texts_cut,
            "learning_rate": self.engine.actor.learning_rate,
            "grad_norm": self.engine.actor.grad_norm,
        }
