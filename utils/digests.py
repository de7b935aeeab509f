"""Checksums, by which a damaged checkpoint or cache is known."""

import hashlib
from pathlib import Path
from typing import Any

import xxhash


def file_digest(file: Path) -> str:
    algorithm: Any = xxhash.xxh3_128
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest()
