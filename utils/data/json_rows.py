"""Rows from JSON and JSONL, in the shapes that people, pandas and data sets' authors write."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from dschat.utils.data.text_lines import MAX_ROW_CHARACTERS, PlacedRows, Row, kind_of, read_lines
from dschat.utils.errors import UserError

SPACE = re.compile(r"\s*")
WRAPPERS = ("data", "rows", "items", "examples", "records", "instances", "samples", "train")


def _line_values(file: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(read_lines(file, encoding, MAX_ROW_CHARACTERS), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{file}, line {number} is not valid JSON: {error.msg} at column {error.pos + 1}."
            ) from None


def _document_values(text: str) -> Iterator[tuple[int, Any]]:
    """The items of an array, or objects that follow one another, each with the line that it starts on."""
    decoder, line, counted = json.JSONDecoder(), 1, 0

    def skip_space(at: int) -> int:
        return SPACE.match(text, at).end()  # type: ignore[union-attr]

    at = skip_space(0)
    if in_array := text.startswith("[", at):
        at = skip_space(at + 1)
    while not text.startswith("]", at) if in_array else at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        value, at = decoder.raw_decode(text, at)
        yield line, value
        at = skip_space(at)
        if in_array and not text.startswith((",", "]"), at):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
        at = skip_space(at + text.startswith(",", at))
    if in_array and skip_space(at + 1) < len(text):
        raise json.JSONDecodeError("Extra data after the array", text, skip_space(at + 1))


def _values(file: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    first, second, *_ = [*itertools.islice(filter(None, map(str.strip, read_lines(file, encoding))), 2), "", ""]
    is_whole = first[:1] + first[-1:] in ("{}", '""', "[]") and not second.startswith((",", "]"))
    may_be_long = not second and (first.startswith("[") or kind_of(file) == ".json")
    if may_be_long or (not is_whole and (first.startswith("[") or first == "{" or kind_of(file) == ".json")):
        return _document_values("".join(read_lines(file, encoding)))
    return _line_values(file, encoding)


def _is_numbered(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(key.isdigit() for key in value)


def _table_in(value: Row, known: Collection[str]) -> list[Any] | None:
    """The rows of a file that is one object: a table as pandas or `Dataset.to_dict` writes it."""
    if value and all(map(_is_numbered, value.values())):
        numbers = dict.fromkeys(number for column in value.values() for number in column)
        return [{name: column.get(number) for name, column in value.items()} for number in numbers]
    if _is_numbered(value):
        return list(value.values())
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(map(str, value["columns"]), cells, strict=False)) for cells in value["data"]]
    is_even = all(isinstance(cells, list) for cells in value.values()) and len(set(map(len, value.values()))) == 1
    if is_even and any(
        name.lower() in known and cells and isinstance(cells[0], str | list) for name, cells in value.items()
    ):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*value.values(), strict=True)]
    return None


def _wrapped_rows(place: str, value: Row, known: Collection[str], is_alone: bool) -> list[Any] | None:
    """The rows of {"data": [...]}. A row may hold a list of its own, such as its tests, and is not unwrapped."""
    lists = [
        name for name, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict | str)
    ]
    if any(name.strip().lower() in known for name in value):
        return None
    if len(named := [name for name in lists if name.lower() in WRAPPERS]) == 1:
        lists = named
    elif len(lists) != 1 or not is_alone:
        return None
    elif texts := [name for name, item in value.items() if isinstance(item, str)]:
        raise UserError(
            f"{place} is one object, with the text {texts[0]!r} and the list {lists[0]!r}. If the rows are in that "
            "list, rename it to data. If the object is one row, name its prompt with --prompt_column."
        )
    if others := [name for name, item in value.items() if name not in lists and isinstance(item, list) and item]:
        raise UserError(f"{place} holds rows in {lists[0]!r}, and also the list {others[0]!r}. Save them apart.")
    return value[lists[0]]


def _as_row(place: str, value: Any) -> Row:
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        return {"messages": value}
    if not isinstance(value, dict):
        raise UserError(f"{place}: a row must be an object with named fields, or a text, not {value!r:.40}.")
    return value


def json_rows(file: Path, encoding: str, known: Collection[str]) -> PlacedRows:
    try:
        values = _values(file, encoding)
        start = list(itertools.islice(values, 2))
        for number, value in itertools.chain(start, values):
            place, is_alone = f"{file}, line {number}", len(start) == 1
            row = _as_row(place, value)
            inner = _table_in(row, known) if is_alone else None
            inner = _wrapped_rows(place, row, known, is_alone) if inner is None else inner
            if inner is None:
                yield place, row
            for index, item in enumerate(inner or (), 1):
                yield (place := f"{file}, item {index}"), _as_row(place, item)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {error.lineno} is not valid JSON: {error.msg} at column {error.colno}."
        ) from None
    except RecursionError:
        raise UserError(f"{file} nests its JSON too deeply.") from None
