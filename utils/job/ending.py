"""--status_file: how a command ended, for the program that started it. An exit status cannot say all of that, since a
run that --max_runtime stops exits with 0."""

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
    _file = file


def report(ending: Ending, message: str = "") -> None:
    """Several ranks may write at once, so each renames a draft of its own into place."""
    if _file:
        draft = Path(f"{_file}.{os.environ.get('RANK', '0')}.partial")
        with suppress(OSError):  # which must not hide the error that is being reported
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps({"ended": ending, "message": message.rpartition(ERROR_PREFIX)[2]}))
            draft.replace(_file)


def read_ending(file: Path) -> tuple[Ending | None, str]:
    """None if the command never said, as when it was killed."""
    status = json.loads(file.read_bytes()) if file.exists() else {}
    return status.get("ended"), status.get("message", "")


def status_file() -> str | None:
    return _file


def never_wait_for(call: Future[Any]) -> None:
    _open_calls.add(call)
    call.add_done_callback(_open_calls.discard)


def leave(status: int | None) -> NoReturn:
    """Python's own way out waits for every pool of threads, even one that a call which has hung has started."""
    if _open_calls:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status or 0)
    sys.exit(status)
