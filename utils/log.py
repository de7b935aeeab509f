"""The run's log, which the first rank writes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from dschat.utils.errors import printable

warnings: list[str] = []  # kept for the run's report
_said: set[str] = set()
_is_for_people = False
# A launcher on a terminal sets this to the log file that it copies our output to, as it hides the terminal from us.
LOG_FILE_VARIABLE = "DSCHAT_LOG_FILE"


@contextmanager
def for_people() -> Iterator[None]:
    """In this block the log reads as on a terminal, wherever it goes. A notebook is no terminal, but people read it."""
    global _is_for_people
    _is_for_people = True
    try:
        yield
    finally:
        _is_for_people = False


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(line: str) -> None:
    if _is_first_rank():
        tqdm.write(printable(line), file=sys.stdout)
        sys.stdout.flush()


def say_to_scripts(lines: str) -> None:
    """DeepSpeed-Chat's long lines, which scripts parse. They go to a file or a pipe, and never to a terminal."""
    file = os.environ.get(LOG_FILE_VARIABLE)
    if not file:
        if not _is_for_people and not sys.stdout.isatty():
            say(lines)
    elif _is_first_rank():
        with open(file, "a", encoding="utf-8") as stream:
            print(printable(lines), file=stream)


def say_once(line: str) -> None:
    if line not in _said:
        _said.add(line)
        say(line)


def warn(message: str) -> None:
    if message not in warnings:
        warnings.append(message)
        say(f"Warning: {message}")


def start_afresh() -> None:
    """Forgets what an earlier run in this process has said."""
    warnings.clear()
    _said.clear()
