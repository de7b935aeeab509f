"""--reward_function: calling a user's functions, and saying exactly what went wrong when one does."""

import itertools
import math
import numbers
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.job import ranks, watchdog
from dschat.utils.job.background import in_background
from dschat.utils.job.callers import Caller, InThread, InWorker
from dschat.utils.job.calls import Returned, Signature
from dschat.utils.user_code import file_and_name, load_all

from .conventions import Convention
from .flags import RLHFConfig
from .samples import Sample, by_prompt, members

FLAG = "--reward_function"
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 30.0
CULPRIT_SEARCH_S = 5.0
Mark = dict[str, Any]  # what a function says of one answer: a "score", which may be None, and anything else to log


def curve_names(values: Sequence[str]) -> list[str]:
    """Each function's own name, with its file's where that is needed to tell it apart."""
    places = list(map(file_and_name, values))
    names = ["model", *(name for _, name in places)]
    names = [name if names.count(name) == 1 else f"{Path(file).stem}.{name}" for file, name in places]
    return [name if names.count(name) == 1 else f"{name}.{number}" for number, name in enumerate(names, 1)]


class RewardFunction:
    """One function or several. They share their workers, and so whatever their files load."""

    def __init__(
        self, name: str | Sequence[str], timeout: float, retries: int = 0, workers: int = 0,
        stall_timeout: float = math.inf, weights: Sequence[float] = (),
    ) -> None:  # fmt: skip
        values = [name] if isinstance(name, str) else list(name)
        self.label, self.timeout, self.retries = f"{FLAG} {' '.join(values)}", timeout, retries
        self.names, self.weights = curve_names(values), list(weights) or [1.0] * len(values)
        self.callers: Sequence[Caller]
        if workers:
            self.callers = started = [InWorker(values, FLAG) for _ in range(workers)]
            signatures = started[0].signatures()
        else:
            self.function, *others = loaded = load_all(values, FLAG)
            signatures = list(map(Signature.of, loaded))
            when_frozen = (
                f"{self.label} holds Python's global lock, as a huge number or a slow regular expression can, so the "
                "run is killed and cannot save. Pass --reward_workers 1, under which only that call is killed."
            )
            functions = [lambda **lists: self.function(**lists), *others]
            self.callers = [InThread(functions, min(timeout, stall_timeout), when_frozen)]
        self.conventions = [
            Convention(number, f"{FLAG} {value}", signature, is_local=not workers)
            for number, (value, signature) in enumerate(zip(values, signatures, strict=True))
        ]

    @staticmethod
    def of(config: RLHFConfig) -> "RewardFunction | None":
        if not config.reward_function:
            return None
        settings = config.reward_timeout, config.reward_retries, config.reward_workers, config.stall_timeout
        return RewardFunction(config.reward_functions, *settings, config.reward_weights)

    def _marks(self, caller: Caller, samples: Sequence[Sample], trainer_state: Any) -> list[tuple[Mark, ...]]:
        """By sample, then by function. The coroutines run together, and each other function alone."""
        together = [own for own in self.conventions if own.signature.is_coroutine]
        marks: dict[Convention, list[Mark]] = {}
        for conventions in filter(None, [*([own] for own in self.conventions if own not in together), together]):
            marks |= self._with_retries(caller, conventions, samples, trainer_state)
        return list(zip(*(marks[own] for own in self.conventions), strict=True))

    def _with_retries(
        self, caller: Caller, conventions: list[Convention], samples: Sequence[Sample], trainer_state: Any
    ) -> dict[Convention, list[Mark]]:
        """Only the calls that have failed are made again."""
        calls = [(own, call) for own in conventions for call in own.calls(samples, trainer_state)]
        returned, due = dict[int, Returned](), list(range(len(calls)))
        for attempt in range(self.retries + 1):
            try:
                returned.update(zip(due, caller.call([calls[n][1] for n in due], self.timeout), strict=True))
                if not (due := [n for n in due if returned[n].problem]):
                    by_function = itertools.groupby(range(len(calls)), lambda n: calls[n][0])
                    return {own: _checked(own, [returned[n] for n in run], samples) for own, run in by_function}
                failed = calls[due[0]][0]
                label, problem = failed.label, returned[due[0]].problem
            except TimeoutError:
                failed, label = None, " or ".join(dict.fromkeys(calls[n][0].label for n in due))
                problem = f"took longer than --reward_timeout {self.timeout:g} s"
            if attempt < self.retries:
                pause = min(FIRST_PAUSE_S * 2 ** min(attempt, 10), LONGEST_PAUSE_S)
                log.say(f"{label} {problem}; trying again in {pause:g} s.")
                time.sleep(pause)
        where = _culprit(caller, failed, samples, trainer_state) if failed else _rows(samples)
        remedy = "--reward_retries tries again after a passing fault."
        if isinstance(caller, InThread) and "thread" in problem:
            remedy = "With --reward_workers 1 it runs in a main thread, where it can use signal."
        elif self.retries:
            remedy = f"That was the last of {self.retries + 1} tries."
        raise UserError(f"{label} {problem} ({where}). {remedy}")

    def start_each(self, samples: Sequence[Sample], trainer_state: Any = None) -> Callable[[], list[tuple[Mark, ...]]]:
        """Scores this rank's share in the background. The returned function waits, and gives everyone's marks."""
        played_here = [sample for sample in samples if sample.environment is not None]
        has_environments = any(sample.episode for sample in samples) and ranks.maximum(len(played_here))
        own = played_here if has_environments else ranks.own_share(samples)
        shares = zip(self.callers, _in_parts(own, len(self.callers)), strict=True)
        calls = [in_background(partial(self._marks, caller, share, trainer_state)) for caller, share in shares if share]

        def result() -> list[tuple[Mark, ...]]:
            watchdog.enter("reward function")
            while (state := wait(calls, 0.25, FIRST_EXCEPTION)).not_done:  # briefly, so that signals are handled
                for call in state.done:
                    call.result()
            marks = ranks.concatenate([marks for call in calls for marks in call.result()])
            for convention, column in zip(self.conventions, zip(*marks, strict=True), strict=False):
                if broken := [row for row, mark in enumerate(column) if not math.isfinite(mark["score"] or 0)]:
                    log.say(f"{convention.label} returned {column[broken[0]]['score']} ({_row(samples, broken[0])}).")
            return marks

        return result

    def start(self, samples: Sequence[Sample]) -> Callable[[], list[float]]:
        """Likewise, for each sample's weighted sum."""
        marks = self.start_each(samples)

        def total(own: tuple[Mark, ...]) -> float:
            if all(mark["score"] is None for mark in own):
                raise UserError(f"{self.label} returned None. Only main.py can leave an answer without a score.")
            return sum(weight * (mark["score"] or 0.0) for weight, mark in zip(self.weights, own, strict=True))

        return lambda: list(map(total, marks()))


