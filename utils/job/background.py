"""Work that runs beside the main thread, and never keeps the process alive."""

import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

from dschat.utils.job import ranks
from dschat.utils.job.calls import interrupt

POLL_S = 0.25  # A long wait is cut into short ones, so that signals are handled.
Result = TypeVar("Result")
Task = tuple[Callable[[], Any], Future[Any]]


def _run(work: Callable[[], Result], future: Future[Result]) -> None:
    try:
        ranks.select_device()
        future.set_result(work())
    except BaseException as error:
        future.set_exception(error)


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Runs `work` in a daemon thread. An executor would wait at exit for work that has hung."""
    future: Future[Result] = Future()
    threading.Thread(target=_run, args=(work, future), daemon=True).start()
    return future


def wait_for_all(futures: Sequence[Future[Result]]) -> list[Result]:
    """Gives their results. An error in any is raised at once, while the others still run."""
    while True:
        done, running = wait(futures, POLL_S, FIRST_EXCEPTION)
        if not running:
            return [future.result() for future in futures]
        for future in done:
            future.result()


def _serve(tasks: SimpleQueue[Task | None]) -> None:
    while True:
        task = tasks.get()
        if task is None:
            return
        _run(*task)
        del task  # or an idle thread would keep the lane alive


class Lane:
    """One daemon thread, which does its work in the order given. It ends when nothing refers to the lane any more."""

    def __init__(self) -> None:
        self._tasks = SimpleQueue[Task | None]()
        self._thread = threading.Thread(target=_serve, args=(self._tasks,), daemon=True)
        self._close = weakref.finalize(self, self._tasks.put, None)

    def submit(self, work: Callable[[], Result]) -> Future[Result]:
        future: Future[Result] = Future()
        self._tasks.put((work, future))
        if self._thread.ident is None:
            self._thread.start()
        return future

    def abandon(self) -> None:
        self._close()
        interrupt(self._thread)
