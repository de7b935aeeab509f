"""What a tokenizer's chat template makes of messages, and the check that it leaves none of them out."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

import jinja2

from dschat.utils import log
from dschat.utils.data.conversation import CONTINUES, Conversation, Messages, message
from dschat.utils.errors import UserError, brief
from dschat.utils.model.files.tokenizer import BREAK, Tokenizer, any_of, as_text

STAND_IN = "\ue000"  # stands in for a message's text; Unicode reserves it for private use
TAGS = re.compile("think|thought|reason|channel|tool|call", re.IGNORECASE)  # such markers stand inside a turn
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
MESSAGE_KEYS = ("role", "content", "weight", "tool_calls", "tool_call_id")


def _squeezed(text: str) -> str:
    """The text without any space, which templates trim and add freely."""
    return "".join(text.replace(BREAK, "").split())


def tool_names(tools_or_calls: Iterable[Mapping[str, Any]] | None) -> list[str]:
    return [entry["function"]["name"] for entry in tools_or_calls or ()]


@dataclass(frozen=True)
class ChatTemplate:
    """A tokenizer's chat template with the run's arguments."""

    tokenizer: Tokenizer
    arguments: Mapping[str, Any]  # such as enable_thinking; a row's arguments override these
    day: date | None = None  # printed in place of today's date, so that a run reads the same text on a later day
    splits_special_tokens: bool = False

    @cached_property
    def reads_only_parts(self) -> bool:
        """Whether content must be a list of parts. The templates of some image-text models skip a plain string."""

        def shows(content: object) -> bool:
            with suppress(jinja2.TemplateError, TypeError, ValueError):
                probe = [{"role": "user", "content": content}]
                return STAND_IN in self.tokenizer.apply_chat_template(probe, tokenize=False)
            return False

        return not shows(STAND_IN) and shows([{"type": "text", "text": STAND_IN}])

    @cached_property
    def _turn_markers(self) -> re.Pattern[str]:
        """Matches the markers that open or end a turn or a text."""
        exchange = [message("user", "?"), message("assistant", "?")]
        chat = [message("system", "?"), *exchange, *exchange]
        shown = ""
        for probe in (chat, chat[1:], chat[1:-1]):
            as_prompt = probe[-1]["role"] == "user"
            with suppress(UserError):
                shown += self._apply(probe, Conversation(probe), arguments={}, as_prompt=as_prompt)
        markers = {marker for marker in self.markers if marker in shown and not TAGS.search(marker)}
        markers |= {self.tokenizer.bos_token, self.tokenizer.eos_token, self.tokenizer.pad_token}
        if self.splits_special_tokens:
            markers.update(self.tokenizer.all_special_tokens)
        return any_of(marker for marker in markers if marker and len(marker) > 1)

    def with_markers_as_text(self, value: Any) -> Any:
        """Defuses the turn markers in a text, or in all texts of messages or tools, so that none can forge a turn."""
        if isinstance(value, dict):
            return {key: self.with_markers_as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.with_markers_as_text(item) for item in value]
        if isinstance(value, str):
            return as_text(self._turn_markers, value)
        return value

    def render(self, messages: Messages, conversation: Conversation, as_prompt: bool) -> str:
        """Renders messages with the conversation's tools and arguments. `as_prompt` adds the cue to reply."""
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{conversation.place} is a chat, but the tokenizer has no chat template. Use a chat model, or give a "
                "template with --chat_template FILE."
            )
        arguments = {**self.arguments, **conversation.template_kwargs}
        arguments.pop(CONTINUES, None)  # `Layout` has made the last message a prefill already
        self._warn_of_unread(messages, arguments)
        arguments = {"tools": self.with_markers_as_text(conversation.tools)} | arguments
        messages = self.with_markers_as_text(messages)
        return self._apply(messages, conversation, arguments=arguments, as_prompt=as_prompt)

    def probe(self, messages: Messages, as_prompt: bool, tools: list[dict[str, Any]] | None = None) -> str:
        """Renders made-up messages, to see what the template does with them."""
        arguments = {"tools": tools, **self.arguments}
        arguments.pop(CONTINUES, None)
        return self._apply(messages, Conversation(messages), arguments=arguments, as_prompt=as_prompt)

    def _warn_of_unread(self, messages: Messages, arguments: Mapping[str, Any]) -> None:
        """Warns of the arguments and the messages' keys that the template's source does not mention."""
        source = str(self.tokenizer.chat_template)
        for name in arguments:
            if name not in source:
                log.warn(f"The chat template has no use for the argument {name}.")
        keys = {key for turn in messages if turn["role"] != "tool" for key in turn}
        for key in keys.difference(MESSAGE_KEYS):
            if key not in source:
                log.warn(f"Some messages have the key {key!r:.60}, which neither dschat nor the chat template reads.")

    def _apply(
        self, messages: Messages, conversation: Conversation, *, arguments: dict[str, Any], as_prompt: bool
    ) -> str:
        if self.reads_only_parts:
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        day = self.day
        if day and "strftime_now" in str(self.tokenizer.chat_template):
            source = self.tokenizer.get_chat_template(tools=arguments.get("tools"))
            dated_source = TODAY.sub(lambda call: json.dumps(day.strftime(call[2])), source)
            arguments = arguments | {"chat_template": dated_source}
        try:
            options = {**arguments, "tokenize": False, "add_generation_prompt": as_prompt}
            return self.tokenizer.apply_chat_template(messages, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"{conversation.place}: the chat template refuses these messages: {brief(error)}. Change them, or give "
                "another template with --chat_template FILE."
            ) from None

    def prompt(self, messages: Messages, conversation: Conversation) -> str:
        """Renders messages through the cue to reply, and refuses a template that leaves out a message or a tool."""
        text = self.render(messages, conversation, as_prompt=True)
        require_shown(text, messages, conversation.place, tools=tool_names(conversation.tools))
        return text

    @cached_property
    def markers(self) -> dict[str, int]:
        """The ids of the tokenizer's added tokens, by their text. Tokens of mere space are left out."""
        added_tokens = self.tokenizer.added_tokens_decoder
        return {str(token): token_id for token_id, token in added_tokens.items() if str(token).strip()}


