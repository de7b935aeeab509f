"""What a tokenizer's chat template makes of messages: the text, where each reply stands in it, and what ends one."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jinja2

from dschat.utils import log
from dschat.utils.data.conversation import Conversation, Message, Messages, message
from dschat.utils.errors import UserError, brief
from dschat.utils.model.files.tokenizer import Tokenizer

STAND_IN = "\ue000"  # for a reply's text; a character that is set aside for private use


@dataclass(frozen=True)
class Answered:
    """A text through its last answer."""

    text: str  # less the token that closes the answer
    context: str  # the start of it, before that answer
    closing: int | None = None  # that token, if the template has one of its own; otherwise it is the EOS


def _squeezed(text: str) -> str:
    return "".join(text.split())


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Tokenizer
    arguments: Mapping[str, Any]  # such as enable_thinking; a row's own win

    @cached_property
    def _reads_only_parts(self) -> bool:
        """The templates of some image-text models pass over a plain string."""

        def shows(content: object) -> bool:
            with suppress(jinja2.TemplateError, TypeError, ValueError):
                probe = [{"role": "user", "content": content}]
                return STAND_IN in self.tokenizer.apply_chat_template(probe, tokenize=False)
            return False

        return not shows(STAND_IN) and shows([{"type": "text", "text": STAND_IN}])

    def render(self, messages: Messages, of: Conversation, as_prompt: bool) -> str:
        if not self.tokenizer.chat_template:
            raise UserError(
                f"{of.place} is a chat, but the tokenizer has no chat template. Use a chat model, or give a template "
                "with --chat_template FILE."
            )
        arguments = {**self.arguments, **of.template_kwargs}
        for name in (name for name in arguments if name not in str(self.tokenizer.chat_template)):
            log.warn(f"The chat template has no use for the argument {name}.")
        if self._reads_only_parts:
            messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
        try:
            options = {"tools": of.tools, **arguments, "tokenize": False, "add_generation_prompt": as_prompt}
            return self.tokenizer.apply_chat_template(messages, **options)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"{of.place}: the chat template refuses these messages: {brief(error)}. Change them, or give another "
                "template with --chat_template FILE."
            ) from None

    def prompt(self, messages: Messages, of: Conversation) -> str:
        text = self.render(messages, of, as_prompt=True)
        _require_all(text, messages, of, [tool["function"]["name"] for tool in of.tools or ()])
        return text

    @cached_property
    def markers(self) -> dict[str, int]:
        return {
            str(token): number for number, token in self.tokenizer.added_tokens_decoder.items() if str(token).strip()
        }

    @cached_property
    def _after_reply(self) -> str:
        """What the template writes after the last reply."""
        probe = [message("user", "?"), message("assistant", STAND_IN)]
        try:
            _, found, after = self.render(probe, Conversation(probe), as_prompt=False).rpartition(STAND_IN)
        except UserError:
            return ""
        return after if found else ""

    @cached_property
    def end_of_turn(self) -> str | None:
        """The token that closes a reply, which need not be the EOS."""
        return max(
            (marker for marker in self.markers if self._after_reply.lstrip().startswith(marker)), key=len, default=None
        )

    @cached_property
    def _reply_cue(self) -> str:
        """The first line of what it writes to open a reply."""
        probe = [message("user", STAND_IN)]
        after = self.render(probe, Conversation(probe), as_prompt=True).rpartition(STAND_IN)[2]
        return after.partition(self.end_of_turn or "\0")[2].strip().partition("\n")[0]

    def has_laid_out(self, text: str) -> bool:
        """Whether someone has put this text through the template by hand."""
        return bool(self.end_of_turn and self.end_of_turn in text and self._reply_cue and self._reply_cue in text)

    def without_closing(self, text: str) -> tuple[str, str | None]:
        """A text that ends with a reply, and the token that closed that reply."""
        if self.end_of_turn and text.endswith(self._after_reply):
            return text[: len(text) - len(self._after_reply.lstrip())], self.end_of_turn
        # A call of a tool may have a closing token of its own.
        marker = max((marker for marker in self.markers if text.rstrip().endswith(marker)), key=len, default=None)
        return (text.rstrip().removesuffix(marker), marker) if marker else (text, None)

    def answered(self, messages: Messages, of: Conversation, context: str | None = None) -> Answered:
        """`context` is the prompt that the last message answers, if that has been rendered already."""
        context, reply = context or self.prompt(messages[:-1], of), messages[-1]
        text, closing = self.without_closing(self.render(messages, of, as_prompt=False))
        said = reply["content"].strip()
        if not reply.get("tool_calls") and not (
            text.startswith(context) and _squeezed(said) in _squeezed(text[len(context) :])
        ):
            # The template writes a finished reply unlike one that is being sampled; some drop its thinking, say.
            _require_all(text, [reply], of)
            opened = re.search(r"<[^<>]+>(?=\s*$)", context)  # the prompt may have opened the thinking already
            text = context + said.removeprefix(opened[0] if opened else "").lstrip()
        calls = [call["function"]["name"] for call in reply.get("tool_calls", ())]
        _require_all(
            text[len(os.path.commonprefix([context, text])) :],
            [message("assistant", reply.get("reasoning_content", ""))],
            of,
            calls,
        )
        return Answered(text, context, self.markers.get(closing or ""))

    def reply_spans(self, messages: Messages, of: Conversation, prompt: str) -> list[tuple[int, int]]:
        """Where each reply that is to be learned stands in the rendered `prompt`, through its closing token.

        Templates rewrite earlier replies, so their text cannot be searched for. What stands between them can.
        """
        replies = [one for one in messages if one["role"] == "assistant"]
        outline = [message("assistant", STAND_IN) if one["role"] == "assistant" else one for one in messages]
        opening, *between = self.render(outline, replace(of, answers=()), as_prompt=True).split(STAND_IN)
        start, spans = len(opening) if prompt.startswith(opening) else -1, []
        for reply, after in zip(replies, between, strict=False):
            closing = (
                after[: after.index(self.end_of_turn) + len(self.end_of_turn)]
                if self.end_of_turn and self.end_of_turn in after
                else ""
            )
            end = prompt.find(after[len(closing) :], start)
            if start < 0 or end < 0:
                break
            spans.append((start, end) if reply.get("weight", 1) else (start, start))
            start = end + len(after) - len(closing)
        if len(spans) != len(replies) or start != len(prompt):
            raise UserError(
                f"{of.place}: the assistant's earlier turns cannot be told from the rest under this chat template. "
                "Train the last turn alone, with --loss_on answer or with pairs that differ only there."
            )
        return spans


def _require_all(text: str, messages: list[Message], of: Conversation, names: list[str] | None = None) -> None:
    """Many templates pass over a role, a call or the tools without a word."""
    squeezed, at = _squeezed(text), 0
    wanted = [(f"the tool {name}", name) for name in names or ()]
    for one in messages:
        said = one["content"].rpartition("</think>")[2] if one["role"] == "assistant" else one["content"]
        wanted.append((f"the {one['role']} message {said!r:.40}", said))
        wanted += [
            (f"the call of {call['function']['name']}", call["function"]["name"]) for call in one.get("tool_calls", ())
        ]
    for what, said in wanted:
        forms = (_squeezed(form) for form in (said, json.dumps(said, ensure_ascii=False)[1:-1], json.dumps(said)[1:-1]))
        found = next((place for form in forms for start in (at, 0) if (place := squeezed.find(form, start)) >= 0), None)
        if found is None:
            raise UserError(
                f"{of.place}: the chat template leaves out {what}. Remove it from the data, or give a template that "
                "shows it with --chat_template FILE."
            )
        at = found
