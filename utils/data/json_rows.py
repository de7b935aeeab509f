"""Rows from JSON and JSONL, in the shapes that people, pandas and data sets' authors write."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from dschat.utils.data.text_lines import (
    MAX_ROW_CHARACTERS,
    PlacedRows,
    Row,
    check_nesting,
    kind_of,
    read_lines,
    read_pieces,
    too_deep,
    too_long,
)
from dschat.utils.errors import UserError

SPACE = re.compile(r"\s*")
# The keys under which an object may hold all the rows, as in {"data": [...]}.
WRAPPERS = ("data", "rows", "items", "examples", "records", "instances", "samples", "train")

NumberedValues = Iterator[tuple[int, Any]]  # each JSON value comes with the line on which it starts


def _line_values(file: Path, encoding: str) -> NumberedValues:
    """Streams a file that has a JSON value on each line."""
    for number, line in enumerate(read_lines(file, encoding), 1):
        try:
            if line.strip():
                yield number, json.loads(line)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{file}, line {number} is not valid JSON: {error.msg} at column {error.pos + 1}."
            ) from None


def _skip_space(text: str, position: int) -> int:
    space = SPACE.match(text, position)
    return space.end() if space else position


def _array_items(text: str, bracket: int) -> Iterator[tuple[int, Any]]:
    """Yields the offset and the value of each item of the array that opens at the offset `bracket`."""
    decoder = json.JSONDecoder()
    position = _skip_space(text, bracket + 1)
    while not text.startswith("]", position):
        value, end = decoder.raw_decode(text, position)
        yield position, value
        position = _skip_space(text, end)
        if text.startswith(",", position):
            position = _skip_space(text, position + 1)
        elif not text.startswith("]", position):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, position)
    position = _skip_space(text, position + 1)
    if position < len(text):
        raise json.JSONDecodeError("Extra data after the array", text, position)


def _consecutive_values(text: str, position: int) -> Iterator[tuple[int, Any]]:
    """Yields the offset and the value of each JSON value from `position` on. A comma may follow each."""
    decoder = json.JSONDecoder()
    while position < len(text):
        value, end = decoder.raw_decode(text, position)
        yield position, value
        position = _skip_space(text, end)
        if text.startswith(",", position):
            position = _skip_space(text, position + 1)


def _document_values(text: str) -> NumberedValues:
    """Yields the items of an array, or objects that follow one another.

    `json.loads` would not tell on which line an item starts, and the error about a bad row names that line.
    """
    start = _skip_space(text, 0)
    read = _array_items if text.startswith("[", start) else _consecutive_values
    line = 1
    counted_to = 0
    for offset, value in read(text, start):
        line += text.count("\n", counted_to, offset)
        counted_to = offset
        yield line, value


def _whole_text(file: Path, encoding: str) -> str:
    """Reads a whole document, and stops early at a row that is plainly too long.

    A document may have all its rows on one line, but a stretch with no quote in it belongs to a single row.
    """
    pieces = []
    line = 1
    for piece in read_pieces(file, encoding, MAX_ROW_CHARACTERS):
        if len(piece) == MAX_ROW_CHARACTERS and '"' not in piece:
            raise too_long(f"{file}, line {line}")
        pieces.append(piece)
        if piece.endswith("\n"):
            line += 1
    return "".join(pieces)


def _is_document(file: Path, encoding: str) -> bool:
    """Whether the file must be parsed whole, instead of line by line. Its first two lines decide that."""
    stripped = (piece.strip() for piece in read_pieces(file, encoding, MAX_ROW_CHARACTERS))
    lines = (line for line in stripped if line)
    first = next(lines, "")
    second = next(lines, "")
    may_be_document = first.startswith("[") or first == "{" or kind_of(file) == ".json"
    first_is_closed = first[:1] + first[-1:] in ("{}", '""', "[]")
    first_is_whole_value = first_is_closed and not second.startswith((",", "]"))
    is_single_line = not second or len(first) > MAX_ROW_CHARACTERS // 2
    return may_be_document and (is_single_line or not first_is_whole_value)


def _values(file: Path, encoding: str) -> NumberedValues:
    if _is_document(file, encoding):
        return _document_values(_whole_text(file, encoding))
    return _line_values(file, encoding)


def _is_numbered(value: Any) -> bool:
    """Whether the value is an object whose keys are all row numbers."""
    return isinstance(value, dict) and bool(value) and all(key.isdigit() for key in value)


def _is_table_of_lists(table: Row, known: Collection[str]) -> bool:
    """Whether every field is a list of the same length, and a known column's list holds texts or chats."""
    if not all(isinstance(cells, list) for cells in table.values()):
        return False
    if len({len(cells) for cells in table.values()}) != 1:
        return False
    known_columns = [cells for name, cells in table.items() if name.lower() in known]
    return any(cells and isinstance(cells[0], str | list) for cells in known_columns)


