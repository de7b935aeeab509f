"""Direct preference optimization: raise the chosen answer and lower the rejected one, relative to the start."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from dschat.utils.config import SupervisedConfig
from dschat.utils.data.tokenizing import Encoded, Purpose
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.passes import run_without_gradients
from dschat.utils.engine.trained import Trained
from dschat.utils.flags import Topic, flag
from dschat.utils.job import ranks
from dschat.utils.packing import Pack, on_device, sum_by_sequence
from dschat.utils.runtime.run import started
from dschat.utils.runtime.supervised import SupervisedRecipe

PREDICTED_PAIRS = Purpose("dpo", step=2, answers=2, predicts=True, skips_others=True)


@dataclass(frozen=True, kw_only=True)
class DPOConfig(SupervisedConfig):
    """Fine-tunes a language model directly on pairs of a chosen and a rejected answer."""

    command = "dpo"

    _loss = Topic.LOSS
    beta: float = flag(0.1, "Higher keeps the model closer to its start.", above=0)
    label_smoothing: float = flag(
        0.0, "Share of the pairs that are taken to be the wrong way round.", at_least=0, at_most=1
    )

    _memory = Topic.MEMORY
    offload_reference_model: bool = flag(False, "Keep the reference's own weights in host RAM between passes.")

    _no_effect = Topic.NO_EFFECT
    num_padding_at_beginning: int = flag(1, "lengths mark the end of each text.", no_effect=True)


def dpo_loss(chosen_rewards: Tensor, rejected_rewards: Tensor, label_smoothing: float) -> Tensor:
    """Per pair. An answer's reward is beta times its summed log-ratio to the reference."""
    margin = chosen_rewards - rejected_rewards
    return -(1 - label_smoothing) * F.logsigmoid(margin) - label_smoothing * F.logsigmoid(-margin)


def summed_logprobs(model: Trained | Frozen, rows: Sequence[Encoded]) -> Tensor:
    """[pairs, 2], over the assistant's tokens from the first difference on."""
    texts = [tokens for row in rows for tokens in (row.tokens, row.rejected)]
    pack = Pack.of(texts, [row.counted(rejected) - 1 for row in rows for rejected in (False, True)], ranks.device())
    return sum_by_sequence(model(pack).logprobs, pack.counts).view(-1, 2)


class DPO(SupervisedRecipe):
    purpose, job, uses_reference = PREDICTED_PAIRS, "step2_model", True
    config: DPOConfig

    def annotate(self, rows: list[Encoded]) -> list[tuple[Encoded, list[float]]]:
        def work(batch: list[Encoded]) -> list[list[float]]:
            return summed_logprobs(self.reference, batch).tolist()

        lengths, texts = list(map(len, rows)), [row.texts for row in rows]
        sums = run_without_gradients("reference pass", rows, lengths, self.chunks, [self.reference], work, texts)
        return list(zip(rows, sums, strict=True))

    def measure(self, rows: Sequence[tuple[Encoded, list[float]]]) -> dict[str, Tensor]:
        pairs, reference = zip(*rows, strict=True)
        log_ratios = summed_logprobs(self.model, pairs) - on_device(np.array(reference, np.float32), ranks.device())
        chosen, rejected = (self.config.beta * log_ratios).unbind(1)
        loss = dpo_loss(chosen, rejected, self.config.label_smoothing)
        return {"loss": loss, "chosen_score": chosen, "rejected_score": rejected, "acc": (chosen > rejected).float()}

    def describe(self, means: dict[str, float]) -> str:
        return f"chosen: {means['chosen_score']}, rejected: {means['rejected_score']}, loss: {means['loss']}"


RECIPE = DPOConfig, DPO  # what --plan needs: the flags, and what turns them into a workload


def main(argv: Sequence[str] | None = None) -> None:
    config = DPOConfig.parse(argv)
    recipe = DPO(config)
    with started(config) as run:
        held_out = recipe.set_up(run)

        def evaluate() -> dict[str, float]:
            return recipe.evaluate(held_out, None, run.step)

        for step in run.updates(recipe.updates, {"model": recipe.model}, {"data": recipe}, evaluate):
            metrics = recipe.evaluate(held_out, None, 0, "start_eval") if step == 1 else {}

            rows, ends_epoch = recipe.next_rows()
            outcome, results = recipe.update(rows)  # `measure` on each micro-batch, then one optimizer step
            recipe.log_loss(run, results["loss"])

            run.record(outcome, metrics | results | {"epoch": recipe.epochs_done}, evaluates=ends_epoch)
        run.save_model("model", recipe.model, recipe.tokenizer)
