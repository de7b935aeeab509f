"""A step's training and evaluation rows: read, tokenized, split and blended."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import datasets
import numpy as np
import xxhash

from dschat.utils import log
from dschat.utils.config import DataFlags, parse_shares
from dschat.utils.data.format import Example, Format
from dschat.utils.data.sources import Examples, SourceReader
from dschat.utils.data.splits import shuffled, split_rows
from dschat.utils.data.token_cache import batches_of, cached, content_key
from dschat.utils.data.tokenizing import DROPPED, Encoded, Note, RowEncoder
from dschat.utils.errors import UserError
from dschat.utils.job import watchdog
from dschat.utils.model.files.tokenizer import decode

HELD_BACK = (9, 1)


@dataclass(frozen=True)
class Part:
    """Some rows of one cached table."""

    table: datasets.Dataset
    key: str
    rows: np.ndarray

    def subset(self, indices: np.ndarray) -> "Part":
        return Part(self.table, self.key, self.rows[indices])

    @property
    def notes(self) -> np.ndarray:
        return self.table.data.column("notes").to_numpy()[self.rows]


class Rows:
    """The usable rows of some parts, in DeepSpeed-Chat's blended order. They stay on disk."""

    def __init__(self, parts: Sequence[Part], seed: int) -> None:
        self.parts = [part.subset(np.flatnonzero(part.notes & DROPPED == 0)) for part in parts]
        self.is_composed = any((part.notes & Note.IS_COMPOSED).any() for part in parts)
        self._ends = np.cumsum([0] + [len(part.rows) for part in self.parts])
        self._order = shuffled(len(self), seed) if len(parts) > 1 else np.arange(len(self))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Encoded:
        position = self._order[index]
        number = int(np.searchsorted(self._ends, position, side="right")) - 1
        part = self.parts[number]
        return Encoded(**part.table[int(part.rows[position - self._ends[number]])])

    @property
    def has_chats(self) -> bool:
        return any((part.notes & Note.IS_CHAT).any() for part in self.parts)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(b"".join(part.key.encode() + part.rows.tobytes() for part in self.parts))


def _tokenized(examples: Examples, encoder: RowEncoder, folder: str) -> Part:
    """The key is of the text alone. The file's name also covers the turns, by which chats are masked and cut."""
    structure = xxhash.xxh3_64()

    def texts() -> Iterator[tuple[str, list[str | None]]]:
        for place, one in examples():
            if row := one.conversation:
                turns = [
                    [row.prompt, *row.answers],
                    [answer and answer.closing for answer in one.answered],
                ] * one.is_chat
                kept = [turns, row.is_unwanted, encoder.conversation(one), encoder.asked(one)]
                structure.update(json.dumps(kept, default=str).encode())
            yield place, [*encoder.texts(one), encoder.columns(one), str(one.is_chat)]

    def characters(one: Example) -> int:
        return sum(len(text) for text in encoder.texts(one) if text)

    def batches() -> Iterator[list[Encoded]]:
        return map(encoder.encode, batches_of((example for _, example in examples()), characters))

    key = content_key(encoder.identity(), texts())
    table = cached(folder, f"{key}-{structure.hexdigest()}", batches)
    return Part(table, key, np.arange(len(table)))


def load_rows(
    flags: DataFlags, encoder: RowEncoder, template: str | None, whole_paths: Sequence[str] = (),
    format: Format | None = None,
) -> tuple[Rows, Rows]:  # fmt: skip
    """Training and evaluation rows. `whole_paths` are not shared with the other steps."""
    train, held_out, read = _parts(flags, encoder, template, [*flags.data_path, *whole_paths], format)
    rows = Rows(train, flags.seed)
    _report(rows, np.concatenate([part.notes for part in train]), read, flags, encoder)
    return rows, Rows(held_out, flags.seed)


def load_held_out(flags: DataFlags, encoder: RowEncoder, format: Format) -> Rows:
    """The rows that a run with the same flags would evaluate on."""
    paths = () if flags.eval_data_path else flags.data_path
    _, held_out, _ = _parts(flags, encoder, format.prompt_template, paths, format)
    rows, notes = Rows(held_out, flags.seed), np.concatenate([part.notes for part in held_out])
    if not len(rows):
        raise UserError(f"There are no held-out rows{_counts(notes, encoder)}. Name some with --eval_data_path.")
    log.say(f"Evaluating on {len(rows):,} of {len(notes):,} held-out rows{_counts(notes, encoder)}.")
    _show_first(rows, encoder)
    return rows


