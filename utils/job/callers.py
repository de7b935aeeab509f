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

LONGEST_WAIT_S = 2_000_000  # This stands for infinity, which the system's timers refuse.
WAIT_BEFORE_GROWING_S = 0.2
_calling = ContextVar("the process in which a call runs", default=0)  # A coroutine inherits it.


class Caller(Protocol):
    """Runs calls of the user's functions, with a time limit."""

    def call(self, calls: Sequence[Call], seconds: float) -> list[Returned]:
        """Raises TimeoutError if the calls take more than `seconds` in all."""


@cache
def _guard() -> subprocess.Popen[bytes]:
    """Starts this process's guard, and makes `os._exit` in a call an exception like any other."""
    real_exit = os._exit

    def guarded_exit(status: int) -> NoReturn:
        if _calling.get() == os.getpid():
            raise SystemExit(status)
        real_exit(status)

    os._exit = guarded_exit
    guard = helpers.start(helpers.stand_guard, os.getpid(), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    assert guard.stdin
    os.set_blocking(guard.stdin.fileno(), False)
    # Signals wake the guard too, unless someone else already listens for them.
    with suppress(ValueError):  # Only the main thread may ask for that.
        earlier_fd = signal.set_wakeup_fd(guard.stdin.fileno(), warn_on_full_buffer=False)
        if earlier_fd != -1:
            signal.set_wakeup_fd(earlier_fd)
    return guard


class InThread:
    """Runs the functions in a thread of this process, while a guard process watches for a freeze."""

    def __init__(self, functions: Sequence[Callable[..., Any]], patience: float, when_frozen: str) -> None:
        """A call that holds Python's global lock for `patience` seconds ends the process with `when_frozen`."""
        self.functions = functions
        self.guard = _guard()
        self.order = {"seconds": patience, "message": when_frozen, "status_file": ending.status_file()}

    def _tell_guard(self, order: dict[str, Any] | None) -> None:
        assert self.guard.stdin
        with suppress(OSError):
            os.write(self.guard.stdin.fileno(), json.dumps(order).encode() + b"\n")

    def _send_heartbeats(self, call: Future[Any]) -> None:
        """Repeats the order until the call ends, which tells the guard that this interpreter is not frozen."""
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
        in_background(lambda: self._send_heartbeats(call))
        return call.result(min(seconds, LONGEST_WAIT_S))


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _with_absolute_path(name: str) -> str:
    file, function = file_and_name(name)
    return f"{os.path.abspath(file)}:{function}"


class InWorker:
    """Runs the functions in the main thread of a worker process, which is replaced if it hangs or dies."""

    def __init__(self, names: Sequence[str], flag: str) -> None:
        self.names = [_with_absolute_path(name) for name in names]
        self.flag = flag
        self._start()

    def _start(self) -> None:
        self._pipe, worker_end = Pipe()
        self._signatures: list[Signature] | None = None
        with worker_end:
            self._process = helpers.start(
                helpers.serve_calls,
                worker_end.fileno(),
                self.names,
                self.flag,
                pass_fds=[worker_end.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._stop = weakref.finalize(self, _kill, self._process)

    def signatures(self) -> list[Signature]:
        """Waits until the worker has imported the files, which no call's time includes."""
        if self._signatures is None:
            self._signatures, problem = self._receive(LONGEST_WAIT_S)
            if self._signatures is None:
                if problem.startswith(self.flag):
                    raise UserError(problem)
                files = ", ".join(dict.fromkeys(file_and_name(name)[0] for name in self.names))
                raise UserError(f"{self.flag}: importing {files} {problem}.")
        return self._signatures

    def _receive(self, seconds: float) -> tuple[Any, str]:
        """Waits for the worker's reply. Returns a result and an empty text, or None and what went wrong."""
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
        seconds = min(seconds, LONGEST_WAIT_S)
        with suppress(OSError):  # The worker has just died, which `_receive` will report.
            self._pipe.send((calls, seconds))
        returned, problem = self._receive(seconds)
        return [Returned(problem=problem)] * len(calls) if problem else returned


class InWorkers:
    """A pool for callers in many threads. It starts with one worker, and adds more while calls have to wait."""

    def __init__(self, names: Sequence[str], flag: str, most: int) -> None:
        self.names = names
        self.flag = flag
        self._idle = SimpleQueue[InWorker]()
        self._unstarted = threading.Semaphore(most - 1)
        first = InWorker(names, flag)
        self._idle.put(first)
        first.signatures()

    def call(self, calls: Sequence[Call], seconds: float) -> list[Returned]:
        try:
            worker = self._idle.get(timeout=WAIT_BEFORE_GROWING_S)
        except Empty:
            may_grow = self._unstarted.acquire(blocking=False)
            worker = InWorker(self.names, self.flag) if may_grow else self._idle.get()
        try:
            return worker.call(calls, seconds)
        finally:
            self._idle.put(worker)
