"""Scores a few good and bad answers with a reward model, as a quick check of step 2."""

import sys
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.api import print_scores

PAIRS = [
    (
        "Human: Why does ice float? Assistant:",
        " Water expands as it freezes, so ice is less dense.",
        " Ask someone else.",
    ),
    (
        "Human: How do I keep bread fresh? Assistant:",
        " Wrap it, and freeze what you will not eat soon.",
        " Bread bread.",
    ),
]


def main(argv: Sequence[str]) -> None:
    print_scores(argv, PAIRS)
