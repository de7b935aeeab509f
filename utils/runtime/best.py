"""--keep_best: which update has evaluated best, among evaluations that can be compared."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

from dschat.utils import log

LEAST_COVERAGE = 0.9  # An evaluation that has scored fewer than this share of another's prompts loses to it.


class Best:
    """Keeps the `record` of the best update so far, which checkpoints hold."""

    def __init__(self, metric: str, sign: int) -> None:
        self.metric = metric
        self.sign = sign  # 1 if higher is better, and otherwise -1
        self.record: dict[str, Any] | None = None
        # The run sets these: a digest of what it evaluates on, and where some prompts may go unscored, the metric
        # of each prompt in the last evaluation.
        self.basis = ""
        self.by_prompt: Mapping[int, float] = {}
        self._at_start: float | None = None  # the metric before the first update

    def warn_if_the_start_was_better(self) -> None:
        at_start = self.record and self.record.get("at_start")
        if self.record and at_start is not None and self.sign * (at_start - self.record["value"]) > 0:
            log.warn(f"No update evaluated as well as the starting model, which had {self.metric} {at_start:.4g}.")

    def take_over(self, record: dict[str, Any]) -> bool:
        """Goes on from a checkpoint's record, unless that is of another evaluation. It says whether it has."""
        if record.get("basis", self.basis) == self.basis and record["metric"] == self.metric:
            self.record = record
        else:
            log.warn(
                f"The evaluation's rows, sampling or rewards have changed, so its figures cannot be compared with that "
                f"of update {record['step']}, and --keep_best starts anew."
            )
        return self.record is record

    def offer(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._at_start = metrics.get(f"start_{self.metric}", self._at_start)
        value = metrics.get(self.metric, math.nan)
        by_prompt = {str(row): score for row, score in self.by_prompt.items()}  # as JSON would have the keys
        if math.isfinite(value) and self._is_beaten_by(value, by_prompt):
            at_start = (self.record or {}).get("at_start", self._at_start)
            self.record = {"step": step, "metric": self.metric, "value": value, "at_start": at_start}
            self.record |= {"basis": self.basis, "by_prompt": by_prompt}

    def _is_beaten_by(self, value: float, by_prompt: Mapping[str, float]) -> bool:
        if not self.record:
            return True
        earlier = self.record.get("by_prompt", {})
        if not earlier or not by_prompt:
            return self.sign * (value - self.record["value"]) > 0
        shared = sorted(earlier.keys() & by_prompt.keys())
        fewer, more = sorted([len(earlier), len(by_prompt)])
        if fewer < LEAST_COVERAGE * more or not shared:
            return len(by_prompt) > len(earlier)
        return self.sign * fmean(by_prompt[row] - earlier[row] for row in shared) > 0
