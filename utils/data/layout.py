"""Which columns of a table hold what, and the `Conversation` that each row makes."""

import json
import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dschat.utils import log
from dschat.utils.config import DataFlags
from dschat.utils.data.conversation import (
    REPLY_CUE,
    Conversation,
    Messages,
    is_dialogue,
    message,
    read_messages,
    read_tools,
    structured,
)
from dschat.utils.data.text_lines import Row
from dschat.utils.errors import UserError

CHAT_NAMES = ("messages", "conversations", "conversation")
# For each part, groups of names in order of preference. Two names of one group in one file are ambiguous.
USUAL_NAMES: dict[str, list[tuple[str, ...]]] = {
    "prompt": [("prompt",), ("question", "instruction"), CHAT_NAMES, ("input",), ("problem", "query"), ("text",)],
    "chosen": [
        ("chosen",),
        ("answer", "response", "output", "completion"),
        ("preferred_output", "chosen_response"),
        ("solution",),
    ],
    "rejected": [("rejected",), ("non_preferred_output", "rejected_response")],
}
EXTRA_NAMES = {
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "template arguments": ("chat_template_kwargs",),
}
PLACEHOLDER = re.compile(r"\{\{|\}\}|\\n|\{(\w[\w .-]*)\}")


def template_columns(template: str | None) -> list[str]:
    return [name for name in PLACEHOLDER.findall(template or "") if name]


def known_names(flags: DataFlags, template: str | None) -> set[str]:
    usual = [name for groups in USUAL_NAMES.values() for group in groups for name in group]
    given = [flags.prompt_column, flags.chosen_column, flags.rejected_column, *template_columns(template)]
    return {name.strip().lower() for name in [*usual, *given] if name}


def field_of(row: Row, column: str | None) -> Any:
    """In any letter case. None if the row lacks it, or it is empty."""
    if column is None:
        return None
    key = column.strip().lower()
    value = row[column] if column in row else next((v for name, v in row.items() if name.strip().lower() == key), None)
    return None if value in ("", []) or (isinstance(value, float) and math.isnan(value)) else value


def text_of(place: str, row: Row, column: str | None) -> str:
    value = field_of(row, column)
    if not isinstance(value, str | int | float | None):
        raise UserError(f"{place}: the field {column!r} must be text, not {value!r:.60}.")
    return "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)


def _holds_messages(column: str, value: Any) -> bool:
    if isinstance(value, str):
        return column.strip().lower() in CHAT_NAMES and value.lstrip().startswith("[")
    first = value[0] if isinstance(value, list) else value
    return isinstance(first, dict) and bool({"role", "from"} & first.keys())


def _kind(column: str, value: Any) -> str:
    if _holds_messages(column, value):
        return "messages"
    return "other" if not isinstance(value, str) else "dialogue" if is_dialogue(value) else "text"


def _flattened(row: Row) -> Row:
    """OpenAI's preference files keep the messages and the tools below `input`."""
    inner = row.get("input")
    if isinstance(inner, dict) and "messages" in inner:
        return {name: value for name, value in row.items() if name != "input"} | inner
    return row