def _parts(
    flags: DataFlags, encoder: RowEncoder, template: str | None, paths: Sequence[str], format: Format | None
) -> tuple[list[Part], list[Part], int]:
    """For training and for evaluation, and the number of rows that were read for training."""
    watchdog.enter("preparing data")
    encoder = replace(encoder, drops_long_rows=flags.long_rows == "drop")
    reader = SourceReader(flags, encoder.tokenizer, template, encoder.purpose.answers, format)
    step, shares = encoder.purpose.step, parse_shares(flags.data_split)
    train: list[Part] = []
    held_out = [_tokenized(reader.open(name).train, encoder, flags.data_output_path) for name in flags.eval_data_path]
    read = 0
    for number, name in enumerate(paths):
        source = reader.open(name)
        parts = [_tokenized(source.train, encoder, flags.data_output_path)]
        if not len(parts[0].rows):
            raise UserError(f"The data {name} has no rows.")
        read += len(parts[0].rows)
        if source.eval and not flags.eval_data_path:
            parts.append(_tokenized(source.eval, encoder, flags.data_output_path))
        elif not flags.eval_data_path:
            parts = [parts[0].subset(rows) for rows in split_rows(len(parts[0].rows), HELD_BACK, flags.seed)]
            log.say(
                f"{name} has no evaluation split, so {len(parts[1].rows):,} rows are held back (see --eval_data_path)."
            )
        if number < len(flags.data_path):
            parts = [part.subset(split_rows(len(part.rows), shares, flags.seed)[step - 1]) for part in parts]
        train += parts[:1]
        held_out += parts[1:]
    return train, held_out, read


def _counts(notes: np.ndarray, encoder: RowEncoder) -> str:
    is_prompts = not encoder.purpose.answers
    limit = f"--{'max_prompt_seq_len' if is_prompts else 'max_seq_len'} {encoder.max_tokens}"
    meanings = {
        Note.EMPTY_PROMPT: "dropped for an empty prompt",
        Note.NO_ANSWER: "dropped for a missing answer",
        Note.UNWANTED: "dropped for the label false",
        Note.IDENTICAL_PAIR: f"skipped as pairs that are identical within {limit}",
        Note.NOTHING_TO_LEARN: f"dropped because the prompt fills {limit}",
        Note.CUT: f"cut to {limit}, losing their {'start' if is_prompts else 'end'}",
        Note.LOST_TURNS: f"shortened to {limit}, losing their oldest turns",
        Note.TOO_LONG: f"dropped for being longer than {limit}",
        Note.HAS_MARKER: "with a literal special token, read as that token (see --split_special_tokens)",
    }
    return "".join(f"; {n:,} {meaning}" for note, meaning in meanings.items() if (n := np.count_nonzero(notes & note)))


def _report(rows: Rows, notes: np.ndarray, read: int, flags: DataFlags, encoder: RowEncoder) -> None:
    step, counts = encoder.purpose.step, _counts(notes, encoder)
    share = f"--data_split {flags.data_split} gives step {step} {len(notes):,} of the {read:,} rows read"
    if not len(rows):
        alone = ",".join("1" if number == step else "0" for number in (1, 2, 3))
        advice = "" if len(notes) else f" --data_split {alone} gives it all of them."
        raise UserError(f"There are no {'pairs' if step == 2 else 'rows'} to train on: {share}{counts}.{advice}")
    log.say(f"Training on {len(rows):,} of {read:,} rows: {share}{counts}.")
    _show_first(rows, encoder)


def _show_first(rows: Rows, encoder: RowEncoder) -> None:
    first = rows[0]
    for label, tokens in (("Example", first.tokens), ("Its rejected twin", first.rejected)):
        if tokens:
            log.say(
                f"{label}, as the model sees it ({len(tokens)} tokens): "
                f"{decode(encoder.tokenizer, tokens, with_special_tokens=True)!r:.2000}"
            )
    if first.skipped or encoder.purpose.skips_prompt or encoder.purpose.skips_others:
        runs = np.split(counted := first.counted(), np.flatnonzero(np.diff(counted) > 1) + 1)
        texts = [decode(encoder.tokenizer, [first.tokens[at] for at in run], with_special_tokens=True) for run in runs]
        log.say(f"The loss counts only: {texts!r:.2000}")
