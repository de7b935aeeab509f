"""The last stage: one optimizer step, in micro-batches."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dschat.utils.engine import passes
from dschat.utils.engine.trained import Outcome, step_together
from dschat.utils.job import ranks, watchdog
from dschat.utils.packing import Pack, on_device

from .advantages import Whitened, answer_advantages, gae_lambda, inseparable, token_targets
from .flags import RLHFConfig
from .losses import Loss, TokenBatch
from .models import Models
from .samples import Experience, answer_lengths, joined

LossesOf = Callable[[list[Experience]], Mapping[str, Loss]]  # runs the models on one micro-batch


def training_pass(
    models: Models, samples: Sequence[Experience], config: RLHFConfig, kl_ctl: float,
    whitened: Whitened | None = None,
) -> TokenBatch:  # fmt: skip
    """Runs actor and critic on a micro-batch, and lays out everything that a loss may need."""
    (scores, values), device = models.forward(samples, with_entropy=True), ranks.device()
    old_logprobs = joined(samples, "old_logprobs", device, scores.logprobs)
    old_values = None if values is None else joined(samples, "old_values", device, values)
    ref_logprobs = joined(samples, "ref_logprobs", device, old_logprobs)
    if old_values is None:
        advantages = returns = answer_advantages(samples, old_logprobs - ref_logprobs, models, config, kl_ctl)
    else:
        discounts = config.gamma, gae_lambda(config, models)
        advantages, returns = token_targets(samples, old_logprobs, old_values, kl_ctl, *discounts)
    if whitened:
        advantages = on_device(np.concatenate([whitened[sample] for sample in samples]), device)
    teacher_logprobs = joined(samples, "teacher_logprobs", device) if models.teacher else None
    if teacher_logprobs is not None:
        advantages = advantages + teacher_logprobs - old_logprobs
    return TokenBatch(
        lengths=answer_lengths(samples),
        logprobs=scores.logprobs,
        entropy=scores.entropy,
        values=values,
        old_logprobs=old_logprobs,
        old_values=old_values,
        ref_logprobs=ref_logprobs,
        sampler_logprobs=joined(samples, "sampler_logprobs", device, old_logprobs),
        advantages=advantages,
        returns=returns,
        teacher_logprobs=teacher_logprobs,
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


def _micro_batches(samples: Sequence[Experience], models: Models) -> list[passes.MicroBatch[list[Experience]]]:
    runs, chunks = inseparable(samples, models), models.chunks
    lengths, texts = [sum(map(len, run)) for run in runs], [[sample.tokens for sample in run] for run in runs]
    return passes.micro_batches(runs, lengths, chunks.micro_batch_tokens, models.trained, texts, chunks.keys_per_token)


def update(
    models: Models, batches: Sequence[Sequence[Experience]], losses_of: LossesOf, text: UnsupervisedText,
    actor_learns: bool = True, idle: Collection[Experience] = (),
) -> tuple[Outcome, dict[str, float]]:  # fmt: skip
    """Gives the mean of each loss and of each of its metrics, and the tokens of the pass.

    The `idle` samples get no pass, but stay in the denominators. If all are idle, one still runs, so that the optimizer
    steps as it would have.
    """
    samples, means = [sample for batch in batches for sample in batch], Means()
    active = [sample for sample in samples if sample not in idle] or [min(samples, key=len)]
    whole, passed, with_text = _denominators(samples), _denominators(active), actor_learns and text.blocks
    micro_batches = _micro_batches(active, models)
    with passes.training(models.chunks):
        for micro in micro_batches:
            watchdog.beat()
            losses = losses_of(items := [sample for run in micro.items for sample in run])
            for role, model in zip(("actor", "critic"), models.trained, strict=False):
                own = [loss for loss in losses.values() if loss.trains == role]
                total = torch.stack([loss.terms.sum() * micro.weight / whole[loss.per] for loss in own]).sum()
                model.backward(total, micro.last and not (role == "actor" and with_text))
            for name, loss in losses.items() if micro.weight else ():
                share = passed[loss.per] / whole[loss.per] if loss.trains else 1  # an idle sample's terms are 0
                means.add(name, loss.terms * share, _denominators(items)[loss.per])
                for metric, values in loss.metrics.items():
                    means.add(metric, values, values.numel())
        if with_text:
            _learn_from_text(models, text, means)
        outcome = step_together(models.trained, held=[] if actor_learns else [models.actor])
        if models.actor_ema and outcome == "applied" and actor_learns:
            models.actor_ema.update(len(batches))
    tokens = {"tokens": sum(map(len, samples)), "tokens_computed": passes.tokens_computed(micro_batches)}
    return outcome, means.over_all_ranks() | tokens


def _learn_from_text(models: Models, text: UnsupervisedText, means: Means) -> None:
    lengths = list(map(len, text.blocks))
    for micro in passes.micro_batches(text.blocks, lengths, models.chunks.micro_batch_tokens, [models.actor]):
        watchdog.beat()
        terms = text.losses(models, micro.items)
        loss = terms.sum() * micro.weight / (sum(lengths) - len(lengths))
        models.actor.backward(text.coefficient * loss, micro.last)
        if micro.weight:
            means.add("unsupervised_loss", terms, len(terms))
