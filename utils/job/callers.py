"""Calling a user's function so that it cannot hang or end the job: in a thread, or in a process that can be killed."""

import json
import os
import signal
import subprocess
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import cache
from multiprocessing import Pipe
from typing import Any, NoReturn, Protocol

from dschat.utils.errors import UserError
from dschat.utils.job import ending, helpers
from dschat.utils.job.background import in_background
from dschat.utils.job.helpers import Signature

LONGEST_WAIT_S = 2_000_000  # stands for infinity, which the system's timers refuse
_calling = threading.local()


class Caller(Protocol):
    def call(self, arguments: dict[str, Any], seconds: float) -> tuple[Any, str]:
        """The result, or else what went wrong. Past `seconds`, it raises TimeoutError."""


@cache
def _guard() -> subprocess.Popen[bytes]:
    """Once for each process: starts its guard, and makes `os._exit` in a call an exception like any other."""
    real_exit = os._exit

    def guarded_exit(status: int) -> NoReturn:
        if getattr(_calling, "process", None) == os.getpid():
            raise SystemExit(status)
        real_exit(status)

    os._exit = guarded_exit
    guard = helpers.start(helpers.stand_guard, os.getpid(), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    assert guard.stdin
    os.set_blocking(guard.stdin.fileno(), False)
    with suppress(ValueError):  # outside the main thread
        if (taken := signal.set_wakeup_fd(guard.stdin.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)
    return guard


class InThread:
    def __init__(self, function: Callable[..., Any], patience: float, when_frozen: str) -> None:
        """A call that holds Python's global lock for `patience` seconds ends the process, with that message."""
        self.function, self.guard = function, _guard()
        self.order = {"seconds": patience, "message": when_frozen, "status_file": ending.status_file()}

    def _tell_guard(self, order: dict[str, Any] | None) -> None:
        assert self.guard.stdin
        with suppress(OSError):
            os.write(self.guard.stdin.fileno(), json.dumps(order).encode() + b"\n")

    def _vouch_during(self, call: Future[Any]) -> None:
        while not wait([call], helpers.TICK_S).done:
            self._tell_guard(self.order)
        self._tell_guard(None)

    def call(self, arguments: dict[str, Any], seconds: float) -> tuple[Any, str]:
        def work() -> tuple[Any, str]:
            _calling.process = os.getpid()
            return helpers.outcome_of(self.function, arguments)

        self._tell_guard(self.order)
        call = in_background(work)
        ending.never_wait_for(call)
        in_background(lambda: self._vouch_during(call))
        return call.result(min(seconds, LONGEST_WAIT_S))


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class InWorker:
    """The function runs in the main thread of a process of its own, which is replaced if it hangs or dies."""

    def __init__(self, file: str, name: str, flag: str) -> None:
        self.origin = os.path.abspath(file), name, flag
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        self._signature: Signature | None = None
        with theirs:
            options = {"pass_fds": [theirs.fileno()], "stdin": subprocess.DEVNULL, "start_new_session": True}
            self._process = helpers.start(helpers.serve_calls, theirs.fileno(), *self.origin, **options)
        self._stop = weakref.finalize(self, _kill, self._process)

    def signature(self) -> Signature:
        """Waits until the worker has imported the file, which no call's time includes."""
        if self._signature is None:
            self._signature, problem = self._answer(LONGEST_WAIT_S)
            if self._signature is None:
                flag = self.origin[2]
                raise UserError(
                    problem if problem.startswith(flag) else f"{flag}: importing {self.origin[0]} {problem}."
                )
        return self._signature

    def _answer(self, seconds: float) -> tuple[Any, str]:
        deadline = time.monotonic() + seconds
        while not self._pipe.poll(min(helpers.TICK_S, seconds)) and self._process.poll() is None:
            if time.monotonic() > deadline:
                self._stop()
                raise TimeoutError
        with suppress(EOFError, OSError):
            if self._pipe.poll():
                return self._pipe.recv()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._stop()
        return None, f"ended its worker with status {self._process.returncode}"

    def call(self, arguments: dict[str, Any], seconds: float) -> tuple[Any, str]:
        if self._process.poll() is not None:
            self._stop()
            self._start()
        self.signature()
        with suppress(OSError):  # it has just died, which its answer will say
            self._pipe.send((arguments, seconds := min(seconds, LONGEST_WAIT_S)))
        return self._answer(seconds)
