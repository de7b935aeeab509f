"""From a --data_path value to its training and evaluation examples."""

import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.data.columns import known_names
from dschat.utils.data.conversation import Conversation
from dschat.utils.data.files import EXCEL_SUFFIXES, TABLE_SUFFIXES, is_saved_dataset, load_splits, read_rows
from dschat.utils.data.folders import EVAL_SPLITS, files_by_split, listed
from dschat.utils.data.format import Example, Format
from dschat.utils.data.layout import Layout
from dschat.utils.data.named import LOCAL_JSON, NAMED_SETS, NamedSet, named_set
from dschat.utils.data.table_rows import data_sheets, excel_rows
from dschat.utils.data.text_lines import PlacedRows, Row, kind_of
from dschat.utils.errors import UserError, brief
from dschat.utils.flags.resumed import EVAL_STATE
from dschat.utils.flags.shared import EMPTY_ROWS, DataFlags
from dschat.utils.job import watchdog
from dschat.utils.user_code import load_from_file

# A table and a set of examples are functions that start a new pass, so that they can be read several times.
Table = Callable[[], PlacedRows]
Examples = Callable[[], Iterator[tuple[str, Example]]]  # each example comes with its place
SAMPLED_ROWS = "rows.jsonl"
EMPTY_TRAINING_ROWS = 4096
EMPTY_EVAL_ROWS = 500
CHECKOUT = Path(__file__).resolve().parents[2]
WITH_SPLIT = re.compile(r"(.+)@([\w. -]+)")  # NAME@SPLIT
USER_CLASS = re.compile(r"(.+?\.py):(\w*)(?::(.*))?")  # file.py:Class[:PATH]


@dataclass(frozen=True)
class Source:
    """The examples that a --data_path value names. `eval` is None if the data has no evaluation split."""

    train: Examples
    eval: Examples | None


def _numbered(name: str, rows: Any) -> PlacedRows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _verbatim(place: str, example: Example, row: Any) -> Conversation:
    """The conversation of a row whose texts a named set or a `PromptRawDataset` has laid out already."""
    columns = {name: value for name, value in row.items() if name != "prompt"} if isinstance(row, dict) else {}
    answers = (example.chosen or None, example.rejected or None)
    return Conversation(example.prompt or "", answers, is_verbatim=True, columns=columns, place=place)


def _lines_as_rows(table: Table) -> PlacedRows:
    """Each line of a text file that is not blank is a row, without its line break."""
    for place, row in table():
        if row["text"].strip():
            yield place, {"text": row["text"].removesuffix("\n")}


def _tables_of_file(
    file: Path, encoding: str, known: Collection[str], suffixes: tuple[str, ...]
) -> dict[str, list[Table]]:
    if kind_of(file) in EXCEL_SUFFIXES:
        return {sheet: [partial(excel_rows, file, known, sheet)] for sheet in data_sheets(file, known)}
    table = partial(read_rows, file, encoding, known)
    if kind_of(file) == ".txt" and ".txt" not in suffixes:
        return {"train": [partial(_lines_as_rows, table)]}
    return {"train": [table]}


def _tables_of_splits(name: str, splits: Mapping[str, Any]) -> dict[str, list[Table]]:
    """Wraps the splits that the datasets library has loaded."""
    return {split: [partial(_numbered, f"{name} ({split})", rows)] for split, rows in splits.items()}


