"""`dschat grpo`: step 3 with the defaults for a reward that can be checked. The loop is that of main.py."""

import sys
from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from functools import partial
from pathlib import Path
from typing import Literal

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.utils.config import Scheduler
from dschat.utils.flags import flag_of

from .flags import RLHFConfig
from .inputs import Inputs
from .main import train_with

changed = partial(flag_of, RLHFConfig)


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(RLHFConfig):
    """Trains a language model by comparing several of its own answers to each prompt, with no critic."""

    command = "grpo"
    prefers_chat = True

    actor_model_name_or_path: str = changed("actor_model_name_or_path", MISSING, old_name="model_name_or_path")
    data_path: tuple[str, ...] = changed("data_path", MISSING)
    data_split: str = changed("data_split", "0,0,1")
    max_prompt_seq_len: int = changed("max_prompt_seq_len", 512)
    max_answer_seq_len: int = changed("max_answer_seq_len", 512)
    samples_per_prompt: int = changed("samples_per_prompt", 8)
    advantage_estimator: Literal["gae", "rloo", "grpo"] = changed("advantage_estimator", "grpo")
    kl_ctl: float = changed("kl_ctl", 0.0)
    actor_learning_rate: float = changed("actor_learning_rate", 1e-6, old_name="learning_rate")
    lr_scheduler_type: Scheduler = changed("lr_scheduler_type", "constant_with_warmup")
    num_warmup_steps: int = changed("num_warmup_steps", 0)
    # These follow from the others, unless they are given.
    per_device_training_batch_size: int = changed(
        "per_device_training_batch_size", None, help="Sequences per rank in one training batch. Default: a whole round."
    )
    only_optimize_lora: bool = changed(
        "only_optimize_lora", None, help="Train the adapters alone. Default: on, if there are any."
    )
    reward_workers: int = changed(
        "reward_workers",
        None,
        help="Processes for each rank that call it; 0 for a thread. Default: 1, or 0 with --environment.",
    )

    def __post_init__(self) -> None:
        prompts = self.per_device_generation_batch_size * self.generation_batches
        following = {
            "per_device_training_batch_size": max(1, prompts * self.samples_per_prompt),
            "only_optimize_lora": self.actor_lora_dim > 0,
            "reward_workers": 0 if self.environment else 1,  # a worker could not see the environments
        }
        for name, value in following.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        super().__post_init__()


RECIPE = GRPOConfig, Inputs


def main(argv: Sequence[str] | None = None) -> None:
    train_with(GRPOConfig.parse(argv))
