"""`dschat grpo`: step 3 with the defaults for a reward that can be checked. The loop is that of main.py."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.api import Inputs, Recipe, Scheduler, flag_of

from .flags import EstimatorName, RLHFConfig
from .main import train

changed = partial(flag_of, RLHFConfig)


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(RLHFConfig):
    """Trains a language model by comparing several of its own answers to each prompt, with no critic."""

    command = "grpo"
    rates = RLHFConfig.rates | {"actor_": (1e-6, 1e-5)}
    answer_tokens = (2048, 1024, 512)
    needs_whole_answers = True
    has_original = False

    data_path: tuple[str, ...] = changed("data_path", (), help="Files, folders, hub data sets or file.py:Class[:PATH].")
    data_split: str = changed("data_split", "0,0,1", help="Shares of the rows for steps 1, 2 and 3.")
    samples_per_prompt: int = changed("samples_per_prompt", 8)
    advantage_estimator: EstimatorName = changed("advantage_estimator", "grpo")
    kl_ctl: float = changed("kl_ctl", 0.0)
    lr_scheduler_type: Scheduler = changed("lr_scheduler_type", "constant_with_warmup")
    num_warmup_steps: int = changed("num_warmup_steps", 0, help="Updates of warm-up.")
    # This follows from the others, unless it is given.
    per_device_training_batch_size: int = changed(
        "per_device_training_batch_size",
        None,
        help="Sequences per rank in one training batch. Default: a whole round.",
        follows=("per_device_generation_batch_size", "generation_batches", "samples_per_prompt"),
    )

    def derived_defaults(self) -> Iterator[tuple[str, Any]]:
        yield from super().derived_defaults()
        prompts = self.per_device_generation_batch_size * self.generation_batches
        yield "per_device_training_batch_size", prompts * self.samples_per_prompt


RECIPE = Recipe(GRPOConfig, Inputs, train)


def main(argv: Sequence[str] | None = None) -> None:
    train(GRPOConfig.parse(argv))
