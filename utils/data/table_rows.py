"""Rows from CSV, TSV and Excel: finding the header, and cells that hold a list of messages."""

import ast
import csv
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.data.text_lines import MAX_ROW_CHARACTERS, PlacedRows, kind_of, read_lines
from dschat.utils.errors import UserError, brief
from dschat.utils.packages import require

HEADER_SEARCH_LINES = 30
MESSAGES = re.compile(r"""\s*(\{['"]messages['"]:|\[?\s*\{\s*['"](role|content|from|value)['"]\s*:)""")
DOUBLED_QUOTE = re.compile(r'\w""|""\w')
SPARK_PART = re.compile(r"part-\d+-.*-c\d+\.")


def parse_literal(place: str, column: str, text: str) -> Any:
    """A list or a mapping that was saved as text: as JSON, or as Python or NumPy prints it."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    try:
        return ast.literal_eval(re.sub(r"([]}])\n +([\[{])", r"\1, \2", text.strip()))  # NumPy leaves out the commas
    except (ValueError, SyntaxError, TypeError, RecursionError):
        raise UserError(
            f"{place}: the field {column!r} should hold a list or a mapping, but {text!r:.60} does not read as one. "
            "It may have been cut short; JSONL keeps such fields whole."
        ) from None


def _cell_value(place: str, column: str, cell: str) -> Any:
    if (
        MESSAGES.match(cell)
        and re.search(r"""['"](role|from)['"]""", cell)
        and re.search(r"""['"](content|value)""", cell)
    ):
        return parse_literal(place, column, cell)
    return cell


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells if cell.strip()]


def header_line(name: str, lines: Sequence[Sequence[str]], known: Collection[str]) -> int:
    """The first line that names a known column. Any title above it is shorter, or stands apart."""
    filled = [_filled(cells) for cells in lines]
    named = [number for number, cells in enumerate(filled) if set(cells) & set(known)]
    wide = [number for number, cells in enumerate(filled) if len(cells) > 1]
    header = next(iter([number for number in named if number in wide] or named or wide or [0]))
    alike = list(
        itertools.takewhile(lambda cells: len(cells) >= max(2, len(filled[header])), reversed(filled[:header]))
    )
    if len(alike) > 1:
        raise UserError(
            f"{name}, line {header + 1} reads like the header, but the lines above it read like rows. If an earlier "
            "line is the header, name its columns with --prompt_column and --chosen_column. If not, remove those lines."
        )
    if any(filled[:header]):
        log.say_once(f"{name}: line {header + 1} is the header, and the text above it is not used.")
    return header


def _rows_below(name: str, numbered: Iterator[tuple[int, list[str]]], advice: str) -> PlacedRows:
    """The first of the lines is the header."""
    number, header = next(numbered, (1, []))
    header = [column.strip() for column in header]
    named = list(filter(None, header))
    if repeated := [column for column in named if named.count(column) > 1]:
        raise UserError(f"{name}, line {number} has the column {repeated[0]!r} twice. Rename one.")
    for number, cells in numbered:
        place = f"{name}, line {number}"
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(f"{place} has {len(cells)} fields, and the header {len(header)}. {advice}")
        if len(cells) == 1 < len(named) and cells[0].strip():  # it would be taken for a prompt
            raise UserError(
                f"{place} lacks the field {named[1]!r}: it has only one. Remove it if it is no "
                "row; text that contains a line break needs double quotes around it."
            )
        if [cell.strip() for cell in cells] == header:
            log.say_once(f"{name}: lines that repeat the header are not used.")
        elif _filled(cells):
            yield place, {key: _cell_value(place, key, cell) for key, cell in zip(header, cells, strict=False) if key}


def _without_backslash_escapes(lines: Iterable[str]) -> Iterator[str]:
    """Unless told otherwise, Spark puts a backslash before a quote or a backslash, inside quotes alone."""
    quoted = False

    def plain(match: re.Match[str]) -> str:
        nonlocal quoted
        quoted ^= match[0] == '"'
        return {'\\"': '""', "\\\\": "\\"}.get(match[0], match[0]) if quoted else match[0]

    return (re.sub(r'\\["\\]|"', plain, line) for line in lines)


