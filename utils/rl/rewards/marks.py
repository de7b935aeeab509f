"""What a reward function has said of each answer, checked and in one form."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.job.calls import Returned, Unsendable
from dschat.utils.rl.rewards.conventions import Convention
from dschat.utils.rl.samples import Sample

Mark = dict[str, Any]  # a "score", which may be None, and anything else to log
TIMED_OUT = "timed_out"  # the key that marks an answer on which a function has hung
NO_VERDICT = "no_verdict"  # the key that says why a judge has not scored an answer
AGENT_ERROR = "agent_error"  # the key that says how an agent has failed
FAILURE_KEYS = (TIMED_OUT, NO_VERDICT, AGENT_ERROR)  # With any of these, no other reward counts either.
HUNG: Mark = {"score": None, TIMED_OUT: True}
ENOUGH_HUNG = 8  # So many hung answers show that a function mostly hangs, if they are most of those tried.


def mostly_hangs(hung: int, tried: int, answers: int) -> bool:
    """Whether a run should stop, after `hung` of the `tried` among so many answers. A single one never stops it."""
    return hung > tried / 2 and hung >= min(ENOUGH_HUNG, max(2, answers // 2 + 1))


def as_score(number: float | None) -> float | None:
    """As in TRL, NaN means what None means."""
    return None if number is None or math.isnan(number) else float(number)


def marks_of(convention: Convention, returned: Sequence[Returned], samples: Sequence[Sample]) -> list[Mark]:
    """Turns the outcomes of a function's successful calls on these samples into a mark for each."""
    results = [outcome.result for outcome in returned] if convention.takes_one_answer(samples) else returned[0].result
    return _with_notes(convention.label, _checked_marks(convention, results, samples), returned[0])


def _checked_marks(convention: Convention, results: Any, samples: Sequence[Sample]) -> list[Mark]:
    """Returns a mark for each sample, or refuses results that are not one score for each."""
    label = convention.label
    if isinstance(results, Unsendable) and results.is_callable:
        raise UserError(
            f"{label} returned {results!r:.60}, which is a function and no score. {convention.factory_hint}"
        )
    if not isinstance(results, list) or len(results) != len(samples):
        got = f"{len(results)} values" if isinstance(results, list) else f"{results!r:.60}"
        raise UserError(
            f"{label} must return one number for each of {len(samples)} answers, not {got} ({describe_rows(samples)})."
        )
    marks = []
    for row, result in enumerate(results):
        mark = result if isinstance(result, dict) else {"score": result}
        if "score" not in mark or not isinstance(mark["score"], int | float | None):
            fault = "has no number under 'score'" if isinstance(result, dict) else "is not a number"
            raise UserError(f"{label} returned {result!r:.60}, which {fault} ({describe_row(samples, row)}).")
        marks.append(mark | {"score": as_score(mark["score"])})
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


def describe_row(samples: Sequence[Sample], row: int) -> str:
    sample = samples[row]
    return f"row {row} of the call: prompt {sample.prompt_text!r:.200}, answer {sample.answer_text!r:.200}"


def describe_rows(samples: Sequence[Sample]) -> str:
    return f"rows 0 to {len(samples) - 1} of the call; the first prompt is {samples[0].prompt_text!r:.200}"
