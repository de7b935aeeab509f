"""What stands between the actor's turns in an episode, such as the results of its calls, in the template's words."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from dschat.utils.data.conversation import Conversation, Messages
from dschat.utils.data.format import Format
from dschat.utils.data.turns import MARK, NEXT, QUESTION, result_messages
from dschat.utils.errors import UserError
from dschat.utils.model.files.tokenizer import any_of, as_text, decode, encode

CUT_NOTE = " [cut]"


def _refusal(fault: str) -> UserError:
    return UserError(f"The chat template {fault}. Give one that is made for tools with --chat_template FILE.")


def _text_after_turn(format: Format, called: Sequence[str], following: Messages, conversation: Conversation) -> str:
    """A stand-in takes the place of the actor's turn, whose tokens are never rendered again."""
    turn = format.turns.stand_in(called)
    end_of_call = format.turns.own_tail(turn, format.template.render([QUESTION, turn], conversation, as_prompt=False))
    _, mark, rest = format.template.render([QUESTION, turn, *following], conversation, as_prompt=True).partition(MARK)
    if not mark or not rest.startswith(end_of_call):
        raise _refusal("does not write a tool's result after its call")
    return rest.removeprefix(end_of_call)


def tokens_after_turn(
    format: Format, called: Sequence[str], following: Messages, conversation: Conversation, *, is_closed: bool
) -> list[int]:
    """The tokens from the end of a turn that has made these calls, through the `following` messages, to the next turn.

    `is_closed` if a stop token ended that turn. The `conversation` gives the tools and the template's arguments.
    """
    text = _text_after_turn(format, called, following, conversation)
    ids = encode(format.tokenizer, text, add_special_tokens=False)
    closing = next((token for token in format.turns.stop_tokens if text.lstrip().startswith(token)), None)
    if is_closed and closing:
        return ids[ids.index(format.template.markers[closing]) + 1 :]
    return ids


class ToolTurns:
    """Makes the tokens with which the chat template shows the results of calls."""

    def __init__(self, format: Format) -> None:
        """Probes the chat template, and refuses a template that cannot show a tool or a result."""
        assert format.tools
        self.format = format
        self.tokenizer = format.tokenizer
        self.template = format.template
        self.turns = format.turns
        self.tools = format.tools
        prompt = self.template.prompt([QUESTION], self._conversation({}))
        self.prompt_tokens = len(encode(self.tokenizer, prompt, add_special_tokens=False))
        called = [self.tools[0]["function"]["name"]]
        if NEXT not in _text_after_turn(format, called, result_messages(called, [NEXT]), self._conversation({})):
            raise _refusal("leaves out a tool's result")

    def require_a_stop_after_calls(self) -> None:
        if not self.turns.closing(has_calls=True):
            raise UserError(
                "The chat template has no token that ends a turn with a call, so the model would write the result "
                "too. Its marks may not be special tokens of this tokenizer, as when it is another family's template. "
                "Give one that suits the tokenizer with --chat_template FILE."
            )

    def _conversation(self, template_kwargs: Mapping[str, Any]) -> Conversation:
        return Conversation([], tools=self.tools, template_kwargs=dict(template_kwargs), place="An episode")

    @cached_property
    def _any_marker(self) -> re.Pattern[str]:
        """Matches the special tokens, and the added tokens that look like tags."""
        special = {str(token) for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        tags = [marker for marker in self.template.markers if marker in special or marker.startswith(("<", "["))]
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
        self, called: Sequence[str], results: Sequence[str], template_kwargs: Mapping[str, Any], is_closed: bool
    ) -> list[int]:
        """The tokens from the end of a turn to the start of the next. `is_closed` if a stop token ended that turn."""
        known = {tool["function"]["name"] for tool in self.tools}
        names = [name if name in known else "unknown" for name in called]
        following = result_messages(names, results)
        return tokens_after_turn(
            self.format, names, following, self._conversation(template_kwargs), is_closed=is_closed
        )
