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
SPLITS = ("train", *EVAL_SPLITS)
DESCRIPTIONS = ("dataset_infos.json", "dataset_info.json", "croissant.json")
HIDDEN_PREFIXES = (".", "__", "~$", "_SUCCESS", "_delta_log", "_temporary")
FILLER_WORDS = {"", "v", "data", "dataset", "set", "split", "final", "part", "of"}
HUB_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
FILE_SUFFIXES = re.compile(r"(\.(jsonl?|ndjson|[ct]sv|parquet|arrow|xls.|txt|snappy|gz|bz2|xz|zst))+$")
CARD_WITH_CONFIGS = re.compile(rb"(?s)---\r?\n((?!\n---).)*?\bconfigs:")  # in a README's YAML front matter


def listed(names: Collection[object], most: int = 8) -> str:
    """Joins the first `most` names for a message, and counts the rest."""
    shown = ", ".join(str(name) for name in list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def _words_of(name: str) -> list[str]:
    """The words in the name of a file or a folder, without its suffixes, numbers and filler words."""
    stem = FILE_SUFFIXES.sub("", name.lower())
    return [word for word in re.split("[^a-z]+", stem) if word not in FILLER_WORDS]


def _split_of(relative: Path) -> str:
    """A file's split is the word that starts or ends its name, or else that of the nearest folder with such a word."""
    shard = HUB_SHARD.match(relative.name)
    if shard and shard[1].startswith(SPLITS):
        return shard[1]
    inner_words = []
    for part in reversed(relative.parts):
        words = _words_of(part)
        for split in SPLITS:
            if split in words[:1] + words[-1:]:
                return split
        inner_words += [split for split in EVAL_SPLITS if split in words]
    if inner_words:
        log.warn(
            f"{relative} is taken as training data, as {inner_words[0]!r} neither starts nor ends a name in its path."
        )
    return "train"


def _declared_files(folder: Path, config_name: str | None) -> dict[str, list[Path]] | None:
    """The files by split that a download from the hub lists at the top of its README. None if it lists none."""
    card = folder / "README.md"
    if not (card.is_file() and CARD_WITH_CONFIGS.match(card.read_bytes())):
        return None
    with errors_of_datasets(str(folder), "does not match the list of files in its README.md"):
        declared = datasets.load_dataset_builder(str(folder), config_name).config.data_files
    return {str(split): [Path(file) for file in files] for split, files in declared.items()}


def _has_part_starting_with(relative: Path, prefixes: str | tuple[str, ...]) -> bool:
    return any(part.startswith(prefixes) for part in relative.parts)


def _visible_files(folder: Path) -> list[Path]:
    files = []
    for file in sorted(folder.rglob("*")):
        if not _has_part_starting_with(file.relative_to(folder), HIDDEN_PREFIXES) and file.is_file():
            files.append(file)
    return files


def _split_by_names(folder: Path, files: list[Path], suffixes: Collection[str]) -> dict[str, list[Path]]:
    splits: dict[str, list[Path]] = {}
    for file in files:
        relative = file.relative_to(folder)
        # Spark and Hadoop start the names of their bookkeeping files with an underscore.
        is_bookkeeping = file.name in DESCRIPTIONS or _has_part_starting_with(relative, "_")
        if kind_of(file) in suffixes and not is_bookkeeping:
            splits.setdefault(_split_of(relative), []).append(file)
    return splits


def files_by_split(folder: Path, config_name: str | None, suffixes: Collection[str]) -> dict[str, list[Path]]:
    """Groups a folder's data files as its README says, or else by their names, and logs the result."""
    files = _visible_files(folder)
    splits = _declared_files(folder, config_name)
    if splits is None:
        splits = _split_by_names(folder, files, suffixes)
    if not splits:
        raise UserError(f"The folder {folder} holds no data files ({', '.join(suffixes)}).")
    used = {file.resolve() for split_files in splits.values() for file in split_files}
    unused = [file.relative_to(folder) for file in files if file.resolve() not in used]
    if unused:
        log.say_once(f"Files of {folder} that are not used: {listed(unused)}.")
    for split, split_files in splits.items():
        names = [file.name for file in split_files]
        log.say_once(f"The split {split} of {folder} is {listed(names)}.")
    return splits
