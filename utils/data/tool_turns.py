"""The text of an episode with tools: reading the calls in a turn, and writing their results after it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dschat.utils.data.conversation import Conversation, Message, message
from dschat.utils.data.format import Format
from dschat.utils.errors import UserError, brief
from dschat.utils.model.files.tokenizer import any_of, as_text, decode, decode_with_tags, encode

TAGGED_CALL = re.compile(r"(?s)<tool_call>(.*?)(?:</tool_call>|$)")
MARK = "DSCHATMARK"  # shows where a turn stands in what the template renders
PROBE_RESULT = "4217"  # shows whether the template renders a tool's result
CUT_NOTE = " [cut]"


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool that the actor has written."""

    name: str
    arguments: dict[str, Any]
    problem: str = ""  # why the call cannot be made, if it is malformed

    @staticmethod
    def of(written: Any) -> "ToolCall":
        """Reads a call from JSON text or from a mapping. A malformed call gets a `problem`, and raises nothing."""
        try:
            call = json.loads(written) if isinstance(written, str) else written
            name = call["name"]
            arguments = call.get("arguments", call.get("parameters")) or {}
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if isinstance(name, str) and isinstance(arguments, dict):
                return ToolCall(name, arguments)
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        return ToolCall("unknown", {}, 'a call must be JSON with "name" and "arguments"')

    def as_message_part(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def _parse_tagged_calls(text: str) -> tuple[Message, list[ToolCall]]:
    """Takes the <tool_call> tags out of a turn's text. A call that is only thought of is not made."""
    thinking, end_of_thinking, rest = text.rpartition("</think>")
    content = thinking + end_of_thinking + TAGGED_CALL.sub("", rest)
    return {"content": content}, [ToolCall.of(written) for written in TAGGED_CALL.findall(rest)]


class ToolTurns:
    """Reads the actor's calls from its tokens, and makes the tokens with which the chat template shows results."""

    def __init__(self, format: Format) -> None:
        """Probes the chat template, and refuses a template that cannot show a result."""
        assert format.tools
        self.tokenizer = format.tokenizer
        self.template = format.template
        self.tools = format.tools
        self.template.prompt([message("user", "?")], self._conversation({}))  # refuses a template that hides the tools

        # If the template does not show a call's arguments, the mark goes into the message's content.
        name = self.tools[0]["function"]["name"]
        unmarked_turn = self._stand_in_turn(name, marks_content=False)
        self._marks_content = MARK not in self._rendered(unmarked_turn, {}, as_prompt=False)

        finished = self._rendered(self._stand_in_turn(name, self._marks_content), {}, as_prompt=False)
        _, closing = self.template.without_closing(finished)
        self.closing_id = self.template.markers.get(closing or "")

        result_ids = self.after_turn([ToolCall(name, {})], [PROBE_RESULT], template_kwargs={}, is_closed=False)
        if PROBE_RESULT not in decode(self.tokenizer, result_ids, with_special_tokens=True):
            raise self._refusal("leaves out a tool's result")

    @staticmethod
    def _refusal(fault: str) -> UserError:
        return UserError(f"The chat template {fault}. Give one that is made for tools with --chat_template FILE.")

    def _conversation(self, template_kwargs: Mapping[str, Any]) -> Conversation:
        return Conversation([], tools=self.tools, template_kwargs=dict(template_kwargs), place="An episode")

    def _rendered(self, messages: list[Message], template_kwargs: Mapping[str, Any], as_prompt: bool) -> str:
        """Renders the messages after a stand-in question."""
        chat = [message("user", "?"), *messages]
        return self.template.render(chat, self._conversation(template_kwargs), as_prompt)

    @staticmethod
    def _stand_in_turn(name: str, marks_content: bool) -> list[Message]:
        """A turn that calls the tool `name`. It stands in for the actor's, whose tokens are never rendered again."""
        call = ToolCall(name, {"text": MARK}).as_message_part() | {"id": "call00000"}
        content = MARK if marks_content else ""
        return [message("assistant", content) | {"tool_calls": [call]}]

    def read(self, prompt: list[int], turn: list[int], stop_ids: Sequence[int]) -> tuple[Message, list[ToolCall]]:
        """Reads the tokens of a turn as a message, and returns that with all its calls, malformed or not."""
        text = decode_with_tags(self.tokenizer, prompt, turn, stop_ids)
        if getattr(self.tokenizer, "response_template", None):
            fields, calls = self._parse_with_tokenizer(prompt, turn, text)
        else:
            fields, calls = _parse_tagged_calls(text)
        reply = message("assistant", "") | {key: value for key, value in fields.items() if value is not None}
        valid_calls = [call.as_message_part() for call in calls if not call.problem]
        if valid_calls:
            reply["tool_calls"] = valid_calls
        return reply, calls

    def _parse_with_tokenizer(self, prompt: list[int], turn: list[int], text: str) -> tuple[Message, list[ToolCall]]:
        try:
            fields = self.tokenizer.parse_response(turn, prefix=prompt, tools=self.tools)
            written_calls = fields.pop("tool_calls", None) or ()
            return fields, [ToolCall.of(call.get("function", call)) for call in written_calls]
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            return {"content": text}, [ToolCall("unknown", {}, f"the call cannot be read: {brief(error)}")]

    @cached_property
    def _any_marker(self) -> re.Pattern[str]:
        """Matches the special tokens, and the added tokens that look like tags."""
        special = {str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        tags = [marker for marker in self.template.markers if marker in special or marker.startswith("<")]
        return any_of(tags)

    def fitted(self, result: str, most_tokens: int) -> str:
        """Cuts a tool's result to `most_tokens`. A marker in it stays text, so that it cannot open a turn."""
        result = as_text(self._any_marker, result.encode(errors="replace").decode())
        ids = encode(self.tokenizer, result, add_special_tokens=False)
        if len(ids) <= most_tokens:
            return result
        room = max(0, most_tokens - len(encode(self.tokenizer, CUT_NOTE, add_special_tokens=False)))
        kept = decode(self.tokenizer, ids[:room]).rstrip("\ufffd")
        return as_text(self._any_marker, kept) + CUT_NOTE

    def after_turn(
        self, calls: Sequence[ToolCall], results: Sequence[str], template_kwargs: Mapping[str, Any], is_closed: bool
    ) -> list[int]:
        """The tokens from the end of a turn to the start of the next. `is_closed` if a stop token ended that turn."""
        known = {tool["function"]["name"] for tool in self.tools}
        names = [call.name if call.name in known else "unknown" for call in calls]
        turn = self._stand_in_turn(names[0], self._marks_content)
        result_messages = [
            message("tool", result) | {"name": name, "tool_call_id": f"call{number:05}"}
            for number, (name, result) in enumerate(zip(names, results, strict=True))
        ]
        finished, _ = self.template.without_closing(self._rendered(turn, template_kwargs, as_prompt=False))
        end_of_call = finished.partition(MARK)[2]
        with_results = self._rendered(turn + result_messages, template_kwargs, as_prompt=True)
        _, mark, rest = with_results.partition(MARK)
        if not mark or not rest.startswith(end_of_call):
            raise self._refusal("does not write a tool's result after its call")
        ids = encode(self.tokenizer, rest[len(end_of_call) :], add_special_tokens=False)
        if is_closed and self.closing_id is not None and self.closing_id in ids[:2]:  # the turn has its closing already
            return ids[ids.index(self.closing_id) + 1 :]
        return ids
