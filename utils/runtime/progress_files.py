"""A recipe's progress in a checkpoint: JSON, with its arrays in a file beside it.

Progress is made of what JSON holds, of flat numpy arrays, and of objects whose `to_json` gives more of the same. Arrays
and objects are never changed, so noting the progress after each update costs nothing for each token.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

PROGRESS = "progress.json"
ARRAYS = "progress.bin"
ARRAY_KEY = "$array"


def snapshot(progress: Any) -> Any:
    """A copy that later changes to its dicts and lists do not reach."""
    if isinstance(progress, dict):
        return {key: snapshot(value) for key, value in progress.items()}
    if isinstance(progress, list | tuple):
        return [snapshot(value) for value in progress]
    return progress


def write_progress(progress: dict[str, Any], folder: Path) -> None:
    with open(folder / ARRAYS, "wb") as arrays:

        def stored(value: Any) -> Any:
            if not isinstance(value, np.ndarray):
                return value.to_json()
            offset = arrays.tell()
            arrays.write(value.tobytes())
            return {ARRAY_KEY: [value.dtype.str, offset, len(value)]}

        (folder / PROGRESS).write_text(json.dumps(progress, default=stored))


def read_progress(folder: Path) -> dict[str, Any]:
    def loaded(entry: dict[str, Any]) -> Any:
        if list(entry) != [ARRAY_KEY]:
            return entry
        dtype, offset, length = entry[ARRAY_KEY]
        return np.fromfile(folder / ARRAYS, dtype, count=length, offset=offset)

    return json.loads((folder / PROGRESS).read_bytes(), object_hook=loaded)
