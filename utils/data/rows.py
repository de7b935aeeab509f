"""A step's training and evaluation rows: read, tokenized, split and blended."""

import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import datasets
import numpy as np
import pyarrow.compute
import xxhash

from dschat.utils import log
from dschat.utils.data.format import Example, Format
from dschat.utils.data.named import named_set
from dschat.utils.data.sources import Examples, SourceReader
from dschat.utils.data.splits import is_held_out, shuffled, split_rows
from dschat.utils.data.token_cache import batches_of, cached, content_key
from dschat.utils.data.tokenizing import DROPPED, Encoded, Note, RowEncoder
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import ORIGINAL_SPLIT, DataFlags, parse_shares
from dschat.utils.job import watchdog
from dschat.utils.model.files.tokenizer import decode

HELD_BACK = (9, 1)  # the shares for training and for evaluation, where DeepSpeed-Chat holds rows back
UNCUT = 2**24  # a limit of more tokens than any row has
MOST_DROPPED = 1 / 20  # the largest share of rows that a limit may drop unasked


@dataclass(frozen=True)
class Part:
    """Some rows of one cached table."""

    table: datasets.Dataset
    key: str
    rows: np.ndarray
    prompts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.uint64))  # a hash for each row of the table
    origin: str = ""  # a hash of the table's rows as their source has them, before any format
    max_tokens: int = UNCUT  # a longer row is dropped
    keeps_bare_prompts: bool = False  # DeepSpeed-Chat trains on rows that have lost all of their answer

    def subset(self, indices: np.ndarray) -> "Part":
        return replace(self, rows=self.rows[indices])

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each row. A pair has the length of its longer text."""
        chosen = pyarrow.compute.list_value_length(self.table.data.column("tokens")).to_numpy()
        rejected = pyarrow.compute.list_value_length(self.table.data.column("rejected")).to_numpy()
        return np.maximum(chosen, rejected)[self.rows]

    @property
    def notes(self) -> np.ndarray:
        """The flags of `Note` for each row, including those that follow from this part's settings."""
        notes = self.table.data.column("notes").to_numpy()[self.rows].astype(int)
        notes[self.lengths > self.max_tokens] |= Note.TOO_LONG
        if not self.keeps_bare_prompts:
            notes[(notes & Note.ONLY_PROMPT) > 0] = Note.NOTHING_TO_LEARN
        return notes

    @property
    def source(self) -> str:
        """A hash that is the same for any rows of the same data, whatever their tokens."""
        return xxhash.xxh3_64_hexdigest(self.prompts.tobytes())


class Rows:
    """The usable rows of some parts, in DeepSpeed-Chat's blended order. They stay on disk."""

    def __init__(self, parts: Sequence[Part], seed: int) -> None:
        self.parts = [part.subset(np.flatnonzero((part.notes & DROPPED) == 0)) for part in parts]
        self.is_composed = any((part.notes & Note.IS_COMPOSED).any() for part in parts)
        self._ends = np.cumsum([0] + [len(part.rows) for part in self.parts])
        self._order = shuffled(len(self), seed) if len(parts) > 1 else np.arange(len(self))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: int) -> Encoded:
        position = self._order[index]
        number = int(np.searchsorted(self._ends, position, side="right")) - 1
        part = self.parts[number]
        row = int(part.rows[position - self._ends[number]])
        return Encoded(**part.table[row])

    @property
    def has_chats(self) -> bool:
        return self.count(Note.IS_CHAT) > 0

    def count(self, note: Note) -> int:
        return sum(int(np.count_nonzero(part.notes & note)) for part in self.parts)

    @property
    def sources(self) -> list[str]:
        return [part.source for part in self.parts]

    @property
    def digest(self) -> str:
        """A hash of which rows these are, and of the texts and settings that made them."""
        return xxhash.xxh3_128_hexdigest(b"".join(part.key.encode() + part.rows.tobytes() for part in self.parts))

    @property
    def origin(self) -> str:
        """A hash of which prompts these are, which the tools that are shown with them do not change."""
        return xxhash.xxh3_128_hexdigest(b"".join(part.origin.encode() + part.rows.tobytes() for part in self.parts))


def _prompt_hash(example: Example, seed: int) -> int:
    """Hashes the prompt as its row has it, so that every step and every model holds out the same rows."""
    asked = example.asked
    prompt = [asked.prompt or asked.row, asked.context] if asked else example.prompt
    return xxhash.xxh3_64_intdigest(json.dumps(prompt, default=str).encode(), seed)


