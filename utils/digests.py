"""Checksums, by which a damaged checkpoint or cache is known."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import xxhash


def file_digest(file: Path) -> str:
    algorithm: Any = xxhash.xxh3_128
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest()


def manifest_checksum(manifest: Mapping[str, Any]) -> str:
    """Hashes a manifest with its `checksum` field blanked, so that the manifest can hold the result."""
    text = json.dumps({**manifest, "checksum": None}, sort_keys=True)
    return xxhash.xxh3_128_hexdigest(text.encode())
