"""Claiming --output_dir before any work is done, and keeping the finished work that it holds."""

import fcntl
import itertools
import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.flags.resumed import FINISHED
from dschat.utils.flags.shared import RunConfig
from dschat.utils.job import ranks
from dschat.utils.model.files.source import SIDE_FILES, WEIGHT_FILES, ModelSource
from dschat.utils.runtime.checkpoints import list_checkpoints
from dschat.utils.runtime.dashboards import BOARD_FOLDERS
from dschat.utils.runtime.records import LINE_FILES, replace_text

NEW_FOLDERS = Path("output")  # A run with no --output_dir makes its folder in here.
RECORD_FILES = (*LINE_FILES, "run.json", "run.yaml")
RUN_FILES = (*RECORD_FILES, FINISHED, "checkpoints", "report.html", BOARD_FOLDERS)
# A folder that has any of these files holds a model.
MODEL_SIGNS = (*WEIGHT_FILES, "adapter_config.json", "value_head.safetensors")
MODEL_PATTERNS = (
    *MODEL_SIGNS,
    "model-*-of-*.safetensors",
    "pytorch_model-*-of-*.bin",
    "adapter_model.*",
    "adapter",
    "config.json",
    "generation_config.json",
    "dschat.json",
    "README.md",
    *SIDE_FILES,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates",
)


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def _new_folder(command: str) -> Path:
    stem = f"{command}-{time.strftime('%Y-%m-%d-%H%M%S')}"
    for number in itertools.count(1):
        folder = NEW_FOLDERS / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise UserError(f"{folder} cannot be made: {error.strerror}. Name a folder with --output_dir.") from None
    log.say(f"There is no --output_dir, so this run is saved in {folder}.")
    return folder


def shared_folder(config: RunConfig) -> Path:
    """Returns --output_dir. If none was given, rank 0 makes a new folder and tells the other ranks."""
    if not config.output_dir:
        new_folder = str(_new_folder(config.command)) if ranks.rank() == 0 else ""
        config.settle(output_dir=ranks.gather(new_folder)[0])
    return Path(config.output_dir or "").absolute()  # a user's function may change the current folder


def refuse_input_folders(folder: Path, written: Iterable[str], inputs: Iterable[ModelSource]) -> None:
    """Refuses a run that would displace one of its own input models.

    `written` names the model folders that the run will save, relative to `folder`.
    """
    targets = {folder.resolve()}
    for name in (*written, *_models_of(finished_run(folder))):
        targets.add((folder / name).resolve())
        targets.add((folder / name / "adapter").resolve())
    for source in inputs:
        if any(model.is_local and Path(model.name) in targets for model in (source, source.base)):
            raise UserError(f"--output_dir {folder} would displace the input {source.label}. Choose another folder.")


@contextmanager
def locked(folder: Path, lock_folder: Path) -> Iterator[None]:
    """Keeps out other runs that lock `lock_folder`. The system drops the lock when the process ends, however it ends.

    `filelock` would not do: a forked child keeps its lock alive, and on a file system without locks it
    falls back on a marker file, which a killed run leaves behind.
    """
    try:
        lock_folder.mkdir(parents=True, exist_ok=True)
        lock = (lock_folder / ".lock").open("w")
    except OSError as error:
        raise UserError(f"--output_dir {folder} cannot be written: {error.strerror}.") from None
    with lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UserError(f"--output_dir {folder} is in use by a run that is still going.") from None
        except OSError:
            log.warn(f"The file system of {folder} has no locks, so nothing keeps a second run out of it.")
        yield


@contextmanager
def claimed(folder: Path, resume: bool) -> Iterator[None]:
    with locked(folder, folder):
        if not resume:
            refuse_checkpoints(folder)
        yield


def refuse_checkpoints(folder: Path) -> None:
    """Refuses to start afresh in a folder that holds an unfinished run."""
    if list_checkpoints(folder) and not finished_run(folder):
        raise UserError(
            f"--output_dir {folder} holds the checkpoints of an earlier run, which has not finished. "
            f"Pass --resume to continue it, choose another folder, or remove {folder / 'checkpoints'}."
        )


