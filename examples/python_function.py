"""A reward for code models such as StarCoder. Rows need a `function_name` column. The code is parsed, never run."""

import ast
import re
import warnings


def _score(code: str, name: str) -> float:
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(code).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return 0.0
    defined = {node.name for node in statements if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}
    return 1.0 if name in defined else 0.3 * bool(statements)


def reward(prompts: list[str], answers: list[str], function_name: list[str]) -> list[float]:
    """1 if the code parses and defines the function, and 0.3 if it only parses. It may continue the prompt."""
    scores = []
    for prompt, answer, name in zip(prompts, answers, function_name, strict=True):
        fenced = re.search(r"```\w*\n(.*?)```", answer, re.DOTALL)
        readings = [fenced[1]] if fenced else [answer, prompt + answer]
        scores.append(max(_score(code, name) for code in readings) if answer.strip() else 0.0)
    return scores
