"""Step 2: a reward model. A value head learns to score the chosen answer above the rejected one."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

import torch
import torch.nn.functional as F
from torch import Tensor

from dschat.utils import log
from dschat.utils.config import DEFAULT_SCORE_CLIP, SupervisedConfig
from dschat.utils.data.tokenizing import Encoded, Purpose
from dschat.utils.flags import Topic, flag
from dschat.utils.job import ranks
from dschat.utils.packing import Pack
from dschat.utils.runtime.run import started
from dschat.utils.runtime.supervised import SupervisedRecipe

SCORED_PAIRS = Purpose("reward", step=2, answers=2)


@dataclass(frozen=True, kw_only=True)
class RewardConfig(SupervisedConfig):
    """Step 2: trains a reward model on pairs of a chosen and a rejected answer."""

    command = "reward"

    _optimizer = Topic.OPTIMIZER
    learning_rate: float = flag(5e-5, "Peak rate of everything but the adapters.", at_least=0)

    _logs = Topic.LOGS
    eval_interval: int = flag(0, "DeepSpeed-Chat's name for --eval_steps.", at_least=0)
    eval_iters: int = flag(100, "Most batches in one evaluation; 0 for all.", at_least=0)

    _no_effect = Topic.NO_EFFECT
    num_padding_at_beginning: int = flag(1, "lengths mark the end of each text.", no_effect=True)


def compared_positions(tokens: list[int], first_difference: int) -> range:
    """A text that ends before the two differ still has its last score."""
    return range(min(first_difference, len(tokens) - 1), len(tokens))


def pair_loss(chosen: Tensor, rejected: Tensor) -> Tensor:
    """The mean over positions from the first differing token on. The shorter answer keeps its last score."""
    positions = torch.arange(max(len(chosen), len(rejected)), device=chosen.device)
    margins = chosen[positions.clamp(max=len(chosen) - 1)] - rejected[positions.clamp(max=len(rejected) - 1)]
    return -F.logsigmoid(margins).mean()


class RewardModelling(SupervisedRecipe):
    head, purpose, job = "value", SCORED_PAIRS, "step2_model"

    def measure(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        texts = [tokens for row in rows for tokens in (row.tokens, row.rejected)]
        spans = [compared_positions(tokens, row.start) for row in rows for tokens in (row.tokens, row.rejected)]
        pack = Pack.of(texts, spans, ranks.device())
        values = self.model(pack).split(pack.counts)
        chosen, rejected = torch.stack([answer[-1] for answer in values]).view(-1, 2).unbind(1)
        return {
            "loss": torch.stack([pair_loss(*pair) for pair in zip(values[::2], values[1::2], strict=True)]),
            "chosen_score": chosen,
            "rejected_score": rejected,
            "acc": (chosen > rejected).float(),
        }

    def describe(self, means: dict[str, float]) -> str:
        return (
            f"chosen_last_scores (higher is better) : {means['chosen_score']}, "
            f"rejected_last_scores (lower is better) : {means['rejected_score']}, "
            f"acc (higher is better) : {means['acc']}"
        )

    def conclude(self, metrics: dict[str, Any]) -> None:
        """The loss sees only differences, so nothing holds the scores near 0."""
        middle = (metrics.get("eval_chosen_score", 0) + metrics.get("eval_rejected_score", 0)) / 2
        if abs(middle) > DEFAULT_SCORE_CLIP:
            log.warn(
                f"The scores centre on {middle:.1f}, and step 3 clips them at {DEFAULT_SCORE_CLIP:g} by default, which "
                f"would erase their differences. Pass it --clip_reward_value {2 * abs(middle):.0f} or more."
            )


RECIPE = RewardConfig, RewardModelling  # what --plan needs: the flags, and what turns them into a workload


def main(argv: Sequence[str] | None = None) -> None:
    config = RewardConfig.parse(argv)
    recipe = RewardModelling(config)
    with started(config) as run:
        held_out = recipe.set_up(run)

        def evaluate() -> dict[str, float]:
            return recipe.evaluate(held_out, config.eval_iters, run.step)

        for step in run.updates(recipe.updates, {"model": recipe.model}, {"data": recipe}, evaluate):
            metrics = recipe.evaluate(held_out, config.eval_iters, 0, "start_eval") if step == 1 else {}

            rows, ends_epoch = recipe.next_rows()
            outcome, results = recipe.update(rows)  # `measure` on each micro-batch, then one optimizer step
            recipe.log_loss(run, results["loss"])

            is_due = ends_epoch or bool(config.eval_interval and step % config.eval_interval == 0)
            run.record(outcome, metrics | results | {"epoch": recipe.epochs_done}, evaluates=is_due)
        recipe.conclude(run.metrics)
        run.save_model("model", recipe.model, recipe.tokenizer)
