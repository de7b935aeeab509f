"""Where the assistant's turns begin and end in what a chat template renders. SFT's masks and RL's stops both use it.

Nothing here knows a family. It renders small chats with marks in them, and looks at what stands around the marks.
"""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from dschat.utils.data.chat_template import ChatTemplate, is_shown, require_shown, tool_names
from dschat.utils.data.conversation import Conversation, Message, Messages, message
from dschat.utils.errors import UserError

# The marks are plain letters, which no template trims or escapes.
MARK = "DSCHATMARK"
NEXT = "DSCHATNEXT"  # at the start of a message that follows the assistant's
THOUGHT = "DSCHATTHOUGHT"
THINKING_KEYS = ("reasoning_content", "thinking", "reasoning")  # under which a template may look for a turn's thinking
USUAL_THINKING = ("<think>", "</think>")
PROBED_TOOL = "dschat_probe"
QUESTION = message("user", "?")
TAG = r"(?:<[^<>]+>|\[[^\[\]]+\])"
HALF_A_TAG = re.compile(r"[<\[][^<>\[\]]*\Z")
OPEN_TAG = re.compile(r"<[^<>]+>(?=\s*$)")  # a tag at the very end of a prompt


@dataclass(frozen=True)
class Answered:
    """A text through its last answer."""

    text: str  # without the token that closes the answer
    context: str  # the start of `text`, before the answer
    closing: int | None = None  # the token that the template closes the answer with; None stands for the EOS


@dataclass(frozen=True)
class TurnEnd:
    """What a template writes after a turn of the assistant, up to the next message's text."""

    closing: str  # the token with which the assistant ends its turn, or "" if there is none
    text: str  # all of it, with that token


def calling(calls: Sequence[tuple[str, Mapping[str, Any]]]) -> Message:
    """A turn that makes these calls, each a name with arguments."""
    parts = []
    for number, (name, arguments) in enumerate(calls):
        parts.append({"type": "function", "id": _call_id(number), "function": {"name": name, "arguments": arguments}})
    return message("assistant", "") | {"tool_calls": parts}


def result_messages(names: Sequence[str], results: Sequence[str]) -> Messages:
    """The messages that answer the turn which `calling` has made."""
    messages = []
    for number, (name, result) in enumerate(zip(names, results, strict=True)):
        messages.append(message("tool", result) | {"name": name, "tool_call_id": _call_id(number)})
    return messages


def _call_id(number: int) -> str:
    return f"call{number:05}"  # Mistral's templates insist on nine characters


def with_thought(turn: Message, thought: str = THOUGHT) -> Message:
    return turn | dict.fromkeys(THINKING_KEYS, thought)


def shared_start(text: str, cue: str) -> int:
    """How much of the cue the text starts with, in whole tags. Templates drop a cue's <think> from finished turns."""
    shared = os.path.commonprefix([text, cue])
    return len(shared) if shared == cue else len(HALF_A_TAG.sub("", shared))


