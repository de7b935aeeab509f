"""Saving a checkpoint when a job cannot go on. The other ranks may then be waiting inside a collective call, so they
save from their watchdog's thread, and the ranks talk through the shared store."""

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
    is_safe: bool  # whether every finished update is in a checkpoint
    advice: str


Gather = Callable[[Any], list[Any]]
weights_at_rest = threading.Lock()  # a save holds it, and an optimizer step must pass it first
_one_at_a_time = threading.Lock()
_save: Callable[[Gather], Rescued] | None = None
_attempts = 0
_result = Rescued(False, "")


@contextmanager
def offered(save: Callable[[Gather], Rescued]) -> Iterator[None]:
    global _save, _result
    _save, _result = save, Rescued(False, "")
    try:
        yield
    finally:
        _save = None


class _Exchange:
    """Like `ranks.gather`. Its first use is a roll call, which also tells the other ranks to join."""

    def __init__(self) -> None:
        self.rounds = 0

    def __call__(self, value: Any) -> list[Any]:
        global _attempts
        if ranks.count() == 1:
            return [value]
        store, deadline = ranks.shared_store(), time.monotonic() + (LONGEST_SAVE_S if self.rounds else ROLL_CALL_S)
        _attempts, self.rounds = _attempts + (not self.rounds), self.rounds + 1
        keys = [f"rescue/{_attempts}/{self.rounds}/{rank}" for rank in range(ranks.count())]
        store.set(f"rescue/{_attempts}", "")
        store.set(keys[ranks.rank()], json.dumps(value))
        while not store.check(keys):
            if time.monotonic() > deadline or store.check([f"rescue/{_attempts}/abandoned"]):
                store.set(f"rescue/{_attempts}/abandoned", "")
                raise RunError(f"rank {[store.check([key]) for key in keys].index(False)} did not answer")
            time.sleep(0.02)
        return [json.loads(store.get(key)) for key in keys]


def is_called_for() -> bool:
    """Whether another rank has begun one, and waits for this rank."""
    is_free = _save is not None and not _result.is_safe and not _one_at_a_time.locked()
    return is_free and ranks.shared_store().check([f"rescue/{_attempts + 1}"])


def attempt() -> Rescued:
    """It never raises or hangs, since that would hide the failure that called for it."""
    global _result
    if (save := _save) is None:
        return Rescued(False, "")

    def work() -> Rescued:
        # The main stream may be held up behind a collective call that will never end.
        with torch.cuda.stream(torch.cuda.Stream()) if torch.cuda.is_available() else nullcontext():
            return save(_Exchange())

    with _one_at_a_time:
        try:
            _result = _result if _result.is_safe else in_background(work).result(LONGEST_SAVE_S)
        except Exception as error:
            _result = Rescued(False, f"No checkpoint could be saved: {brief(error).rstrip('.')}.")
        return _result
