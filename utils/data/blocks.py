"""Plain text cut into blocks of equal length, for an unsupervised loss."""

from collections.abc import Iterator

import numpy as np

from dschat.utils import log
from dschat.utils.data.files import TABLE_SUFFIXES
from dschat.utils.data.purposes import Purpose
from dschat.utils.data.rows import Part, Rows
from dschat.utils.data.sources import find_tables, training_split
from dschat.utils.data.text_lines import Row
from dschat.utils.data.token_cache import batches_of, cached, content_key
from dschat.utils.data.tokenizing import Encoded, RowEncoder
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import DataFlags
from dschat.utils.model.files.tokenizer import Tokenizer

BLOCKS = Purpose("sft", step=1, answers=1, predicts=True)  # only its key counts, which stored checkpoints hold


def _text_of(place: str, row: Row) -> str | None:
    """The row's column `text`, or else its first column."""
    first_column = next(iter(row), "text")
    column = next((name for name in row if name.lower() == "text"), first_column)
    text = row.get(column)
    if not isinstance(text, str | None):
        raise UserError(f"{place}: the field {column!r} must be text, not {text!r:.60}.")
    return text


def load_blocks(name: str, config_name: str | None, flags: DataFlags, tokenizer: Tokenizer, length: int) -> Rows:
    """Joins the tokens of all texts in the data, and cuts them into rows of `length` tokens."""
    suffixes = (*TABLE_SUFFIXES, ".txt")
    tables = find_tables(name, flags.data_encoding, known={"text"}, config_name=config_name, suffixes=suffixes)

    def texts() -> Iterator[tuple[str, str]]:
        for table in tables[training_split(name, tables)]:
            for place, row in table():
                if text := _text_of(place, row):
                    yield place, text

    def blocks() -> Iterator[list[Encoded]]:
        tokens: list[int] = []
        for batch in batches_of((text for _, text in texts()), len):
            for ids in tokenizer(batch, verbose=False)["input_ids"]:
                tokens += ids
            end = len(tokens) // length * length
            if end:
                yield [Encoded(tokens[start : start + length], start=1) for start in range(0, end, length)]
            tokens = tokens[end:]

    settings = ["blocks", RowEncoder(tokenizer, BLOCKS, length).identity()]
    key = content_key(settings, ((place, [text]) for place, text in texts()))
    table = cached(flags.cache_folder, key, blocks)
    if not len(table):
        raise UserError(f"--unsupervised_dataset_name {name} is shorter than one block of {length} tokens.")
    log.say(f"The unsupervised loss draws on {len(table):,} blocks of {length} tokens from {name}.")
    return Rows([Part(table, key, np.arange(len(table)))], flags.seed)
