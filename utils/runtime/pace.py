"""How long a run still has to go."""

import time

from dschat.utils.plan.describing import duration


class Pace:
    """Extrapolates from the work so far. The first part pays for warming up, so it counts only until there are more."""

    def __init__(self, done: int, total: int) -> None:
        self._total = total
        self._since = time.monotonic(), done
        self._is_warm = False

    def time_left(self, done: int) -> str:
        """Words to end a line of progress. Call it once after each part."""
        now = time.monotonic()
        began, done_before = self._since
        if not self._is_warm and done > done_before:
            self._since = now, done
            self._is_warm = True
        if not done_before < done < self._total:
            return ""
        return f", {duration((now - began) / (done - done_before) * (self._total - done))} left"