def holds_a_model(folder: Path, written: Iterable[str] = ("",)) -> bool:
    return any((folder / subfolder / name).exists() for subfolder in written for name in WEIGHT_FILES)


def mark_finished(folder: Path, written: Iterable[str], manifest: dict[str, Any]) -> None:
    """Writes the manifest of a finished run, with the size of each file of its models."""
    sizes = {}
    for name in written:
        for file in _matching(folder / name, ("*.safetensors", "*.bin", "config.json")):
            sizes[str(file.relative_to(folder))] = file.stat().st_size
    replace_text(folder / FINISHED, json.dumps(manifest | {"files": sizes}, indent=1))


def finished_run(folder: Path) -> dict[str, Any]:
    """Returns the manifest of the run that has finished here, or {} unless its models are still there."""
    with suppress(OSError, ValueError, KeyError):
        manifest = json.loads((folder / FINISHED).read_bytes())
        if all((folder / name).stat().st_size == size for name, size in manifest["files"].items()):
            return manifest
    return {}


def _models_of(finished: dict[str, Any]) -> set[str]:
    """Returns the model folders in a finished run's manifest, relative to the run's folder."""
    return {str(Path(name).parent) for name in finished.get("files", ())}


def model_files(folder: Path) -> list[Path]:
    """Returns the files and folders of the model in a folder, if any, without the user's other files."""
    if not any((folder / name).exists() for name in MODEL_SIGNS):
        return []
    patterns = list(MODEL_PATTERNS)
    with suppress(OSError, ValueError):
        if "auto_map" in json.loads((folder / "config.json").read_bytes()):
            patterns.append("*.py")  # The model comes with code.
    return sorted(set(_matching(folder, patterns)))


def _next_archive(folder: Path) -> Path:
    """Returns the first numbered folder of earlier-runs/ that is free."""
    candidates = (folder / "earlier-runs" / str(number) for number in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def _copy(path: Path, target: Path) -> None:
    if path.is_dir():
        shutil.copytree(path, target)
    else:
        shutil.copy(path, target)


def set_aside(folder: Path, moved: Iterable[Path], copied: Iterable[Path] = ()) -> None:
    """Moves or copies paths into a new folder of earlier-runs/. Paths that do not exist are passed over."""
    transfers: dict[Path, Callable[[Path, Path], object]] = dict.fromkeys(copied, _copy)
    transfers |= dict.fromkeys(moved, shutil.move)
    if not any(path.exists() for path in transfers):
        return
    archive = _next_archive(folder)
    try:
        for path, transfer in transfers.items():
            if path.exists():
                target = archive / path.relative_to(folder)
                target.parent.mkdir(parents=True, exist_ok=True)
                transfer(path, target)
    except OSError as error:
        raise UserError(f"What {folder} holds cannot be kept in {archive}: {error.strerror}.") from None
    log.say(f"What {folder} held is kept in {archive}.")


def models_in_the_way(folder: Path, written: Iterable[str]) -> list[Path]:
    """Returns the files of the models in the `written` folders, and of those that a finished run left."""
    model_folders = {folder / name for name in (*written, *_models_of(finished_run(folder)))}
    return [path for model_folder in sorted(model_folders) for path in model_files(model_folder)]


def make_way(folder: Path, written: Iterable[str], goes_on: bool) -> None:
    """Archives what an earlier run left, for a run that starts in this folder.

    A run that `goes_on` keeps its checkpoints and records, but not the models and manifest of an earlier end.
    """
    models = models_in_the_way(folder, written)
    if not goes_on:
        set_aside(folder, [*_matching(folder, RUN_FILES), *models])
    elif models or (folder / FINISHED).exists():
        set_aside(folder, [folder / FINISHED, *models], copied=[folder / name for name in RECORD_FILES])
