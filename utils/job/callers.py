"""Calling a user's function so that it cannot hang or end the job: in a thread, or in a process that can be killed."""

import itertools
import json
import os
import signal
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from multiprocessing import Pipe
from queue import Empty, SimpleQueue
from typing import Any, NoReturn, Protocol

from dschat.utils.errors import UserError
from dschat.utils.job import ending, helpers
from dschat.utils.job.background import Lane, in_background
from dschat.utils.job.calls import Call, Returned, Signature, make_calls
from dschat.utils.user_code import UserCode, file_and_name

LONGEST_WAIT_S = 2_000_000  # This stands for infinity, which the system's timers refuse.
WAIT_BEFORE_GROWING_S = 0.2
_calling = ContextVar("the process in which a call runs", default=0)  # A coroutine inherits it.


class Caller(Protocol):
    """Runs calls of the user's functions, with a time limit."""

    def call(self, calls: Sequence[Call], seconds: float) -> list[Returned]:
        """Raises TimeoutError if the calls take more than `seconds` in all."""


class Guard:
    """A process that kills this one if a call freezes it. A thread keeps telling it that none has."""

    def __init__(self) -> None:
        self._orders: dict[object, dict[str, Any]] = {}  # one for each open call
        self._changed = threading.Condition()
        process = helpers.start(helpers.stand_guard, os.getpid(), stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        assert process.stdin
        self._process = process
        self._descriptor = process.stdin.fileno()
        os.set_blocking(self._descriptor, False)
        # Signals wake the guard too, unless someone else already listens for them.
        with suppress(ValueError):  # Only the main thread may ask for that.
            earlier_fd = signal.set_wakeup_fd(self._descriptor, warn_on_full_buffer=False)
            if earlier_fd != -1:
                signal.set_wakeup_fd(earlier_fd)
        in_background(self._send_heartbeats)

    def _tell(self) -> None:
        order = next(reversed(self._orders.values()), None)
        with suppress(OSError):
            os.write(self._descriptor, json.dumps(order).encode() + b"\n")

    def _send_heartbeats(self) -> None:
        with self._changed:
            while True:
                self._changed.wait(helpers.TICK_S if self._orders else None)
                self._tell()

    @contextmanager
    def watching(self, order: dict[str, Any]) -> Iterator[None]:
        key = object()
        with self._changed:
            self._orders[key] = order
            self._tell()
            self._changed.notify()
        try:
            yield
        finally:
            with self._changed:
                del self._orders[key]
                self._tell()


@cache
def guard() -> Guard:
    """Starts this process's guard, and makes `os._exit` in a call an exception like any other."""
    real_exit = os._exit

    def guarded_exit(status: int) -> NoReturn:
        if _calling.get() == os.getpid():
            raise SystemExit(status)
        real_exit(status)

    os._exit = guarded_exit
    return Guard()


def mark_as_users_call() -> None:
    """From now on, `os._exit` in this thread ends only the call."""
    _calling.set(os.getpid())


class InThread:
    """Runs functions in one thread of this process, which is replaced if it hangs. It takes one caller at a time."""

    def __init__(self, functions: Sequence[Callable[..., Any]], patience: float, when_frozen: str) -> None:
        """A call that holds Python's global lock for `patience` seconds ends the process with `when_frozen`."""
        self.functions = functions
        self._guard = guard()
        self._order = {"seconds": patience, "message": when_frozen, "status_file": ending.status_file()}
        self._lane = Lane()

    def call(self, calls: Sequence[Call], seconds: float) -> list[Returned]:
        return self.call_among(self.functions, calls, seconds)

    def call_among(
        self, functions: Sequence[Callable[..., Any]], calls: Sequence[Call], seconds: float
    ) -> list[Returned]:
        """As `call`, for other functions than its own."""
        is_abandoned = threading.Event()

        def work() -> list[Returned]:
            mark_as_users_call()
            with self._guard.watching(self._order):
                return make_calls(functions, itertools.takewhile(lambda _: not is_abandoned.is_set(), calls))

        call = self._lane.submit(work)
        ending.never_wait_for(call)
        try:
            return call.result(min(seconds, LONGEST_WAIT_S))
        except TimeoutError:
            is_abandoned.set()
            self._lane.abandon()
            self._lane = Lane()
            raise


def _stop_keeper(keeper: subprocess.Popen[bytes]) -> None:
    """It kills the worker and all that has started, and then ends."""
    keeper.communicate(b"stop")


class InWorker:
    """Runs the functions in the main thread of a worker process, which is replaced if it hangs or dies."""

    def __init__(self, code: UserCode) -> None:
        self.code = code
        self._start()

    def _start(self) -> None:
        self._pipe, worker_end = Pipe()
        self._signatures: list[Signature] | None = None
        with worker_end:
            self._process = helpers.start(
                helpers.keep_worker,
                worker_end.fileno(),
                os.getpid(),
                pass_fds=[worker_end.fileno()],
                stdin=subprocess.PIPE,
                cwd=self.code.folder,
                start_new_session=True,
            )
        self._stop = weakref.finalize(self, _stop_keeper, self._process)
        with suppress(OSError):  # The worker has died at once, which `_receive` will report.
            self._pipe.send(self.code)

    def signatures(self) -> list[Signature]:
        """Waits until the worker has imported the files, which no call's time includes."""
        if self._signatures is None:
            self._signatures, problem = self._receive(LONGEST_WAIT_S)
            if self._signatures is None:
                if problem.startswith(self.code.flag):
                    raise UserError(problem)
                files = ", ".join(dict.fromkeys(file_and_name(name)[0] for name in self.code.values))
                raise UserError(f"{self.code.flag}: importing {files} {problem}.")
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
            self._pipe.send(calls)
        returned, problem = self._receive(seconds)
        return [Returned(problem=problem)] * len(calls) if problem else returned


class InWorkers:
    """A pool for callers in many threads. It starts with one worker, and adds more while calls have to wait."""

    def __init__(self, code: UserCode, most: int) -> None:
        self.code = code
        self._idle = SimpleQueue[InWorker]()
        self._unstarted = threading.Semaphore(most - 1)
        first = InWorker(code)
        self._idle.put(first)
        first.signatures()

    def call(self, calls: Sequence[Call], seconds: float) -> list[Returned]:
        try:
            worker = self._idle.get(timeout=WAIT_BEFORE_GROWING_S)
        except Empty:
            may_grow = self._unstarted.acquire(blocking=False)
            worker = InWorker(self.code) if may_grow else self._idle.get()
        try:
            return worker.call(calls, seconds)
        finally:
            self._idle.put(worker)