def _warn_of_unused_weights(example: Example, encoder: RowEncoder) -> None:
    if not (example.is_chat and example.conversation and encoder.purpose.predicts):
        return
    if encoder.purpose.skips_prompt or encoder.skips_others(example):
        return
    chats = [chat for chat in example.conversation.answers if chat]
    if any(not message.get("weight", 1) for chat in chats for message in chat):
        log.warn("Some replies are marked as not to be learned, but --loss_on all trains every token.")


def _structure(example: Example, encoder: RowEncoder) -> bytes:
    """What shapes an example's row beside its text, such as the turns by which a chat is masked and cut."""
    conversation = example.conversation
    if not conversation:
        return b""
    turns: list[object] = []
    if example.is_chat:
        closings = [answer.closing if answer else None for answer in example.answered]
        turns = [[conversation.prompt, *conversation.answers], closings]
    structure = [turns, conversation.is_unwanted, encoder.conversation(example), encoder.asked(example)]
    return json.dumps(structure, default=str).encode()


def _tokenized(examples: Examples, encoder: RowEncoder, flags: DataFlags) -> Part:
    """Reads the examples once to hash them, and again to encode them if the cache does not have them.

    The part's key covers the text alone. The cache file's name also covers the examples' structure.
    """
    structure = xxhash.xxh3_64()
    prompts = array("Q")

    def texts() -> Iterator[tuple[str, list[str | None]]]:
        for place, example in examples():
            structure.update(_structure(example, encoder))
            _warn_of_unused_weights(example, encoder)
            prompts.append(_prompt_hash(example, flags.seed))
            rating = [str(example.asked.is_unwanted)] if example.asked and encoder.purpose.is_rated else []
            yield place, [*encoder.texts(example), encoder.columns(example), str(example.is_chat), *rating]

    def characters(example: Example) -> int:
        return sum(len(text) for text in encoder.texts(example) if text)

    def batches() -> Iterator[list[Encoded]]:
        for batch in batches_of((example for _, example in examples()), characters):
            yield encoder.encode(batch)

    key = content_key(encoder.identity(), texts())
    table = cached(flags.cache_folder, f"{key}-{structure.hexdigest()}", batches)
    return Part(
        table, key, rows=np.arange(len(table)), prompts=np.array(prompts, np.uint64), origin=structure.hexdigest()
    )


@dataclass
class Parts:
    """The parts of all the data that a step reads, divided between training and evaluation."""

    train: list[Part] = field(default_factory=list)
    held_out: list[Part] = field(default_factory=list)
    read: int = 0  # how many rows the training splits have, before any is held out or dropped


