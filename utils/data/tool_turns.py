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
from dschat.utils.model.files.tokenizer import decode, decode_with_tags, encode

TAGGED_CALL = re.compile(r"(?s)<tool_call>(.*?)(?:</tool_call>|$)")
MARK = "DSCHATMARK"  # shows where a turn stands in what the template renders
CUT_NOTE = " [cut]"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    problem: str = ""  # why it cannot be made

    @staticmethod
    def of(written: Any) -> "ToolCall":
        try:
            call = json.loads(written) if isinstance(written, str) else written
            name, arguments = call["name"], call.get("arguments", call.get("parameters")) or {}
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(name, str) and isinstance(arguments, dict):
                return ToolCall(name, arguments)
        except (ValueError, TypeError, KeyError, RecursionError):
            pass
        return ToolCall("unknown", {}, 'a call must be JSON with "name" and "arguments"')

    def as_message_part(self) -> dict[str, Any]:
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class ToolTurns:
    def __init__(self, format: Format) -> None:
        """Refuses a template that cannot show a result."""
        assert format.tools
        self.tokenizer, self.template, self.tools = format.tokenizer, format.template, format.tools
        name = self.tools[0]["function"]["name"]
        self.template.prompt([message("user", "?")], self._conversation({}))
        self._marks_content = MARK not in self._rendered(self._call(name, False), {}, as_prompt=False)
        finished = self._rendered(self._call(name, self._marks_content), {}, as_prompt=False)
        self.closing_id = self.template.markers.get(self.template.without_closing(finished)[1] or "")
        if "4217" not in decode(self.tokenizer, self.after_turn([ToolCall(name, {})], ["4217"], {}, False), True):
            raise self._refusal("leaves out a tool's result")

    @staticmethod
    def _refusal(fault: str) -> UserError:
        return UserError(f"The chat template {fault}. Give one that is made for tools with --chat_template FILE.")

    def _conversation(self, template_kwargs: Mapping[str, Any]) -> Conversation:
        return Conversation([], tools=self.tools, template_kwargs=dict(template_kwargs), place="An episode")

    def _rendered(self, messages: list[Message], template_kwargs: Mapping[str, Any], as_prompt: bool) -> str:
        return self.template.render([message("user", "?"), *messages], self._conversation(template_kwargs), as_prompt)

    @staticmethod
    def _call(name: str, marks_content: bool) -> list[Message]:
        """A stand-in for the actor's turn, whose own tokens are never rendered again."""
        call = ToolCall(name, {"text": MARK}).as_message_part() | {"id": "call00000"}
        return [message("assistant", MARK * marks_content) | {"tool_calls": [call]}]

    def read(self, prompt: list[int], turn: list[int], stop_ids: Sequence[int]) -> tuple[Message, list[ToolCall]]:
        """A turn as a message, and its calls."""
        text = decode_with_tags(self.tokenizer, prompt, turn, stop_ids)
        if getattr(self.tokenizer, "response_template", None):
            try:
                said = self.tokenizer.parse_response(turn, prefix=prompt, tools=self.tools)
                calls = [ToolCall.of(call.get("function", call)) for call in said.pop("tool_calls", None) or ()]
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
                said, calls = {"content": text}, [ToolCall("unknown", {}, f"the call cannot be read: {brief(error)}")]
        else:
            thinking, end, rest = text.rpartition("</think>")  # a call that is only thought of is not made
            said = {"content": thinking + end + TAGGED_CALL.sub("", rest)}
            calls = list(map(ToolCall.of, TAGGED_CALL.findall(rest)))
        made = [call.as_message_part() for call in calls if not call.problem]
        said = message("assistant", "") | {key: value for key, value in said.items() if value is not None}
        return said | ({"tool_calls": made} if made else {}), calls

    @cached_property
    def _any_marker(self) -> re.Pattern[str]:
        special = {str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        tags = [marker for marker in self.template.markers if marker in special or marker.startswith("<")]
        return re.compile("|".join(map(re.escape, tags)) or "(?!)")

    def fitted(self, result: str, most_tokens: int) -> str:
        """With at most so many tokens. A marker in it stays text, so that it cannot open a turn of its own."""
        result = result.encode(errors="replace").decode()
        result = self._any_marker.sub(lambda marker: f"{marker[0][0]}\u200b{marker[0][1:]}", result)
        ids, note = (encode(self.tokenizer, text, add_special_tokens=False) for text in (result, CUT_NOTE))
        if len(ids) <= most_tokens:
            return result
        return decode(self.tokenizer, ids[: max(0, most_tokens - len(note))]).rstrip("\ufffd") + CUT_NOTE

    def after_turn(
        self, calls: Sequence[ToolCall], results: Sequence[str], template_kwargs: Mapping[str, Any], is_closed: bool
    ) -> list[int]:
        """The tokens from the end of a turn to the start of the next. `is_closed` if a stop token ended that turn."""
        known = {tool["function"]["name"] for tool in self.tools}
        names = [call.name if call.name in known else "unknown" for call in calls]
        turn = self._call(names[0], self._marks_content)
        answers = [
            message("tool", result) | {"name": name, "tool_call_id": f"call{number:05}"}
            for number, (name, result) in enumerate(zip(names, results, strict=True))
        ]
        finished, _ = self.template.without_closing(self._rendered(turn, template_kwargs, as_prompt=False))
        end_of_call = finished.partition(MARK)[2]
        _, mark, rest = self._rendered(turn + answers, template_kwargs, as_prompt=True).partition(MARK)
        if not mark or not rest.startswith(end_of_call):
            raise self._refusal("does not write a tool's result after its call")
        ids = encode(self.tokenizer, rest[len(end_of_call) :], add_special_tokens=False)
        return ids[ids.index(self.closing_id or 0) + 1 :] if is_closed and self.closing_id in ids[:2] else ids
