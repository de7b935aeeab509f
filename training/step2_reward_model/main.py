"""Step 2: a reward model. A value head learns to score the chosen answer above the rejected one."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

import torch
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
    flag,
    purposes,
    started,
)


@dataclass(frozen=True, kw_only=True)
class RewardConfig(SupervisedConfig):
    """Step 2: trains a reward model on pairs of a chosen and a rejected answer."""

    command = "reward"
    rates = {"": (5e-5, 2e-4)}

    _logs = Topic.LOGS
    eval_interval: int = flag(0, "DeepSpeed-Chat's name for --eval_steps.", at_least=0)
    eval_iters: int = flag(100, "Most batches in one evaluation; 0 for all.", at_least=0)

    _no_effect = Topic.NO_EFFECT
    num_padding_at_beginning: int = flag(1, "lengths mark the end of each text.", no_effect=True)


def read_inputs(config: RewardConfig) -> SupervisedInputs:
    return SupervisedInputs(config, purposes.SCORED_PAIRS, head="value")


def compared_positions(tokens: list[int], first_difference: int) -> range:
    """A text that ends before the two differ still has its last score."""
    return range(min(first_difference, len(tokens) - 1), len(tokens))


def to_data(rows: Sequence[Encoded]) -> list[Datum]:
    data = []
    for row in rows:
        pair = [row.tokens, row.rejected]
        data.append(Datum(pair, [compared_positions(tokens, row.start) for tokens in pair]))
    return data


def pair_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """The mean over positions from the first differing token on. The shorter answer keeps its last score."""
    positions = torch.arange(max(len(chosen), len(rejected)), device=chosen.device)
    margins = chosen[positions.clamp(max=len(chosen) - 1)] - rejected[positions.clamp(max=len(rejected) - 1)]
    return -F.logsigmoid(margins).mean()


def compute_losses(batch: Batch) -> dict[str, Loss]:
    """Each loss and metric is logged and evaluated under its name, and the model trains on the sum of the losses."""
    assert batch.values is not None
    values = batch.split(batch.values)
    pairs = zip(values[0::2], values[1::2], strict=True)
    terms = torch.stack([pair_loss(chosen, rejected) for chosen, rejected in pairs])
    last_values = torch.stack([text[-1] for text in values])
    chosen_scores, rejected_scores = last_values.view(-1, 2).unbind(1)
    metrics = {"chosen_score": chosen_scores, "rejected_score": rejected_scores, "acc": chosen_scores > rejected_scores}
    return {"loss": Loss(terms, per="datum", metrics=metrics)}


def describe(means: Mapping[str, float]) -> str:
    return (
        f"chosen_last_scores (higher is better) : {means['chosen_score']}, "
        f"rejected_last_scores (lower is better) : {means['rejected_score']}, "
        f"acc (higher is better) : {means['acc']}"
    )


def train(config: RewardConfig) -> None:
    inputs = read_inputs(config)
    evaluation = HeldOutLoss(
        to_data, compute_losses, describe, most_batches=config.eval_iters, interval=config.eval_interval
    )
    with started(config) as run:
        job = SupervisedRun(run, inputs)
        trainer = job.trainer
        for rows in job.batches(evaluation):
            means = trainer.forward_backward(to_data(rows), compute_losses)
            step = trainer.optim_step()
            if step.outcome == "applied":
                # The loss sees only differences, so nothing holds the scores near 0. Step 3 clips around these.
                job.save_with_model(usual_scores=sorted([means["rejected_score"], means["chosen_score"]]))
            job.record(means, step)
        job.save()


RECIPE = Recipe(RewardConfig, read_inputs, train)


def main(argv: Sequence[str] | None = None) -> None:
    train(RewardConfig.parse(argv))