def find_tables(
    name: str,
    encoding: str,
    known: Collection[str],
    config_name: str | None = None,
    suffixes: tuple[str, ...] = TABLE_SUFFIXES,
) -> dict[str, list[Table]]:
    """Finds the tables of a file, a folder or a hub data set, by split. A workbook's sheets count as splits.

    `name` may end in `:CONFIGURATION`, for a hub set or its download, and then in `@SPLIT`, to use that split alone.
    """
    path = Path(name).expanduser()
    if (path / EVAL_STATE).exists() and (path / SAMPLED_ROWS).is_file():  # the folder of `dschat sample`
        path /= SAMPLED_ROWS
    if path.is_file():
        return _tables_of_file(path, encoding, known, suffixes=suffixes)

    with_split = WITH_SPLIT.fullmatch(name)
    if with_split and not path.exists():
        whole_name, split = with_split.groups()
        tables = find_tables(whole_name, encoding, known, config_name=config_name, suffixes=suffixes)
        if split not in tables:
            raise UserError(f"The data {whole_name} has no split {split}, only {', '.join(tables)}.")
        return {"train": tables[split]}

    if ":" in name and not path.exists():
        folder_name, _, configuration = name.rpartition(":")
        folder = Path(folder_name).expanduser()
        if folder.is_dir():
            path = folder
            config_name = configuration

    if not path.exists():
        is_no_hub_id = path.is_absolute() or name.startswith(".") or kind_of(path) in suffixes or name.count("/") > 1
        if is_no_hub_id:
            raise UserError(f"The data {name} does not exist.")
        hub_id, _, configuration = name.partition(":")
        return _tables_of_splits(name, load_splits(hub_id, configuration or config_name))
    if is_saved_dataset(path):
        return _tables_of_splits(name, load_splits(str(path), config_name))

    tables = {}
    for split, files in files_by_split(path, config_name, suffixes).items():
        tables[split] = [partial(read_rows, file, encoding, known) for file in files]
    return tables


def training_split(name: str, splits: Collection[str]) -> str:
    """The split called train, or else the only split with that word in its name, or else the only split."""
    if "train" in splits:
        return "train"
    candidates = [split for split in splits if "train" in split] or list(splits)
    if len(candidates) > 1:
        raise UserError(
            f"The data {name} has no split called train, only {', '.join(splits)}. "
            f"Choose one, as in {name}@{candidates[0]}."
        )
    return candidates[0]


