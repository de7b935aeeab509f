"""--reward_function: calling a user's function, and saying exactly what went wrong when it does."""

import itertools
import json
import math
import numbers
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.job import ranks, watchdog
from dschat.utils.job.background import in_background
from dschat.utils.job.callers import Caller, InThread, InWorker
from dschat.utils.job.helpers import Signature
from dschat.utils.user_code import load_from_file

from .flags import RLHFConfig
from .samples import Sample

FLAG = "--reward_function"
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0
CULPRIT_SEARCH_S = 5.0


class RewardFunction:
    def __init__(
        self, name: str, timeout: float, retries: int = 0, workers: int = 0, stall_timeout: float = math.inf
    ) -> None:
        file, _, attribute = name.rpartition(":") if ":" in name else (name, "", "")
        self.label, self.timeout, self.retries = f"{FLAG} {name}", timeout, retries
        self.callers: Sequence[Caller]
        if workers:
            self.callers = started = [InWorker(file, attribute, FLAG) for _ in range(workers)]
            self.signature = started[0].signature()
        else:
            self.function = load_from_file(file, attribute, FLAG)
            self.signature = Signature.of(self.function)
            when_frozen = (
                f"{self.label} holds Python's global lock, as a huge number or a slow regular expression can, so the "
                "run is killed and cannot save. Pass --reward_workers 1, under which only that call is killed."
            )
            self.callers = [InThread(lambda **lists: self.function(**lists), min(timeout, stall_timeout), when_frozen)]

    @staticmethod
    def of(config: RLHFConfig) -> "RewardFunction | None":
        settings = config.reward_timeout, config.reward_retries, config.reward_workers, config.stall_timeout
        return RewardFunction(config.reward_function, *settings) if config.reward_function else None

    def _arguments(self, samples: Sequence[Sample]) -> dict[str, list[Any]]:
        """Without `**kwargs`, a function gets only the lists that it names."""
        rows = [json.loads(sample.columns) for sample in samples]
        names = dict.fromkeys(name for row in rows for name in row)
        lists = {f"data_{n}" if n in ("prompts", "answers") else n: [row.get(n) for row in rows] for n in names}
        lists |= {"prompts": [s.prompt_text for s in samples], "answers": [s.answer_text for s in samples]}
        if missing := [name for name in self.signature.required if name not in lists]:
            raise UserError(f"{self.label} takes {missing[0]!r}, but the lists on offer are: {', '.join(lists)}.")
        return lists if self.signature.takes_all else {n: lists[n] for n in self.signature.names if n in lists}

    def _scores(self, caller: Caller, samples: Sequence[Sample]) -> list[float]:
        for attempt in range(self.retries + 1):
            try:
                results, problem = caller.call(self._arguments(samples), self.timeout)
                has_hung = False
            except TimeoutError:
                problem, has_hung = f"took longer than --reward_timeout {self.timeout:g} s", True
            if not problem:
                return self._checked(results, samples)
            if attempt < self.retries:
                pause = min(FIRST_PAUSE_S * 2 ** min(attempt, 10), LONGEST_PAUSE_S)
                log.say(f"{self.label} {problem}; trying again in {pause:g} s.")
                time.sleep(pause)
        where = _rows(samples) if has_hung else self._culprit(caller, samples)
        remedy = "--reward_retries tries again after a passing fault."
        if isinstance(caller, InThread) and "thread" in problem:
            remedy = "With --reward_workers 1 it runs in a main thread, where it can use signal."
        elif self.retries:
            remedy = f"That was the last of {self.retries + 1} tries."
        raise UserError(f"{self.label} {problem} ({where}). {remedy}")

    def _checked(self, results: Any, samples: Sequence[Sample]) -> list[float]:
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

    def _culprit(self, caller: Caller, samples: Sequence[Sample]) -> str:
        """Found by calling it again, one row at a time."""
        deadline = time.monotonic() + CULPRIT_SEARCH_S
        with suppress(TimeoutError):
            for row, sample in enumerate(samples):
                if (left := deadline - time.monotonic()) > 0 and caller.call(self._arguments([sample]), left)[1]:
                    return _row(samples, row)
        return _rows(samples)

    def start(self, samples: Sequence[Sample]) -> Callable[[], list[float]]:
        """Scores this rank's share in the background. The returned function waits, and gives everyone's scores."""
        shares = zip(self.callers, _in_parts(ranks.own_share(samples), len(self.callers)), strict=True)
        calls = [in_background(partial(self._scores, caller, share)) for caller, share in shares if share]

        def result() -> list[float]:
            watchdog.enter("reward function")
            while (state := wait(calls, 0.25, FIRST_EXCEPTION)).not_done:  # briefly, so that signals are handled
                for call in state.done:
                    call.result()
            scores = ranks.concatenate([score for call in calls for score in call.result()])
            if broken := [row for row, score in enumerate(scores) if not math.isfinite(score)]:
                log.say(f"{self.label} returned {scores[broken[0]]} ({_row(samples, broken[0])}).")
            return scores

        return result


def _in_parts(samples: Sequence[Sample], count: int) -> list[list[Sample]]:
    """Runs of consecutive samples. The answers to one prompt stay together."""
    groups = [list(group) for _, group in itertools.groupby(samples, lambda sample: sample.index)]
    cuts = [len(groups) * part // count for part in range(count + 1)]
    return [[sample for group in groups[start:end] for sample in group] for start, end in itertools.pairwise(cuts)]


def _row(samples: Sequence[Sample], row: int) -> str:
    return f"row {row} of the call: prompt {samples[row].prompt_text!r:.200}, answer {samples[row].answer_text!r:.200}"


def _rows(samples: Sequence[Sample]) -> str:
    return f"rows 0 to {len(samples) - 1} of the call; the first prompt is {samples[0].prompt_text!r:.200}"
