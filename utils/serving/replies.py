"""From a turn's tokens to the reply's text, thinking and calls. A stream and a whole reply take the same way."""

import re
from contextlib import suppress
from typing import Any

import xxhash
from transformers.utils.chat_parsing import ResponseParser

from dschat.utils.data.conversation import Message, message
from dschat.utils.data.responses import PARSE_ERRORS
from dschat.utils.data.turns import THINKING_KEYS, USUAL_THINKING
from dschat.utils.model.files.tokenizer import decode, decode_answer
from dschat.utils.rollout.sampling import Answer, Request
from dschat.utils.serving.chat_model import ChatModel

CONTENT = "content"
THINKING = "reasoning_content"
CALLS = "tool_calls"
BETWEEN_PIECES = re.compile(r"(?=[<}\n])|(?=\[[/A-Z])")
Delta = dict[str, str]  # more of the content or of the thinking


def _before_stops(text: str, stops: list[str], may_grow: bool) -> str:
    """The text up to its first stop string. One that `may_grow` also loses an end that could become one."""
    text = text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]
    if not may_grow:
        return text
    text = text.rstrip("\ufffd")  # The next token may complete that character.
    begun = [length for stop in stops for length in range(1, len(stop)) if text.endswith(stop[:length])]
    return text[: len(text) - max(begun, default=0)]


class ReplyReader:
    """Reads one turn as it grows. Space around thinking and calls is dropped, and any other is kept."""

    def __init__(
        self, model: ChatModel, request: Request, tools: list[dict[str, Any]] | None, stops: list[str]
    ) -> None:
        self._model = model
        self._request = request
        self._tools = tools
        self._stops = stops
        self._text = ""  # that has been read
        self._said = {CONTENT: "", THINKING: ""}  # that has been given out
        self._spaces = {CONTENT: "", THINKING: ""}  # that wait for more text
        self._has_thought = False
        self._has_begun_a_call = False
        self._after_call = ""  # content that waits until the calls are known to be well formed
        self._parser: ResponseParser | None = None
        if model.reader:
            form = model.reader.form
            if not tools:  # What looks like a call is then text, which the client may want to read itself.
                form = form | {"fields": {name: field for name, field in form["fields"].items() if name != CALLS}}
            self._parser = ResponseParser(
                form, prefix=decode(model.tokenizer, request.prompt, with_special_tokens=True)
            )

    def read(self, tokens: list[int], may_grow: bool = True) -> list[Delta]:
        """What is new, given all the turn's tokens so far."""
        said = [token for token in tokens if token not in self._request.sampling.stop_ids]
        text = decode_answer(self._model.tokenizer, self._request.prompt, said, with_special_tokens=bool(self._parser))
        new = _before_stops(text, self._stops, may_grow)[len(self._text) :]
        self._text += new
        if not self._parser:
            return self._more(CONTENT, new)
        deltas = []
        for event in self._events(new, is_last=not may_grow):
            deltas += self._take(event)
        return deltas

    def _events(self, text: str, is_last: bool) -> list[dict[str, Any]]:
        """A malformed call makes the parser raise, and lose the events of that piece. So each tag starts a piece."""
        assert self._parser
        events = []
        with suppress(*PARSE_ERRORS):
            for piece in filter(None, BETWEEN_PIECES.split(text)):
                events += self._parser.feed(piece)
            if is_last:
                events += self._parser.finalize()[1]
        return events

    def _take(self, event: dict[str, Any]) -> list[Delta]:
        assert self._model.reader
        field = event["field"]
        self._has_begun_a_call |= field == CALLS
        self._has_thought |= field in THINKING_KEYS
        if event["type"] != "region_chunk":
            return []
        text = self._model.reader.without_special_tokens(event["text"])
        if field in THINKING_KEYS:
            return self._more(THINKING, text)
        if field == CONTENT and self._has_begun_a_call:
            self._after_call += text
        elif field == CONTENT:
            return self._more(CONTENT, text)
        return []

    def _more(self, field: str, text: str) -> list[Delta]:
        text = self._spaces[field] + text
        if not self._said[field] and (field == THINKING or self._has_thought):
            text = text.lstrip()
        new = text.rstrip()
        self._spaces[field] = text[len(new) :]
        self._said[field] += new
        return [{field: new}] if new else []

    def _unread_content(self) -> str:
        """All after the thinking that has not been given out, with its tags."""
        _, closing = self._model.format.turns.thinking_tags or USUAL_THINKING
        text = self._text.partition(closing)[2] if self._has_thought else self._text
        self._spaces[CONTENT] = ""
        return text.partition(self._said[CONTENT])[2] if self._said[CONTENT] else text

    def _calls(self, answer: Answer) -> list[dict[str, Any]]:
        """Those that are well formed. Their ids follow from the draws, and have the nine letters that Mistral wants."""
        if not (self._model.reader and self._tools and self._has_begun_a_call):
            return []
        request = self._request
        turn, _ = self._model.reader.read(request.prompt, answer.tokens, self._tools)
        draws = f"{request.sampling.seed} {request.index} {request.sample}"
        return [
            {"id": "c" + xxhash.xxh32_hexdigest(f"{draws} {number}".encode()), **call}
            for number, call in enumerate(turn.get(CALLS, ()))
        ]

    def finish(self, answer: Answer) -> tuple[list[Delta], Message]:
        """What is still new, and the whole reply. A call that cannot be read stays in its content, as text."""
        deltas = self.read(answer.tokens, may_grow=False)
        calls = self._calls(answer)
        if self._has_begun_a_call:
            deltas += self._more(CONTENT, self._after_call if calls else self._unread_content())
        if self._spaces[CONTENT] and not calls:
            deltas.append({CONTENT: self._spaces[CONTENT]})
            self._said[CONTENT] += self._spaces[CONTENT]
        parts = {THINKING: self._said[THINKING], CALLS: calls}
        return deltas, message("assistant", self._said[CONTENT]) | {name: part for name, part in parts.items() if part}
