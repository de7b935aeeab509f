"""Step 1: supervised fine-tuning. Next-token loss on prompt and answer, through the real EOS."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

import torch
from torch import Tensor

from dschat.utils.config import EOT_TOKEN, SupervisedConfig
from dschat.utils.data.tokenizing import Encoded, Purpose
from dschat.utils.errors import UserError
from dschat.utils.flags import Topic, flag
from dschat.utils.job import ranks
from dschat.utils.packing import Pack, sum_by_sequence
from dschat.utils.runtime.run import started
from dschat.utils.runtime.supervised import SupervisedRecipe

WHOLE_TEXTS = Purpose("sft", step=1, answers=1, predicts=True)
ANSWERS = Purpose("answers_only", step=1, answers=1, predicts=True, skips_prompt=True)
ASSISTANT_TURNS = Purpose("assistant", step=1, answers=1, predicts=True, skips_others=True)


@dataclass(frozen=True, kw_only=True)
class SFTConfig(SupervisedConfig):
    """Step 1: fine-tunes a language model on prompts and answers."""

    command = "sft"

    _models = Topic.MODELS
    eot_token: str = flag(EOT_TOKEN, "The token that --add_eot_token adds.")

    _data = Topic.DATA
    sft_only_data_path: tuple[str, ...] = flag((), "More data, which is not shared with steps 2 and 3.")

    _loss = Topic.LOSS
    loss_on: Literal["all", "answer", "assistant"] = flag(
        "all", "Every token, the last answer alone, or all the assistant's turns."
    )
    answer_only_loss: bool = flag(False, "The same as --loss_on answer.")

    _logs = Topic.LOGS
    tensorboard_path: str = flag("step1_tensorboard", "Folder for TensorBoard logs.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eot_token != EOT_TOKEN and not self.add_eot_token:
            raise UserError("--eot_token needs --add_eot_token.")
        if self.answer_only_loss and "loss_on" in self.given and self.loss_on != "answer":
            raise UserError(f"--answer_only_loss means --loss_on answer, not {self.loss_on}. Leave one of them out.")

    def fixed_values(self) -> dict[str, Any]:
        """Both spellings resume each other, and checkpoints from before --loss_on."""
        loss_on = "answer" if self.answer_only_loss else self.loss_on
        return super().fixed_values() | {"--loss_on": loss_on, "--answer_only_loss": loss_on == "answer"}

    @property
    def added_token(self) -> str | None:
        return self.eot_token if self.add_eot_token else None


class SFT(SupervisedRecipe):
    job = "step1_model"

    def __init__(self, config: SFTConfig, planning: bool = False) -> None:
        super().__init__(config, planning)
        purposes = {"all": WHOLE_TEXTS, "answer": ANSWERS, "assistant": ASSISTANT_TURNS}
        self.purpose = purposes["answer" if config.answer_only_loss else config.loss_on]

    def count(self, row: Encoded) -> int:
        return len(row.counted())

    def measure(self, rows: Sequence[Encoded]) -> dict[str, Tensor]:
        pack = Pack.of([row.tokens for row in rows], [row.counted() - 1 for row in rows], ranks.device())
        return {"loss": -sum_by_sequence(self.model(pack).logprobs, pack.counts)}

    def describe(self, means: dict[str, float]) -> str:
        return f"ppl: {torch.tensor(means['loss'], dtype=torch.float64).exp().item()}, loss: {means['loss']}"


RECIPE = SFTConfig, SFT  # what --plan needs: the flags, and what turns them into a workload


def main(argv: Sequence[str] | None = None) -> None:
    config = SFTConfig.parse(argv)
    recipe = SFT(config)
    with started(config) as run:
        held_out = recipe.set_up(run, config.sft_only_data_path)

        def evaluate() -> dict[str, float]:
            return recipe.evaluate(held_out, None, run.step)

        for step in run.updates(recipe.updates, {"model": recipe.model}, {"data": recipe}, evaluate):
            metrics = recipe.evaluate(held_out, None, 0, "start_eval") if step == 1 else {}

            rows, ends_epoch = recipe.next_rows()
            outcome, results = recipe.update(rows)  # `measure` on each micro-batch, then one optimizer step
            recipe.log_loss(run, results["loss"])

            run.record(outcome, metrics | results | {"epoch": recipe.epochs_done}, evaluates=ends_epoch)
        run.save_model("model", recipe.model, recipe.tokenizer)