class Turns:
    """The habits of a chat template around the assistant's turns."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        self._ends: dict[tuple[bool, str | None], TurnEnd] = {}

    def _finished(self, turn: Message) -> str:
        """Renders a question and this turn. It gives "" if the template refuses them."""
        with suppress(UserError):
            return self.template.probe([QUESTION, turn], as_prompt=False)
        return ""

    def _leading_marker(self, text: str) -> str:
        return max(
            (marker for marker in self.template.markers if text.lstrip().startswith(marker)), key=len, default=""
        )

    def _trailing_marker(self, text: str) -> str:
        return max((marker for marker in self.template.markers if text.rstrip().endswith(marker)), key=len, default="")

    @cached_property
    def writes_calls(self) -> bool:
        """Some templates show tools and their results, but expect a call to stand in the message's content."""
        return MARK in self._finished(calling([(PROBED_TOOL, {"text": MARK})]))

    @cached_property
    def writes_several_calls(self) -> bool:
        return MARK in self._finished(calling([(PROBED_TOOL, {}), (PROBED_TOOL, {"text": MARK})]))

    def stand_in(self, called: Sequence[str] = ()) -> Message:
        """A turn that calls these tools, if any, and whose last words are `MARK`."""
        if not called:
            return message("assistant", MARK)
        *earlier, last = called if self.writes_several_calls else called[:1]
        turn = calling([*((name, {}) for name in earlier), (last, {"text": MARK})])
        return turn if self.writes_calls else turn | {"content": MARK}

    @cached_property
    def thinking_tags(self) -> tuple[str, str] | None:
        """What stands before a turn's thinking, and between that and the reply. None if the template shows none."""
        before, found, after = self._finished(with_thought(self.stand_in())).partition(THOUGHT)
        opening = re.search(rf"{TAG}[^<>\[\]]*\Z", before)
        if not (found and opening and MARK in after):
            return None
        return opening[0].strip(), after.partition(MARK)[0].strip()

    def _is_inside_turns(self, marker: str) -> bool:
        """Whether the marker also ends a turn's thinking, so that sampling must not stop at it."""
        return bool(marker and self.thinking_tags and marker in self.thinking_tags[1])

    def own_tail(self, turn: Message, finished: str) -> str:
        """What follows the mark in a finished stand-in, and is still the assistant's, such as the end of a call."""
        tail = finished.partition(MARK)[2]
        if not (turn.get("tool_calls") and self.writes_calls):
            marker = self._leading_marker(tail)
            is_followed = self._is_inside_turns(marker) and self._leading_marker(tail.partition(marker)[2])
            return tail[: tail.index(marker) + len(marker)] if is_followed else ""
        closing = self._closing_in_last_call
        if closing and closing in tail:
            return tail[: tail.rindex(closing)]
        through_last_tag = re.match(r"(?s).*<[^<>]+>", tail)
        return through_last_tag[0] if through_last_tag else tail.rstrip()

    @cached_property
    def _closing_in_last_call(self) -> str:
        """The token that ends a chat's last turn, if that is a call. A tag that ends each call is no such token."""
        one_call = self._finished(self.stand_in([PROBED_TOOL]))
        closing_of_replies = self._end(has_calls=False, next_role=None).closing
        if closing_of_replies and closing_of_replies in one_call.partition(MARK)[2]:
            return closing_of_replies
        marker = self._trailing_marker(one_call)
        two_calls = self._finished(self.stand_in([PROBED_TOOL] * 2))
        return marker if two_calls.count(marker) == one_call.count(marker) else ""

    def _end(self, has_calls: bool, next_role: str | None) -> TurnEnd:
        """How a turn ends before a message of that role, or with None at the end of a chat."""
        if (has_calls, next_role) not in self._ends:
            turn = self.stand_in([PROBED_TOOL] if has_calls else [])
            finished = self._finished(turn)
            rendered = finished
            if next_role:
                following = (
                    result_messages([PROBED_TOOL], [NEXT]) if next_role == "tool" else [message(next_role, NEXT)]
                )
                with suppress(UserError):
                    rendered = self.template.probe([QUESTION, turn, *following], as_prompt=False)
            after_turn = rendered.partition(MARK)[2].removeprefix(self.own_tail(turn, finished))
            text = after_turn.partition(NEXT)[0].partition(PROBED_TOOL)[0]
            self._ends[has_calls, next_role] = TurnEnd(self._leading_marker(text), text)
        return self._ends[has_calls, next_role]

    def _closings(self, has_calls: bool) -> list[str]:
        """The tokens that end a turn: as a chat's last, and before the next message. GLM has only the second kind."""
        ends = [self._end(has_calls, None), self._end(has_calls, "tool" if has_calls else "user")]
        return [end.closing for end in ends if end.closing and not self._is_inside_turns(end.closing)]

    def closing(self, has_calls: bool = False) -> str | None:
        """The token with which a model ends a reply, or a turn that has calls. It need not be the EOS."""
        return next(iter(self._closings(has_calls)), None)

    @cached_property
    def stop_tokens(self) -> list[str]:
        """Every token that ends a turn."""
        return list(dict.fromkeys([*self._closings(has_calls=False), *self._closings(has_calls=True)]))

    @property
    def after_last_reply(self) -> str:
        """What the template writes after a chat's last reply, from its closing token on."""
        end = self._end(has_calls=False, next_role=None)
        return end.text.lstrip() if end.closing else ""

    @cached_property
    def _reply_cue(self) -> str:
        """The first line of what the template writes to open a reply."""
        after_question = self.template.probe([message("user", MARK)], as_prompt=True).rpartition(MARK)[2]
        after_turn = after_question.partition(self.closing() or "\0")[2]
        return after_turn.strip().partition("\n")[0]

    def has_laid_out(self, text: str) -> bool:
        """Whether someone has put this text through the template by hand."""
        closing = self.closing()
        return bool(closing and closing in text and self._reply_cue and self._reply_cue in text)

    def without_closing(self, text: str, has_calls: bool) -> str:
        """A text that ends with a turn, less the token that closes it and what follows that."""
        end = self._end(has_calls, None)
        is_cut = end.closing or has_calls
        return text.removesuffix(end.text.lstrip()) if is_cut else text

    def _without_written_closing(self, reply: str) -> str:
        """Removes a closing token from a reply, since some files end each answer with the token that templates add."""
        for closing in (self.closing(), self.template.tokenizer.eos_token):
            if closing and reply.rstrip().endswith(closing):
                return reply.rstrip().removesuffix(closing)
        return reply

    @property
    def _usual_tags(self) -> tuple[str, str]:
        return self.thinking_tags or USUAL_THINKING

    def after_cue(self, cue: str, finished: str) -> str:
        """What a model would write after the cue, given its finished turn. It must end any thinking that is open."""
        opening, closing = self._usual_tags
        written = finished[shared_start(finished, cue) :]
        return closing + written if cue.rstrip().endswith(opening) and closing not in written else written

    def answered(self, messages: Messages, conversation: Conversation, context: str | None = None) -> Answered:
        """Renders a chat through its last message, the answer. `context` is its prompt, if that is rendered already."""
        template = self.template
        context = context or template.prompt(messages[:-1], conversation)
        reply: Message = messages[-1] | {"content": self._without_written_closing(messages[-1]["content"])}
        chat = [*messages[:-1], reply]
        has_calls = bool(reply.get("tool_calls"))
        text = self.without_closing(template.render(chat, conversation, as_prompt=False), has_calls)

        if not text.startswith(context) and len(chat) > 1 and chat[-2]["role"] != "assistant":
            # The template has rewritten earlier turns or the cue, now that there is an answer.
            outline = _Outline(template, chat, conversation, as_prompt=False)
            stretch = outline.stretch(len(chat) - 1)
            cue = outline.cue(len(chat) - 1)
            has_more_than_text = has_calls or self._usual_tags[1] in stretch
            if stretch.startswith(cue) or (has_more_than_text and not _thinking_of(reply)):
                text = context + self.without_closing(self.after_cue(cue, stretch), has_calls)

        content = template.with_markers_as_text(reply["content"].strip())
        follows_context = text.startswith(context) and is_shown(text[len(context) :], content)
        if not follows_context and not has_calls:
            # The template writes a finished reply unlike one that is being sampled; some drop its thinking, say.
            require_shown(text, [reply], conversation.place)
            if open_tag := OPEN_TAG.search(context):  # the prompt has opened the thinking already
                content = content.removeprefix(open_tag[0])
            text = context + content.lstrip()

        after_context = text[len(os.path.commonprefix([context, text])) :]
        reasoning = message("assistant", reply.get("reasoning_content", ""))
        require_shown(after_context, [reasoning], conversation.place, tools=tool_names(reply.get("tool_calls")))
        return Answered(text, context, template.markers.get(self.closing(has_calls) or ""))

    def reply_spans(self, messages: Messages, conversation: Conversation, prompt: str) -> list[tuple[int, int]]:
        """Where each turn that is to be learned stands in the rendered `prompt`, from its cue through its closing."""
        outline = _Outline(self.template, messages, conversation, as_prompt=True)
        roles = [*(turn["role"] for turn in messages), "assistant"]
        spans = []
        searched = 0
        for role, group in groupby(range(len(messages)), roles.__getitem__):
            if role != "assistant":
                continue
            indices = list(group)
            stretch = outline.stretch(indices[0])
            offset = prompt.find(stretch, searched)
            searched = offset + len(stretch)
            position = 0
            for index in indices:
                turn = messages[index]
                start = position + shared_start(stretch[position:], outline.cue(index))
                start += self._emptied_thinking(turn, stretch[start:])
                turn_end = self._end(bool(turn.get("tool_calls")), roles[index + 1])
                find = stretch.rfind if index == indices[-1] else stretch.find
                position = find(turn_end.closing or turn_end.text, start)
                end = position + len(turn_end.closing)
                if offset < 0 or position < 0 or not _holds_turn(stretch[start:end], turn):
                    raise UserError(
                        f"{conversation.place}: the assistant's earlier turns cannot be told from the rest under this "
                        "chat template. Train the last turn alone, with --loss_on answer or with pairs that differ "
                        "only there."
                    )
                if turn.get("weight", 1):
                    spans.append((offset + start, offset + end))
        return spans

    def _emptied_thinking(self, turn: Message, text: str) -> int:
        """The length of the bare tags that a template leaves of a turn's thinking, which would teach not to think."""
        if not _thinking_of(turn):
            return 0
        opening, closing = map(re.escape, self._usual_tags)
        bare_tags = re.match(rf"\s*(?:{opening}\s*)?{closing}\s*", text)
        return bare_tags.end() if bare_tags else 0


