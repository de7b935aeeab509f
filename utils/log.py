"""The run's log, which the first rank writes."""

import os
import sys

from tqdm import tqdm

warnings: list[str] = []  # kept for the run's report
_said: set[str] = set()


def say(line: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(line, file=sys.stdout)
        sys.stdout.flush()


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