def prompt_record(flags: DataFlags, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Starts the record that is saved with a model; its `Format` adds the rest. `saved` is the old model's record."""
    template = saved.get("prompt_template") if flags.prompt_template is None else flags.prompt_template
    is_plain = not any(named_set(name) or ".py:" in name for name in flags.data_path)
    return {"prompt_template": template or None, "plain_prompts": is_plain}


def _call_user_code(place: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{place}: {function.__name__} raised {type(error).__name__}: {brief(error)}") from None


def _rows_with_heartbeat(table: Table) -> Iterator[Row]:
    for _, row in table():
        watchdog.beat()
        yield row


class SourceReader:
    """Opens --data_path values as examples in a model's format.

    `answers` is how many answers the step needs from a row: 0, 1 or 2. If it `is_rated`, it needs to know whether
    each is good, and takes a pair as a good answer and a bad one.
    """

    def __init__(self, flags: DataFlags, format: Format, answers: int, is_rated: bool = False) -> None:
        self.flags = flags
        self.format = format
        self.template = format.prompt_template
        self.answers = answers
        self.is_rated = is_rated
        self._layouts: dict[Table, Layout | None] = {}

    def open(self, name: str) -> Source:
        """Finds the splits of a --data_path value. Their rows are read only when their examples are asked for."""
        if name == EMPTY_ROWS:
            return Source(partial(self._empty_rows, EMPTY_TRAINING_ROWS), partial(self._empty_rows, EMPTY_EVAL_ROWS))
        if match := USER_CLASS.fullmatch(name):
            file, class_name, path = match.groups()
            return self._from_class(load_from_file(file, class_name, "--data_path"), path or "", name)
        named = named_set(name)
        if isinstance(named, type):
            return self._from_class(named, name, name)

        flags = self.flags
        tables = self._tables(name, named)
        train = training_split(name, tables)
        eval_splits = [named.eval_split] if named else EVAL_SPLITS
        held_out = next((split for split in eval_splits if split in tables and split != train), None)
        used = [train] if flags.eval_data_path else [train, held_out]
        unused = [split for split in tables if split not in used]
        if unused:
            log.say_once(f"Splits of {name} that are not used: {listed(unused)}.")

        flags_set_layout = flags.prompt_column or flags.chosen_column or flags.rejected_column or flags.prompt_template
        read = partial(self._by_name, name, named) if named and not flags_set_layout else self._by_columns
        eval_examples = partial(read, tables[held_out]) if held_out else None
        return Source(partial(read, tables[train]), eval_examples)

    def _empty_rows(self, count: int) -> Iterator[tuple[str, Example]]:
        """For an environment that needs no data, since its `reset` makes up each task."""
        return itertools.repeat(("An empty row", self.format.render(Conversation(""), self.answers)), count)

    def _tables(self, name: str, named: NamedSet | None) -> dict[str, list[Table]]:
        known = known_names(self.flags, self.template)
        find = partial(find_tables, encoding=self.flags.data_encoding, known=known)
        if Path(name).exists() or not named:
            return find(name)
        if named is not NAMED_SETS[LOCAL_JSON]:
            return find(named.hub_id or name)
        folder = Path("data") if Path("data/train.json").exists() else CHECKOUT / "data"
        return {split: find(str(folder / f"{split}.json"))["train"] for split in ("train", "eval")}

    def _find_layout(self, table: Table) -> Layout | None:
        """Decides the layout in a pass over the whole table. None if the table has no rows."""
        name = next((place.rpartition(", ")[0] for place, _ in table()), None)
        if not name:
            return None
        rows = _rows_with_heartbeat(table)
        layout = Layout(
            name,
            rows,
            self.flags,
            self.template,
            answers=self.answers,
            may_lack_prompt=self.format.awaits_observation,
            is_rated=self.is_rated,
        )
        log.say_once(f"Columns of {name}: {layout.describe()}")
        return layout

    def _examples(self, conversation: Conversation) -> Iterator[tuple[str, Example]]:
        yield conversation.place, self.format.render(conversation, self.answers)
        if self.is_rated and any(conversation.answers[1:]):
            rejected = replace(conversation, answers=conversation.answers[1:], is_unwanted=True)
            yield conversation.place, self.format.render(rejected, self.answers)

    def _by_columns(self, tables: list[Table]) -> Iterator[tuple[str, Example]]:
        """Yields examples that are laid out as each table's columns suggest."""
        for table in tables:
            if table not in self._layouts:
                self._layouts[table] = self._find_layout(table)
            if layout := self._layouts[table]:
                for place, row in table():
                    yield from self._examples(layout.conversation(place, row))

    def _by_name(self, name: str, named: NamedSet, tables: list[Table]) -> Iterator[tuple[str, Example]]:
        """Yields examples that are laid out as DeepSpeed-Chat lays out this set."""
        log.say_once(f"Columns of {name}: as in DeepSpeed-Chat")
        for table in tables:
            for place, row in table():
                try:
                    conversation = _verbatim(place, named.example(row), row)
                except KeyError as error:
                    raise UserError(f"{place} lacks the field {error}, which {name} has.") from None
                except (TypeError, ValueError) as error:
                    raise UserError(f"{place} is not laid out like a row of {name}: {error}") from None
                yield from self._examples(conversation)

    def _by_methods(self, name: str, dataset: Any, rows: Any) -> Iterator[tuple[str, Example]]:
        """Yields examples that are laid out by the methods of a `PromptRawDataset`."""
        methods = ("get_prompt", "get_prompt_and_chosen", "get_prompt_and_rejected")
        methods_used = methods if self.is_rated else methods[: 1 + self.answers]
        for place, row in _numbered(name, rows):
            texts = [_call_user_code(place, getattr(dataset, method), row) for method in methods_used]
            for method, text in zip(methods_used, texts, strict=True):
                if not isinstance(text, str | None):
                    raise UserError(f"{place}: {method} must return text or None.")
            conversation = _verbatim(place, Example(*texts), row)
            yield from self._examples(conversation)

    def _from_class(self, cls: Any, path: str, name: str) -> Source:
        """Opens a subclass of `PromptRawDataset`. `path` is the last argument of its constructor."""
        log.say_once(f"Columns of {name}: by the methods of {cls.__name__}")
        local_rank = int(os.environ.get("LOCAL_RANK", -1))
        arguments = (self.flags.cache_folder, self.flags.seed, local_rank, path)
        dataset = _call_user_code(name, cls, *arguments)
        train_rows = _call_user_code(name, dataset.get_train_data)
        eval_rows = _call_user_code(name, dataset.get_eval_data)
        if train_rows is None:
            raise UserError(f"{name}: get_train_data returned None.")
        read = partial(self._by_methods, name, dataset)
        eval_examples = None if eval_rows is None else partial(read, eval_rows)
        return Source(partial(read, train_rows), eval_examples)
