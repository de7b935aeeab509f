"""What a run writes down as it goes: metrics.jsonl, rollouts.jsonl, run.json, run.yaml and dashboards."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.config import RunConfig
from dschat.utils.errors import RunError, UserError
from dschat.utils.job import ranks
from dschat.utils.settings_file import settings_text

LINE_FILES = ("metrics.jsonl", "rollouts.jsonl", "eval_answers.jsonl")


def _finite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _finite(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_json(record: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON has no NaN, so a value that is not finite is null. A model's text may hold half of a character."""
    text = json.dumps(_finite(record), ensure_ascii=False, indent=indent, default=str)
    return text.encode(errors="replace").decode()


@contextmanager
def _writing(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"{file} cannot be written: {error.strerror}.") from None


def replace_text(file: Path, text: str) -> None:
    draft = file.with_suffix(".partial")
    with _writing(file):
        draft.write_text(text, encoding="utf-8")
        draft.replace(file)


def write_settings(config: RunConfig, file: Path) -> None:
    comment = f"To repeat this, on {ranks.count()} rank(s): dschat {config.command} --config {file.name}"
    replace_text(file, settings_text(config.chosen_values(), comment))


class Records:
    """Only the first rank writes."""

    def __init__(self, config: RunConfig) -> None:
        self.config, self.is_writer = config, ranks.rank() == 0
        self.folder = Path(config.output_dir) if config.output_dir and self.is_writer else None
        self.summary: dict[str, Any] = {"command": config.command, "flags": config.values(), "warnings": log.warnings}
        self._boards: dict[str, Any] = {}
        self._wandb: Any = None
        self._written = ""
        if config.enable_tensorboard and self.is_writer:
            try:
                Path(config.tensorboard_path).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise UserError(
                    f"--tensorboard_path {config.tensorboard_path} cannot be a folder: {error.strerror}."
                ) from None

    def open(self, sizes: Mapping[str, int]) -> None:
        """Cuts each file back to its size at the checkpoint; a fresh run has none."""
        for name in LINE_FILES:
            if self.folder and (file := self.folder / name).exists():
                with _writing(file):
                    if sizes.get(name):
                        os.truncate(file, min(sizes[name], file.stat().st_size))
                    else:
                        file.unlink()
        if self.folder:
            write_settings(self.config, self.folder / "run.yaml")
        if self.config.enable_wandb and self.is_writer:
            import wandb

            project = os.environ.get("WANDB_PROJECT", "dschat")
            self._wandb = wandb.init(project=project, config=self.config.values(), dir=self.folder)

    def sizes(self) -> dict[str, int]:
        files = [self.folder / name for name in LINE_FILES] if self.folder else []
        return {file.name: file.stat().st_size for file in files if file.exists()}

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        if self.folder:
            with _writing(self.folder / name), (self.folder / name).open("a", encoding="utf-8") as file:
                file.write("".join(as_json(record) + "\n" for record in records))

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        self.append("metrics.jsonl", [metrics])
        if self._wandb:
            self._wandb.log(dict(metrics), step=metrics["step"])
        self.write_summary()

    def write_summary(self) -> None:
        if self.folder and (text := as_json(self.summary, indent=1)) != self._written:
            replace_text(self.folder / "run.json", text)
            self._written = text

    def add_scalars(self, board: str, scalars: Mapping[str, float | None], index: int) -> None:
        if not (self.config.enable_tensorboard and self.is_writer):
            return
        if board not in self._boards:
            from torch.utils.tensorboard import SummaryWriter

            self._boards[board] = SummaryWriter(Path(self.config.tensorboard_path, board))
        for name, value in scalars.items():
            if value is not None:
                self._boards[board].add_scalar(name, value, index)

    def add_engine_scalars(self, job: str, loss: float, rate: float, samples: int) -> None:
        scalars = {"Train/Samples/train_loss": loss, "Train/Samples/lr": rate}
        self.add_scalars(f"ds_tensorboard_logs/{job}_tensorboard", scalars, samples)

    def close(self) -> None:
        for board in self._boards.values():
            board.close()
        if self._wandb:
            self._wandb.finish()
