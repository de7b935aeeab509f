"""Saving a model that may be sharded over the ranks."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from dschat.utils.model.packed import PackedModel
from dschat.utils.model.saving import ModelWriter
from dschat.utils.model.tokenizer import Tokenizer
from dschat.utils.runtime import ranks, watchdog, zero


def save_on_all_ranks(
    model: PackedModel, averaged: Mapping[str, Tensor], tokenizer: Tokenizer, folder: Path, save_format: str
) -> None:
    """`averaged` tensors, sharded like the parameters of their names, are saved in their place."""
    watchdog.enter(f"saving {folder}")

    def fetch(name: str, parameter: Tensor) -> Tensor:
        watchdog.beat()
        return zero.whole(parameter, averaged.get(name))

    ModelWriter(model, tokenizer, model.model.dtype, fetch).save(folder, save_format, writes=ranks.rank() == 0)
