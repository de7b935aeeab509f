"""--reward_function: calling a user's function, and saying exactly what went wrong when it does."""

import inspect
import json
import math
import numbers
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

import numpy as np

from dschat.utils import log
from dschat.utils.errors import UserError, brief
from dschat.utils.job import ranks, watchdog
from dschat.utils.job.background import in_background
from dschat.utils.user_code import load_from_file

from .samples import Sample


class RewardFunction:
    def __init__(self, name: str, timeout: float) -> None:
        file, _, attribute = name.rpartition(":") if ":" in name else (name, "", "")
        self.function = load_from_file(file, attribute, "--reward_function")
        self.label, self.timeout = f"--reward_function {name}", timeout
        self.parameters = inspect.signature(self.function).parameters.values()

    def _arguments(self, samples: Sequence[Sample]) -> dict[str, list[Any]]:
        """Without `**kwargs`, a function gets only the lists that it names."""
        rows = [json.loads(sample.columns) for sample in samples]
        names = dict.fromkeys(name for row in rows for name in row)
        lists = {f"data_{n}" if n in ("prompts", "answers") else n: [row.get(n) for row in rows] for n in names}
        lists |= {"prompts": [s.prompt_text for s in samples], "answers": [s.answer_text for s in samples]}
        named = [p for p in self.parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        if missing := [p.name for p in named if p.default is p.empty and p.name not in lists]:
            raise UserError(f"{self.label} takes {missing[0]!r}, but the lists on offer are: {', '.join(lists)}.")
        return lists if len(named) < len(self.parameters) else {p.name: lists[p.name] for p in named if p.name in lists}

    def _call(self, samples: Sequence[Sample]) -> list[float]:
        if not samples:
            return []
        arguments = self._arguments(samples)
        try:
            results = self.function(**arguments)
        except Exception as error:
            raise UserError(
                f"{self.label} raised {type(error).__name__}: {brief(error)} ({self._culprit(samples)})."
            ) from None
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(samples):
            got = f"{len(results)} values" if isinstance(results, list | tuple) else f"{results!r:.60}"
            raise UserError(
                f"{self.label} must return one number for each of {len(samples)} answers, not {got} ({_rows(samples)})."
            )
        results = [result.item() if getattr(result, "ndim", None) == 0 else result for result in results]
        for row, result in enumerate(results):
            if not isinstance(result, numbers.Real | np.bool_):
                raise UserError(f"{self.label} returned {result!r:.60}, which is not a number ({_row(samples, row)}).")
        return [float(result) for result in results]

    def _culprit(self, samples: Sequence[Sample]) -> str:
        """Found by calling it again, one row at a time."""
        for row, sample in enumerate(samples):
            try:
                self.function(**self._arguments([sample]))
            except Exception:
                return _row(samples, row)
        return _rows(samples)

    def start(self, samples: Sequence[Sample]) -> Callable[[], list[float]]:
        """Scores this rank's share in the background. The returned function waits, and gives everyone's scores."""
        own, deadline = ranks.own_share(samples), time.monotonic() + self.timeout
        call = in_background(lambda: self._call(own))

        def result() -> list[float]:
            watchdog.enter("reward function")
            while not wait([call], timeout=min(0.5, max(0, deadline - time.monotonic()))).done:
                if time.monotonic() >= deadline:
                    raise UserError(
                        f"{self.label} took longer than --reward_timeout {self.timeout:g} s ({_rows(own)})."
                    )
            scores = ranks.concatenate(call.result())
            if broken := [row for row, score in enumerate(scores) if not math.isfinite(score)]:
                log.say(f"{self.label} returned {scores[broken[0]]} ({_row(samples, broken[0])}).")
            return scores

        return result


def _row(samples: Sequence[Sample], row: int) -> str:
    return f"row {row} of the call: prompt {samples[row].prompt_text!r:.200}, answer {samples[row].answer_text!r:.200}"


def _rows(samples: Sequence[Sample]) -> str:
    return f"rows 0 to {len(samples) - 1} of the call; the first prompt is {samples[0].prompt_text!r:.200}"
