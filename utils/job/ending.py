"""Writes --status_file, which tells the program that started a command how it ended.

An exit status cannot say all of that, since a run that --max_runtime stops exits with 0.
"""

import json
import os
import sys
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NoReturn

from dschat.utils.errors import ERROR_PREFIX

Ending = Literal["finished", "stopped", "failed"]
_file: str | None = None
_open_calls: set[Future[Any]] = set()


def report_to(file: str | None) -> None:
    global _file
    _file = file and os.path.abspath(file)


def report(ending: Ending, message: str = "") -> None:
    """Writes the status file, if any. Several ranks may write at once, so each renames its draft into place."""
    if _file:
        draft = Path(f"{_file}.{os.environ.get('RANK', '0')}.partial")
        with suppress(OSError):  # A failure here must not hide the error that is being reported.
            draft.parent.mkdir(parents=True, exist_ok=True)
            _, _, bare_message = message.rpartition(ERROR_PREFIX)
            draft.write_text(json.dumps({"ended": ending, "message": bare_message}))
            draft.replace(_file)


def read_ending(file: Path) -> tuple[Ending | None, str]:
    """Returns the ending and its message. The ending is None if the command never said, as when it was killed."""
    status = json.loads(file.read_bytes()) if file.exists() else {}
    return status.get("ended"), status.get("message", "")


def status_file() -> str | None:
    return _file


def never_wait_for(call: Future[Any]) -> None:
    """Makes `leave` exit at once for as long as this call is still running."""
    _open_calls.add(call)
    call.add_done_callback(_open_calls.discard)


def leave(status: int | None) -> NoReturn:
    """Exits, and skips Python's clean-up while a user's function is still running.

    That clean-up waits for every pool of threads, even a pool that was started by a call which has hung.
    """
    if _open_calls:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status or 0)
    sys.exit(status)
