"""Rows from JSON, JSONL, CSV, TSV, Parquet and text files, each with its place in the file."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet

from dschat.utils.errors import UserError, brief
from dschat.utils.job import watchdog

Row = dict[str, Any]
PlacedRows = Iterator[tuple[str, Row]]  # each with its place, such as "train.jsonl, line 3"

MAX_ROW_CHARACTERS = 4_000_000  # about a million tokens
TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
HEADER_SEARCH_LINES = 30
SPACE = re.compile(r"\s*")


def too_long(place: str) -> UserError:
    return UserError(f"{place} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters for one row.")


def _lines(file: Path, encoding: str, limit: int = -1) -> Iterator[str]:
    advice = "Name its encoding with --data_encoding, such as utf-16 or cp949."
    try:
        with file.open(encoding=encoding) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(limit), ""), 1):
                if len(line) == limit:
                    raise too_long(f"{file}, line {number}")
                if number == 1 and "\0" in line:
                    raise UserError(f"{file} is not {encoding} text: it holds NUL bytes. {advice}")
                yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise UserError(f"{file} is not {encoding} text ({getattr(error, 'reason', error)}). {advice}") from None
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from None


def _json_values(file: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    first = next((line.strip() for line in _lines(file, encoding) if line.strip()), "")
    if first.startswith("[") or first == "{" or (file.suffix.lower() == ".json" and not first.endswith("}")):
        yield from _document_values("".join(_lines(file, encoding)))
        return
    for number, line in enumerate(_lines(file, encoding, MAX_ROW_CHARACTERS), 1):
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


def _json_rows(file: Path, encoding: str, known: Collection[str]) -> PlacedRows:
    try:
        for number, value in _json_values(file, encoding):
            if not isinstance(value, dict):
                raise UserError(f"{file}, line {number}: a row must be an object with named fields, not {value!r:.40}.")
            lists = [
                name for name, item in value.items() if isinstance(item, list) and item and isinstance(item[0], dict)
            ]
            if len(lists) == 1 and not any(name.strip().lower() in known for name in value):  # {"data": [...]}
                for index, row in enumerate(value[lists[0]], 1):
                    yield f"{file}, item {index} of {lists[0]!r}", row if isinstance(row, dict) else {}
            else:
                yield f"{file}, line {number}", value
    except json.JSONDecodeError as error:
        raise UserError(
            f"{file}, line {error.lineno} is not valid JSON: {error.msg} at column {error.colno}."
        ) from None
    except RecursionError:
        raise UserError(f"{file} nests its JSON too deeply.") from None


def _find_header(file: Path, encoding: str, known: Collection[str]) -> tuple[int, str]:
    """The lines above the header, and the delimiter: the reading that shows the most known column names."""
    lines = list(itertools.islice(_lines(file, encoding, MAX_ROW_CHARACTERS), HEADER_SEARCH_LINES))
    delimiters = "\t,;|" if file.suffix.lower() == ".tsv" else ",;\t|"

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = next(csv.reader([lines[candidate[0]]], delimiter=candidate[1], skipinitialspace=True), [])
        names = {cell.strip().lower() for cell in cells} - {""}
        hits = len(names & set(known))
        return hits, len(names) if hits else min(len(names), 2)

    return max(itertools.product(range(len(lines)), delimiters), key=merit, default=(0, ","))


def _csv_rows(file: Path, encoding: str, known: Collection[str]) -> PlacedRows:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    above, delimiter = _find_header(file, encoding, known)
    lines = itertools.islice(_lines(file, encoding, MAX_ROW_CHARACTERS), above, None)
    first = next(lines, "")
    header = [name.strip() for name in next(csv.reader([first], delimiter=delimiter, skipinitialspace=True), [])]
    named = list(filter(None, header))
    if repeated := [name for name in named if named.count(name) > 1]:
        raise UserError(f"{file}, line {above + 1} has the column {repeated[0]!r} twice. Rename one.")
    spaced = f"{delimiter} " in first  # a file typed as "a, b" means the space as layout
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True), above + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{file}, line {number} has {len(cells)} fields, and the header {len(header)}. "
                    f"Text that contains {delimiter!r} needs double quotes around it."
                )
            if len(cells) == 1 < len(named) and cells[0].strip():  # step 3 would take a footer for a prompt
                raise UserError(
                    f"{file}, line {number} lacks the field {named[1]!r}: it has only one. Remove it if it is no "
                    "row; text that contains a line break needs double quotes around it."
                )
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                yield f"{file}, line {number}", {name: cell for name, cell in zip(header, cells, strict=False) if name}
            number = above + 2 + reader.line_num
    except csv.Error as error:
        raise UserError(f"{file}, line {number} has a stray or unclosed quote, or is too long: {error}.") from None


def _parquet_rows(file: Path) -> PlacedRows:
    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=1024)
        for number, row in enumerate(itertools.chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"{file}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{file} is not readable Parquet: {brief(error)}") from None


def read_rows(file: Path, encoding: str, known: Collection[str]) -> PlacedRows:
    """`known` are lower-case column names, by which a header is told from a title."""
    suffix = file.suffix.lower()
    if suffix == ".parquet":
        return _parquet_rows(file)
    if suffix in (".csv", ".tsv"):
        return _csv_rows(file, encoding, known)
    if suffix == ".txt":
        lines = enumerate(_lines(file, encoding, MAX_ROW_CHARACTERS), 1)
        return ((f"{file}, line {number}", {"text": line}) for number, line in lines)
    if suffix not in TABLE_SUFFIXES:
        raise UserError(f"{file} is of no known kind. Data files end in {', '.join(TABLE_SUFFIXES)}.")
    return _json_rows(file, encoding, known)


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").exists() or (path / "state.json").exists()


def load_splits(name: str, config_name: str | None = None) -> Mapping[str, Any]:
    """A hub data set or a `save_to_disk` folder, through the datasets library."""
    try:
        if is_saved_dataset(Path(name)):
            loaded = datasets.load_from_disk(name)
        elif Path(name).is_file():
            suffix = Path(name).suffix[1:].lower()
            loaded = datasets.load_dataset({"jsonl": "json", "txt": "text"}.get(suffix, suffix), data_files=name)
        else:
            with watchdog.patient():
                loaded = datasets.load_dataset(name, config_name)
    except Exception as error:  # the hub, the network and each file format have their own
        if str(error).startswith("Config name is missing"):
            choices = str(error).splitlines()[1]
            raise UserError(f"The data {name} needs a configuration, as in {name}:NAME. {choices}") from None
        raise UserError(
            f"The data {name} is no file or folder here, and did not load from the hub or its cache: {brief(error)}"
        ) from None
    return loaded if isinstance(loaded, Mapping) else {"train": loaded}
