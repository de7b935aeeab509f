"""A reward for GSM8K (Cobbe et al. 2021), whose `answer` column ends in "#### " and the right number.

It needs math-verify, which `pip install '.[math]'` adds. gsm8k.yaml has the rest of the run.
"""

from typing import Any

from math_verify import parse, verify


def correct(completions: list[Any], answer: list[str], **_: Any) -> list[float | None]:
    """1 if the reply's final value equals the right one. None passes over a row whose own answer cannot be read."""
    scores: list[float | None] = []
    for completion, worked in zip(completions, answer, strict=True):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        wanted = parse(str(worked).rpartition("####")[2].replace(",", ""))
        scores.append(float(verify(wanted, parse(text.rpartition("</think>")[2]))) if wanted else None)
    return scores