class Data:
    """A step's data, which is read once, whether or not its lengths are asked for before its rows.

    `whole_paths` are not shared with the other steps.
    """

    def __init__(
        self,
        flags: DataFlags,
        encoder: RowEncoder,
        format: Format,
        *,
        whole_paths: Sequence[str] = (),
        trains: bool = True,
    ) -> None:
        self.flags = flags
        self.encoder = encoder
        self.reader = SourceReader(flags, format, encoder.purpose.answers, is_rated=encoder.purpose.is_rated)
        self.paths = [*flags.data_path, *whole_paths] if trains or not flags.eval_data_path else []
        self.used_whole: list[str] = []  # the sources of which no row is held out, once they have been read

    @cached_property
    def _uncut(self) -> Parts:
        return self._parts(replace(self.encoder, max_tokens=UNCUT, drops_long_rows=True))

    def lengths(self) -> np.ndarray:
        """The lengths of the usable rows, before any is cut."""
        parts = Rows([*self._uncut.train, *self._uncut.held_out], self.flags.seed).parts
        return np.concatenate([part.lengths for part in parts])

    def _within(self, encoder: RowEncoder) -> Parts:
        """The parts under the encoder's limit, with long rows cut or dropped as --long_rows says."""
        if self.flags.long_rows != "drop_few":
            return self._parts(replace(encoder, drops_long_rows=self.flags.long_rows == "drop"))
        train = [replace(part, max_tokens=encoder.max_tokens) for part in self._uncut.train]
        held_out = [replace(part, max_tokens=encoder.max_tokens) for part in self._uncut.held_out]
        lengths = self.lengths()
        dropped = np.count_nonzero(lengths > encoder.max_tokens)
        if dropped > MOST_DROPPED * len(lengths):
            raise UserError(
                f"{dropped:,} of {len(lengths):,} rows do not fit {_limit(encoder)}; the longest has {lengths.max():,} "
                "tokens. That is more than a twentieth. Use a model with more positions or a higher limit, or pass "
                "--long_rows drop to go without those rows, or --long_rows cut to shorten them."
            )
        return Parts(train, held_out, self._uncut.read)

    def rows(self, max_tokens: int) -> tuple[Rows, Rows]:
        """The rows for training and the rows for evaluation. The log gets their counts and an example."""
        encoder = replace(self.encoder, max_tokens=max_tokens)
        parts = self._within(encoder)
        rows = Rows(parts.train, self.flags.seed)
        _report(rows, parts, flags=self.flags, encoder=encoder)
        return rows, Rows(parts.held_out, self.flags.seed)

    def held_out(self, max_tokens: int, what: str = "held-out rows") -> Rows:
        """The rows that a run with the same flags would evaluate on. Messages call them `what`."""
        encoder = replace(self.encoder, max_tokens=max_tokens)
        parts = self._within(encoder).held_out
        rows = Rows(parts, self.flags.seed)
        notes = np.concatenate([np.zeros(0, int), *(part.notes for part in parts)])
        if not len(rows):
            advice = "" if self.flags.eval_data_path else " Name some with --eval_data_path."
            raise UserError(f"There are no {what}{_counts(notes, encoder)}.{advice}")
        log.say(f"Answering {len(rows):,} of {len(notes):,} {what}{_counts(notes, encoder)}.")
        _show_first(rows, encoder)
        return rows

    def _parts(self, encoder: RowEncoder) -> Parts:
        """Tokenizes every source, and divides its rows between training and evaluation."""
        watchdog.enter("preparing data")
        flags = self.flags
        parts = Parts()
        for name in flags.eval_data_path:
            part = _tokenized(self.reader.open(name).train, encoder, flags)
            parts.held_out.append(replace(part, keeps_bare_prompts=flags.hold_out == "original"))
        for index, name in enumerate(self.paths):
            is_original = flags.hold_out == "original" or bool(named_set(name))
            source_parts = [replace(part, keeps_bare_prompts=is_original) for part in self._read(name, encoder)]
            if not len(source_parts[0].rows):
                raise UserError(f"The data {name} has no rows.")
            parts.read += len(source_parts[0].rows)

            split = None
            is_shared_among_steps = index < len(flags.data_path)
            if is_shared_among_steps:
                split = flags.data_split or (ORIGINAL_SPLIT if is_original else None)
            divide = self._divide_as_the_original if is_original else self._divide_by_prompt
            train, *held_out = divide(name, source_parts, split)
            parts.train.append(train)
            parts.held_out += held_out
            if not held_out and train.source not in self.used_whole:
                self.used_whole.append(train.source)
        return parts

    def _read(self, name: str, encoder: RowEncoder) -> list[Part]:
        """Tokenizes a source's training split, and its evaluation split if it has one that is used."""
        source = self.reader.open(name)
        parts = [_tokenized(source.train, encoder, self.flags)]
        if source.eval and not self.flags.eval_data_path:
            parts.append(_tokenized(source.eval, encoder, self.flags))
        return parts

    def _share(self, part: Part, split: str | None) -> Part:
        """The rows that --data_split gives to this step."""
        if split is None:
            return part
        shares = split_rows(len(part.rows), parse_shares(split), self.flags.seed)
        return part.subset(shares[self.encoder.purpose.step - 1])

    def _divide_as_the_original(self, name: str, parts: list[Part], split: str | None) -> list[Part]:
        """Divides as DeepSpeed-Chat does: it holds back a tenth, and shares those rows among the steps too."""
        if len(parts) == 1 and not self.flags.eval_data_path:
            parts = [parts[0].subset(rows) for rows in split_rows(len(parts[0].rows), HELD_BACK, self.flags.seed)]
            log.say_once(
                f"{name} has no evaluation split, so {len(parts[1].rows):,} rows are held back, as in DeepSpeed-Chat."
            )
        return [self._share(part, split) for part in parts]

    def _divide_by_prompt(self, name: str, parts: list[Part], split: str | None) -> list[Part]:
        """Holds out the rows of some prompts, unless there are other rows to evaluate on.

        The steps' shares are drawn first, so that they do not depend on which steps evaluate.
        """
        whole = parts[0]
        share = self._share(whole, split)
        if len(parts) > 1 or self.flags.eval_data_path or self.flags.hold_out == "none":
            return [share, *parts[1:]]
        is_held = is_held_out(whole.prompts)
        if is_held.any():
            log.say_once(f"{is_held.sum():,} rows of {name} are held out for evaluation (see --hold_out).")
        train = share.subset(np.flatnonzero(~is_held[share.rows]))
        held_out = whole.subset(np.flatnonzero(is_held))
        return [train, held_out]


