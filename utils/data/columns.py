"""The usual names of columns, how a cell is read, and what a table's columns hold."""

import itertools
import json
import math
import re
from collections.abc import Iterable
from typing import Any

from dschat.utils.data.conversation import (
    Messages,
    is_dialogue,
    read_messages,
    structured,
)
from dschat.utils.data.folders import listed
from dschat.utils.data.text_lines import Row
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import DataFlags
from dschat.utils.model.files.saved_template import PLACEHOLDER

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
# For each name of a prompt column, the columns that hold more of the question.
CONTEXT_NAMES = {"instruction": ("input", "context"), "question": ("context",)}
LABEL_NAMES = ("label", "kto_tag", "thumbs", "thumb", "feedback")
GOOD_LABELS = {"true", "1", "1.0", "+1", "up", "thumbs_up", "good", "like", "desirable", "chosen", "👍"}
BAD_WORDS = {"false", "down", "thumbs_down", "bad", "dislike", "undesirable", "rejected", "👎", "-1", "-1.0"}
BAD_LABELS = BAD_WORDS | {"0", "0.0"}  # a zero may also be a class, so it proves less than a bad word does
# These may also be classes or other facts, so they count only where a column holds nothing else.
RATING_NAMES = (*LABEL_NAMES, "rating", "vote", "liked", "thumbs_up", "is_good", "desirable", "helpful")
GOOD_RATINGS = GOOD_LABELS | {"yes", "y", "+", "positive", "thumbsup", "upvote", "upvoted", "liked", "helpful"}
BAD_RATINGS = BAD_LABELS | {"no", "n", "-", "negative", "thumbsdown", "downvote", "downvoted", "disliked"}
BAD_RATINGS |= {"unhelpful", "not_helpful"}
NO_RATINGS = {"none", "null", "nan", "n/a", "neutral", "unrated", ""}
ALL_RATINGS = GOOD_RATINGS | BAD_RATINGS | NO_RATINGS
ENDING_NAME = "finish_reason"  # As in OpenAI's logs, "length" there marks an answer that was cut.
EMOJI_MODIFIERS = "[\ufe0f\U0001f3fb-\U0001f3ff]"  # such as the tone of a thumb's skin
EMPTY_VALUES: tuple[object, ...] = (None, {}, "[]", "{}")
MOST_COLUMNS_SHOWN = 40


def column_key(column: str | None) -> str:
    """The form in which the names of columns are compared."""
    return (column or "").strip().lower()


def usual_names(part: str) -> list[str]:
    return [name for group in USUAL_NAMES[part] for name in group]


def template_columns(template: str | None) -> list[str]:
    """The names that a prompt template has in braces."""
    return [name for name in PLACEHOLDER.findall(template or "") if name]


def known_names(flags: DataFlags, template: str | None) -> set[str]:
    """The lower-case names of all columns that may hold a prompt or an answer, or that the template uses."""
    usual = [name for part in USUAL_NAMES for name in usual_names(part)]
    given = [flags.prompt_column, flags.chosen_column, flags.rejected_column, *template_columns(template)]
    return {column_key(name) for name in [*usual, *given] if name}


def field_of(row: Row, column: str | None) -> Any:
    """The row's value in a column, whose name may be in any letter case. None if it is missing or empty."""
    if column is None:
        return None
    if column in row:
        value = row[column]
    else:
        key = column_key(column)
        value = next((row[name] for name in row if column_key(name) == key), None)
    is_nan = isinstance(value, float) and math.isnan(value)
    return None if is_nan or value in ("", []) else value


def text_of(place: str, row: Row, column: str | None) -> str:
    """The row's value in a column, as text. A list or a mapping is refused."""
    value = field_of(row, column)
    if value is None:
        return ""
    if not isinstance(value, str | int | float):
        raise UserError(f"{place}: the field {column!r} must be text, not {value!r:.60}.")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def spelled_label(value: Any) -> str:
    """A label as `GOOD_LABELS` and `BAD_LABELS` spell it, such as thumbs_up for "Thumbs up"."""
    return re.sub("[ -](?=[a-z])", "_", re.sub(EMOJI_MODIFIERS, "", column_key(str(value))))


def _holds_messages(column: str, value: Any) -> bool:
    if isinstance(value, str):
        return column_key(column) in CHAT_NAMES and value.lstrip().startswith("[")
    first = value[0] if isinstance(value, list) else value
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _kind(column: str, value: Any) -> str:
    """Classes a value as "messages", "dialogue", "text" or "other"."""
    if _holds_messages(column, value):
        return "messages"
    if not isinstance(value, str):
        return "other"
    return "dialogue" if is_dialogue(value) else "text"


