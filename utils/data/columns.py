"""Which columns hold the prompt and the answers, and the text that they make."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2

from dschat.utils.config import DataFlags
from dschat.utils.data.files import Row
from dschat.utils.errors import UserError, brief
from dschat.utils.model.files.tokenizer import Tokenizer

# For each part, groups of names in order of preference. Two names of one group in one file are ambiguous.
USUAL_NAMES: dict[str, list[tuple[str, ...]]] = {
    "prompt": [("prompt",), ("question", "instruction", "messages", "conversations"), ("input",)],
    "chosen": [("chosen",), ("answer", "response", "output", "completion")],
    "rejected": [("rejected",)],
}
CHAT_ROLES = {"human": "user", "gpt": "assistant"}
PLACEHOLDER = re.compile(r"\{\{|\}\}|\\n|\{(\w[\w .-]*)\}")
Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Example:
    """One row as text. `chosen` and `rejected` are the prompt and then that answer, or None if the row has none."""

    prompt: str | None
    chosen: str | None = None
    rejected: str | None = None
    is_chat: bool = False  # a chat template has put in the special tokens already
    columns: dict[str, Any] = field(default_factory=dict)  # for a reward function


def template_columns(template: str | None) -> list[str]:
    return [name for name in PLACEHOLDER.findall(template or "") if name]


def fill_template(template: str, values: dict[str, str]) -> str:
    """In one pass, so that braces and backslashes in the values stay as they are."""
    escapes = {"{{": "{", "}}": "}", "\\n": "\n"}
    return PLACEHOLDER.sub(lambda match: values[match[1]] if match[1] else escapes[match[0]], template)


def known_names(flags: DataFlags, template: str | None) -> set[str]:
    usual = [name for groups in USUAL_NAMES.values() for group in groups for name in group]
    given = [flags.prompt_column, flags.chosen_column, flags.rejected_column, *template_columns(template)]
    return {name.strip().lower() for name in [*usual, *given] if name}


def render_chat(tokenizer: Tokenizer, messages: Messages, place: str, as_prompt: bool) -> str:
    if not tokenizer.chat_template:
        raise UserError(
            f"{place} holds chat messages, but the tokenizer has no chat template. Use a chat model, or text columns."
        )
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=as_prompt)
    except jinja2.TemplateError as error:
        raise UserError(f"{place}: the tokenizer's chat template refuses these messages: {brief(error)}") from None
    # Each step closes an answer in its own way.
    ends_with_eos = not as_prompt and tokenizer.eos_token and text.rstrip().endswith(tokenizer.eos_token)
    return text.rstrip().removesuffix(tokenizer.eos_token) if ends_with_eos else text


class Columns:
    """Maps the rows of one table, by the names in its first row. `answers` is how many the step needs: 0, 1 or 2."""

    def __init__(
        self, place: str, first: Row, flags: DataFlags, template: str | None, tokenizer: Tokenizer, answers: int
    ) -> None:
        self.place, self.names, self.flags = place, list(first), flags
        self.template, self.tokenizer = template, tokenizer
        placeholders = template_columns(template)
        needs_prompt = not template or any(name.lower() == "prompt" for name in placeholders)
        self.prompt = self._find("prompt") if needs_prompt else None
        self.input = self._named("input") if (self.prompt or "").strip().lower() == "instruction" else None
        if flags.prompt_column or "input" in map(str.lower, placeholders):
            self.input = None
        self.placeholders = {name: self._placeholder(name) for name in placeholders}

        is_chat = isinstance(first.get(self.prompt or ""), list)
        self.answers = [self._find(part) for part in ("chosen", "rejected")[:answers]]
        if needs_prompt and not self.prompt:
            chosen = self._named(flags.chosen_column or "chosen")
            if not (chosen and isinstance(first[chosen], list)):
                raise self._missing("prompt", "prompt")
            self.prompt = chosen  # whole conversations, whose last turn is the answer
        if answers == 2 and not self.answers[1]:
            raise self._missing("rejected", "rejected answer, so the data has no pairs")
        if answers and not self.answers[0] and not is_chat:
            raise self._missing("chosen", "answer")

    def _named(self, name: str) -> str | None:
        matches = [column for column in self.names if column.strip().lower() == name.strip().lower()]
        if len(matches) > 1 and name not in matches:
            raise UserError(f"{self.place} has the columns {matches}, which differ only in case. Rename one.")
        return name if name in matches else next(iter(matches), None)

    def _find(self, part: str) -> str | None:
        if given := getattr(self.flags, f"{part}_column"):
            if column := self._named(given):
                return column
            raise UserError(
                f"--{part}_column {given}: {self.place} has no such column. It has: {', '.join(self.names)}."
            )
        for group in USUAL_NAMES[part]:
            found = [column for name in group if (column := self._named(name))]
            if len(found) > 1:
                raise UserError(
                    f"{self.place} has both {found[0]!r} and {found[1]!r}. Choose one with --{part}_column."
                )
            if found:
                return found[0]
        return None

    def _placeholder(self, name: str) -> str | None:
        """None stands for the prompt, whichever column holds it."""
        if name.lower() == "prompt":
            return None
        if column := self._named(name):
            return column
        origin = "--prompt_template" if self.flags.prompt_template else "The model's saved --prompt_template"
        raise UserError(
            f"{origin} uses {{{name}}}, but {self.place} has no such column. It has: {', '.join(self.names)}. "
            "Write {{ and }} for plain braces; --prompt_template '' uses no template."
        )

    def _missing(self, part: str, what: str) -> UserError:
        usual = ", ".join(name for group in USUAL_NAMES[part] for name in group)
        return UserError(
            f"{self.place} has no field for the {what}. Looked for: {usual}. Found: {', '.join(self.names)}. "
            f"Name it with --{part}_column."
        )

    def describe(self) -> str:
        prompt = f"template {self.template!r}" if self.template else " + ".join(filter(None, (self.prompt, self.input)))
        answers = [column or "the last message" for column in self.answers]
        return ", ".join(f"{part} <- {column}" for part, column in zip(USUAL_NAMES, [prompt, *answers], strict=False))

    def example(self, place: str, row: Row) -> Example:
        answers = [_cell(place, row, column) if column else None for column in self.answers]
        prompt = _cell(place, row, self.prompt) if self.prompt else ""
        columns = {name: value for name, value in row.items() if name != self.prompt}
        if isinstance(prompt, list) or any(isinstance(answer, list) for answer in answers):
            return self._chat(place, prompt, answers, columns)
        if self.input and self.input in row and (extra := _text(place, row, self.input)).strip():
            prompt = f"{prompt}\n{extra}"
        values = {name: _text(place, row, column) if column else prompt for name, column in self.placeholders.items()}
        if not "".join(values.values() if self.template else prompt).strip():
            return Example(None)
        text = fill_template(self.template, values) if self.template else prompt
        chosen, rejected = (self._join(text, answer) for answer in [*answers, None, None][:2])
        return Example(text, chosen, rejected, columns=columns)

    def _join(self, prompt: str, answer: Any) -> str | None:
        if not answer or not answer.strip():
            return None
        touches = not self.template and not prompt[-1].isspace() and not answer[0].isspace()
        return prompt + "\n" * touches + answer

    def _chat(self, place: str, prompt: str | Messages, answers: Sequence[Any], columns: Row) -> Example:
        history = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
        own_reply = history[-1:] if history and history[-1]["role"] == "assistant" else []
        history = history[: len(history) - len(own_reply)]
        if not any(message["content"].strip() for message in history):
            return Example(None)
        texts: list[str | None] = [None, None]
        for index, (column, answer) in enumerate(zip(self.answers, answers, strict=True)):
            reply = own_reply if column is None else answer
            reply = [{"role": "assistant", "content": reply}] if isinstance(reply, str) else reply
            if reply and reply[-1]["content"].strip():
                is_whole = reply[0]["role"] != "assistant"
                history = reply[:-1] if is_whole and index == 0 and len(reply) > 1 else history
                texts[index] = render_chat(
                    self.tokenizer, reply if is_whole else history + reply, place, as_prompt=False
                )
        return Example(render_chat(self.tokenizer, history, place, as_prompt=True), texts[0], texts[1], True, columns)


def _cell(place: str, row: Row, column: str) -> str | Messages:
    if column not in row:
        column = next((name for name in row if name.strip().lower() == column.strip().lower()), column)
    if column not in row:
        raise UserError(f"{place} lacks the field {column!r}.")
    value = row[column]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, list) and all(isinstance(turn, dict) for turn in value):
        return [_message(place, column, turn) for turn in value]
    raise UserError(f"{place}: the field {column!r} must be text or chat messages, not {value!r:.60}.")


def _text(place: str, row: Row, column: str) -> str:
    if isinstance(value := _cell(place, row, column), list):
        raise UserError(f"{place}: the field {column!r} holds chat messages, where text is needed.")
    return value


def _message(place: str, column: str, turn: dict[str, Any]) -> dict[str, Any]:
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if not isinstance(role, str) or not isinstance(content, str):
        raise UserError(
            f"{place}: each message in the field {column!r} needs a role and text content, not {turn!r:.80}."
        )
    return turn | {"role": CHAT_ROLES.get(role, role), "content": content}
