"""A task that a small chat model learns in minutes: ending on the right sum. The reward is in TRL's convention.

python examples/sums.py FOLDER writes train.jsonl and test.jsonl, which have no question in common.
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

TRAINING_ROWS, TEST_ROWS = 320, 200


def correct(completions: list[list[dict[str, str]]], solution: list[int], **_: Any) -> list[float]:
    """1 if the last number in the reply is the sum."""
    found = [re.findall(r"-?\d+", messages[-1]["content"])[-1:] for messages in completions]
    return [float(last == [str(wanted)]) for last, wanted in zip(found, solution, strict=True)]


def write_rows(folder: Path) -> None:
    pairs = [(a, b) for a in range(1, 26) for b in range(1, 26)]
    random.Random(0).shuffle(pairs)
    system = {"role": "system", "content": "Reply with a number."}
    rows = [{"prompt": [system, {"role": "user", "content": f"{a} + {b} ="}], "solution": a + b} for a, b in pairs]
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in (("train", rows[:TRAINING_ROWS]), ("test", rows[-TEST_ROWS:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    write_rows(Path(sys.argv[1]))
