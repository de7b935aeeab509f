"""Calling a user's function so that it cannot hang or end the job: in a thread, or in a process that can be killed."""

import json
import os
import signal
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from multiprocessing import Pipe
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, Protocol

from dschat.utils.errors import UserError
from dschat.utils.job import ending, helpers
from dschat.utils.job.background import in_background
from dschat.utils.job.calls import Call, Returned, Signature, make_calls
from dschat.utils.user_code import file_and_name

LONGEST_WAIT_S = 2_000_000  # stands for infinity, which the system's timers refuse
WAIT_BEFORE_GROWING_S = 0.2
_calling = ContextVar("the process in which a call runs", default=0)  # a coroutine inherits it


class Caller(Protocol):
    def call(self, calls: Sequence[Call], seconds: float) -> list[Returned]:
        """Past `seconds` for all of them, it raises TimeoutError."""


@cache
def _guard() -> subprocess.Popen[bytes]:
    """Once for each process: starts its guard, and makes `os._exit` in a call an exception like any other."""
    real_exit = os._exit

    def guarded_exit(status: int) -> NoReturn:
        if _calling.get() == os.getpid():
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
    def __init__(self, functions: Sequence[Callable[..., Any]], patience: float, when_frozen: str) -> None:
        """A call that holds Python's global lock for `patience` seconds ends the process, with that message."""
        self.functions, self.guard = functions, _guard()
        self.order = {"seconds": patience, "message": when_frozen, "status_file": ending.status_file()}

    def _tell_guard(self, order: dict[str, Any] | None) -> None:
        assert self.guard.stdin
        with suppress(OSError):
            os.write(self.guard.stdin.fileno(), json.dumps(order).encode() + b"\n")

    def _vouch_during(self, call: Future[Any]) -> None:
        while not wait([call], helpers.TICK_S).done:
            self._tell_guard(self.order)
        self._tell_guard(None)

    def call(self, calls: Sequence[Call], seconds: float) -> list[Returned]:
        def work() -> list[Returned]:
            _calling.set(os.getpid())
            return make_calls(self.functions, calls)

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
    """The functions run in the main thread of a process of their own, which is replaced if it hangs or dies."""

    def __init__(self, names: Sequence[str], flag: str) -> None:
        self.names = [f"{os.path.abspath(file)}:{name}" for file, name in map(file_and_name, names)]
        self.flag = flag
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        self._signatures: list[Signature] | None = None
        with theirs:
            options = {"pass_fds": [theirs.fileno()], "stdin": subprocess.DEVNULL, "start_new_session": True}
            self._process = helpers.start(helpers.serve_calls, theirs.fileno(), self.names, self.flag, **options)
        self._stop = weakref.finalize(self, _kill, self._process)

    def signatures(self) -> list[Signature]:
        """Waits until the worker has imported the files, which no call's time includes."""
        if self._signatures is None:
            self._signatures, problem = self._answer(LONGEST_WAIT_S)
            if self._signatures is None:
                files = ", ".join(dict.fromkeys(file_and_name(name)[0] for name in self.names))
                raise UserError(
                    problem if problem.startswith(self.flag) else f"{self.flag}: importing {files} {problem}."
                )
        return self._signatures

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

    def call(self, calls: Sequence[Call], seconds: float) -> list[Returned]:
        if self._process.poll() is not None:
            self._stop()
            self._start()
        self.signatures()
        with suppress(OSError):  # it has just died, which its answer will say
            self._pipe.send((calls, seconds := min(seconds, LONGEST_WAIT_S)))
        returned, problem = self._answer(seconds)
        return [Returned(problem=problem)] * len(calls) if problem else returned


class InWorkers:
    """For callers in many threads. It starts with one worker, and adds more while calls have to wait."""

    def __init__(self, names: Sequence[str], flag: str, most: int) -> None:
        self.names, self.flag = names, flag
        self._idle, self._unstarted = SimpleQueue[InWorker](), threading.Semaphore(most - 1)
        self._idle.put(first := InWorker(names, flag))
        first.signatures()

    def call(self, calls: Sequence[Call], seconds: float) -> list[Returned]:
        try:
            worker = self._idle.get(timeout=WAIT_BEFORE_GROWING_S)
        except Empty:
            worker = InWorker(self.names, self.flag) if self._unstarted.acquire(blocking=False) else self._idle.get()
        try:
            return worker.call(calls, seconds)
        finally:
            self._idle.put(worker)
