"""The task of products.py as an agent, which has its own loop and reaches the model through OpenAI's chat API."""

import json
import re
from typing import Any

from openai import OpenAI

NUMBERS = {
    "a": {"type": "integer", "description": "One number."},
    "b": {"type": "integer", "description": "The other."},
}
MULTIPLY = {
    "name": "multiply",
    "description": "Multiplies two whole numbers.",
    "parameters": {"type": "object", "properties": NUMBERS, "required": ["a", "b"]},
    "return": {"type": "integer"},
}
TOOLS: Any = [{"type": "function", "function": MULTIPLY}]
MOST_TURNS = 2


def _result(arguments: str) -> str:
    try:
        numbers = json.loads(arguments)
        return str(int(numbers["a"]) * int(numbers["b"]))
    except (KeyError, TypeError, ValueError) as error:
        return f"Error: {error}"


def solve(base_url: str, api_key: str, prompt: list[Any], solution: int) -> bool:
    """Whether the last number in the last reply is the product."""
    messages = list(prompt)
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(MOST_TURNS):
            reply = client.chat.completions.create(model="actor", messages=messages, tools=TOOLS).choices[0].message
            if not reply.tool_calls:
                break
            messages.append(reply)
            for call in reply.tool_calls:
                messages.append({"role": "tool", "tool_call_id": call.id, "content": _result(call.function.arguments)})
    return re.findall(r"\d+", reply.content or "")[-1:] == [str(solution)]