class Layout:
    """Decided from all the rows of a table, and alike for every step. `answers` is how many the step needs."""

    def __init__(self, name: str, rows: Iterable[Row], flags: DataFlags, template: str | None, answers: int) -> None:
        self.name, self.flags, self.template, self.needed = name, flags, template, answers
        self.placeholders = [name for name in template_columns(template) if name.lower() != "prompt"]
        self.kinds: dict[str, set[str]] = {}  # by column: of its values that are not empty
        self._clashes: set[str] = set()
        for row in map(_flattened, rows):
            self._note(row)
        self.needs_prompt = not template or len(self.placeholders) < len(template_columns(template))
        self.prompt = self._find("prompt", self.needs_prompt)
        self.chosen, self.rejected = self._find("chosen", answers > 0), self._find("rejected", answers > 1)
        self.chat = None if flags.prompt_column else self._first(CHAT_NAMES)
        if self._holds(self.prompt, "messages") and not flags.chosen_column and self.chosen == self._named("solution"):
            self.chosen = None  # beside a chat, that column is there for a reward function
        if self.prompt == self.chosen:
            self.prompt = None
        is_task = (self.prompt or "").strip().lower() in ("instruction", "question") and not flags.prompt_column
        extra = ("input", "context") if (self.prompt or "").strip().lower() == "instruction" else ("context",)
        self.context = [column for name in extra if is_task and (column := self._named(name))]
        self.extras = {part: self._first(names) for part, names in EXTRA_NAMES.items()}
        self.label = self._first(("label", "kto_tag")) if not self.rejected else None
        self.is_document = (self.prompt or "").strip().lower() == "text" and not self.chosen
        self._refuse_what_is_missing()

    def _note(self, row: Row) -> None:
        if len({name.strip().lower() for name in row}) < len(row):
            self._clashes.update(row)
        for name in row:
            kinds, value = self.kinds.setdefault(name, set()), field_of(row, name)
            if value not in (None, {}, "[]", "{}"):
                kinds.add(_kind(name, value))

    def _spellings(self, name: str) -> list[str]:
        return [column for column in self.kinds if column.strip().lower() == name.strip().lower()]

    def _named(self, name: str) -> str | None:
        matches = self._spellings(name)
        if len(matches) > 1 and name not in matches and self._clashes.issuperset(matches):
            raise UserError(f"{self.name} has the columns {matches}, which differ only in case. Rename one.")
        return name if name in matches else next(iter(matches), None)

    def _holds(self, column: str | None, *kinds: str) -> bool:
        found = {kind for spelling in self._spellings(column) for kind in self.kinds[spelling]} if column else set()
        return bool(found & set(kinds) if kinds else found)

    def _first(self, names: Iterable[str]) -> str | None:
        return next((column for name in names if self._holds(column := self._named(name))), None)

    def _find(self, part: str, is_needed: bool) -> str | None:
        """A part that this step does not need still shapes the prompt, but is never the cause of an error."""
        with suppress(*([] if is_needed else [UserError])):
            if given := getattr(self.flags, f"{part}_column"):
                if column := self._named(given):
                    return column
                raise UserError(
                    f"--{part}_column {given}: {self.name} has no such column. It has: {', '.join(self.kinds)}."
                )
            for group in USUAL_NAMES[part]:
                found = [column for name in group if (column := self._named(name))]
                found = [column for column in found if self._holds(column)] or found[:1]
                if len(found) > 1:
                    raise UserError(
                        f"{self.name} has both {found[0]!r} and {found[1]!r}. Choose one with --{part}_column."
                    )
                if found:
                    return found[0]
        return None

    def _refuse_what_is_missing(self) -> None:
        for name in self.placeholders:
            if not self._named(name):
                origin = "--prompt_template" if self.flags.prompt_template else "The model's saved --prompt_template"
                raise UserError(
                    f"{origin} uses {{{name}}}, but {self.name} has no such column. It has: {', '.join(self.kinds)}. "
                    "Write {{ and }} for plain braces; --prompt_template '' uses no template."
                )
        # Answers that are whole texts hold their own prompt. With other text beside them, that might be the prompt.
        is_bare_pair = self.rejected and not any(self._holds(column, "text") for column in self.unused())
        if self.needs_prompt and not (self.prompt or self._holds(self.chosen, "messages", "dialogue") or is_bare_pair):
            raise self._missing("prompt", "prompt")
        if self.needed == 2 and not self.rejected:
            raise self._missing("rejected", "rejected answer, so the data has no pairs")
        has_own_answer = self.chat or self._holds(self.prompt, "messages") or (self.is_document and self.needed == 1)
        if self.needed and not self.chosen and not has_own_answer:
            raise self._missing("chosen", "answer")

    def _missing(self, part: str, what: str) -> UserError:
        usual = ", ".join(name for group in USUAL_NAMES[part] for name in group)
        return UserError(
            f"{self.name} has no field for the {what}. Looked for: {usual}. Found: {', '.join(self.kinds)}. "
            f"Name it with --{part}_column."
        )

    def unused(self) -> list[str]:
        has_text_answer = self.prompt != self.chat and self._holds(self.chosen, "text", "dialogue", "other")
        answers = [self.chosen, self.rejected]
        answers = [c for n, c in enumerate(answers) if n < self.needed or not self.prompt or self._holds(c, "messages")]
        used = [self.prompt if self.needs_prompt else None, None if has_text_answer else self.chat, *answers]
        used += [*self.context, *self.extras.values(), *self.placeholders]
        keys = {column.strip().lower() for column in used if column}
        return [column for column in self.kinds if column.strip().lower() not in keys]

    def describe(self) -> str:
        prompt = " + ".join(filter(None, [self.chat if self.chat and not self.chosen else self.prompt, *self.context]))
        if self._holds(self.chosen, "messages") or not prompt:
            prompt = " + ".join(filter(None, [prompt, f"what {self.chosen} has before its answer"]))
        parts = {"prompt": f"template {self.template!r}" if self.template else prompt}
        answers = {
            "chosen": self.chosen or ("the text itself" if self.is_document else "the last message"),
            "rejected": self.rejected,
        }
        parts |= {part: str(column) for part, column in list(answers.items())[: self.needed]}
        parts |= {part: column for part, column in self.extras.items() if column}
        unused = f". Not used in the text: {', '.join(self.unused())}" if self.unused() else ""
        return ", ".join(f"{part} <- {column}" for part, column in parts.items()) + unused

    def _cell(self, place: str, row: Row, column: str | None) -> str | Messages:
        value = field_of(row, column)
        if column and value is not None and _holds_messages(column, value):
            return read_messages(place, column, structured(place, column, value) if isinstance(value, str) else value)
        if not isinstance(value, str | int | float | None):
            raise UserError(f"{place}: the field {column!r} must be text or chat messages, not {value!r:.60}.")
        return text_of(place, row, column)

    def _extra(self, place: str, row: Row, part: str) -> Any:
        column = self.extras[part]
        return (value := field_of(row, column)) and column and structured(place, column, value)

    def _is_unwanted(self, row: Row) -> bool:
        label = str(field_of(row, self.label)).strip().lower()
        is_kto = (self.chosen or "").strip().lower() == "completion"
        return self.label != self.chosen and (label == "false" or (is_kto and label in ("0", "0.0")))

    def conversation(self, place: str, row: Row) -> Conversation:
        columns = {name: value for name, value in row.items() if name != self.prompt or not self.needs_prompt}
        row, answers = _flattened(row), list[Any](["", ""])
        for number, column in enumerate((self.chosen, self.rejected)):
            with suppress(*([] if number < self.needed else [UserError])):
                answers[number] = self._cell(place, row, column)
        prompt = (
            self._cell(place, row, self.prompt) if self.needs_prompt or not self._holds(self.prompt, "other") else ""
        )
        if not (prompt and answers[0]):
            prompt = self._cell(place, row, self.chat) or prompt
        tools, arguments = self._extra(place, row, "tools"), self._extra(place, row, "template arguments") or {}
        if not isinstance(arguments, dict):
            raise UserError(f"{place}: the field 'chat_template_kwargs' must be a mapping, not {arguments!r:.60}.")
        common = Conversation(
            prompt,
            system=text_of(place, row, self.extras["system"]),
            context={column: text for column in self.context if (text := text_of(place, row, column)).strip()},
            tools=read_tools(place, "tools", tools) if tools else None,
            template_kwargs=arguments,
            is_unwanted=self._is_unwanted(row),
            row=row,
            columns=columns,
            place=place,
        )
        only_chats_have = [self.extras[part] for part in ("history", "tools", "template arguments")]
        has_chat_answers = self._holds(self.chosen, "messages") and not self._holds(self.chosen, "text")
        if any(only_chats_have) or has_chat_answers or any(isinstance(cell, list) for cell in (prompt, *answers)):
            return self._chat(
                common, answers, read_messages(place, "history", self._extra(place, row, "history") or [])
            )
        return self._text(common, answers)

    def _text(self, common: Conversation, answers: list[str]) -> Conversation:
        prompt, given = str(common.prompt), [answer for answer in answers if answer]
        if not self.prompt and self.needs_prompt:
            shared = os.path.commonprefix(given)
            if is_dialogue(shared):
                cue = REPLY_CUE if REPLY_CUE in shared else "Assistant:"
                prompt = shared[: shared.rindex(cue) + len(cue)]
            elif len(given) == 2:
                prompt = shared[: max(map(shared.rfind, " \n"), default=0) + 1].rstrip()
        if prompt and (not self.prompt or is_dialogue(prompt)):  # the answers may repeat it
            answers = [answer.removeprefix(prompt) for answer in answers]
        own = tuple(answer if answer.strip() else None for answer in answers)
        return replace(common, prompt=prompt, answers=own, is_document=self.is_document)

    def _chat(self, common: Conversation, answers: list[Any], history: Messages) -> Conversation:
        given = (
            common.prompt if isinstance(common.prompt, list) else [message("user", common.prompt)] * bool(common.prompt)
        )
        asked = given[:-1] if given and given[-1]["role"] == "assistant" else given
        chats = [self._whole_chat(common, given, asked, answer) for answer in answers]
        if any(chats):
            asked = _shared_start([chat for chat in chats if chat])
        elif not self.rejected:
            chats[0] = _through_last_answer(given)

        def with_history(chat: Messages) -> Messages:
            opening = int(bool(chat) and chat[0]["role"] == "system")
            return chat and chat[:opening] + history + chat[opening:]

        if common.system and asked and asked[0]["role"] == "system" and asked[0]["content"] != common.system:
            log.warn(f"Some rows of {self.name} have a system message and another in a column. The message is used.")
        return replace(common, prompt=with_history(asked), answers=tuple(with_history(chat) or None for chat in chats))

    def _whole_chat(self, common: Conversation, given: Messages, asked: Messages, answer: Any) -> Messages:
        if not answer:
            return []
        if isinstance(answer, str) or answer[0]["role"] == "assistant":
            return asked + ([message("assistant", answer)] if isinstance(answer, str) else _through_last_answer(answer))
        system = given[:1] if given and given[0]["role"] == "system" != answer[0]["role"] else []
        spoken, repeated = ([one for one in chat if one["role"] != "system"] for chat in (asked, answer))
        if isinstance(common.prompt, str) or repeated[: len(spoken)] == spoken:
            return _through_last_answer(system + answer)
        if given[-1]["role"] == "assistant":
            return _through_last_answer(given + answer)
        raise UserError(
            f"{common.place}: an answer starts with other messages than those in {self.prompt!r}, so it is unclear "
            f"which are the prompt. To take them from the answers, pass --prompt_column {self.chosen}."
        )


def _through_last_answer(chat: Messages) -> Messages:
    """OpenAI's files give the weight 0 to a reply that is not to be learned."""
    ends = [at + 1 for at, one in enumerate(chat) if one["role"] == "assistant" and one.get("weight", 1)]
    return chat[: ends[-1]] if ends else []


def _shared_start(chats: list[Messages]) -> Messages:
    """The messages before the first reply in which the chats differ."""
    first = chats[0]
    same = next((at for at, turns in enumerate(zip(*chats, strict=False)) if turns[0] != turns[-1]), len(first))
    replies = [at for at, one in enumerate(first) if one["role"] == "assistant"] or [len(first)]
    return first[: next((at for at in replies if at >= same), replies[-1])]
