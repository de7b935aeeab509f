"""--reward_function: loading a user's functions, and sharing their work among ranks and workers."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks, watchdog
from dschat.utils.job.background import in_background, wait_for_all
from dschat.utils.job.callers import Caller, InThread, InWorker
from dschat.utils.job.calls import Signature
from dschat.utils.rl.rewards.calling import Scoring
from dschat.utils.rl.rewards.conventions import Convention
from dschat.utils.rl.rewards.marks import TIMED_OUT, Mark, describe_row
from dschat.utils.rl.samples import Sample, by_prompt
from dschat.utils.user_code import UserCode, file_and_name

FLAG = "--reward_function"


def curve_names(values: Sequence[str], reserved: Sequence[str] = ()) -> list[str]:
    """Names each function's curve after the function. Names that clash get the file's name, and then a number."""
    places = [file_and_name(value) for value in values]
    taken = ["model", *reserved, *(name for _, name in places)]  # The reward model has a curve too.
    names = []
    for file, name in places:
        is_unique = taken.count(name) == 1
        names.append(name if is_unique else f"{Path(file).name.removesuffix('.py')}.{name}")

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
        reserved: Sequence[str] = (),
    ) -> None:
        self.label = f"{FLAG} {' '.join(values)}"
        self.timeout = timeout
        self.retries = retries
        self.names = curve_names(values, reserved)
        self.weights = list(weights) or [1.0] * len(values)
        self.callers: Sequence[Caller]
        code = UserCode(values, FLAG)
        if workers:
            worker_callers = [InWorker(code) for _ in range(workers)]
            self.callers = worker_callers
            signatures, *_ = [worker.signatures() for worker in worker_callers]  # the plan must see what all load
        else:
            loaded = code.load_here()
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
            reserved=["judge" if config.judge_model else "", file_and_name(config.agent or "")[1]],
        )

    def start(self, samples: Sequence[Sample], trainer_state: Any = None) -> Callable[[], list[tuple[Mark, ...]]]:
        """Scores this rank's share in the background. The returned function waits, and gives all ranks' marks."""
        parts = _in_parts(_share_to_score(samples), len(self.callers))
        futures = []
        for caller, part in zip(self.callers, parts, strict=True):
            if part:
                seed = random.getrandbits(32) if isinstance(caller, InWorker) else None
                scoring = Scoring(caller, trainer_state, timeout=self.timeout, retries=self.retries, seed=seed)
                futures.append(in_background(partial(self._marks, scoring, part)))

        def wait_for_marks() -> list[tuple[Mark, ...]]:
            watchdog.enter("reward function")
            local_marks = []
            for marks in wait_for_all(futures):
                local_marks += marks
            marks = ranks.concatenate(local_marks)
            self._report_odd_marks(marks, samples)
            return marks

        return wait_for_marks

    def _marks(self, scoring: Scoring, samples: Sequence[Sample]) -> list[tuple[Mark, ...]]:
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
            marks |= scoring.marks(batch, samples)
        columns = [marks[convention] for convention in self.conventions]
        return list(zip(*columns, strict=True))

    def _report_odd_marks(self, marks: list[tuple[Mark, ...]], samples: Sequence[Sample]) -> None:
        """Names each answer on which a function has hung, and the first to which it gave an infinite score."""
        for convention, column in zip(self.conventions, zip(*marks, strict=True), strict=False):
            for row, mark in enumerate(column):
                if mark.get(TIMED_OUT):
                    log.warn(f"{convention.label} hangs on some answers, which go unscored. The log names them.")
                    log.say(f"{convention.label} hung, so this answer has no score ({describe_row(samples, row)}).")
            for row, mark in enumerate(column):
                if math.isinf(mark["score"] or 0):
                    log.say(f"{convention.label} returned {mark['score']} ({describe_row(samples, row)}).")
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