def csv_rows(file: Path, encoding: str, known: Collection[str]) -> PlacedRows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(file, encoding, MAX_ROW_CHARACTERS)
    if SPARK_PART.match(file.name) and not any(
        map(DOUBLED_QUOTE.search, read_lines(file, encoding, MAX_ROW_CHARACTERS))
    ):
        lines = _without_backslash_escapes(lines)
    start = list(itertools.islice(lines, HEADER_SEARCH_LINES))

    def best_reading(line: str) -> tuple[str, list[str]]:
        delimiters = "\t,;|" if kind_of(file) == ".tsv" else ",;\t|"
        readings = [(mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])) for mark in delimiters]
        return max(readings, key=lambda pair: (len(set(_filled(pair[1])) & set(known)), len(_filled(pair[1]))))

    readings = [best_reading(line) for line in start]
    above = header_line(str(file), [cells for _, cells in readings], known)
    delimiter, header = readings[above] if readings else (",", [])
    spaced = bool(start) and f"{delimiter} " in start[above]  # a file typed as "a, b" means the space as layout
    reader = csv.reader(
        itertools.chain(start[above + 1 :], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )

    def numbered() -> Iterator[tuple[int, list[str]]]:
        yield (number := above + 1), header
        try:
            for cells in reader:
                yield number + 1, cells
                number = above + 1 + reader.line_num
        except csv.Error as error:
            raise UserError(
                f"{file}, line {number + 1} has a stray or unclosed quote, or is too long: {error}."
            ) from None

    yield from _rows_below(str(file), numbered(), f"Text that contains {delimiter!r} needs double quotes around it.")


@contextmanager
def _workbook(file: Path) -> Iterator[Any]:
    require(["openpyxl"], f"Reading {file}")
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which rows do not have
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, openpyxl.utils.exceptions.InvalidFileException) as error:
        raise UserError(f"{file} is not a readable Excel workbook: {brief(error)}") from None
    with closing(book):
        yield book


def _sheet_lines(sheet: Any) -> Iterator[list[str]]:
    """Every cell as text, as in the sheet's CSV twin."""
    from openpyxl.utils.escape import unescape

    def text(value: Any) -> str:
        if isinstance(value, str):
            return unescape(value).replace("\r\n", "\n")
        if isinstance(value, bool):
            return json.dumps(value)
        return "" if value is None else str(value).removesuffix(" 00:00:00")

    sheet.reset_dimensions()  # some programs record them wrongly
    return ([*map(text, cells), ""] for cells in sheet.iter_rows(values_only=True))


def data_sheets(file: Path, known: Collection[str]) -> list[str]:
    """Those that name a known column, or else the first."""
    with _workbook(file) as book:
        starts = {sheet.title: itertools.islice(_sheet_lines(sheet), HEADER_SEARCH_LINES) for sheet in book.worksheets}
        sheets = [title for title, lines in starts.items() if set(_filled(itertools.chain(*lines))) & set(known)]
    sheets = sheets or list(starts)[:1]
    if others := [title for title in starts if title not in sheets]:
        log.say_once(f"Sheets of {file} that are not used, as they name no known column: {', '.join(others)}.")
    return sheets


def excel_rows(file: Path, known: Collection[str], sheet: str | None = None) -> PlacedRows:
    sheet, *others = [sheet] if sheet else data_sheets(file, known)
    if others:
        raise UserError(
            f"{file} has data on the sheets {sheet}, {', '.join(others)}. Choose one, as in {file}@{sheet}."
        )
    with _workbook(file) as book:
        name, lines = f"{file} ({sheet})", _sheet_lines(book[sheet])
        start = list(itertools.islice(lines, HEADER_SEARCH_LINES))
        numbered = itertools.islice(enumerate(itertools.chain(start, lines), 1), header_line(name, start, known), None)
        yield from _rows_below(name, numbered, "Give every column a name.")
