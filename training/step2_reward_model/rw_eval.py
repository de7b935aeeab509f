"""Scores a few good and bad answers with a reward model, as a quick check of step 2."""

import sys
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.tools.score import parser_for_scoring, score_texts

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
    parser = parser_for_scoring("rw_eval.py", __doc__)
    parser.add_argument("--num_padding_at_beginning", type=int, default=1, help="Accepted, and not needed.")
    scores = score_texts(parser.parse_args(argv), [prompt + answer for prompt, *answers in PAIRS for answer in answers])
    for (prompt, good, bad), good_score, bad_score in zip(PAIRS, scores[::2], scores[1::2], strict=True):
        print(f"prompt: {prompt}\ngood_ans: {good}\nbad_ans: {bad}")
        print(f"good_ans score: {good_score}\nbad_ans score: {bad_score}\n")