def _thinking_of(turn: Message) -> str:
    in_content = turn["content"].rpartition("</think>")[0].replace("<think>", "")
    return next((turn[key] for key in THINKING_KEYS if turn.get(key)), in_content.strip())


def _holds_turn(text: str, turn: Message) -> bool:
    """A call's own words are not looked for, since a template may put those after the results."""
    called = tool_names(turn.get("tool_calls"))
    wanted = called or [turn["content"].rpartition("</think>")[2]]
    return all(is_shown(text, part) for part in wanted)


class _Outline:
    """A chat that is rendered with marks around every message but the assistant's."""

    def __init__(self, template: ChatTemplate, messages: Messages, conversation: Conversation, as_prompt: bool) -> None:
        self.template = template
        self.conversation = conversation
        self.messages = []
        for index, turn in enumerate(messages):
            if turn["role"] != "assistant":
                turn = turn | {"content": f"{NEXT}{turn['content']}{self._mark(index)}"}
            self.messages.append(turn)
        self.text = template.render(self.messages, conversation, as_prompt)
        self._cues: dict[str, str] = {}  # by the role of the message before

    @staticmethod
    def _mark(index: int) -> str:
        return f"DSCHAT{index}END"

    def stretch(self, index: int) -> str:
        """All from the text before the assistant's message `index`, to the next text that is not the assistant's."""
        rest = self.text.partition(self._mark(index - 1))[2] if index else self.text
        return rest.partition(NEXT)[0]

    def cue(self, index: int) -> str:
        """What the template writes between the text of the message before and the assistant's message `index`."""
        earlier = self.messages[:index]
        role = earlier[-1]["role"] if earlier else ""
        if role not in self._cues:
            if role == "assistant":
                earlier = [*earlier[:-1], message("assistant", self._mark(index - 1))]
            if role in ("user", "tool"):
                text = self.template.render(earlier, self.conversation, as_prompt=True)
            else:  # no model is asked to reply there, so the turn starts with its content
                chat = [*earlier, message("assistant", MARK), QUESTION]
                text = self.template.render(chat, self.conversation, as_prompt=True).partition(MARK)[0]
            self._cues[role] = text.rpartition(self._mark(index - 1))[2]
        return self._cues[role]
