"""Which files of a folder hold data, and which split each belongs to."""

import re
from collections.abc import Collection
from pathlib import Path

import datasets

from dschat.utils import log
from dschat.utils.data.files import errors_of_datasets
from dschat.utils.data.text_lines import kind_of
from dschat.utils.errors import UserError

EVAL_SPLITS = ("eval", "evaluation", "validation", "valid", "val", "dev", "test")  # in order of preference
DESCRIPTIONS = ("dataset_infos.json", "dataset_info.json", "croissant.json")
FILLER_WORDS = {"", "v", "data", "dataset", "set", "split", "final", "part", "of"}
HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")


def listed(names: Collection[object], most: int = 8) -> str:
    shown = ", ".join(map(str, list(names)[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def _split_of(relative: Path) -> str:
    """By the word that starts or ends the file's name, or else the name of the nearest folder that has such a word."""
    if (shard := HUB_SHARD.match(relative.name)) and re.match("|".join(("train", *EVAL_SPLITS)), shard[1]):
        return shard[1]
    inside = None
    for part in reversed(relative.parts):
        stem = re.sub(r"(\.(jsonl?|ndjson|[ct]sv|parquet|arrow|xls.|txt|snappy|gz|bz2|xz|zst))+$", "", part.lower())
        words = [word for word in re.split("[^a-z]+", stem) if word not in FILLER_WORDS]
        if split := next((name for name in ("train", *EVAL_SPLITS) if name in words[:1] + words[-1:]), None):
            return split
        inside = inside or next((name for name in EVAL_SPLITS if name in words), None)
    if inside:
        log.warn(f"{relative} is taken as training data, as {inside!r} neither starts nor ends a name in its path.")
    return "train"


def _declared_files(folder: Path, config_name: str | None) -> dict[str, list[Path]] | None:
    """A set that was downloaded from the hub lists its configurations and splits at the top of its README."""
    card = folder / "README.md"
    if not (card.is_file() and re.match(rb"(?s)---\r?\n((?!\n---).)*?\bconfigs:", card.read_bytes())):
        return None
    with errors_of_datasets(str(folder), "does not match the list of files in its README.md"):
        declared = datasets.load_dataset_builder(str(folder), config_name).config.data_files
    return {str(split): [Path(file) for file in files] for split, files in declared.items()}


def files_by_split(folder: Path, config_name: str | None, suffixes: Collection[str]) -> dict[str, list[Path]]:
    hidden = (".", "__", "~$", "_SUCCESS", "_delta_log", "_temporary")
    files = [
        file
        for file in sorted(folder.rglob("*"))
        if not any(part.startswith(hidden) for part in file.relative_to(folder).parts)
    ]
    files = [file for file in files if file.is_file()]
    splits = _declared_files(folder, config_name)
    if splits is None:
        splits = {}
        for file in files:
            if kind_of(file) in suffixes and file.name not in DESCRIPTIONS:
                splits.setdefault(_split_of(file.relative_to(folder)), []).append(file)
    if not splits:
        raise UserError(f"The folder {folder} holds no data files ({', '.join(suffixes)}).")
    used = {file.resolve() for own in splits.values() for file in own}
    if unused := [file.relative_to(folder) for file in files if file.resolve() not in used]:
        log.say_once(f"Files of {folder} that are not used: {listed(unused)}.")
    for split, own in splits.items():
        log.say_once(f"The split {split} of {folder} is {listed([file.name for file in own])}.")
    return splits
