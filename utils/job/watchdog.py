"""Ends a job promptly when a rank fails or stalls, and prints the cause last."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from dschat.utils.errors import ERROR_PREFIX
from dschat.utils.job import ending, ranks, rescue

POLL_S = 0.25
KILLED = "It was probably killed, perhaps for lack of host RAM."
_phase, _last_beat = "start-up", time.monotonic()
_store: dist.Store | None = None
_waits: list[None] = []
_ending = threading.Lock()


def beat() -> None:
    global _last_beat
    _last_beat = time.monotonic()


def enter(phase: str) -> None:
    global _phase
    _phase = phase
    beat()


@contextmanager
def patient() -> Iterator[None]:
    """For a download, which may take any time and has time-outs of its own."""
    _waits.append(None)
    try:
        yield
    finally:
        beat()
        _waits.pop()


def phase() -> str:
    return _phase


@contextmanager
def watching(stall_timeout: float, overdue_stop: Callable[[], tuple[str, int] | None] = lambda: None) -> Iterator[None]:
    """`overdue_stop` gives a message and an exit status once a request to stop can wait for its update no longer."""
    global _store
    if ranks.count() > 1 and _store is None:
        _store = ranks.shared_store()  # collectives cannot carry the news: the other ranks may be waiting inside one
    done = threading.Event()
    enter("start-up")
    thread = threading.Thread(target=_watch, args=(stall_timeout, overdue_stop, done), daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _watch(stall_timeout: float, overdue_stop: Callable[[], tuple[str, int] | None], done: threading.Event) -> None:
    while not done.wait(POLL_S):
        if not _waits and time.monotonic() - _last_beat > stall_timeout:
            message = f"{ERROR_PREFIX}No progress for {stall_timeout:g} s (--stall_timeout) in the phase: {_phase}."
            _end_job(f"{message} {rescue.attempt().advice}".strip(), 1, list_phases=True)
        if (stop := overdue_stop()) and (rescued := rescue.attempt()).is_safe:
            _end_job(f"{stop[0]} {rescued.advice}", stop[1], how="stopped")
        try:
            if _store is not None and rescue.is_called_for():
                rescue.attempt()
            if _store is not None and _store.check(["status"]):
                _end_job("", 1)
        except dist.DistError:
            _end_job(f"{ERROR_PREFIX}Rank 0 has gone in the phase: {_phase}. {KILLED}", 1)


def _end_job(message: str, status: int, list_phases: bool = False, how: ending.Ending = "failed") -> NoReturn:
    """The first rank to get here speaks; the errors that it causes on the others would only bury its own."""
    _ending.acquire()
    is_first = True
    if _store is not None:
        with suppress(dist.DistError):
            _store.set(f"phase/{ranks.rank()}", _phase)
            is_first = _store.add("failures", 1) == 1
            if is_first:
                _store.set("status", str(status))
            status = int(_store.get("status"))
            time.sleep(3 * POLL_S if is_first else 6 * POLL_S)
            if is_first and list_phases:
                known = [rank for rank in range(ranks.count()) if _store.check([f"phase/{rank}"])]
                phases = {rank: _store.get(f"phase/{rank}").decode() for rank in known}
                message += (
                    " " + "; ".join(f"rank {r}: {phases.get(r, 'no answer')}" for r in range(ranks.count())) + "."
                )
        message += f" [rank {ranks.rank()}]"
    if is_first:
        ending.report(how, message)
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
        time.sleep(2 * POLL_S)  # rank 0 holds the store, which the others may still be reading
    os._exit(status)


def end_job_if_shared(message: str, status: int) -> None:
    if _store is not None:
        _end_job(message, status)
