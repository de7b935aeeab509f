"""Claiming --output_dir before any work is done, and keeping the finished work that it holds."""

import fcntl
import itertools
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.model.files.source import WEIGHT_FILES, ModelSource
from dschat.utils.runtime.checkpoints import list_checkpoints
from dschat.utils.runtime.records import LINE_FILES, replace_text

FINISHED = "finished.json"


def refuse_input_folders(folder: Path, written: Iterable[str], inputs: Iterable[ModelSource]) -> None:
    """`written` are the model folders that will be saved, relative to `folder`."""
    targets = {folder.resolve()} | {(folder / name / below).resolve() for name in written for below in ("", "adapter")}
    for source in inputs:
        if any(model.is_local and Path(model.name) in targets for model in (source, source.base)):
            raise UserError(f"--output_dir {folder} would overwrite the input {source.label}. Choose another folder.")


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[None]:
    """The system drops the lock when the process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"--output_dir {folder} cannot be written: {error.strerror}.") from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"--output_dir {folder} is in use by a run that is still going.") from None
        except OSError:
            log.warn(f"The file system of {folder} has no locks, so nothing keeps a second run out of it.")
        if not resume:
            refuse_checkpoints(folder)
        yield


def refuse_checkpoints(folder: Path) -> None:
    if list_checkpoints(folder):
        raise UserError(
            f"--output_dir {folder} holds the checkpoints of an earlier run. Pass --resume to continue it, "
            f"choose another folder, or remove {folder / 'checkpoints'}."
        )


def holds_a_model(folder: Path, written: Iterable[str] = ("",)) -> bool:
    return any((folder / below / name).exists() for below in written for name in WEIGHT_FILES)


def mark_finished(folder: Path, written: Iterable[str], manifest: dict[str, Any]) -> None:
    patterns = ("*.safetensors", "*.bin", "config.json")
    files = [file for below in written for pattern in patterns for file in (folder / below).glob(pattern)]
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in files}
    replace_text(folder / FINISHED, json.dumps(manifest | {"files": sizes}, indent=1))


def finished_run(folder: Path) -> dict[str, Any]:
    """The manifest of the run that has finished here, if its models are still there; otherwise it is empty."""
    with suppress(OSError, ValueError, KeyError):
        manifest = json.loads((folder / FINISHED).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in manifest["files"].items()):
            return manifest
    return {}


def keep_records(folder: Path) -> None:
    """Copies those of the run before, which is from now on no longer this folder's finished run."""
    if (folder / "metrics.jsonl").is_file():
        files = [folder / name for name in (*LINE_FILES, "run.json", "run.yaml") if (folder / name).is_file()]
        kept = next(path for n in itertools.count(1) if not (path := folder / "earlier-runs" / str(n)).exists())
        try:
            kept.mkdir(parents=True)
            for file in files:
                shutil.copy(file, kept)
        except OSError as error:
            raise UserError(f"The earlier run's metrics cannot be kept in {kept}: {error.strerror}.") from None
        log.say(f"The earlier run's metrics are kept in {kept}.")
    (folder / FINISHED).unlink(missing_ok=True)
