"""Rows that a program holds, written into the private cache so that a run reads, repeats and resumes them as a file."""

import datetime
import json
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import xxhash

from dschat.utils.errors import UserError, brief


def _as_json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}, which JSON cannot")


def write_rows(rows: Iterable[Any], cache_folder: str, keyword: str) -> str:
    """Gives the file, which is named after its content."""
    folder = Path(cache_folder, "rows")
    digest = xxhash.xxh3_128()
    try:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as drafts:
            draft = Path(drafts, "rows.jsonl")
            with draft.open("wb") as stream:
                for number, row in enumerate(rows, 1):
                    line = _line(row, f"{keyword}, row {number}")
                    digest.update(line)
                    stream.write(line)
            return str(draft.replace(folder / f"{digest.hexdigest()}.jsonl"))
    except OSError as error:
        raise UserError(f"The rows of {keyword} cannot be written into {folder}: {brief(error)}") from None


def _line(row: Any, place: str) -> bytes:
    if not isinstance(row, Mapping):
        raise UserError(f"{place} is a {type(row).__name__}. A row is a dict, such as {{'prompt': ...}}.")
    try:
        return json.dumps(dict(row), default=_as_json_value).encode() + b"\n"
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{place} cannot be read: {brief(error)}.") from None
