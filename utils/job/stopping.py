"""Requests to stop, which the run honours between updates."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from dschat.utils.job import ranks

GRACE_S = 5.0  # for the update under way; the launchers kill a rank 30 s after the signal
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
        self._asked_at: float | None = None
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

    def _own_signal(self) -> int:
        return self._signal or (signal.SIGTERM if self._launcher_has_gone() else 0)

    def overdue(self) -> tuple[str, int] | None:
        """Called often. Gives the reason and the exit status each time that a signal has waited for `GRACE_S`."""
        if not (number := self._own_signal()):
            return None
        self._asked_at = self._asked_at or time.monotonic()
        if time.monotonic() < self._asked_at + GRACE_S:
            return None
        self._asked_at = None
        return signal.Signals(number).name, 128 + number

    def agreed(self) -> tuple[str, int] | None:
        """The reason and the exit status, if any rank has been asked to stop."""
        number = int(ranks.maximum(self._own_signal() or (OUT_OF_TIME if time.monotonic() > self._deadline else 0)))
        if number == OUT_OF_TIME:
            return "--max_runtime", 0
        return (signal.Signals(number).name, 128 + number) if number else None
