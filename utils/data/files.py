"""Rows from a file of any kind, each with its place in the file, and data sets that the datasets library reads."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pyarrow.parquet
from huggingface_hub import HfFileSystem

from dschat.utils.data.json_rows import json_rows
from dschat.utils.data.table_rows import csv_rows, excel_rows
from dschat.utils.data.text_lines import OPENERS, PlacedRows, kind_of, open_bytes, read_lines
from dschat.utils.errors import UserError, brief
from dschat.utils.job import watchdog

TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".xlsm")
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
ROWS_AT_A_TIME = 64  # few, since rows may be long
ADVICE_BY_KIND = {".zip": " Unpack it first.", ".tar": " Unpack it first.", ".xls": " Save it as .xlsx."}
DATASETS_BUILDERS = {"jsonl": "json", "txt": "text"}  # for the suffixes that are not a builder's name
CONVERTED_REVISION = "refs/convert/parquet"  # the hub's own copy of every public data set


def _arrow_rows(file: Path) -> PlacedRows:
    try:
        with open_bytes(file) as stream:
            if kind_of(file) == ".parquet":
                parquet = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                batches = parquet.iter_batches(ROWS_AT_A_TIME)
            else:
                batches = pyarrow.ipc.open_stream(stream)
            rows = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield f"{file}, row {number}", row
    except (pyarrow.ArrowException, OSError, EOFError) as error:
        raise UserError(f"{file} is not readable {kind_of(file)[1:].capitalize()}: {brief(error)}") from None


def read_rows(file: Path, encoding: str, known: Collection[str]) -> PlacedRows:
    """Reads a file with the reader that its suffix names.

    `known` are lower-case column names, by which a header is told from a title.
    """
    kind = kind_of(file)
    if kind in (".parquet", ".arrow"):
        return _arrow_rows(file)
    if kind in (".csv", ".tsv"):
        return csv_rows(file, encoding, known)
    if kind in EXCEL_SUFFIXES:
        return excel_rows(file, known)
    if kind == ".txt":
        lines = enumerate(read_lines(file, encoding), 1)
        return ((f"{file}, line {number}", {"text": line}) for number, line in lines)
    if kind not in TABLE_SUFFIXES:
        advice = ADVICE_BY_KIND.get(kind, "")
        raise UserError(
            f"{file} is of no known kind. Data files end in {', '.join(TABLE_SUFFIXES)}, and may be compressed as "
            f"{', '.join(OPENERS)}.{advice}"
        )
    return json_rows(file, encoding, known)


def is_saved_dataset(path: Path) -> bool:
    """Whether the datasets library's `save_to_disk` wrote this folder."""
    return (path / "dataset_dict.json").exists() or (path / "state.json").exists()


@contextmanager
def errors_of_datasets(name: str, failure: str) -> Iterator[None]:
    """Turns any error of the datasets library into a `UserError` that reads "The data <name> <failure>"."""
    try:
        yield
    except Exception as error:  # the hub, the network and each file format raise different types
        if str(error).startswith("Config name is missing"):
            choices = str(error).splitlines()[1]
            raise UserError(f"The data {name} needs a configuration, as in {name}:NAME. {choices}") from None
        raise UserError(f"The data {name} {failure}: {brief(error)}") from None


def _from_hub(name: str, config_name: str | None) -> Any:
    """Loads a hub data set. A set that needs a loading script is read from the hub's Parquet copy instead."""
    try:
        return datasets.load_dataset(name, config_name)
    except RuntimeError as error:
        if "Dataset scripts are no longer supported" not in str(error):
            raise
    # The Parquet copy has a folder for each configuration. Unless a folder is named, they would all be read together.
    entries: list[Any] = HfFileSystem().ls(f"datasets/{name}@{CONVERTED_REVISION}")
    folders = [entry["name"].rpartition("/")[2] for entry in entries if entry["type"] == "directory"]
    if config_name is None and len(folders) > 1:
        raise ValueError(f"Config name is missing.\nIt has: {', '.join(folders)}.")
    return datasets.load_dataset(name, revision=CONVERTED_REVISION, data_dir=config_name or folders[0])


def load_splits(name: str, config_name: str | None = None) -> Mapping[str, Any]:
    """Loads the splits of a hub data set, a `save_to_disk` folder or a file through the datasets library."""
    with errors_of_datasets(name, "is no file or folder here, and did not load from the hub or its cache"):
        if is_saved_dataset(Path(name)):
            loaded = datasets.load_from_disk(name)
        elif Path(name).is_file():
            suffix = Path(name).suffix[1:].lower()
            loaded = datasets.load_dataset(DATASETS_BUILDERS.get(suffix, suffix), data_files=name)
        else:
            with watchdog.patient():
                loaded = _from_hub(name, config_name)
    return loaded if isinstance(loaded, Mapping) else {"train": loaded}
