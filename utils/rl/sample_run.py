"""What `dschat sample` does around a recipe's models and rewards."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from dschat.utils import log
from dschat.utils.data.columns import ENDING_NAME
from dschat.utils.data.sources import SAMPLED_ROWS
from dschat.utils.errors import UserError
from dschat.utils.rl.eval_run import ANSWERS, EvalRun
from dschat.utils.rl.kept_rows import REASONS, Selection
from dschat.utils.rl.samples import Experience, by_prompt

# Among the counts:
KEPT = "kept"
CUT = "kept though cut"


class SampleRun(EvalRun):
    """An evaluation of all the data, which also writes the answers that it keeps as rows to train on.

    Its flags include `keep` and `min_score`.
    """

    line_files = (ANSWERS, SAMPLED_ROWS)
    rows_in_words = "rows"

    def _identity(self) -> dict[str, str]:
        return super()._identity() | {f"--{name}": str(getattr(self._config, name)) for name in ("keep", "min_score")}

    def _lines(self, samples: Sequence[Experience], counts: Counter[str]) -> dict[str, list[dict[str, Any]]]:
        config: Any = self._config
        selection = Selection(config.keep, config.min_score, self.loader.inputs.format)
        rows = [row for group in by_prompt(samples) for row in selection.rows(group, counts)]
        counts[KEPT] += len(rows)
        counts[CUT] += sum(row.get(ENDING_NAME) == "length" for row in rows)
        return super()._lines(samples, counts) | {SAMPLED_ROWS: rows}

    def _conclude(self) -> None:
        counts = self._counts
        left_out = [f"{counts[key]:,} prompt(s), where {reason}" for key, reason in REASONS.items() if counts[key]]
        if left_out:
            log.say("\n  ".join(["No row is kept for:", *left_out]))
        if not counts[KEPT]:
            raise UserError(f"No row is kept. All the answers are in {self._folder / ANSWERS}.")
        cut = f" {counts[CUT]:,} of them were cut, so no step imitates those." if counts[CUT] else ""
        log.say(f"{counts[KEPT]:,} rows are in {self._folder / SAMPLED_ROWS}.{cut}")
