"""Calling reward functions until they have scored: with retries, around answers that hang them, or else not at all."""

import itertools
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.job import watchdog
from dschat.utils.job.callers import Caller, InThread
from dschat.utils.job.calls import Call, Returned
from dschat.utils.rl.rewards.conventions import Convention
from dschat.utils.rl.rewards.marks import HUNG, Mark, describe_row, describe_rows, marks_of, mostly_hangs
from dschat.utils.rl.samples import Sample, by_prompt

FIRST_PAUSE_S = 0.5  # The pause before a retry starts here, and doubles with each attempt.
LONGEST_PAUSE_S = 30.0
CULPRIT_SEARCH_S = 5.0  # how long to search for the row on which a function fails
LONGEST_GROUP_S = 60.0  # for one prompt's answers, once a whole call has taken too long


@dataclass(frozen=True)
class Scoring:
    """One caller's part in scoring a rollout."""

    caller: Caller
    trainer_state: Any
    timeout: float
    retries: int
    seed: int | None

    def marks(self, conventions: Sequence[Convention], samples: Sequence[Sample]) -> dict[Convention, list[Mark]]:
        """Each function's marks. The functions are called together, which lets coroutines overlap."""
        with suppress(TimeoutError):
            return self._with_retries(conventions, samples, retries_when_slow=True)
        labels = " or ".join(convention.label for convention in conventions)
        log.warn(
            f"A call of {labels} took longer than --reward_timeout {self.timeout:g} s, so its answers are scored "
            "again, a prompt at a time."
        )
        patient = replace(self, timeout=min(self.timeout, LONGEST_GROUP_S))
        return {convention: patient._around_hangs(convention, samples) for convention in conventions}

    def _calls(self, convention: Convention, samples: Sequence[Sample]) -> list[Call]:
        return [call._replace(seed=self.seed) for call in convention.calls(samples, self.trainer_state)]

    def _with_retries(
        self, conventions: Sequence[Convention], samples: Sequence[Sample], retries_when_slow: bool
    ) -> dict[Convention, list[Mark]]:
        """Only the calls that have failed are made again. It raises TimeoutError if the last try takes too long."""
        calls = [call for convention in conventions for call in self._calls(convention, samples)]
        by_number = {convention.number: convention for convention in conventions}
        outcomes: dict[int, Returned] = {}  # by index in `calls`
        pending = list(range(len(calls)))
        for attempt in itertools.count():
            is_last = attempt == self.retries
            watchdog.beat()
            try:
                returned = self.caller.call([calls[index] for index in pending], self.timeout)
            except TimeoutError:
                if is_last or not retries_when_slow:
                    raise
                problem = f"took longer than --reward_timeout {self.timeout:g} s"
            else:
                outcomes.update(zip(pending, returned, strict=True))
                pending = [index for index in pending if outcomes[index].problem]
                if not pending:
                    break
                problem = outcomes[pending[0]].problem
            failed = by_number[calls[pending[0]].function]
            if is_last:
                raise UserError(f"{failed.label} {problem} ({self._culprit(failed, samples)}). {self._remedy(problem)}")
            pause = min(FIRST_PAUSE_S * 2 ** min(attempt, 10), LONGEST_PAUSE_S)
            log.say(f"{failed.label} {problem}; trying again in {pause:g} s.")
            time.sleep(pause)

        marks = {}
        for number, convention in by_number.items():
            returned = [outcomes[index] for index, call in enumerate(calls) if call.function == number]
            marks[convention] = marks_of(convention, returned, samples)
        return marks

    def _in_time(self, convention: Convention, samples: Sequence[Sample]) -> dict[Sample, Mark]:
        """The samples' marks, or none if the call takes too long."""
        with suppress(TimeoutError):
            marks = self._with_retries([convention], samples, retries_when_slow=False)[convention]
            return dict(zip(samples, marks, strict=True))
        return {}

    def _around_hangs(self, convention: Convention, samples: Sequence[Sample]) -> list[Mark]:
        """Finds the answers that hang a function. The rest of a group is scored together, since it may be compared."""
        marks: dict[Sample, Mark] = {}
        slow_groups = []
        for group in by_prompt(samples):
            marks |= self._in_time(convention, group)
            if group[0] not in marks:
                slow_groups.append(group)

        hung: list[Sample] = []
        for turn in itertools.zip_longest(*slow_groups):  # across the groups, since one prompt may hang all its answers
            for sample in filter(None, turn):
                marks |= self._in_time(convention, [sample])
                if sample not in marks:
                    hung.append(sample)
                if mostly_hangs(len(hung), len(hung) + len(marks), len(samples)):
                    raise UserError(
                        f"{convention.label} took longer than --reward_timeout {self.timeout:g} s on most answers, "
                        f"even one at a time ({describe_row(samples, samples.index(hung[0]))})."
                    )
        for group in slow_groups:
            others = [sample for sample in group if sample in marks]
            if 1 < len(others) < len(group):
                marks |= self._in_time(convention, others)
        return [marks.get(sample, HUNG) for sample in samples]

    def _culprit(self, convention: Convention, samples: Sequence[Sample]) -> str:
        """Describes the row on which a function fails, which is found by calling it again on one row at a time."""
        deadline = time.monotonic() + CULPRIT_SEARCH_S
        with suppress(TimeoutError):
            for row, sample in enumerate(samples):
                seconds_left = deadline - time.monotonic()
                if seconds_left <= 0:
                    break
                (returned,) = self.caller.call(self._calls(convention, [sample]), seconds_left)
                if returned.problem:
                    return describe_row(samples, row)
        return describe_rows(samples)

    def _remedy(self, problem: str) -> str:
        """Returns the last sentence of the error about a call that has failed for good."""
        if isinstance(self.caller, InThread) and "thread" in problem:
            return "With --reward_workers 1 it runs in a main thread, where it can use signal."
        if self.retries:
            return f"That was the last of {self.retries + 1} tries."
        if problem.startswith(("raised TypeError", "raised AttributeError", "raised KeyError", "raised IndexError")):
            return "docs/rewards.md shows the form of each argument."
        return "--reward_retries tries again after a passing fault."
