"""What a run writes down as it goes: metrics.jsonl, rollouts.jsonl, run.json, run.yaml and dashboards."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.errors import RunError
from dschat.utils.flags.settings_file import settings_text
from dschat.utils.flags.shared import RunConfig
from dschat.utils.job import ranks
from dschat.utils.runtime.dashboards import TensorBoard, WeightsAndBiases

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


def append_lines(file: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with _writing(file), file.open("a", encoding="utf-8") as stream:
        stream.write("".join(as_json(record) + "\n" for record in records))


def write_settings(config: RunConfig, file: Path) -> None:
    comment = (
        f"To repeat this, on {ranks.count()} rank(s): dschat {config.command} --config {file.name} --output_dir NEW"
    )
    replace_text(file, settings_text(config.used_values(), config.given, config.command, comment))


class Records:
    """A run's metrics, summary and dashboards. Only the first rank writes them."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.folder = Path(config.output_dir).absolute() if config.output_dir and ranks.rank() == 0 else None
        self.summary: dict[str, Any] = {"command": config.command, "flags": config.values(), "warnings": log.warnings}
        self._board: TensorBoard | None = None
        self._wandb: WeightsAndBiases | None = None
        self._written = ""
        if config.enable_tensorboard and self.folder:
            self._board = TensorBoard(Path(config.tensorboard_path or self.folder).absolute())

    @property
    def wandb_id(self) -> str | None:
        return self._wandb.id if self._wandb else None

    def open(self, sizes: Mapping[str, int], wandb_id: str | None = None) -> None:
        """Cuts each file back to its size at the checkpoint; a fresh run has none."""
        for file in self._line_files():
            with _writing(file):
                if sizes.get(file.name):
                    os.truncate(file, min(sizes[file.name], file.stat().st_size))
                else:
                    file.unlink()
        self.summary["flags"] = self.config.values()
        if self.folder:
            write_settings(self.config, self.folder / "run.yaml")
            if self.config.enable_wandb:
                self._wandb = WeightsAndBiases(self.config, self.folder, wandb_id)

    def _line_files(self) -> list[Path]:
        files = [self.folder / name for name in LINE_FILES] if self.folder else []
        return [file for file in files if file.exists()]

    def sizes(self) -> dict[str, int]:
        return {file.name: file.stat().st_size for file in self._line_files()}

    def append(self, name: str, records: Iterable[Mapping[str, Any]]) -> None:
        if self.folder:
            append_lines(self.folder / name, records)

    def add_metrics(self, metrics: Mapping[str, Any]) -> None:
        self.append("metrics.jsonl", [metrics])
        if self._wandb:
            self._wandb.add(metrics)
        self.write_summary()

    def write_summary(self) -> None:
        if not self.folder:
            return
        text = as_json(self.summary, indent=1)
        if text != self._written:
            replace_text(self.folder / "run.json", text)
            self._written = text

    def add_scalars(self, board: str, scalars: Mapping[str, float | None], index: int) -> None:
        if self._board:
            self._board.add(board, scalars, index)

    def add_engine_scalars(self, job: str, loss: float, rate: float, samples: int) -> None:
        scalars = {"Train/Samples/train_loss": loss, "Train/Samples/lr": rate}
        self.add_scalars(f"ds_tensorboard_logs/{job}_tensorboard", scalars, samples)

    def close(self, has_failed: bool = False) -> None:
        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.close(has_failed)
