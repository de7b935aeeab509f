"""Direct preference optimization and its kin: raise the better answers and lower the worse, relative to the start.

The flags are in flags.py, and the losses in losses.py.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

import numpy as np
from torch import Tensor

from dschat.api import (
    Batch,
    Datum,
    Encoded,
    HeldOutLoss,
    Loss,
    Recipe,
    SupervisedConfig,
    SupervisedInputs,
    SupervisedRun,
    Trainer,
    log,
    on_device,
    purposes,
    started,
)

from .flags import DPOConfig
from .losses import dpo_loss, ipo_loss, kto_loss, sft_loss, simpo_loss


class RowInfo(NamedTuple):
    """What a row's loss needs beside its log-probs. All that depends on other rows is from the whole update."""

    is_good: bool  # of the row's first answer
    sft_length: float  # the tokens of all chosen or good answers, over the number of rows
    kl: float  # KTO's estimate of how far the model has moved


def read_inputs(config: DPOConfig) -> SupervisedInputs:
    if config.preference_loss == "kto":
        return SupervisedInputs(config, purposes.RATED_ANSWERS, with_reference=True, extra_passes=2)
    # What two answers start with cancels out of a difference of sums, and out of nothing else.
    purpose = purposes.WHOLE_ANSWER_PAIRS if config.takes_means or config.sft_weight else purposes.PREDICTED_PAIRS
    return SupervisedInputs(config, purpose, with_reference=config.has_reference)


def to_data(trainer: Trainer, rows: Sequence[Encoded], kl: float = 0.0) -> list[Datum]:
    """Each pair or single answer, with the log-probs of any reference. Only the assistant's tokens count."""
    sft_length = fmean(len(row.loss_positions()) if row.is_good else 0 for row in rows) or 1.0
    data = []
    for row in rows:
        positions = (
            [row.loss_positions(), row.loss_positions(rejected=True)] if row.rejected else [row.loss_positions()]
        )
        data.append(Datum(row.texts, positions, info=RowInfo(row.is_good, sft_length, kl)))
    if not trainer.reference:
        return data
    predictions = trainer.reference.forward(data, "reference pass")
    return [
        replace(datum, arrays={"ref_logprobs": prediction.logprobs})
        for datum, prediction in zip(data, predictions, strict=True)
    ]


def estimate_kl(trainer: Trainer, rows: Sequence[Encoded], config: SupervisedConfig) -> float:
    """KTO's reference point: the mean log-ratio of answers to the wrong prompts, and at least 0."""
    assert trainer.reference
    if len(rows) < 2:
        return 0.0
    data = []
    for row, other in zip(rows, [rows[-1], *rows[:-1]], strict=True):
        tokens = (row.tokens[: row.start] + other.tokens[other.start :])[: config.max_seq_len]
        data.append(Datum([tokens], [range(row.start, len(tokens))]))
    now, at_start = (
        fmean(float(prediction.logprobs[0].sum()) for prediction in model.forward(data, "pass for KTO's KL"))
        for model in (trainer, trainer.reference)
    )
    return max(0.0, now - at_start)


def rewards_of(batch: Batch, config: DPOConfig) -> Tensor:
    """One for each answer."""
    log_ratios = batch.sums(batch.logprobs)
    if config.has_reference:
        log_ratios = log_ratios - batch.sums(batch.array("ref_logprobs"))
    if config.takes_means:
        log_ratios = log_ratios / on_device(np.array(batch.lengths, np.float32), batch.device).clamp(min=1)
    return config.beta * log_ratios


def pair_losses(batch: Batch, config: DPOConfig) -> Loss:
    chosen, rejected = rewards_of(batch, config).view(-1, 2).unbind(1)
    if config.preference_loss == "ipo":
        terms = ipo_loss(chosen, rejected, config.beta)
    elif config.preference_loss == "simpo":
        terms = simpo_loss(chosen, rejected, config.simpo_gamma, config.label_smoothing)
    else:
        terms = dpo_loss(chosen, rejected, config.label_smoothing)
    metrics = {"chosen_score": chosen, "rejected_score": rejected, "acc": chosen > rejected}
    return Loss(terms, per="datum", metrics=metrics)


def thumb_losses(batch: Batch, config: DPOConfig, weights: tuple[float, float]) -> Loss:
    rewards = rewards_of(batch, config)
    labels = np.array([datum.info.is_good for datum in batch.data])
    kl = batch.data[0].info.kl
    terms = kto_loss(rewards, on_device(labels, batch.device), config.beta * kl, weights)
    good = rewards[on_device(np.flatnonzero(labels), batch.device)]
    bad = rewards[on_device(np.flatnonzero(~labels), batch.device)]
    return Loss(terms, per="datum", metrics={"chosen_score": good, "rejected_score": bad})


def compute_losses(batch: Batch, config: DPOConfig, kto_weights: tuple[float, float]) -> dict[str, Loss]:
    """Each loss and metric is logged and evaluated under its name, and the model trains on the sum of the losses."""
    is_kto = config.preference_loss == "kto"
    losses = {"loss": thumb_losses(batch, config, kto_weights) if is_kto else pair_losses(batch, config)}
    if config.sft_weight:
        first_answers = batch.sums(batch.logprobs).view(len(batch.data), -1)[:, 0]
        is_good = on_device(np.array([datum.info.is_good for datum in batch.data]), batch.device)
        terms = sft_loss(first_answers * is_good, batch.data[0].info.sft_length)
        losses["sft_loss"] = Loss(config.sft_weight * terms, per="datum")
    return losses


def describe(means: Mapping[str, float]) -> str:
    return f"chosen: {means.get('chosen_score')}, rejected: {means.get('rejected_score')}, loss: {means['loss']}"


def weigh_thumbs(job: SupervisedRun, config: DPOConfig) -> tuple[float, float]:
    good_rows, bad_rows = job.good_and_bad_rows
    good_weight, bad_weight = config.kto_weights(good_rows, bad_rows)
    log.say(
        f"KTO has {good_rows:,} good answers, each with the weight {good_weight:.3g}, "
        f"and {bad_rows:,} bad ones with {bad_weight:.3g}."
    )
    if not (good_rows and bad_rows):
        log.warn(f"All answers are {'good' if good_rows else 'bad'}, so KTO has nothing to set them against.")
    return good_weight, bad_weight


def train(config: DPOConfig) -> None:
    inputs = read_inputs(config)
    is_kto = config.preference_loss == "kto"
    with started(config) as run:
        job = SupervisedRun(run, inputs)
        trainer = job.trainer
        loss_fn = partial(compute_losses, config=config, kto_weights=weigh_thumbs(job, config) if is_kto else (1, 1))
        for rows in job.batches(HeldOutLoss(partial(to_data, trainer), loss_fn, describe)):
            kl = estimate_kl(trainer, rows, config) if is_kto else 0.0
            means = trainer.forward_backward(to_data(trainer, rows, kl), loss_fn)
            step = trainer.optim_step()
            job.record(means | {"kl": kl} if is_kto else means, step)
        job.save()


RECIPE = Recipe(DPOConfig, read_inputs, train)


def main(argv: Sequence[str] | None = None) -> None:
    train(DPOConfig.parse(argv))
