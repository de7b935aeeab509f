"""Plain text cut into blocks of equal length, for an unsupervised loss."""

from collections.abc import Iterator

import numpy as np

from dschat.utils import log
from dschat.utils.config import DataFlags
from dschat.utils.data.files import TABLE_SUFFIXES
from dschat.utils.data.rows import Part, Rows
from dschat.utils.data.sources import find_tables, training_split
from dschat.utils.data.token_cache import batches_of, cached, content_key
from dschat.utils.data.tokenizing import Encoded, Purpose, RowEncoder
from dschat.utils.errors import UserError
from dschat.utils.model.files.tokenizer import Tokenizer

BLOCKS = Purpose("sft", step=1, answers=1, predicts=True)  # only its key counts, which stored checkpoints hold


def load_blocks(name: str, config_name: str | None, flags: DataFlags, tokenizer: Tokenizer, length: int) -> Rows:
    """Reads the column `text`, or else the first one."""
    tables = find_tables(name, flags.data_encoding, {"text"}, config_name, (*TABLE_SUFFIXES, ".txt"))

    def texts() -> Iterator[tuple[str, list[str | None]]]:
        for table in tables[training_split(name, tables)]:
            for place, row in table():
                column = next((key for key in row if key.lower() == "text"), next(iter(row), "text"))
                if not isinstance(row.get(column), str | None):
                    raise UserError(f"{place}: the field {column!r} must be text, not {row[column]!r:.60}.")
                if row.get(column):
                    yield place, [row[column]]

    def blocks() -> Iterator[list[Encoded]]:
        tokens: list[int] = []
        for batch in batches_of((text for _, (text,) in texts()), len):
            tokens += [token for ids in tokenizer(batch, verbose=False)["input_ids"] for token in ids]
            whole = len(tokens) // length * length
            if whole:
                yield [Encoded(tokens[start : start + length], start=1) for start in range(0, whole, length)]
            tokens = tokens[whole:]

    key = content_key(["blocks", RowEncoder(tokenizer, BLOCKS, length).identity()], texts())
    table = cached(flags.data_output_path, key, blocks)
    if not len(table):
        raise UserError(f"--unsupervised_dataset_name {name} is shorter than one block of {length} tokens.")
    log.say(f"The unsupervised loss draws on {len(table):,} blocks of {length} tokens from {name}.")
    return Rows([Part(table, key, np.arange(len(table)))], flags.seed)
