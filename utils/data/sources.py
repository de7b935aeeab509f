"""From a --data_path value to its training and evaluation examples."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.config import DataFlags
from dschat.utils.data.conversation import Conversation
from dschat.utils.data.files import EXCEL_SUFFIXES, TABLE_SUFFIXES, is_saved_dataset, load_splits, read_rows
from dschat.utils.data.folders import EVAL_SPLITS, files_by_split, listed
from dschat.utils.data.format import Example, Format
from dschat.utils.data.layout import Layout, known_names
from dschat.utils.data.named import LOCAL_JSON, NAMED_SETS, NamedSet, named_set
from dschat.utils.data.table_rows import data_sheets, excel_rows
from dschat.utils.data.text_lines import PlacedRows, kind_of
from dschat.utils.errors import UserError, brief
from dschat.utils.job import watchdog
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.user_code import load_from_file

Table = Callable[[], PlacedRows]
Examples = Callable[[], Iterator[tuple[str, Example]]]  # each with its place; it can be gone through again
CHECKOUT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Source:
    train: Examples
    eval: Examples | None


def _numbered(name: str, rows: Any) -> PlacedRows:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _verbatim(place: str, example: Example, row: Any) -> Conversation:
    """A named set or a subclass has laid out its own texts."""
    columns = {name: value for name, value in row.items() if name != "prompt"} if isinstance(row, dict) else {}
    answers = example.chosen or None, example.rejected or None
    return Conversation(example.prompt or "", answers, is_verbatim=True, columns=columns, place=place)


def _lines_as_rows(table: Table) -> PlacedRows:
    return ((place, {"text": row["text"].removesuffix("\n")}) for place, row in table() if row["text"].strip())


def find_tables(
    name: str,
    encoding: str,
    known: Collection[str],
    config_name: str | None = None,
    suffixes: tuple[str, ...] = TABLE_SUFFIXES,
) -> dict[str, list[Table]]:
    """By split. A workbook's sheets count as splits.

    `name` may end in `:CONFIGURATION`, for a hub set or its download, and then in `@SPLIT`, to use that split alone.
    """
    path = Path(name).expanduser()
    if path.is_file() and kind_of(path) in EXCEL_SUFFIXES:
        return {sheet: [partial(excel_rows, path, known, sheet)] for sheet in data_sheets(path, known)}
    if path.is_file() and kind_of(path) == ".txt" and ".txt" not in suffixes:
        return {"train": [partial(_lines_as_rows, partial(read_rows, path, encoding, known))]}
    if path.is_file():
        return {"train": [partial(read_rows, path, encoding, known)]}
    if not path.exists() and (chosen := re.fullmatch(r"(.+)@([\w. -]+)", name)):
        splits = find_tables(chosen[1], encoding, known, config_name, suffixes)
        if chosen[2] not in splits:
            raise UserError(f"The data {chosen[1]} has no split {chosen[2]}, only {', '.join(splits)}.")
        return {"train": splits[chosen[2]]}
    if not path.exists() and ":" in name and (folder := Path(name.rpartition(":")[0]).expanduser()).is_dir():
        path, config_name = folder, name.rpartition(":")[2]
    if not path.exists() and (
        path.is_absolute() or name.startswith(".") or kind_of(path) in suffixes or name.count("/") > 1
    ):
        raise UserError(f"The data {name} does not exist.")
    if not path.exists() or is_saved_dataset(path):
        place, _, configuration = (str(path), "", "") if path.exists() else name.partition(":")
        loaded = load_splits(place, configuration or config_name)
        return {split: [partial(_numbered, f"{name} ({split})", rows)] for split, rows in loaded.items()}
    splits_of_files = files_by_split(path, config_name, suffixes).items()
    return {split: [partial(read_rows, file, encoding, known) for file in files] for split, files in splits_of_files}


def training_split(name: str, splits: Collection[str]) -> str:
    candidates = ["train"] if "train" in splits else [split for split in splits if "train" in split] or list(splits)
    if len(candidates) > 1:
        raise UserError(
            f"The data {name} has no split called train, only {', '.join(splits)}. "
            f"Choose one, as in {name}@{candidates[0]}."
        )
    return candidates[0]


def prompt_record(flags: DataFlags, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The start of what is saved with a model; its `Format` adds the rest. `saved` is that of the model before."""
    template = saved.get("prompt_template") if flags.prompt_template is None else flags.prompt_template
    is_plain = not any(named_set(name) or ".py:" in name for name in flags.data_path)
    return {"prompt_template": template or None, "plain_prompts": is_plain}


