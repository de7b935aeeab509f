"""--reward_function: calling a user's functions, and saying exactly what went wrong when one does."""

import itertools
import math
import numbers
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks, watchdog
from dschat.utils.job.background import in_background
from dschat.utils.job.callers import Caller, InThread, InWorker
from dschat.utils.job.calls import Call, Returned, Signature
from dschat.utils.rl.rewards.conventions import Convention
from dschat.utils.rl.samples import Sample, by_prompt
from dschat.utils.user_code import file_and_name, load_all

FLAG = "--reward_function"
FIRST_PAUSE_S = 0.5  # The pause before a retry starts here, and doubles with each attempt.
LONGEST_PAUSE_S = 30.0
CULPRIT_SEARCH_S = 5.0  # how long to search for the row on which a function fails
POLL_S = 0.25  # A wait for the functions is cut into short ones, so that signals are handled.
Mark = dict[str, Any]  # what a function says of one answer: a "score", which may be None, and anything else to log


def curve_names(values: Sequence[str]) -> list[str]:
    """Names each function's curve after the function. Names that clash get the file's name, and then a number."""
    places = [file_and_name(value) for value in values]
    taken = ["model", *(name for _, name in places)]  # The reward model has a curve too.
    names = []
    for file, name in places:
        is_unique = taken.count(name) == 1
        names.append(name if is_unique else f"{Path(file).stem}.{name}")

    unique_names = []
    for number, name in enumerate(names, 1):
        is_unique = names.count(name) == 1
        unique_names.append(name if is_unique else f"{name}.{number}")
    return unique_names


