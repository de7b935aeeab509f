"""Requests to stop, which the run honours at the next update boundary."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from dschat.utils.job import ranks

OUT_OF_TIME = 1000  # above every signal's number


def _launcher_processes() -> list[psutil.Process]:
    """`deepspeed` starts a helper that starts the ranks, and dies on SIGTERM without telling either."""
    with suppress(psutil.Error):
        parents = psutil.Process().parents()
        if parents and "deepspeed.launcher.launch" in parents[0].cmdline():
            return parents[:2]
    return []


class StopRequest:
    def __init__(self, max_runtime: float | None) -> None:
        self._deadline = time.monotonic() + (max_runtime or float("inf"))
        self._signal = 0
        self._launchers = _launcher_processes()

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self._signal = number

    def _launcher_has_gone(self) -> bool:
        try:
            return any(not parent.is_running() or parent.status() == psutil.STATUS_ZOMBIE for parent in self._launchers)
        except psutil.NoSuchProcess:
            return True

    def agreed(self) -> tuple[str, int] | None:
        """The reason and the exit status, if any rank has been asked to stop."""
        own = self._signal or (signal.SIGTERM if self._launcher_has_gone() else 0)
        number = int(ranks.maximum(own or (OUT_OF_TIME if time.monotonic() > self._deadline else 0)))
        if number == OUT_OF_TIME:
            return "--max_runtime", 0
        return (signal.Signals(number).name, 128 + number) if number else None
