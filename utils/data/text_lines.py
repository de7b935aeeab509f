"""The lines of a text file, compressed or not, and the form in which every reader gives its rows."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow

from dschat.utils.errors import UserError, brief

Row = dict[str, Any]
PlacedRows = Iterator[tuple[str, Row]]  # each row comes with its place, such as "train.jsonl, line 3"

MAX_ROW_CHARACTERS = 4_000_000  # about a million tokens
MOST_NESTING = 100
OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pyarrow.input_stream,
}


def too_long(place: str) -> UserError:
    return UserError(f"{place} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters for one row.")


def too_deep(place: str) -> UserError:
    return UserError(f"{place} nests its lists and mappings deeper than the limit of {MOST_NESTING} levels.")


def check_nesting(place: str, value: Any) -> None:
    """Refuses a value that nests too deeply. It goes level by level, since recursion would overflow on such a value."""
    level = [value]
    for _ in range(MOST_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise too_deep(place)


def kind_of(file: Path) -> str:
    """The suffix that names the file's format, such as ".csv" for both a.csv and a.CSV.gz."""
    if file.suffix.lower() in OPENERS:
        file = file.with_suffix("")
    return file.suffix.lower()


def open_bytes(file: Path) -> Any:
    """Opens the file as a binary stream, and decompresses it if its suffix says so."""
    opener = OPENERS.get(file.suffix.lower())
    return opener(file) if opener else file.open("rb")


def read_pieces(file: Path, encoding: str, limit: int) -> Iterator[str]:
    """Yields the lines of the file. A line that is longer than `limit` comes in several pieces."""
    advice = "Name its encoding with --data_encoding, such as utf-16 or cp949."
    try:
        with io.TextIOWrapper(open_bytes(file), encoding) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(limit), ""), 1):
                if number == 1 and "\0" in line:
                    raise UserError(f"{file} is not {encoding} text: it holds NUL bytes. {advice}")
                yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise UserError(f"{file} is not {encoding} text ({getattr(error, 'reason', error)}). {advice}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{file} cannot be read: {getattr(error, 'strerror', None) or brief(error)}.") from None


def read_lines(file: Path, encoding: str) -> Iterator[str]:
    """Yields the lines of the file, and refuses an over-long line without reading all of it."""
    pieces = read_pieces(file, encoding, MAX_ROW_CHARACTERS + 2)  # with room for a BOM and the line's end
    for number, line in enumerate(pieces, 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_long(f"{file}, line {number}")
        yield line
