"""Saving a checkpoint when a job cannot go on.

The other ranks may then be waiting inside a collective call, so they save from their watchdog's thread, and
the ranks talk through the shared store.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from dschat.utils.errors import RunError, brief
from dschat.utils.job import ranks
from dschat.utils.job.background import in_background

ROLL_CALL_S = 10.0
LONGEST_SAVE_S = 1200.0


class Rescued(NamedTuple):
    """The outcome of a rescue, with advice for the user on how to go on."""

    is_safe: bool  # whether every finished update is in a checkpoint
    advice: str


Gather = Callable[[Any], list[Any]]
weights_at_rest = threading.Lock()  # A save holds this lock, and an optimizer step must pass it first.
_one_at_a_time = threading.Lock()
_save: Callable[[Gather], Rescued] | None = None
_attempts = 0
_result = Rescued(False, "")


@contextmanager
def saving_with(save: Callable[[Gather], Rescued]) -> Iterator[None]:
    """Makes `save` the way to rescue the run, for the length of the block."""
    global _save, _result
    _save = save
    _result = Rescued(False, "")
    try:
        yield
    finally:
        _save = None


class _Exchange:
    """Gathers a value from every rank, as `ranks.gather` does, but through the shared store.

    Its first use is a roll call, which also tells the other ranks to join.
    """

    def __init__(self) -> None:
        self.rounds = 0

    def __call__(self, value: Any) -> list[Any]:
        global _attempts
        if ranks.count() == 1:
            return [value]
        store = ranks.shared_store()
        is_roll_call = self.rounds == 0
        deadline = time.monotonic() + (ROLL_CALL_S if is_roll_call else LONGEST_SAVE_S)
        if is_roll_call:
            _attempts += 1
        self.rounds += 1
        attempt_key = f"rescue/{_attempts}"
        abandoned_key = f"{attempt_key}/abandoned"
        keys = [f"{attempt_key}/{self.rounds}/{rank}" for rank in range(ranks.count())]
        store.set(attempt_key, "")
        store.set(keys[ranks.rank()], json.dumps(value))
        while not store.check(keys):
            if time.monotonic() > deadline or store.check([abandoned_key]):
                store.set(abandoned_key, "")
                has_answered = [store.check([key]) for key in keys]
                raise RunError(f"rank {has_answered.index(False)} did not answer")
            time.sleep(0.02)
        return [json.loads(store.get(key)) for key in keys]


def is_called_for() -> bool:
    """Whether another rank has begun a rescue, and waits for this rank."""
    is_free = _save is not None and not _result.is_safe and not _one_at_a_time.locked()
    return is_free and ranks.shared_store().check([f"rescue/{_attempts + 1}"])


def attempt() -> Rescued:
    """Tries to save a checkpoint. It never raises or hangs, since that would hide the failure that called for it."""
    global _result
    save = _save
    if save is None:
        return Rescued(False, "")

    def work() -> Rescued:
        # The main stream may be held up behind a collective call that will never end.
        stream = torch.cuda.stream(torch.cuda.Stream()) if torch.cuda.is_available() else nullcontext()
        with stream:
            return save(_Exchange())

    with _one_at_a_time:
        try:
            if not _result.is_safe:
                _result = in_background(work).result(LONGEST_SAVE_S)
        except Exception as error:
            _result = Rescued(False, f"No checkpoint could be saved: {brief(error).rstrip('.')}.")
        return _result