def _table_rows(table: Row, known: Collection[str]) -> list[Any] | None:
    """The rows of an object that is a table as pandas or `Dataset.to_dict` writes it. None for any other object."""
    # pandas' orient="columns" is {column: {row number: cell}}.
    if table and all(_is_numbered(column) for column in table.values()):
        numbers = dict.fromkeys(itertools.chain.from_iterable(table.values()))
        return [{name: column.get(number) for name, column in table.items()} for number in numbers]
    # pandas' orient="index" is {row number: row}.
    if _is_numbered(table):
        return list(table.values())
    # pandas' orient="split" is {"columns": [names], "data": [[cells]]}.
    if isinstance(table.get("columns"), list) and isinstance(table.get("data"), list):
        names = [str(name) for name in table["columns"]]
        return [dict(zip(names, cells, strict=False)) for cells in table["data"]]
    # `Dataset.to_dict` gives {column: [cells]}.
    if _is_table_of_lists(table, known):
        return [dict(zip(table, cells, strict=True)) for cells in zip(*table.values(), strict=True)]
    return None


def _wrapped_rows(place: str, wrapper: Row, known: Collection[str], *, is_only_value: bool) -> list[Any] | None:
    """The rows of an object like {"data": [...]}. None for a row, which may hold a list too, such as its tests."""
    if any(name.strip().lower() in known for name in wrapper):
        return None
    lists = [name for name, item in wrapper.items() if isinstance(item, list) and item]
    row_lists = [name for name in lists if isinstance(wrapper[name][0], dict | str)]
    usual_keys = [name for name in row_lists if name.lower() in WRAPPERS]
    if len(usual_keys) == 1:
        key = usual_keys[0]
    elif len(row_lists) == 1 and is_only_value:
        key = row_lists[0]
        texts = [name for name, item in wrapper.items() if isinstance(item, str)]
        if texts:
            raise UserError(
                f"{place} is one object, with the text {texts[0]!r} and the list {key!r}. If the rows are in that "
                "list, rename it to data. If the object is one row, name its prompt with --prompt_column."
            )
    else:
        return None
    other_lists = [name for name in lists if name != key]
    if other_lists:
        raise UserError(f"{place} holds rows in {key!r}, and also the list {other_lists[0]!r}. Save them apart.")
    return wrapper[key]


def _as_row(place: str, value: Any) -> Row:
    """A bare string is a row of text, and a bare list of objects is a chat."""
    check_nesting(place, value)
    if isinstance(value, str):
        return {"text": value}
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        return {"messages": value}
    if not isinstance(value, dict):
        raise UserError(f"{place}: a row must be an object with named fields, or a text, not {value!r:.40}.")
    return value


def _rows(file: Path, encoding: str, known: Collection[str]) -> PlacedRows:
    """Each value of the file is a row, or else a table or a wrapper that holds rows."""
    values = _values(file, encoding)
    first_two = list(itertools.islice(values, 2))
    is_only_value = len(first_two) == 1
    for line, value in itertools.chain(first_two, values):
        place = f"{file}, line {line}"
        row = _as_row(place, value)
        items = _table_rows(row, known) if is_only_value else None
        if items is None:
            items = _wrapped_rows(place, row, known, is_only_value=is_only_value)
        if items is None:
            yield place, row
            continue
        for number, item in enumerate(items, 1):
            item_place = f"{file}, item {number}"
            yield item_place, _as_row(item_place, item)


def json_rows(file: Path, encoding: str, known: Collection[str]) -> PlacedRows:
    """Yields the rows of a JSON or JSONL file. `known` are lower-case column names, which mark an object as a row."""
    try:
        yield from _rows(file, encoding, known)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {error.lineno} is not valid JSON: {error.msg} at column {error.colno}."
        ) from None
    except RecursionError:
        raise too_deep(str(file)) from None
    except UserError:
        raise
    except ValueError:  # the parser raises no other ValueError than that for a huge integer
        raise UserError(f"{file} holds a number of thousands of digits. Put quotes around it.") from None
