"""Where an update's time goes. On a card it is read from events in the stream, so measuring makes nothing wait."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.trained import Trained
from dschat.utils.rollout import sampler, slots
from dschat.utils.rollout.decode_loop import DecodeLoop
from dschat.utils.runtime.run import Run

# By stage, what is timed. A stage that runs inside another is not counted in that one.
STAGES = {
    "prefill": (DecodeLoop, "refill"),
    "decode steps": (DecodeLoop, "decode"),
    "graph capture": (slots, "run_and_capture"),
    "frozen models": (Frozen, "__call__"),
    "forward": (Trained, "__call__"),
    "backward": (Trained, "backward"),
    "optimizer": (Trained, "step"),
}
REST = "the rest"


def _moment() -> Any:
    if not torch.cuda.is_available():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds_between(earlier: Any, later: Any) -> float:
    if not torch.cuda.is_available():
        return later - earlier
    later.synchronize()
    return earlier.elapsed_time(later) / 1000


class Stages:
    def __init__(self) -> None:
        self.seconds: Counter[str] = Counter()  # of the last update
        self._open = [REST]
        self._changes: list[tuple[Any, str]] = []  # each moment, with the stage that runs from then on

    @contextmanager
    def _stage(self, name: str) -> Iterator[None]:
        self._open.append(name)
        self._changes.append((_moment(), name))
        try:
            yield
        finally:
            self._open.pop()
            self._changes.append((_moment(), self._open[-1]))

    def _timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._stage(name):
                return function(*args, **kwargs)

        return call

    def _end_update(self) -> None:
        self.seconds = Counter()
        for (start, name), (end, _) in zip(self._changes, self._changes[1:], strict=False):
            self.seconds[name] += _seconds_between(start, end)
        self._changes.clear()

    @contextmanager
    def watching(self) -> Iterator[None]:
        fused = sampler.fused
        record = Run.record

        @contextmanager
        def timed_fusing(*args: Any) -> Iterator[None]:
            with self._stage("fusing"), fused(*args), self._stage(REST):
                yield

        def record_after_timing(run: Run, *args: Any, **kwargs: Any) -> None:
            self._end_update()
            record(run, *args, **kwargs)
            self._changes.clear()  # those of an evaluation

        with ExitStack() as stack:
            for name, (owner, attribute) in STAGES.items():
                stack.enter_context(patch.object(owner, attribute, self._timed(name, getattr(owner, attribute))))
            stack.enter_context(patch.object(sampler, "fused", timed_fusing))
            stack.enter_context(patch.object(Run, "record", record_after_timing))
            yield

    def described(self, decode_steps: int) -> str:
        parts = ", ".join(f"{name} {seconds:.2f}" for name, seconds in self.seconds.most_common())
        if not decode_steps:
            return f"Seconds in the last update: {parts}."
        each = 1000 * self.seconds["decode steps"] / decode_steps
        return f"Seconds in the last update: {parts}. Each of its {decode_steps} decode steps took {each:.1f} ms."
