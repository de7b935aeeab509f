"""Reading a model's turn as a message, with its thinking and its calls, by a parser that has proved itself."""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils.chat_parsing import parse_response

from dschat.utils import log
from dschat.utils.data.call_forms import TAGGED_JSON, Form, common_forms
from dschat.utils.data.conversation import Message, Messages, message
from dschat.utils.data.format import Format
from dschat.utils.data.turns import PROBED_TOOL, QUESTION, THOUGHT, calling, result_messages, shared_start, with_thought
from dschat.utils.errors import UserError, brief
from dschat.utils.model.files.tokenizer import any_of, decode, decode_answer

Tools = list[dict[str, Any]] | None
PARSE_ERRORS = (ValueError, TypeError, KeyError, AttributeError, RecursionError)
PROBED_REPLY = "It is 17."
# By name: the type that the probed tool declares, and the value that must come back.
PROBED_ARGUMENTS: dict[str, tuple[str, Any]] = {
    "text": ("string", 'two words, "quoted"'),
    "digits": ("string", "12"),
    "count": ("integer", 3),
    "share": ("number", 0.5),
    "wanted": ("boolean", True),
    "names": ("array", ["a", "b"]),
    "place": ("object", {"row": 1, "shelf": "top"}),
}
PROBED_PROPERTIES = {name: {"type": kind, "description": "?"} for name, (kind, _) in PROBED_ARGUMENTS.items()}
PROBED_PARAMETERS = {"type": "object", "properties": PROBED_PROPERTIES, "required": ["text"]}
PROBED_FUNCTION = {"name": PROBED_TOOL, "description": "?", "parameters": PROBED_PARAMETERS}
PROBED_TOOLS = [{"type": "function", "function": PROBED_FUNCTION}]


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool that the actor has written."""

    name: str
    arguments: dict[str, Any]
    problem: str = ""  # why the call cannot be made, if it is malformed

    @staticmethod
    def of(parsed: Any, tools: Tools) -> "ToolCall":
        """From an entry of a parser's `tool_calls`. A malformed call gets a `problem`, and raises nothing."""
        with suppress(*PARSE_ERRORS):
            call = parsed.get("function", parsed)
            name = call["name"]
            arguments = call.get("arguments", call.get("parameters")) or {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if isinstance(name, str) and isinstance(arguments, dict):
                return ToolCall(name, _with_literals_read(name, arguments, tools))
        return ToolCall("unknown", {}, 'a call must be JSON with "name" and "arguments"')

    def as_message_part(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def _with_literals_read(name: str, arguments: dict[str, Any], tools: Tools) -> dict[str, Any]:
    """Qwen3-Coder's template writes a list or a mapping as Python prints it, which transformers leaves as text."""
    described: Any = next((tool["function"] for tool in tools or () if tool["function"]["name"] == name), {})
    properties = described.get("parameters", {}).get("properties", {})
    arguments = dict(arguments)
    for key, value in arguments.items():
        if isinstance(value, str) and properties.get(key, {}).get("type") in ("array", "object"):
            with suppress(SyntaxError, MemoryError, *PARSE_ERRORS):
                arguments[key] = ast.literal_eval(value)
    return arguments


class ResponseReader:
    """Reads turns by one of transformers' response templates."""

    def __init__(self, format: Format, name: str, form: Form, *, trims: bool = False) -> None:
        self.tokenizer = format.tokenizer
        self.tools = format.tools
        self.name = name
        self.form = form
        self.hides_thinking = _hides_thinking(format)
        self._special_tokens = any_of(_special_tokens(format))
        self._trims = trims  # our forms leave that to the end, since they read a text in pieces
        self._closing = re.compile(rf"(?:{any_of(_stop_tokens(format)).pattern})\Z")

    def read(self, prompt: Sequence[int], turn: Sequence[int], tools: Tools = None) -> tuple[Message, list[ToolCall]]:
        """The turn as a message, and all its calls. The message has only those that are well formed.

        `tools` are those that the prompt shows, if they are not the run's.
        """
        prefix = decode(self.tokenizer, prompt, with_special_tokens=True)
        text = decode_answer(self.tokenizer, prompt, turn, with_special_tokens=True)
        try:
            return self.parse(prefix, text, tools or self.tools)
        except PARSE_ERRORS as error:
            problem = ToolCall("unknown", {}, f"the call cannot be read: {brief(error)}")
            return message("assistant", decode_answer(self.tokenizer, prompt, turn)), [problem]

    def without_special_tokens(self, text: str) -> str:
        return self._special_tokens.sub("", text)

    def parse(self, prefix: str, text: str, tools: Tools) -> tuple[Message, list[ToolCall]]:
        fields = parse_response(text, self.form, prefix=prefix, tools=tools)
        calls = [ToolCall.of(parsed, tools) for parsed in fields.pop("tool_calls", None) or ()]
        reply = message("assistant", "")
        for key, value in fields.items():
            if isinstance(value, str):
                value = self._closing.sub("", value)
                value = value.strip() if self._trims else value
            if value:
                reply[key] = value
        if valid_calls := [call.as_message_part() for call in calls if not call.problem]:
            reply["tool_calls"] = valid_calls
        return reply, calls


def _stop_tokens(format: Format) -> list[str]:
    return format.tokenizer.convert_ids_to_tokens(list(format.all_stop_ids))


def _special_tokens(format: Format) -> list[str]:
    return [str(token) for token in format.tokenizer.added_tokens_decoder.values() if token.special]


def _hides_thinking(format: Format) -> bool:
    """Whether the tags around thinking are special tokens, without which it would run into the reply."""
    tags = "".join(format.turns.thinking_tags or ())
    return any(token in tags for token in _special_tokens(format))


@dataclass(frozen=True)
class _Probe:
    """A turn, and its text as the chat template would have a model write it."""

    what: str
    turn: Message
    prefix: str
    text: str

    @staticmethod
    def of(format: Format, what: str, chat: Messages) -> "_Probe":
        *earlier, turn = chat
        has_calls = "tool_calls" in turn
        tools = PROBED_TOOLS if format.tools else None
        prompt = format.template.probe(earlier, as_prompt=True, tools=tools)
        finished = format.template.probe(chat, as_prompt=False, tools=tools)
        if THOUGHT in finished:  # which may stand where the cue has shut the thinking out
            prompt = prompt[: shared_start(finished, prompt)]
        text = format.turns.without_closing(format.turns.after_cue(prompt, finished), has_calls)
        return _Probe(what, turn, prompt, text + (format.turns.closing(has_calls) or ""))

    def fault(self, reader: ResponseReader) -> str:
        """How the reader fails on this turn, or "" if it reads it back."""
        try:
            reply, _ = reader.parse(self.prefix, self.text, PROBED_TOOLS)
        except PARSE_ERRORS as error:
            return f"fails on {self.what}, {self.text!r}: {brief(error)}"
        same_calls = _functions(reply) == _functions(self.turn)
        same_content = str(reply["content"]).strip() == self.turn["content"]
        keeps_thinking = THOUGHT not in self.text or THOUGHT in str(reply)
        return "" if same_calls and same_content and keeps_thinking else f"reads {self.what}, {self.text!r}, as {reply}"


def _functions(turn: Message) -> str:
    """A turn's calls as JSON, which tells 1 from true."""
    return json.dumps([call["function"] for call in turn.get("tool_calls", ())], sort_keys=True, default=repr)


def _probes(format: Format) -> list[_Probe]:
    """Replies, and in a run with tools calls, as far as the template can write them."""
    turns = {"a reply": message("assistant", PROBED_REPLY)}
    if format.tools and format.turns.writes_calls:
        call = (PROBED_TOOL, {name: value for name, (_, value) in PROBED_ARGUMENTS.items()})
        turns = {"a call": calling([call])} | turns
        if format.turns.writes_several_calls:
            turns["two calls"] = calling([call, (PROBED_TOOL, {"text": "again"})])
    if format.turns.thinking_tags:
        turns |= {f"{what} after thinking": with_thought(turn) for what, turn in turns.items()}
    chats = {what: [QUESTION, turn] for what, turn in turns.items()}
    if "a call" in chats:
        chats["a reply after a result"] = [*chats["a call"], *result_messages([PROBED_TOOL], ["17"]), turns["a reply"]]
    return [_Probe.of(format, what, chat) for what, chat in chats.items()]


def _first_fault(reader: ResponseReader, probes: Sequence[_Probe]) -> str:
    return next(filter(None, (probe.fault(reader) for probe in probes)), "")


def _forms_of_transformers(model_type: str) -> list[Form]:
    """What `transformers serve` uses for a tokenizer that has no response template. That table is private."""
    with suppress(ImportError):
        from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS

        return [form for model_types, form in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in model_types]
    return []


def _candidates(format: Format, model_type: str) -> Iterator[ResponseReader]:
    """The readers for a tokenizer whose own is missing or wrong, in order of preference."""
    has_no_evidence = format.tools and not format.turns.writes_calls
    if not has_no_evidence:
        for form in _forms_of_transformers(model_type):
            yield ResponseReader(format, f"transformers' parser for {model_type}", form)
    for name, form in common_forms(format.turns.thinking_tags, _stop_tokens(format)):
        # A template that writes no call may still tell the model how to write one.
        if not has_no_evidence or (name == TAGGED_JSON and "<tool_call>" in str(format.tokenizer.chat_template)):
            yield ResponseReader(format, f"dschat's parser for {name}", form, trims=True)


def _read_form(file: str) -> Form:
    try:
        form = json.loads(Path(file).read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"--response_template takes a file of JSON in UTF-8: {brief(error)}") from None
    if not form:
        raise UserError(f"--response_template {file} is empty.")
    return form


def choose_reader(
    format: Format, model_type: str, file: str | None = None, reads_any_thinking: bool = False
) -> ResponseReader | None:
    """The first reader that reads back what the chat template writes, or None if turns are left as text.

    `file` is --response_template. It goes into the tokenizer, and is saved with that.
    """
    tokenizer = format.tokenizer
    if file:
        tokenizer.response_template = _read_form(file)
    given_form = getattr(tokenizer, "response_template", None)
    parts_thinking = _hides_thinking(format) or (reads_any_thinking and format.turns.thinking_tags)
    if not (format.tools or given_form or parts_thinking):
        return None
    probes = _probes(format)

    if given_form:
        name = f"--response_template {file}" if file else "the tokenizer's response_template"
        reader = ResponseReader(format, name, given_form)
        fault = _first_fault(reader, probes)
        if not fault:
            return reader
        if file:
            raise UserError(f"{name} does not read what the chat template writes. It {fault}")
        log.warn(f"The tokenizer's response_template does not fit the chat template, and is not used. It {fault}")

    for reader in _candidates(format, model_type):
        if not _first_fault(reader, probes):
            return reader
    if not format.tools:
        return None
    if format.turns.writes_calls:
        problem = f"No parser reads the calls that the chat template writes, such as {probes[0].text!r}"
    else:
        problem = "The chat template writes no calls, so it is unknown how the model would"
    raise UserError(f"{problem}. Give a parser with --response_template FILE, or another --chat_template FILE.")
