"""Claiming --output_dir before any work is done."""

import fcntl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.model.files.source import ModelSource
from dschat.utils.runtime.checkpoints import list_checkpoints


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
        if not resume and list_checkpoints(folder):
            raise UserError(
                f"--output_dir {folder} holds the checkpoints of an earlier run. Pass --resume to continue it, "
                f"choose another folder, or remove {folder / 'checkpoints'}."
            )
        yield
