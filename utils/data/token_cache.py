"""Tokenized rows as memory-mapped Arrow files, named after their content."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import datasets
import pyarrow as pa
import xxhash
from filelock import FileLock

from dschat.utils import log
from dschat.utils.data.text_lines import MAX_ROW_CHARACTERS, too_long
from dschat.utils.data.tokenizing import Encoded
from dschat.utils.digests import file_digest
from dschat.utils.errors import UserError
from dschat.utils.job import watchdog

Item = TypeVar("Item")
LAYOUT_VERSION = 1  # goes into the content key, which checkpoints hold, so it never changes
ROWS_VERSION = 6  # goes into a cache file's name; raise it when the same text would give other rows
BATCH_ROWS = 512
BATCH_CHARACTERS = 400_000  # a tokenizer takes about a hundred bytes for each character
SCHEMA = pa.schema(
    {
        "tokens": pa.list_(pa.int32()),
        "rejected": pa.list_(pa.int32()),
        "start": pa.int32(),
        "text": pa.string(),
        "columns": pa.string(),
        "notes": pa.int16(),
        "conversation": pa.string(),
        "skipped": pa.list_(pa.int32()),
        "rejected_skipped": pa.list_(pa.int32()),
        "asked": pa.string(),
        "answer_start": pa.int32(),
    }
)


def batches_of(items: Iterable[Item], characters: Callable[[Any], int] = lambda item: 0) -> Iterator[list[Item]]:
    """Groups items into batches that a tokenizer can take at once. `characters` gives the size of an item."""
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += characters(item)
        if len(batch) == BATCH_ROWS or size >= BATCH_CHARACTERS:
            watchdog.beat()
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def content_key(settings: Any, rows: Iterable[tuple[str, list[str | None]]]) -> str:
    """Hashes the settings and the texts of all rows. This pass also finds bad rows, before any is tokenized."""
    digest = xxhash.xxh3_128(json.dumps([LAYOUT_VERSION, settings], sort_keys=True).encode())
    for place, texts in rows:
        watchdog.beat()
        if any(len(text) > MAX_ROW_CHARACTERS for text in texts if text):
            raise too_long(place)
        try:
            digest.update(json.dumps(texts, ensure_ascii=False).encode())
        except UnicodeEncodeError as error:
            raise UserError(f"{place} holds half of a character, {error.object[error.start]!a}.") from None
    return digest.hexdigest()


def cached(folder: str, key: str, encode: Callable[[], Iterable[list[Encoded]]]) -> datasets.Dataset:
    """Opens the table that is cached under `key`, and first makes it with `encode` if it is missing or damaged.

    One process writes the file under a lock and renames it into place. The others wait, and then read it.
    """
    file = Path(folder, f"{key}-{ROWS_VERSION}-{os.getuid()}.arrow")
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = FileLock(file.with_suffix(".lock"))
        is_ready = _is_intact(file)
        while not is_ready:
            try:
                with lock.acquire(timeout=5):
                    if not _is_intact(file):
                        _write(file, encode())
                    is_ready = True
            except TimeoutError:
                watchdog.beat()
    except OSError as error:
        raise UserError(
            f"The cache in {folder} cannot be written: {error}. Name another with --data_output_path."
        ) from None
    return datasets.Dataset.from_file(str(file))


def _is_intact(file: Path) -> bool:
    checksum = file.with_suffix(".checksum")
    return file.exists() and checksum.exists() and checksum.read_bytes() == file_digest(file).encode()


def _write(file: Path, batches: Iterable[list[Encoded]]) -> None:
    if file.exists():
        log.warn(f"The cache file {file} is damaged, so its rows are tokenized again.")
    draft = file.with_suffix(".partial")
    draft.unlink(missing_ok=True)
    # The file holds the user's text, and a folder that they name may be open to all.
    draft.touch(mode=0o600, exist_ok=False)
    with pa.OSFile(str(draft), "wb") as sink, pa.ipc.new_stream(sink, SCHEMA) as writer:
        for batch in batches:
            writer.write_batch(pa.RecordBatch.from_pylist([vars(row) for row in batch], SCHEMA))
    file.with_suffix(".checksum").write_text(file_digest(draft))
    draft.rename(file)