def _checked(convention: Convention, returned: list[Returned], samples: Sequence[Sample]) -> list[Mark]:
    label = convention.label
    results = [one.result for one in returned] if convention.takes_one_answer(samples) else returned[0].result
    if not isinstance(results, list) or len(results) != len(samples):
        got = f"{len(results)} values" if isinstance(results, list) else f"{results!r:.60}"
        raise UserError(
            f"{label} must return one number for each of {len(samples)} answers, not {got} ({_rows(samples)})."
        )
    marks = []
    for row, result in enumerate(results):
        mark = result if isinstance(result, dict) else {"score": result}
        if not isinstance(score := mark.get("score", ""), numbers.Real | None):
            wanted = "has no number under 'score'" if mark is result else "is not a number"
            raise UserError(f"{label} returned {result!r:.60}, which {wanted} ({_row(samples, row)}).")
        marks.append(mark | {"score": None if score is None else float(score)})

    logged: defaultdict[str, list[float]] = defaultdict(list)
    for recorder, key, value in returned[0].notes:
        if recorder == "log_metric" and isinstance(value, int | float):
            logged[key].append(value)
        elif recorder == "log_extra" and isinstance(value, list) and len(value) == len(marks):
            marks = [{key: own} | mark for own, mark in zip(value, marks, strict=True)]
        else:
            wanted = "a number" if recorder == "log_metric" else "one value for each answer"
            log.warn(f"{label} gave {recorder} something other than {wanted} for {key!r}, so that is not logged.")
    return [{key: fmean(values) for key, values in logged.items()} | mark for mark in marks]


def _culprit(caller: Caller, convention: Convention, samples: Sequence[Sample], trainer_state: Any) -> str:
    """Found by calling the function again, one row at a time."""
    deadline = time.monotonic() + CULPRIT_SEARCH_S
    with suppress(TimeoutError):
        for row, sample in enumerate(samples):
            left = deadline - time.monotonic()
            if left > 0 and caller.call(convention.calls([sample], trainer_state), left)[0].problem:
                return _row(samples, row)
    return _rows(samples)


def _in_parts(samples: Sequence[Sample], count: int) -> list[list[Sample]]:
    """Runs of consecutive samples. The answers to one prompt stay together."""
    groups = by_prompt(samples)
    cuts = [len(groups) * part // count for part in range(count + 1)]
    return [members(groups[start:end]) for start, end in itertools.pairwise(cuts)]


def _row(samples: Sequence[Sample], row: int) -> str:
    return f"row {row} of the call: prompt {samples[row].prompt_text!r:.200}, answer {samples[row].answer_text!r:.200}"


def _rows(samples: Sequence[Sample]) -> str:
    return f"rows 0 to {len(samples) - 1} of the call; the first prompt is {samples[0].prompt_text!r:.200}"