def read_cell(place: str, row: Row, column: str | None) -> str | Messages:
    """Reads a prompt or an answer, which is either text or messages."""
    value = field_of(row, column)
    if column and value is not None and _holds_messages(column, value):
        if isinstance(value, str):
            value = structured(place, column, value)
        return read_messages(place, column, value)
    if not isinstance(value, str | int | float | None):
        raise UserError(
            f"{place}: the field {column!r} must be text, or messages with a role and content, not {value!r:.60}."
        )
    return text_of(place, row, column)


def flattened(row: Row) -> Row:
    """Lifts the messages and the tools out of `input`, where OpenAI's preference files keep them."""
    inner = row.get("input")
    if isinstance(inner, dict) and "messages" in inner:
        return {name: value for name, value in row.items() if name != "input"} | inner
    return row


class ColumnSurvey:
    """What a pass over all the rows of a table has found in its columns."""

    def __init__(self, name: str, rows: Iterable[Row], *, known: set[str], label_names: Iterable[str]) -> None:
        self.name = name
        self.kinds: dict[str, set[str]] = {}  # by column: the kinds of its values that are not empty
        # By column: its first labels.
        self.labels: dict[str, set[str]] = {column_key(name): set() for name in label_names}
        self._known = known
        self._spellings: dict[str, list[str]] = {}  # by key: the names under which the rows have that column
        self._clashes: set[str] = set()  # the columns of rows in which two names differ only in case
        self._starts_with: dict[tuple[str, str], bool] = {}
        for row in rows:
            self._note_values(row)
            self._note_prefixes(row)

    def _note_values(self, row: Row) -> None:
        if len({column_key(name) for name in row}) < len(row):
            self._clashes.update(row)
        for name in row:
            if name not in self.kinds:
                self.kinds[name] = set()
                self._spellings.setdefault(column_key(name), []).append(name)
            value = field_of(row, name)
            if value in EMPTY_VALUES:
                continue
            self.kinds[name].add(_kind(name, value))
            labels = self.labels.get(column_key(name))
            if labels is not None and len(labels) <= len(ALL_RATINGS):
                labels.add(spelled_label(value))

    def _note_prefixes(self, row: Row) -> None:
        texts = {
            column_key(name): text
            for name, text in row.items()
            if column_key(name) in self._known and isinstance(text, str)
        }
        for (name, text), (other, prefix) in itertools.permutations(texts.items(), 2):
            if text and prefix and self._starts_with.get((name, other), True):
                self._starts_with[name, other] = len(text) > len(prefix) and text.startswith(prefix)

    def always_starts_with(self, column: str | None, other: str | None) -> bool:
        """Whether the text in `column` goes on from the text in `other`, in every row that has both."""
        return self._starts_with.get((column_key(column), column_key(other)), False)

    def named(self, name: str) -> str | None:
        """The table's spelling of the column `name`. None if the table has no such column."""
        spellings = self._spellings.get(column_key(name), [])
        if name in spellings:
            return name
        if len(spellings) > 1 and self._clashes.issuperset(spellings):
            raise UserError(f"{self.name} has the columns {spellings}, which differ only in case. Rename one.")
        return spellings[0] if spellings else None

    def given(self, flag: str, name: str) -> str:
        """The table's spelling of a column that a flag names."""
        column = self.named(name)
        if not column:
            raise UserError(f"{flag} {name}: {self.name} has no such column. It has: {self.listing()}.")
        return column

    def present(self, names: Iterable[str]) -> list[str]:
        """The table's spellings of those of these columns that it has."""
        spellings = [self.named(name) for name in names]
        return [column for column in spellings if column]

    def holds(self, column: str | None, *kinds: str) -> bool:
        """Whether the column has a value of any of these kinds. With no kinds given, any value counts."""
        if not column:
            return False
        found: set[str] = set()
        for spelling in self._spellings.get(column_key(column), []):
            found |= self.kinds[spelling]
        return bool(found.intersection(kinds) if kinds else found)

    def first_filled(self, names: Iterable[str]) -> str | None:
        """The first of these columns that has a value in some row."""
        for name in names:
            column = self.named(name)
            if self.holds(column):
                return column
        return None

    def listing(self) -> str:
        return listed(self.kinds, MOST_COLUMNS_SHOWN)
