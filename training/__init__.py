"""An RLHF trainer: supervised fine-tuning, reward models, DPO, and PPO, RLOO and GRPO.

`dschat.train` runs a command from Python, and `dschat.api` has the primitives for a loop of your own.
"""

from typing import TYPE_CHECKING, Any

from dschat.utils.errors import DoesNotFit, RunError, Stopped, UserError

if TYPE_CHECKING:
    from dschat.in_process import TrainResult

__all__ = ["DoesNotFit", "RunError", "Stopped", "UserError", "train"]


def train(command: str, /, **flags: Any) -> "TrainResult":
    """Runs `sft`, `reward`, `dpo`, `rlhf`, `grpo` or `eval`, with its flags as keywords.

    `data_path` also takes rows or a `Dataset`, and `reward_function` callables. It raises where the command would exit.
    """
    from dschat import in_process  # which imports torch

    return in_process.train(command, flags)
