"""Work that runs beside the main thread, and never keeps the process alive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from dschat.utils.job import ranks

Result = TypeVar("Result")


def in_background(work: Callable[[], Result]) -> Future[Result]:
    """Runs `work` in a daemon thread. An executor would wait at exit for work that has hung."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            ranks.select_device()
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
