"""A task that a small model can only solve with a tool: multiplying two numbers of three digits.

python examples/products.py FOLDER writes questions.jsonl, and episodes.jsonl, which shows a model how a call looks.
"""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: One number.
        b: The other.
    """
    return int(a) * int(b)


def correct(answers: list[str], solution: list[int]) -> list[bool]:
    """Whether the last number in the last turn is the product."""
    return [re.findall(r"\d+", text)[-1:] == [str(wanted)] for text, wanted in zip(answers, solution, strict=True)]


def _episode(a: int, b: int, uses_tool: bool) -> list[dict[str, Any]]:
    call = [
        {"role": "assistant", "tool_calls": [{"name": "multiply", "arguments": {"a": a, "b": b}}]},
        {"role": "tool", "content": str(a * b)},
    ]
    question, answer = f"What is {a} times {b}?", f"It is {a * b}."
    return [{"role": "user", "content": question}, *call * uses_tool, {"role": "assistant", "content": answer}]


def write_rows(folder: Path) -> None:
    from transformers.utils import get_json_schema  # not at the top, since every worker imports this file

    pairs = random.Random(0).sample([(a, b) for a in range(101, 1000) for b in range(101, 1000)], 800)
    tools = [get_json_schema(multiply)]
    rows = {
        "episodes": [{"messages": _episode(*pair, n % 4 == 0), "tools": tools} for n, pair in enumerate(pairs[:320])],
        "questions": [{"prompt": _episode(a, b, False)[:1], "solution": a * b} for a, b in pairs[320:]],
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, own in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in own))


if __name__ == "__main__":
    write_rows(Path(sys.argv[1]))
