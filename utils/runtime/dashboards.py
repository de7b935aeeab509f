"""TensorBoard and Weights & Biases. They get numbers and settings, and none of the user's text."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dschat.utils.errors import UserError
from dschat.utils.flags.shared import RunConfig

BOARD_FOLDERS = "*_tensorboard_logs"


def _is_numeric(value: Any) -> bool:
    """Whether a flag's value is a number, a switch, or a tuple of those."""
    parts = value if isinstance(value, tuple) else [value]
    return all(isinstance(part, int | float) for part in parts)


def flags_without_text(config: RunConfig) -> dict[str, Any]:
    """Returns the flags that are numbers, switches or choices. Any other flag may hold a prompt or a path."""
    choices = {action.dest for action in config.parser()._actions if action.choices}
    kept = {name: value for name, value in config.values().items() if name in choices or _is_numeric(value)}
    return {"command": config.command} | kept


class TensorBoard:
    """Writes scalars to TensorBoard's event files, with a folder for each board."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writers: dict[str, Any] = {}
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"--tensorboard_path {folder} cannot be a folder: {error.strerror}.") from None

    def add(self, board: str, scalars: Mapping[str, float | None], index: int) -> None:
        if board not in self._writers:
            from torch.utils.tensorboard import SummaryWriter

            # With `purge_step`, TensorBoard hides what an earlier start has written from this step on.
            self._writers[board] = SummaryWriter(str(self.folder / board), purge_step=index)
        for name, value in scalars.items():
            if value is not None:
                self._writers[board].add_scalar(name, value, index)

    def close(self) -> None:
        for writer in self._writers.values():
            writer.close()


class WeightsAndBiases:
    """Sends metrics to Weights & Biases. A resumed run goes on under the id that its checkpoint holds."""

    def __init__(self, config: RunConfig, folder: Path, run_id: str | None) -> None:
        import wandb

        self.id = run_id or os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "dschat"),
            id=self.id,
            resume="allow",
            config=flags_without_text(config),
            dir=folder,
            # By default wandb would send the log, which quotes a row, and the command line.
            settings=wandb.Settings(console="off", x_disable_meta=True, disable_code=True, disable_git=True),
        )

    def add(self, metrics: Mapping[str, Any]) -> None:
        self._run.log(dict(metrics), step=metrics["step"])

    def close(self, has_failed: bool) -> None:
        self._run.finish(exit_code=int(has_failed))
