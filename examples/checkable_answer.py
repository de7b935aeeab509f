"""A reward for answers that can be checked. Rows need a `solution` column that holds a whole number."""

import re


def reward(answers: list[str], solution: list[int | str]) -> list[float]:
    """1 for the right number alone, and a half if it is the last number of a longer answer."""
    scores = []
    for answer, wanted in zip(answers, map(str, solution), strict=True):
        is_last = re.findall(r"-?\d+", answer)[-1:] == [wanted]
        scores.append(1.0 if answer.strip(" \n.") == wanted else 0.5 * is_last)
    return scores
