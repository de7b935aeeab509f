"""The common ways in which models write their calls of tools, as templates for transformers' response parsing."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from dschat.utils.data.turns import USUAL_THINKING

Form = dict[str, Any]
WHOLE_CALL = {"type": "function", "function": "{content}"}
NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
LISTED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
JSON = {"content": "json", "content_args": {"allow_non_json": True}}  # so that a bad call spoils no other
TAGGED_JSON = "JSON in <tool_call> tags"


def _arguments_in_tags(pattern: str) -> Form:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}, "transform": NAMED_CALL}


# The field `tool_calls` of each form. A call also ends where its turn does.
CALLS: dict[str, Form] = {
    # Hermes, Qwen2.5 and Qwen3
    TAGGED_JSON: {"open": "<tool_call>", "close_pattern": "</tool_call>", **JSON, "transform": WHOLE_CALL},
    # Qwen3.5, Qwen3-Coder and Nemotron
    "<function=NAME> with <parameter=KEY> tags": {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</tool_call>",
        **_arguments_in_tags(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"),
    },
    # GLM
    "a name with <arg_key> and <arg_value> tags": {
        "open_pattern": r"<tool_call>\s*(?P<name>[^\s<]+)",
        "close_pattern": r"</tool_call>",
        **_arguments_in_tags(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    },
    # DeepSeek V4
    "<invoke> with <parameter> tags": {
        "open_pattern": r'(?:<[^<>/]*calls>\s*)?<[^<>/]*invoke name="(?P<name>[^"]+)">',
        "close_pattern": r"</[^<>]*invoke>(?:\s*</[^<>]*calls>)?",
        **_arguments_in_tags(r'<[^<>/]*parameter name="(?P<key>[^"]+)"[^<>]*>(?P<value>.*?)</[^<>]*parameter>'),
    },
    # Gemma 4
    "call:NAME{...}": {
        "open_pattern": r"<\|tool_call>call:(?P<name>[^{\s]+)",
        "close_pattern": r"<tool_call\|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']], "allow_non_json": True},
        "transform": NAMED_CALL,
    },
    # Mistral, from its tokenizer version 11 on
    "[TOOL_CALLS]NAME[ARGS]": {
        "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\[\s]+)(?:\[CALL_ID\][^\[]*)?\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])",
        **JSON,
        "transform": NAMED_CALL,
    },
    # Mistral, before that
    "[TOOL_CALLS] and a list in JSON": {
        "open": "[TOOL_CALLS]",
        "content": "json",
        "repeats": False,
        "transform": LISTED_CALL,
        "transform_each": True,
    },
    # LFM2
    "a list of Python calls": {
        "open": "<|tool_call_start|>",
        "close_pattern": r"<\|tool_call_end\|>",
        "content": "python-call-list",
        "repeats": False,
        "transform": LISTED_CALL,
        "transform_each": True,
    },
    # Llama 3
    "bare JSON": {
        "open_pattern": (
            r'(?:<\|python_tag\|>\s*)?(?=\{\s*(?:"type":\s*"function",\s*)?"name":\s*"[^"]*",\s*"(?:parameters|arguments)")'
        ),
        **JSON,
        "transform": WHOLE_CALL,
    },
}


def _text(**region: str) -> Form:
    """A field of text, which may come in several pieces."""
    return {**region, "repeats": True, "join": "", "content": "text", "content_args": {"strip": False}}


def _form(fields: Form, thinking_opens: str) -> Form:
    """Of the prompt, a form reads only a tag at its very end that has opened the thinking."""
    anchor = rf"\A.*?(?=(?:{re.escape(thinking_opens)}\s*)?\Z)"
    return {"defaults": {"role": "assistant"}, "start_anchor_pattern": anchor, "fields": fields}


def _harmony(end: str) -> Form:
    """gpt-oss writes each part of a turn in a channel. A call names its tool before the channel or after it."""
    in_header = r"(?:(?!<\|message\|>).)*"
    part_ends = rf"<\|end\|>|{end}"
    calls = {
        "open_pattern": rf"to=functions\.(?P<name>[^\s<]+){in_header}<\|message\|>",
        "close_pattern": part_ends,
        "repeats": True,
        **JSON,
        "transform": NAMED_CALL,
    }
    fields = {
        "thinking": _text(open="<|channel|>analysis<|message|>", close_pattern=part_ends),
        "content": _text(open_pattern=r"<\|channel\|>(?:final|commentary)<\|message\|>", close_pattern=part_ends),
        "tool_calls": calls,
    }
    return _form(fields, "<|channel|>analysis<|message|>")


def common_forms(thinking_tags: tuple[str, str] | None, stop_tokens: Sequence[str]) -> Iterator[tuple[str, Form]]:
    """Each form with its name, for a template that has these tags around its thinking, and these ends of a turn."""
    opening, closing = thinking_tags or USUAL_THINKING
    end = "|".join(map(re.escape, stop_tokens))
    for name, calls in CALLS.items():
        call_ends = f"{calls['close_pattern']}|{end}" if "close_pattern" in calls else end
        fields = {
            "reasoning_content": _text(open=opening, close_pattern=f"{re.escape(closing)}|{end}"),
            "content": _text(close_pattern=end),
            "tool_calls": {"repeats": True, **calls, "close_pattern": call_ends},
        }
        yield name, _form(fields, opening)
    yield "gpt-oss's channels", _harmony(end)
