"""What a run's data says about its time: the usual lengths of its rows, and the number of its updates."""

from statistics import fmean
from typing import NamedTuple

from dschat.utils.data.rows import Rows
from dschat.utils.data.tokenizing import common_prefix
from dschat.utils.plan.workload import Lengths

SAMPLED_ROWS = 256


class Outlook(NamedTuple):
    updates: int
    lengths: Lengths | None = None  # None for the longest allowed


def usual_lengths(rows: Rows, answer_tokens: int | None = None) -> Lengths:
    """The means over an even sample of the rows. With `answer_tokens`, the rows are prompts."""
    sample = [rows[index] for index in range(0, len(rows), max(1, len(rows) // SAMPLED_ROWS))]
    tokens = fmean(len(text) for row in sample for text in row.texts)
    if answer_tokens:
        return Lengths(tokens, answer_tokens)
    prompt = fmean(common_prefix(row.tokens, row.rejected) if row.rejected else row.start for row in sample)
    return Lengths(prompt, max(1, tokens - prompt))
