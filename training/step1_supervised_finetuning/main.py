"""Step 1: supervised fine-tuning. Next-token loss on prompt and answer, through the real EOS."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

import torch

from dschat.api import (
    EOT_TOKEN,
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
    UserError,
    flag,
    purposes,
    started,
)

PURPOSES = {
    "all": purposes.WHOLE_TEXTS,
    "answer": purposes.ANSWERS,
    "assistant": purposes.ASSISTANT_TURNS,
    "all_text": purposes.TEXTS_AND_ASSISTANT_TURNS,
}


@dataclass(frozen=True, kw_only=True)
class SFTConfig(SupervisedConfig):
    """Step 1: fine-tunes a language model on prompts and answers."""

    command = "sft"

    _models = Topic.MODELS
    eot_token: str = flag(EOT_TOKEN, "The token that --add_eot_token adds.")

    _data = Topic.DATA
    sft_only_data_path: tuple[str, ...] = flag((), "More data, which is not shared with steps 2 and 3.")

    _loss = Topic.LOSS
    loss_on: Literal["all", "answer", "assistant", "all_text"] = flag(
        None,
        "What carries loss: every token; the last answer; all the assistant's turns; or the assistant's turns in a "
        "chat and every token of a text row. "
        "Default: assistant, or all_text under main.py.",
    )
    answer_only_loss: bool = flag(False, "The same as --loss_on answer.")

    _logs = Topic.LOGS
    save_rollouts: bool = flag(False, "Keep a few answers from before and after training, for the report.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eot_token != EOT_TOKEN and not self.add_eot_token:
            raise UserError("--eot_token needs --add_eot_token.")
        if self.answer_only_loss and "loss_on" in self.given and self.loss_on != "answer":
            raise UserError(f"--answer_only_loss means --loss_on answer, not {self.loss_on}. Leave one of them out.")

    def derived_defaults(self) -> Iterator[tuple[str, Any]]:
        yield from super().derived_defaults()
        yield "loss_on", "answer" if self.answer_only_loss else self.conventions["loss_on"]

    def fixed_values(self) -> dict[str, Any]:
        """Both spellings resume each other, and checkpoints from before --loss_on."""
        loss_on = "answer" if self.answer_only_loss else self.loss_on
        return super().fixed_values() | {"--loss_on": loss_on, "--answer_only_loss": loss_on == "answer"}

    @property
    def added_token(self) -> str | None:
        return self.eot_token if self.add_eot_token else None


def read_inputs(config: SFTConfig) -> SupervisedInputs:
    return SupervisedInputs(config, PURPOSES["answer" if config.answer_only_loss else config.loss_on])


def to_data(rows: Sequence[Encoded]) -> list[Datum]:
    return [Datum([row.tokens], [row.loss_positions()]) for row in rows]


def compute_losses(batch: Batch) -> dict[str, Loss]:
    """Each is logged and evaluated under its name, and the model trains on their sum."""
    return {"loss": Loss(-batch.logprobs)}


def describe(means: Mapping[str, float]) -> str:
    perplexity = torch.tensor(means["loss"], dtype=torch.float64).exp().item()
    return f"ppl: {perplexity}, loss: {means['loss']}"


def train(config: SFTConfig) -> None:
    inputs = read_inputs(config)
    with started(config) as run:
        job = SupervisedRun(run, inputs, whole_paths=config.sft_only_data_path)
        trainer = job.trainer
        for rows in job.batches(HeldOutLoss(to_data, compute_losses, describe)):
            means = trainer.forward_backward(to_data(rows), compute_losses)
            step = trainer.optim_step()
            job.record(means, step)
        job.save()


RECIPE = Recipe(SFTConfig, read_inputs, train)


def main(argv: Sequence[str] | None = None) -> None:
    train(SFTConfig.parse(argv))
