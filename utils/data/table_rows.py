"""Rows from CSV, TSV and Excel: finding the header, and cells that hold a list of messages."""

import ast
import csv
import itertools
import json
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.data.text_lines import MAX_ROW_CHARACTERS, PlacedRows, check_nesting, kind_of, read_lines
from dschat.utils.errors import UserError, brief
from dschat.utils.packages import require

HEADER_SEARCH_LINES = 30
MESSAGES_START = re.compile(r"""\s*(\{['"]messages['"]:|\[?\s*\{\s*['"](role|content|from|value)['"]\s*:)""")
ROLE_KEY = re.compile(r"""['"](role|from)['"]""")
CONTENT_KEY = re.compile(r"""['"](content|value)""")
DOUBLED_QUOTE = re.compile(r'\w""|""\w')
SPARK_PART = re.compile(r"part-\d+-.*-c\d+\.")
SPARK_ESCAPES = {'\\"': '""', "\\\\": "\\"}  # each with its spelling in standard CSV

NumberedCells = Iterator[tuple[int, list[str]]]  # the cells of each row come with the line on which the row starts


def _literal(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with_commas = re.sub(r"([]}])\n +([\[{])", r"\1, \2", text.strip())  # NumPy prints none between items
    return ast.literal_eval(with_commas)


def parse_literal(place: str, column: str, text: str) -> Any:
    """Parses a list or a mapping that was saved as text: as JSON, or as Python or NumPy prints it."""
    try:
        value = _literal(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise UserError(
            f"{place}: the field {column!r} should hold a list or a mapping, but {text!r:.60} does not read as one. "
            "It may have been cut short; JSONL keeps such fields whole."
        ) from None
    check_nesting(place, value)
    return value


def _cell_value(place: str, column: str, cell: str) -> Any:
    """A cell that holds messages is parsed. Any other cell stays text."""
    if MESSAGES_START.match(cell) and ROLE_KEY.search(cell) and CONTENT_KEY.search(cell):
        return parse_literal(place, column, cell)
    return cell


def _filled(cells: Iterable[str]) -> list[str]:
    """The cells that are not blank, stripped and in lower case, so that they compare with known column names."""
    return [cell.strip().lower() for cell in cells if cell.strip()]


def _count_known(cells: Iterable[str], known: Collection[str]) -> int:
    return len(set(_filled(cells)).intersection(known))


def _header_index(name: str, lines: Sequence[Sequence[str]], known: Collection[str]) -> int:
    """Finds the header, which is the first line that names a known column. A title is shorter, or stands apart."""
    widths = [len(_filled(cells)) for cells in lines]
    named = [index for index, cells in enumerate(lines) if _count_known(cells, known)]
    wide = [index for index, width in enumerate(widths) if width > 1]
    named_and_wide = [index for index in named if index in wide]
    header = (named_and_wide or named or wide or [0])[0]
    if header >= 2 and min(widths[header - 2 : header]) >= max(2, widths[header]):
        raise UserError(
            f"{name}, line {header + 1} reads like the header, but the lines above it read like rows. If an earlier "
            "line is the header, name its columns with --prompt_column and --chosen_column. If not, remove those lines."
        )
    if any(widths[:header]):
        log.say_once(f"{name}: line {header + 1} is the header, and the text above it is not used.")
    return header


def _rows_below_header(name: str, lines: NumberedCells, advice: str) -> PlacedRows:
    """The first of `lines` is the header. `advice` ends the error about a row that has too many fields."""
    number, header = next(lines, (1, []))
    header = [column.strip() for column in header]
    columns = [column for column in header if column]
    repeated = [column for column, count in Counter(columns).items() if count > 1]
    if repeated:
        raise UserError(f"{name}, line {number} has the column {repeated[0]!r} twice. Rename one.")
    for number, cells in lines:
        place = f"{name}, line {number}"
        if any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(f"{place} has {len(cells)} fields, and the header {len(header)}. {advice}")
        if len(cells) == 1 and len(columns) > 1 and cells[0].strip():  # a footer would be taken for a prompt
            raise UserError(
                f"{place} lacks the field {columns[1]!r}: it has only one. Remove it if it is no "
                "row; text that contains a line break needs double quotes around it."
            )
        if [cell.strip() for cell in cells] == header:
            log.say_once(f"{name}: lines that repeat the header are not used.")
        elif _filled(cells):
            fields = zip(header, cells, strict=False)
            yield place, {column: _cell_value(place, column, cell) for column, cell in fields if column}


def _has_spark_escapes(file: Path, encoding: str) -> bool:
    """Unless it is told to double its quotes, Spark puts a backslash before a quote or a backslash."""
    if not SPARK_PART.match(file.name):
        return False
    return not any(DOUBLED_QUOTE.search(line) for line in read_lines(file, encoding))


def _without_spark_escapes(lines: Iterable[str]) -> Iterator[str]:
    """Rewrites Spark's escapes as standard CSV.

    Spark escapes only inside quotes, so the csv module's `escapechar` would drop the backslashes of unquoted fields.
    """
    in_quotes = False

    def unescaped(match: re.Match[str]) -> str:
        nonlocal in_quotes
        if match[0] == '"':
            in_quotes = not in_quotes
        elif in_quotes:
            return SPARK_ESCAPES[match[0]]
        return match[0]

    return (re.sub(r'\\["\\]|"', unescaped, line) for line in lines)


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _best_delimiter(line: str, candidates: str, known: Collection[str]) -> str:
    """The candidate that splits the line into the most known columns, and then into the most cells.

    `csv.Sniffer` finds no delimiter in a file that has a title or a single column.
    """

    def score(delimiter: str) -> tuple[int, int]:
        cells = _split_line(line, delimiter)
        return _count_known(cells, known), len(_filled(cells))

    return max(candidates, key=score)


def _numbered_records(file: Path, reader: Any, header_line: int) -> NumberedCells:
    """Numbers the records of a `csv.reader` that starts below the header. A record may span several lines."""
    line = header_line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file}, line {line} has a stray or unclosed quote, or is too long: {error}.") from None


def csv_rows(file: Path, encoding: str, known: Collection[str]) -> PlacedRows:
    """Yields the rows of a CSV or TSV file, whose header also decides the delimiter."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = read_lines(file, encoding)
    if _has_spark_escapes(file, encoding):
        lines = _without_spark_escapes(lines)
    first_lines = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    if not first_lines:
        return

    candidates = "\t,;|" if kind_of(file) == ".tsv" else ",;\t|"
    delimiters = [_best_delimiter(line, candidates, known) for line in first_lines]
    first_cells = list(map(_split_line, first_lines, delimiters))
    header = _header_index(str(file), first_cells, known)
    delimiter = delimiters[header]
    is_spaced = f"{delimiter} " in first_lines[header]  # a file typed as "a, b" means the space as layout

    body = itertools.chain(first_lines[header + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    header_line = header + 1
    records = itertools.chain([(header_line, first_cells[header])], _numbered_records(file, reader, header_line))
    advice = f"Text that contains {delimiter!r} needs double quotes around it."
    yield from _rows_below_header(str(file), records, advice)


@contextmanager
def _workbook(file: Path) -> Iterator[Any]:
    require(["openpyxl"], f"Reading {file}")
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles and extensions, which are not read
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, OSError, openpyxl.utils.exceptions.InvalidFileException) as error:
        raise UserError(f"{file} is not a readable Excel workbook: {brief(error)}") from None
    with closing(book):
        yield book


def _sheet_lines(sheet: Any) -> Iterator[list[str]]:
    """Yields the sheet's lines with every cell as text, as the sheet would read if it were saved as CSV."""
    from openpyxl.utils.escape import unescape

    def text(value: Any) -> str:
        if isinstance(value, str):
            return unescape(value).replace("\r\n", "\n")
        if isinstance(value, bool):
            return json.dumps(value)
        return "" if value is None else str(value).removesuffix(" 00:00:00")

    sheet.reset_dimensions()  # some programs record a sheet's dimensions wrongly
    # A sheet leaves out a line's empty last cells. The added cell keeps such a line from being refused as a footer.
    return ([*map(text, cells), ""] for cells in sheet.iter_rows(values_only=True))


def _names_known_column(sheet: Any, known: Collection[str]) -> bool:
    first_lines = itertools.islice(_sheet_lines(sheet), HEADER_SEARCH_LINES)
    return any(_count_known(cells, known) for cells in first_lines)


def data_sheets(file: Path, known: Collection[str]) -> list[str]:
    """The titles of the sheets that name a known column. If no sheet does, the first sheet is taken."""
    with _workbook(file) as book:
        titles = [sheet.title for sheet in book.worksheets]
        used = [sheet.title for sheet in book.worksheets if _names_known_column(sheet, known)]
    used = used or titles[:1]
    unused = [title for title in titles if title not in used]
    if unused:
        log.say_once(f"Sheets of {file} that are not used, as they name no known column: {', '.join(unused)}.")
    return used


def excel_rows(file: Path, known: Collection[str], sheet: str | None = None) -> PlacedRows:
    """Yields the rows of the named sheet, or else of the only sheet that holds data."""
    if not sheet:
        sheet, *others = data_sheets(file, known)
        if others:
            raise UserError(
                f"{file} has data on the sheets {sheet}, {', '.join(others)}. Choose one, as in {file}@{sheet}."
            )
    name = f"{file} ({sheet})"
    with _workbook(file) as book:
        lines = _sheet_lines(book[sheet])
        first_lines = list(itertools.islice(lines, HEADER_SEARCH_LINES))
        header = _header_index(name, first_lines, known)
        from_header = itertools.chain(first_lines[header:], lines)
        yield from _rows_below_header(name, enumerate(from_header, header + 1), "Give every column a name.")
