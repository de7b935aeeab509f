"""Requests to stop, which the run honours between updates."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from dschat.utils.job import ranks
from dschat.utils.job.launching import LAUNCHER

# The update under way gets this long to finish. The launchers kill a rank 30 s after the signal.
GRACE_S = 5.0
OUT_OF_TIME = 1000  # This stands for --max_runtime, and is above every signal's number.


def _launcher_processes() -> list[psutil.Process]:
    """Returns DeepSpeed's launcher if it started this rank, and the command that started the launcher.

    The `deepspeed` command dies on SIGTERM without telling the launcher or the ranks, so a rank has to watch both.
    """
    with suppress(psutil.Error):
        parents = psutil.Process().parents()
        if parents and LAUNCHER in parents[0].cmdline():
            return parents[:2]
    return []


def _reason_and_status(signal_number: int) -> tuple[str, int]:
    return signal.Signals(signal_number).name, 128 + signal_number


class StopRequest:
    """Tells whether a signal, the launcher's end or --max_runtime asks the run to stop."""

    def __init__(self, max_runtime: float | None) -> None:
        self._deadline = time.monotonic() + (max_runtime or float("inf"))
        self._signal = 0
        self._asked_at: float | None = None
        self._launchers = _launcher_processes()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Notes stop signals for the length of the block. Only the main thread can do that."""
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
            numbers.append(signal.SIGHUP)
        if threading.current_thread() is not threading.main_thread():
            numbers = []
        before = {number: signal.signal(number, self._note_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note_signal(self, number: int, _: object) -> None:
        self._signal = self._signal or number  # A launcher follows Ctrl-C with a SIGTERM.

    def _launcher_has_gone(self) -> bool:
        try:
            return any(not parent.is_running() or parent.status() == psutil.STATUS_ZOMBIE for parent in self._launchers)
        except psutil.NoSuchProcess:
            return True

    def _local_signal(self) -> int:
        """Returns the signal that this rank has had, or 0. A launcher that has gone counts as SIGTERM."""
        if self._signal:
            return self._signal
        return signal.SIGTERM if self._launcher_has_gone() else 0

    def overdue(self) -> tuple[str, int] | None:
        """Returns the reason and the exit status each time that a signal has waited for `GRACE_S`.

        The wait starts at the first call after the signal, so this must be called often.
        """
        number = self._local_signal()
        if not number:
            return None
        self._asked_at = self._asked_at or time.monotonic()
        if time.monotonic() < self._asked_at + GRACE_S:
            return None
        self._asked_at = None
        return _reason_and_status(number)

    def agreed(self) -> tuple[str, int] | None:
        """Returns the reason and the exit status, if any rank has been asked to stop."""
        request = self._local_signal()
        if not request and time.monotonic() > self._deadline:
            request = OUT_OF_TIME
        request = int(ranks.maximum(request))
        if request == OUT_OF_TIME:
            return "--max_runtime", 0
        return _reason_and_status(request) if request else None