def _find_shown(squeezed: str, wanted: str, start: int) -> int | None:
    """Finds `wanted` in a squeezed text, as it is or escaped as JSON. A match from `start` on is preferred."""
    escaped = json.dumps(wanted, ensure_ascii=False)[1:-1]
    escaped_as_ascii = json.dumps(wanted)[1:-1]
    for form in (wanted, escaped, escaped_as_ascii):
        needle = _squeezed(form)
        for search_from in (start, 0):
            position = squeezed.find(needle, search_from)
            if position >= 0:
                return position
    return None


def is_shown(text: str, wanted: str) -> bool:
    return _find_shown(_squeezed(text), wanted, 0) is not None


def require_shown(text: str, messages: Messages, place: str, *, tools: Sequence[str] = ()) -> None:
    """Refuses a rendered text that lacks a message, a call or a tool, since many templates skip those silently."""
    required = [(f"the tool {name}", name) for name in tools]
    for turn in messages:
        content = turn["content"]
        if turn["role"] == "assistant":
            content = content.rpartition("</think>")[2]  # templates may drop the thinking
        required.append((f"the {turn['role']} message {content!r:.40}", content))
        required += [(f"the call of {name}", name) for name in tool_names(turn.get("tool_calls"))]

    squeezed = _squeezed(text)
    position = 0
    for description, wanted in required:
        found = _find_shown(squeezed, wanted, position)
        if found is None:
            raise UserError(
                f"{place}: the chat template leaves out {description}. Remove it from the data, or give a template "
                "that shows it with --chat_template FILE."
            )
        position = found