class RewardFunctions:
    """A run's reward functions. They share their workers, and so whatever their files load."""

    def __init__(
        self,
        values: Sequence[str],
        timeout: float,
        *,
        retries: int = 0,
        workers: int = 0,
        stall_timeout: float = math.inf,
        weights: Sequence[float] = (),
    ) -> None:
        self.label = f"{FLAG} {' '.join(values)}"
        self.timeout = timeout
        self.retries = retries
        self.names = curve_names(values)
        self.weights = list(weights) or [1.0] * len(values)
        self.callers: Sequence[Caller]
        if workers:
            worker_callers = [InWorker(values, FLAG) for _ in range(workers)]
            self.callers = worker_callers
            signatures = worker_callers[0].signatures()
        else:
            loaded = load_all(values, FLAG)
            signatures = [Signature.of(function) for function in loaded]
            when_frozen = (
                f"{self.label} holds Python's global lock, as a huge number or a slow regular expression can, so the "
                "run is killed and cannot save. Pass --reward_workers 1, under which only that call is killed."
            )
            self.callers = [InThread(loaded, min(timeout, stall_timeout), when_frozen)]
        self.conventions = [
            Convention(number, f"{FLAG} {value}", signature, is_local=not workers)
            for number, (value, signature) in enumerate(zip(values, signatures, strict=True))
        ]

    @staticmethod
    def of(config: RLConfig) -> "RewardFunctions | None":
        if not config.reward_function:
            return None
        return RewardFunctions(
            config.reward_function,
            config.reward_timeout,
            retries=config.reward_retries,
            workers=config.reward_workers,
            stall_timeout=config.stall_timeout,
            weights=config.reward_weights,
        )

    def start(self, samples: Sequence[Sample], trainer_state: Any = None) -> Callable[[], list[tuple[Mark, ...]]]:
        """Scores this rank's share in the background. The returned function waits, and gives all ranks' marks."""
        parts = _in_parts(_share_to_score(samples), len(self.callers))
        futures = []
        for caller, part in zip(self.callers, parts, strict=True):
            if part:
                futures.append(in_background(partial(self._marks, caller, part, trainer_state)))

        def wait_for_marks() -> list[tuple[Mark, ...]]:
            watchdog.enter("reward function")
            _wait_for_all(futures)
            local_marks = []
            for future in futures:
                local_marks += future.result()
            marks = ranks.concatenate(local_marks)
            self._report_non_finite(marks, samples)
            return marks

        return wait_for_marks

    def _marks(self, caller: Caller, samples: Sequence[Sample], trainer_state: Any) -> list[tuple[Mark, ...]]:
        """Returns marks by sample, then by function. Ordinary functions run alone, and then all coroutines together."""
        batches = []
        coroutines = []
        for convention in self.conventions:
            if convention.signature.is_coroutine:
                coroutines.append(convention)
            else:
                batches.append([convention])
        if coroutines:
            batches.append(coroutines)

        marks: dict[Convention, list[Mark]] = {}
        for batch in batches:
            marks |= self._call_with_retries(caller, batch, samples, trainer_state=trainer_state)
        columns = [marks[convention] for convention in self.conventions]
        return list(zip(*columns, strict=True))

    def _call_with_retries(
        self, caller: Caller, conventions: list[Convention], samples: Sequence[Sample], trainer_state: Any
    ) -> dict[Convention, list[Mark]]:
        """Returns each function's marks. Only the calls that have failed are made again."""
        calls: list[Call] = []
        for convention in conventions:
            calls += convention.calls(samples, trainer_state)
        owners = [self.conventions[call.function] for call in calls]

        outcomes: dict[int, Returned] = {}  # by index in `calls`
        pending = list(range(len(calls)))
        for attempt in range(self.retries + 1):
            try:
                returned = caller.call([calls[index] for index in pending], self.timeout)
            except TimeoutError:
                failed = None  # Any of the pending calls may be the slow one.
                label = " or ".join(dict.fromkeys(owners[index].label for index in pending))
                problem = f"took longer than --reward_timeout {self.timeout:g} s"
            else:
                outcomes.update(zip(pending, returned, strict=True))
                pending = [index for index in pending if outcomes[index].problem]
                if not pending:
                    return _marks_by_function(owners, outcomes, samples)
                failed = owners[pending[0]]
                label = failed.label
                problem = outcomes[pending[0]].problem
            if attempt < self.retries:
                pause = min(FIRST_PAUSE_S * 2 ** min(attempt, 10), LONGEST_PAUSE_S)
                log.say(f"{label} {problem}; trying again in {pause:g} s.")
                time.sleep(pause)

        if failed:
            where = _find_culprit(caller, failed, samples, trainer_state=trainer_state)
        else:
            where = _describe_rows(samples)
        raise UserError(f"{label} {problem} ({where}). {self._remedy(caller, problem)}")

    def _remedy(self, caller: Caller, problem: str) -> str:
        """Returns the last sentence of the error about a call that has failed for good."""
        if isinstance(caller, InThread) and "thread" in problem:
            return "With --reward_workers 1 it runs in a main thread, where it can use signal."
        if self.retries:
            return f"That was the last of {self.retries + 1} tries."
        return "--reward_retries tries again after a passing fault."

    def _report_non_finite(self, marks: list[tuple[Mark, ...]], samples: Sequence[Sample]) -> None:
        """For each function, logs the first row to which it gave a NaN or an infinite score."""
        for number, convention in enumerate(self.conventions):
            for row, sample_marks in enumerate(marks):
                score = sample_marks[number]["score"]
                if score is not None and not math.isfinite(score):
                    log.say(f"{convention.label} returned {score} ({_describe_row(samples, row)}).")
                    break


