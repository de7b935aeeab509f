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
PlacedRows = Iterator[tuple[str, Row]]  # each with its place, such as "train.jsonl, line 3"

MAX_ROW_CHARACTERS = 4_000_000  # about a million tokens
OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": pyarrow.input_stream,
}


def too_long(place: str) -> UserError:
    return UserError(f"{place} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters for one row.")


def kind_of(file: Path) -> str:
    """Its suffix, below that of any compression."""
    return (file.with_suffix("") if file.suffix.lower() in OPENERS else file).suffix.lower()


def open_bytes(file: Path) -> Any:
    return OPENERS.get(file.suffix.lower(), lambda plain: plain.open("rb"))(file)


def read_lines(file: Path, encoding: str, limit: int = -1) -> Iterator[str]:
    advice = "Name its encoding with --data_encoding, such as utf-16 or cp949."
    try:
        with io.TextIOWrapper(open_bytes(file), encoding) as stream:
            for number, line in enumerate(iter(lambda: stream.readline(limit), ""), 1):
                if len(line) == limit:
                    raise too_long(f"{file}, line {number}")
                if number == 1 and "\0" in line:
                    raise UserError(f"{file} is not {encoding} text: it holds NUL bytes. {advice}")
                yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise UserError(f"{file} is not {encoding} text ({getattr(error, 'reason', error)}). {advice}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{file} cannot be read: {getattr(error, 'strerror', None) or brief(error)}.") from None
