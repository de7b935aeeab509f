"""Direct preference optimization: raise the chosen answer and lower the rejected one, relative to the start."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

import torch.nn.functional as F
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
    Topic,
    Trainer,
    flag,
    flag_of,
    purposes,
    started,
)


@dataclass(frozen=True, kw_only=True)
class DPOConfig(SupervisedConfig):
    """Fine-tunes a language model directly on pairs of a chosen and a rejected answer."""

    command = "dpo"
    rates = {"": (1e-6, 1e-5)}

    dropout: float | None = flag_of(SupervisedConfig, "dropout", 0.0)  # or the model would differ from its reference

    _loss = Topic.LOSS
    beta: float = flag(
        0.1, "Scales the log-ratios to the reference; higher keeps the model closer to its start.", above=0
    )
    label_smoothing: float = flag(
        0.0, "Share of the pairs that are taken to be the wrong way round.", at_least=0, at_most=1
    )

    _memory = Topic.MEMORY
    offload_reference_model: bool = flag(
        None, "Keep the reference's own weights in host RAM between passes. Default: planned."
    )

    _no_effect = Topic.NO_EFFECT
    num_padding_at_beginning: int = flag(1, "lengths mark the end of each text.", no_effect=True)


def read_inputs(config: DPOConfig) -> SupervisedInputs:
    return SupervisedInputs(config, purposes.PREDICTED_PAIRS, with_reference=True)


def to_data(trainer: Trainer, rows: Sequence[Encoded]) -> list[Datum]:
    """Each pair with the reference's log-probs. The assistant's tokens count, from the first difference on."""
    assert trainer.reference
    pairs = [
        Datum([row.tokens, row.rejected], [row.loss_positions(), row.loss_positions(rejected=True)]) for row in rows
    ]
    predictions = trainer.reference.forward(pairs, "reference pass")
    return [
        replace(pair, arrays={"ref_logprobs": prediction.logprobs})
        for pair, prediction in zip(pairs, predictions, strict=True)
    ]


def dpo_loss(chosen_rewards: Tensor, rejected_rewards: Tensor, label_smoothing: float) -> Tensor:
    """The loss of each pair. An answer's reward is beta times its summed log-ratio to the reference."""
    margin = chosen_rewards - rejected_rewards
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def compute_losses(batch: Batch, config: DPOConfig) -> dict[str, Loss]:
    """Each loss and metric is logged and evaluated under its name, and the model trains on the sum of the losses."""
    log_ratios = batch.sums(batch.logprobs) - batch.sums(batch.array("ref_logprobs"))
    chosen, rejected = (config.beta * log_ratios).view(-1, 2).unbind(1)
    metrics = {"chosen_score": chosen, "rejected_score": rejected, "acc": chosen > rejected}
    return {"loss": Loss(dpo_loss(chosen, rejected, config.label_smoothing), per="datum", metrics=metrics)}


def describe(means: Mapping[str, float]) -> str:
    return f"chosen: {means['chosen_score']}, rejected: {means['rejected_score']}, loss: {means['loss']}"


def train(config: DPOConfig) -> None:
    inputs = read_inputs(config)
    loss_fn = partial(compute_losses, config=config)
    with started(config) as run:
        job = SupervisedRun(run, inputs)
        trainer = job.trainer
        for rows in job.batches(HeldOutLoss(partial(to_data, trainer), loss_fn, describe)):
            means = trainer.forward_backward(to_data(trainer, rows), loss_fn)
            step = trainer.optim_step()
            job.record(means, step)
        job.save()


RECIPE = Recipe(DPOConfig, read_inputs, train)


def main(argv: Sequence[str] | None = None) -> None:
    train(DPOConfig.parse(argv))
