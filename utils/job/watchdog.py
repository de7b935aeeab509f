"""Ends a job promptly when a rank fails or stalls, and prints the cause last."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from dschat.utils.errors import ERROR_PREFIX, RunError, Stopped, printable
from dschat.utils.job import ending, ranks, rescue

POLL_S = 0.25
KILLED = "It was probably killed, perhaps for lack of host RAM."
_phase = "start-up"
_last_beat = time.monotonic()
_store: dist.Store | None = None
_waits: list[None] = []
_ending = threading.Lock()
_hand_over: Callable[[Exception], None] | None = None  # see `raising`

OverdueStop = Callable[[], Stopped | None]


def beat() -> None:
    global _last_beat
    _last_beat = time.monotonic()


def enter(phase: str) -> None:
    global _phase
    _phase = phase
    beat()


@contextmanager
def patient() -> Iterator[None]:
    """No stall is reported in this block. A download may take any time, and has time-outs of its own."""
    _waits.append(None)
    try:
        yield
    finally:
        beat()
        _waits.pop()


def phase() -> str:
    return _phase


@contextmanager
def raising() -> Iterator[None]:
    """In this block, a job of one rank gets an exception where the watchdog would have ended its process.

    Only a signal can break into a call that waits, and only the main thread can take one.
    """
    global _hand_over
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    errors: list[Exception] = []

    def raise_error(*_: object) -> None:
        if errors:
            raise errors.pop()

    def hand_over(error: Exception) -> None:
        errors.append(error)
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)

    earlier_handler = signal.signal(signal.SIGUSR2, raise_error)
    _hand_over = hand_over
    try:
        yield
    finally:
        _hand_over = None
        signal.signal(signal.SIGUSR2, earlier_handler)


@contextmanager
def watching(stall_timeout: float, overdue_stop: OverdueStop = lambda: None) -> Iterator[None]:
    """Watches for a stall, for another rank's failure, and for a request to stop that can wait no longer."""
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


def _watch(stall_timeout: float, overdue_stop: OverdueStop, done: threading.Event) -> None:
    while not done.wait(POLL_S):
        hand_over = _hand_over if ranks.count() == 1 else None
        if not _waits and time.monotonic() - _last_beat > stall_timeout:
            message = f"No progress for {stall_timeout:g} s (--stall_timeout) in the phase: {_phase}."
            if hand_over:
                return hand_over(RunError(message))
            _end_job(f"{ERROR_PREFIX}{message} {rescue.attempt().advice}".strip(), 1, list_phases=True)
        stop = overdue_stop()
        rescued = rescue.attempt() if stop else None
        if stop and rescued and rescued.is_safe:
            message = f"{stop} {rescued.advice}"
            if hand_over:
                return hand_over(Stopped(message, stop.exit_status))
            _end_job(message, stop.exit_status, how="stopped")
        try:
            if _store is not None and rescue.is_called_for():
                rescue.attempt()
            if _store is not None and _store.check(["status"]):
                _end_job("", 1)
        except dist.DistError:
            _end_job(f"{ERROR_PREFIX}Rank 0 has gone in the phase: {_phase}. {KILLED}", 1)


def _phases_of_all_ranks(store: dist.Store) -> str:
    phases = []
    for rank in range(ranks.count()):
        key = f"phase/{rank}"
        phases.append(f"rank {rank}: {store.get(key).decode() if store.check([key]) else 'no answer'}")
    return "; ".join(phases)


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
                message += f" {_phases_of_all_ranks(_store)}."
        message += f" [rank {ranks.rank()}]"
    if is_first:
        ending.report(how, message)
        sys.stdout.flush()
        print(printable(message), file=sys.stderr, flush=True)
        time.sleep(2 * POLL_S)  # rank 0 holds the store, which the others may still be reading
    os._exit(status)


def end_job_if_shared(message: str, status: int) -> None:
    if _store is not None:
        _end_job(message, status)