def _share_to_score(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Returns this rank's samples. An episode with an environment is scored on the rank that holds the environment."""
    played_here = [sample for sample in samples if sample.environment is not None]
    has_episodes = any(sample.episode for sample in samples)
    if has_episodes and ranks.maximum(len(played_here)) > 0:
        return played_here
    return ranks.share_of(samples)


def _in_parts(samples: Sequence[Sample], count: int) -> list[list[Sample]]:
    """Cuts the samples into `count` consecutive parts. The answers to one prompt stay together."""
    groups = by_prompt(samples)
    cuts = [len(groups) * part // count for part in range(count + 1)]
    parts = []
    for start, end in itertools.pairwise(cuts):
        parts.append([sample for group in groups[start:end] for sample in group])
    return parts


def _wait_for_all(futures: Sequence[Future[Any]]) -> None:
    """Waits until all have ended. An error in any is raised at once, while the others still run."""
    while True:
        done, running = wait(futures, POLL_S, FIRST_EXCEPTION)
        if not running:
            return
        for future in done:
            future.result()


def _marks_by_function(
    owners: list[Convention], outcomes: dict[int, Returned], samples: Sequence[Sample]
) -> dict[Convention, list[Mark]]:
    """Turns the outcomes of successful calls into marks. `owners` has the function of each call."""
    by_function: defaultdict[Convention, list[Returned]] = defaultdict(list)
    for index, convention in enumerate(owners):
        by_function[convention].append(outcomes[index])

    marks = {}
    for convention, returned in by_function.items():
        if convention.takes_one_answer(samples):
            results = [outcome.result for outcome in returned]
        else:
            results = returned[0].result
        checked = _checked_marks(convention.label, results, samples)
        marks[convention] = _with_notes(convention.label, checked, returned[0])
    return marks


def _checked_marks(label: str, results: Any, samples: Sequence[Sample]) -> list[Mark]:
    """Returns a mark for each sample, or refuses results that are not one score for each."""
    if not isinstance(results, list) or len(results) != len(samples):
        got = f"{len(results)} values" if isinstance(results, list) else f"{results!r:.60}"
        raise UserError(
            f"{label} must return one number for each of {len(samples)} answers, not {got} ({_describe_rows(samples)})."
        )
    marks = []
    for row, result in enumerate(results):
        mark = result if isinstance(result, dict) else {"score": result}
        if "score" not in mark or not isinstance(mark["score"], numbers.Real | None):
            fault = "has no number under 'score'" if isinstance(result, dict) else "is not a number"
            raise UserError(f"{label} returned {result!r:.60}, which {fault} ({_describe_row(samples, row)}).")
        score = None if mark["score"] is None else float(mark["score"])
        marks.append(mark | {"score": score})
    return marks


def _with_notes(label: str, marks: list[Mark], returned: Returned) -> list[Mark]:
    """Adds to the marks what the function gave to `log_metric` and `log_extra`. A mark's own keys prevail."""
    metrics: defaultdict[str, list[float]] = defaultdict(list)
    for recorder, key, value in returned.notes:
        if recorder == "log_metric" and isinstance(value, int | float):
            metrics[key].append(value)
        elif recorder == "log_extra" and isinstance(value, list) and len(value) == len(marks):
            marks = [{key: extra} | mark for extra, mark in zip(value, marks, strict=True)]
        else:
            wanted = "a number" if recorder == "log_metric" else "one value for each answer"
            log.warn(f"{label} gave {recorder} something other than {wanted} for {key!r}, so that is not logged.")
    means = {key: fmean(values) for key, values in metrics.items()}
    return [means | mark for mark in marks]


def _find_culprit(caller: Caller, convention: Convention, samples: Sequence[Sample], trainer_state: Any) -> str:
    """Describes the row on which a function fails, which is found by calling it again on one row at a time."""
    deadline = time.monotonic() + CULPRIT_SEARCH_S
    with suppress(TimeoutError):
        for row, sample in enumerate(samples):
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                break
            (returned,) = caller.call(convention.calls([sample], trainer_state), seconds_left)
            if returned.problem:
                return _describe_row(samples, row)
    return _describe_rows(samples)


def _describe_row(samples: Sequence[Sample], row: int) -> str:
    sample = samples[row]
    return f"row {row} of the call: prompt {sample.prompt_text!r:.200}, answer {sample.answer_text!r:.200}"


def _describe_rows(samples: Sequence[Sample]) -> str:
    return f"rows 0 to {len(samples) - 1} of the call; the first prompt is {samples[0].prompt_text!r:.200}"
