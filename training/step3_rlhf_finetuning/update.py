"""The last stage: one optimizer step, in micro-batches."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dschat.utils.engine import passes
from dschat.utils.engine.trained import Outcome, step_together
from dschat.utils.job import ranks, watchdog
from dschat.utils.packing import Pack, on_device

from .advantages import gae_lambda, token_targets
from .flags import RLHFConfig
from .losses import Loss, TokenBatch
from .models import Models
from .samples import Experience, answer_lengths, joined


def training_pass(
    models: Models, samples: Sequence[Experience], config: RLHFConfig, kl_ctl: float,
    whitened: Mapping[Experience, np.ndarray] | None = None,
) -> TokenBatch:  # fmt: skip
    """Runs actor and critic on a micro-batch, and lays out everything that a loss may need."""
    (scores, values), device = models.forward(samples, with_entropy=True), ranks.device()
    old_logprobs = joined(samples, "old_logprobs", device, scores.logprobs)
    old_values = None if values is None else joined(samples, "old_values", device, values)
    discounts = config.gamma, gae_lambda(config, models)
    advantages, returns = token_targets(samples, old_logprobs, old_values, kl_ctl, *discounts)
    if whitened:
        advantages = on_device(np.concatenate([whitened[sample] for sample in samples]), device)
    return TokenBatch(
        lengths=answer_lengths(samples),
        logprobs=scores.logprobs,
        entropy=scores.entropy,
        values=values,
        old_logprobs=old_logprobs,
        old_values=old_values,
        ref_logprobs=joined(samples, "ref_logprobs", device, old_logprobs),
        sampler_logprobs=joined(samples, "sampler_logprobs", device, old_logprobs),
        advantages=advantages,
        returns=returns,
    )


def next_token_losses(models: Models, blocks: Sequence[list[int]]) -> Tensor:
    return -models.actor(Pack.predicting(blocks, [1] * len(blocks), ranks.device())).logprobs


@dataclass(frozen=True)
class UnsupervisedText:
    """It joins the same update, with its own token count as denominator."""

    blocks: Sequence[list[int]]
    coefficient: float
    losses: Callable[[Models, Sequence[list[int]]], Tensor] = next_token_losses


class Means:
    """Sums that stay on the device until the update ends, so that no micro-batch waits for it."""

    def __init__(self) -> None:
        self.sums: defaultdict[str, Tensor | float] = defaultdict(float)
        self.counts: Counter[str] = Counter()

    def add(self, name: str, values: Tensor, count: int) -> None:
        self.sums[name] += values.detach().sum(dtype=torch.float32)
        self.counts[name] += count

    def over_all_ranks(self) -> dict[str, float]:
        own = [(name, float(total), self.counts[name]) for name, total in self.sums.items()]
        sums, counts = defaultdict[str, float](float), Counter[str]()
        for name, total, count in ranks.concatenate(own):
            sums[name] += total
            counts[name] += count
        return {name: sums[name] / counts[name] for name in sums if counts[name]}


def _denominators(samples: Sequence[Experience]) -> dict[str, int]:
    return {"token": sum(answer_lengths(samples)), "answer": len(samples)}


def update(
    models: Models, batches: Sequence[Sequence[Experience]],
    losses_of: Callable[[list[Experience]], Mapping[str, Loss]], text: UnsupervisedText, actor_learns: bool = True,
) -> tuple[Outcome, dict[str, float]]:  # fmt: skip
    """Gives the mean of each loss and of each of its metrics. `losses_of` runs the models on one micro-batch."""
    samples, means = [sample for batch in batches for sample in batch], Means()
    whole, budget, with_text = _denominators(samples), models.chunks.micro_batch_tokens, actor_learns and text.blocks
    with passes.training(models.chunks):
        for micro in passes.micro_batches(samples, list(map(len, samples)), budget, models.trained):
            watchdog.beat()
            losses = losses_of(micro.items)
            for role, model in zip(("actor", "critic"), models.trained, strict=False):
                own = [loss for loss in losses.values() if loss.trains == role]
                total = torch.stack([loss.terms.sum() * micro.weight / whole[loss.per] for loss in own]).sum()
                model.backward(total, micro.last and not (role == "actor" and with_text))
            for name, loss in losses.items() if micro.weight else ():
                means.add(name, loss.terms, _denominators(micro.items)[loss.per])
                for metric, values in loss.metrics.items():
                    means.add(metric, values, values.numel())
        if with_text:
            _learn_from_text(models, text, means)
        outcome = step_together(models.trained, held=[] if actor_learns else [models.actor])
        if models.actor_ema and outcome == "applied" and actor_learns:
            models.actor_ema.update(len(batches))
    return outcome, means.over_all_ranks()


def _learn_from_text(models: Models, text: UnsupervisedText, means: Means) -> None:
    lengths = list(map(len, text.blocks))
    for micro in passes.micro_batches(text.blocks, lengths, models.chunks.micro_batch_tokens, [models.actor]):
        watchdog.beat()
        terms = text.losses(models, micro.items)
        loss = terms.sum() * micro.weight / (sum(lengths) - len(lengths))
        models.actor.backward(text.coefficient * loss, micro.last)
        if micro.weight:
            means.add("unsupervised_loss", terms, len(terms))