def _limit(encoder: RowEncoder) -> str:
    """The encoder's limit as the user would write it, such as "--max_seq_len 512"."""
    flag = "--max_seq_len" if encoder.purpose.answers else "--max_prompt_seq_len"
    return f"{flag} {encoder.max_tokens}"


def _counts(notes: np.ndarray, encoder: RowEncoder) -> str:
    """Says how many rows have each note, in clauses that each start with a semicolon."""
    lost_side = "end" if encoder.purpose.answers else "start"
    limit = _limit(encoder)
    unusable = " or label, or for a good answer that was cut" if encoder.purpose.is_rated else ""
    meanings = {
        Note.EMPTY_PROMPT: "dropped for an empty prompt",
        Note.NO_ANSWER: f"dropped for a missing answer{unusable}",
        Note.UNWANTED: "dropped for a label that marks the answer as bad or cut (see --label_column)",
        Note.IDENTICAL_PAIR: f"skipped as pairs that are identical within {limit}",
        Note.NOTHING_TO_LEARN: f"dropped because the prompt fills {limit}",
        Note.CUT: f"cut to {limit}, losing their {lost_side}",
        Note.LOST_TURNS: f"shortened to {limit}, losing their oldest turns",
        Note.TOO_LONG: f"dropped for being longer than {limit}",
        Note.HAS_MARKER: "with a literal special token, read as that token (see --split_special_tokens)",
        Note.MARKER_AS_TEXT: "with a chat marker inside a message, read as text",
    }
    clauses = ""
    for note, meaning in meanings.items():
        if count := np.count_nonzero(notes & note):
            clauses += f"; {count:,} {meaning}"
    return clauses


def _report(rows: Rows, parts: Parts, *, flags: DataFlags, encoder: RowEncoder) -> None:
    """Logs how many rows are trained on and what became of the others. Data with no usable row is refused."""
    step = encoder.purpose.step
    notes = np.concatenate([part.notes for part in parts.train])
    counts = _counts(notes, encoder)
    split = flags.data_split
    if split is None and (flags.hold_out == "original" or any(named_set(name) for name in flags.data_path)):
        split = ORIGINAL_SPLIT
    if split and parse_shares(split)[step - 1] < sum(parse_shares(split)):
        counts = f"; --data_split {split} gives step {step} {len(notes):,} of them{counts}"
    if not len(rows):
        alone = ",".join("1" if number == step else "0" for number in (1, 2, 3))
        advice = "" if len(notes) else f" --data_split {alone} gives it all of them."
        what = "pairs" if encoder.purpose.answers == 2 else "rows"
        raise UserError(f"There are no {what} to train on, of the {parts.read:,} rows read{counts}.{advice}")
    log.say(f"Training on {len(rows):,} of {parts.read:,} rows{counts}.")
    _show_first(rows, encoder)


def _show_first(rows: Rows, encoder: RowEncoder) -> None:
    """Logs the first row as the model sees it, and which of its text carries loss."""

    def text(tokens: list[int]) -> str:
        return decode(encoder.tokenizer, tokens, with_special_tokens=True)

    first = rows[0]
    for label, tokens in (("Example", first.tokens), ("Its rejected twin", first.rejected)):
        if tokens:
            log.say(f"{label}, as the model sees it ({len(tokens)} tokens): {text(tokens)!r:.2000}")
    if first.skipped or encoder.purpose.skips_prompt or encoder.purpose.skips_others:
        counted = first.loss_positions()
        gaps = np.flatnonzero(np.diff(counted) > 1) + 1
        texts = [text([first.tokens[position] for position in run]) for run in np.split(counted, gaps)]
        log.say(f"The loss counts only: {texts!r:.2000}")
