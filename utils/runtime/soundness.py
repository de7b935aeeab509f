"""Skipped updates, and telling a run that has diverged from one that has only met a bad score."""

import math
from collections.abc import Mapping
from typing import Any, Literal

from dschat.utils import log
from dschat.utils.engine.trained import Outcome
from dschat.utils.errors import Diverged, RunError

MAX_SKIPS_IN_A_ROW = 5
Verdict = Outcome | Literal["bad score", "bad score again"]
REASONS = {
    "overflow": "fp16 overflowed, and the loss scale goes down",
    "non-finite": "a loss, a gradient or its norm is non-finite",
    "bad score": "a reward is non-finite, or the advantage that follows from it",
    "bad score again": "it holds only samples whose non-finite reward has been counted",
}
REMEDY = "Lower the learning rates, scale down any huge rewards, or use --dtype bf16 in place of fp16."


class Soundness:
    """Counts the updates that were skipped, and stops a run that has too many in a row."""

    def __init__(self, skipped: int = 0, doubts: int = 0) -> None:
        self.skipped = skipped
        self.doubts = doubts  # updates and evaluations that the model has made non-finite, since it last worked
        # Since an update was last applied:
        self._bad_scores = 0
        self._bad_updates = 0

    def count_update(self, step: int, verdict: Verdict, metrics: Mapping[str, Any]) -> None:
        if verdict == "non-finite" and not math.isfinite(metrics.get("reward") or 0):
            verdict = "bad score"
        if verdict == "applied":
            self.doubts = self._bad_scores = self._bad_updates = 0
            return
        self.skipped += 1
        if verdict == "non-finite":
            self.doubts += 1
            self._bad_updates += 1
        elif verdict == "bad score":
            self._bad_scores += 1
        log.say(f"Update {step} was skipped on all ranks ({self.skipped} so far): {REASONS[verdict]}.")

    def count_evaluation(self, metrics: Mapping[str, Any]) -> None:
        """A reward says nothing here, since it may be the judge that is broken."""
        measure = metrics.get("eval_loss", metrics.get("eval_kl"))
        if measure is None:
            return
        if not math.isfinite(measure):
            self.doubts += 1
        elif self.doubts == 1:
            self.doubts = 0

    def check(self) -> None:
        if self._bad_updates >= MAX_SKIPS_IN_A_ROW:
            raise Diverged(
                f"{MAX_SKIPS_IN_A_ROW} updates in a row had a non-finite loss or gradient: the run has diverged, so it "
                f"stops and saves no model. {REMEDY}"
            )
        if self._bad_scores >= MAX_SKIPS_IN_A_ROW:
            raise RunError(
                f"{MAX_SKIPS_IN_A_ROW} updates in a row had a non-finite reward, so the run stops and saves no model. "
                "Check the rewards."
            )

    def check_at_the_end(self, steps: int) -> None:
        if self.skipped == steps:
            remedy = REMEDY if self._bad_updates or not self._bad_scores else "Check the rewards."
            raise RunError(f"All {steps} updates were skipped as non-finite, so no model is saved. {remedy}")
        if self.doubts > 1:
            raise Diverged(f"The run has diverged: it ends on non-finite losses, so no model is saved. {REMEDY}")
        if self.doubts:
            raise RunError(
                f"The last update or evaluation was non-finite, so the run may have diverged, and no model is saved. "
                f"{REMEDY} To judge the weights yourself, get them with dschat export."
            )
