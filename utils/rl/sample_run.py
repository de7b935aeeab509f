"""What `dschat sample` does around a recipe's models and rewards."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.rl.eval_run import ANSWERS, EvalRun
from dschat.utils.rl.kept_rows import REASONS, Selection
from dschat.utils.rl.samples import Experience, by_prompt

ROWS = "rows.jsonl"
KEPT = "kept"  # among the counts


class SampleRun(EvalRun):
    """An evaluation of all the data, which also writes the answers that it keeps as rows to train on.

    Its flags include `keep` and `min_score`.
    """

    line_files = (ANSWERS, ROWS)
    rows_in_words = "rows"

    def _identity(self) -> dict[str, str]:
        return super()._identity() | {f"--{name}": str(getattr(self._config, name)) for name in ("keep", "min_score")}

    def _lines(self, samples: Sequence[Experience], counts: Counter[str]) -> dict[str, list[dict[str, Any]]]:
        config: Any = self._config
        selection = Selection(config.keep, config.min_score, self.loader.inputs.format)
        rows = [row for group in by_prompt(samples) for row in selection.rows(group, counts)]
        counts[KEPT] += len(rows)
        return super()._lines(samples, counts) | {ROWS: rows}

    def _conclude(self) -> None:
        counts = self._counts
        left_out = [f"{counts[key]:,} prompt(s), where {reason}" for key, reason in REASONS.items() if counts[key]]
        if left_out:
            log.say("\n  ".join(["No row is kept for:", *left_out]))
        if not counts[KEPT]:
            raise UserError(f"No row is kept. All the answers are in {self._folder / ANSWERS}.")
        log.say(f"{counts[KEPT]:,} rows to train on are in {self._folder / ROWS}.")