class SourceReader:
    """`answers` is how many the step needs from a row: 0, 1 or 2."""

    def __init__(
        self, flags: DataFlags, tokenizer: Tokenizer, template: str | None, answers: int, format: Format | None = None
    ) -> None:
        self.flags, self.tokenizer, self.template, self.answers = flags, tokenizer, template, answers
        self.format = format or Format(tokenizer, template).with_flags(flags)
        self._layouts: dict[Table, Layout | None] = {}

    def open(self, name: str) -> Source:
        if match := re.fullmatch(r"(.+?\.py):(\w*)(?::(.*))?", name):
            return self._from_class(load_from_file(match[1], match[2], "--data_path"), match[3] or "", name)
        named = named_set(name)
        if isinstance(named, type):
            return self._from_class(named, name, name)
        tables = self._tables(name, named)
        train = training_split(name, tables)
        held_out = next((s for s in ([named.eval_split] if named else EVAL_SPLITS) if s in tables and s != train), None)
        flags = self.flags
        if unused := [split for split in tables if split not in (train, None if flags.eval_data_path else held_out)]:
            log.say_once(f"Splits of {name} that are not used: {listed(unused)}.")
        has_own_layout = flags.prompt_column or flags.chosen_column or flags.rejected_column or flags.prompt_template
        read = partial(self._by_name, name, named) if named and not has_own_layout else self._by_columns
        return Source(partial(read, tables[train]), partial(read, tables[held_out]) if held_out else None)

    def _tables(self, name: str, named: NamedSet | None) -> dict[str, list[Table]]:
        find = partial(find_tables, encoding=self.flags.data_encoding, known=known_names(self.flags, self.template))
        if Path(name).exists() or not named:
            return find(name)
        if named is not NAMED_SETS[LOCAL_JSON]:
            return find(named.hub_id or name)
        folder = Path("data") if Path("data/train.json").exists() else CHECKOUT / "data"
        return {split: find(str(folder / f"{split}.json"))["train"] for split in ("train", "eval")}

    def _layout(self, table: Table) -> Layout | None:
        """From a pass of its own over the whole table. None if that has no rows."""

        def rows() -> Iterator[dict[str, Any]]:
            for _, row in table():
                watchdog.beat()
                yield row

        if table not in self._layouts:
            name = next((place.rpartition(", ")[0] for place, _ in table()), None)
            self._layouts[table] = layout = (
                Layout(name, rows(), self.flags, self.template, self.answers) if name else None
            )
            if layout:
                log.say_once(f"Columns of {name}: {layout.describe()}")
        return self._layouts[table]

    def _by_columns(self, tables: list[Table]) -> Iterator[tuple[str, Example]]:
        for table in tables:
            if layout := self._layout(table):
                for place, row in table():
                    yield place, self.format.render(layout.conversation(place, row), self.answers)

    def _by_name(self, name: str, named: NamedSet, tables: list[Table]) -> Iterator[tuple[str, Example]]:
        log.say_once(f"Columns of {name}: as in DeepSpeed-Chat")
        for table in tables:
            for place, row in table():
                try:
                    conversation = _verbatim(place, named.example(row), row)
                except KeyError as error:
                    raise UserError(f"{place} lacks the field {error}, which {name} has.") from None
                except (TypeError, ValueError) as error:
                    raise UserError(f"{place} is not laid out like a row of {name}: {error}") from None
                yield place, self.format.render(conversation, self.answers)

    def _from_class(self, cls: Any, path: str, name: str) -> Source:
        log.say_once(f"Columns of {name}: by the methods of {cls.__name__}")
        methods = ("get_prompt", "get_prompt_and_chosen", "get_prompt_and_rejected")[: 1 + self.answers]

        def call(place: str, function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return function(*arguments)
            except UserError:
                raise
            except Exception as error:
                raise UserError(f"{place}: {function.__name__} raised {type(error).__name__}: {brief(error)}") from None

        def read(rows: Any) -> Iterator[tuple[str, Example]]:
            for place, row in _numbered(name, rows):
                texts = [call(place, getattr(dataset, method), row) for method in methods]
                if wrong := [m for m, text in zip(methods, texts, strict=True) if not isinstance(text, str | None)]:
                    raise UserError(f"{place}: {wrong[0]} must return text or None.")
                yield place, self.format.render(_verbatim(place, Example(*texts), row), self.answers)

        dataset = call(
            name, cls, self.flags.data_output_path, self.flags.seed, int(os.environ.get("LOCAL_RANK", -1)), path
        )
        train, held_out = call(name, dataset.get_train_data), call(name, dataset.get_eval_data)
        if train is None:
            raise UserError(f"{name}: get_train_data returned None.")
        return Source(partial(read, train), None if held_out is None else partial(read, held_out))
