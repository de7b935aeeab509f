"""DeepSpeed-Chat's padded data sets, for scripts that import them. Nothing in dschat uses this module."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dschat.compat.supervised import Encoder
from dschat.utils import log
from dschat.utils.config import EOT_TOKEN, DataFlags
from dschat.utils.data.blocks import load_blocks
from dschat.utils.data.format import Format
from dschat.utils.data.rows import Rows, load_rows
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import Tokenizer, padding_id

PURPOSES = {1: "sft", 2: "reward", 3: "prompts"}
IGNORED_LABEL = -100


def _padded(ids: Sequence[int] | Tensor, length: int, pad_id: int, left: bool = False) -> tuple[Tensor, Tensor]:
    ids = torch.as_tensor(ids)
    sides = (length - len(ids), 0) if left else (0, length - len(ids))
    return torch.nn.functional.pad(ids, sides, value=pad_id), torch.nn.functional.pad(torch.ones_like(ids), sides)


class PromptDataset(torch.utils.data.Dataset[Any]):
    def __init__(self, rows: Rows, train_phase: int, length: int, pad_id: int) -> None:
        self.rows, self.train_phase, self.length, self.pad_id = rows, train_phase, length, pad_id

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        row = self.rows[index]
        if self.train_phase == 3:
            return torch.tensor(row.tokens), torch.ones(len(row.tokens), dtype=torch.long), self.pad_id
        ids, mask = _padded(row.tokens, self.length, self.pad_id)
        if self.train_phase == 1:
            return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, IGNORED_LABEL)}
        return tuple(tensor[None] for tensor in (ids, mask, *_padded(row.rejected, self.length, self.pad_id)))


def create_prompt_dataset(
    local_rank: int, data_path: Sequence[str], data_split: str, output_path: str, train_phase: int, seed: int,
    tokenizer: Tokenizer, max_seq_len: int, end_of_conversation_token: str = EOT_TOKEN,
    sft_only_data_path: Sequence[str] = (), reload: bool = False,
) -> tuple[PromptDataset, PromptDataset]:  # fmt: skip
    """The rows that dschat's own step would use, in any format that was saved with the tokenizer's model."""
    paths = tuple(map(str, [data_path] if isinstance(data_path, str) else data_path))
    flags = DataFlags(
        data_path=paths, data_split=data_split, data_output_path=str(output_path), seed=1234 if seed is None else seed
    )
    encoder = Encoder(tokenizer, PURPOSES[train_phase], max_seq_len)
    if end_of_conversation_token not in (EOT_TOKEN, tokenizer.eos_token):
        log.warn("end_of_conversation_token has no effect. To end texts with it, make it the tokenizer's eos_token.")
    is_folder = Path(tokenizer.name_or_path, "config.json").exists()
    format = Format.saved(ModelSource(tokenizer.name_or_path, "The model").record if is_folder else {}, tokenizer)
    whole_paths = sft_only_data_path if train_phase == 1 else ()
    train, held_out = load_rows(flags, encoder, format.prompt_template, whole_paths, format)
    layout = train_phase, max_seq_len, padding_id(tokenizer)
    return PromptDataset(train, *layout), PromptDataset(held_out, *layout)


class DataCollatorRLHF:
    def __init__(self, max_token_len: int, inference_tp_size: int) -> None:
        self.max_token_len, self.inference_tp_size = max_token_len, inference_tp_size

    def __call__(self, data: Sequence[tuple[Tensor, Tensor, int]]) -> dict[str, Tensor]:
        ids, masks = zip(*(_padded(ids, self.max_token_len, pad_id, left=True) for ids, _, pad_id in data), strict=True)
        return {"prompt": torch.stack(ids), "prompt_att_mask": torch.stack(masks)}


class DataCollatorReward:
    def __call__(self, data: Sequence[Sequence[Tensor]]) -> dict[str, Tensor]:
        """All the chosen rows, then all the rejected."""
        ids, mask, rejected_ids, rejected_mask = zip(*data, strict=True)
        return {"input_ids": torch.cat(ids + rejected_ids), "attention_mask": torch.cat(mask + rejected_mask)}


def get_unsupervised_data(args: Any, tokenizer: Tokenizer) -> PromptDataset:
    length = args.max_prompt_seq_len + args.max_answer_seq_len
    name, config_name = args.unsupervised_dataset_name, getattr(args, "unsupervised_dataset_config_name", None)
    blocks = load_blocks(name, config_name, DataFlags.from_args(args), tokenizer, length)
    return PromptDataset(blocks, 1, length, padding_id(tokenizer))


def _cut(batch: Any, size: int) -> list[Any]:
    if isinstance(batch, dict):
        return [dict(zip(batch, parts, strict=True)) for parts in _cut(list(batch.values()), size)]
    if isinstance(batch, list | tuple):
        return [[column[start : start + size] for column in batch] for start in range(0, len(batch[0]), size)]
    return list(batch.split(size))


class MiniDataset:
    """Collects `max_size` batches, and then gives them cut into small ones."""

    def __init__(self, max_size: int, small_batch_size: int) -> None:
        self.max_size, self.small_batch_size = max_size, small_batch_size
        self.dataset: list[Any] = []

    def add(self, data: Any) -> list[Any] | None:
        self.dataset.append(data)
        if len(self.dataset) < self.max_size:
            return None
        whole, self.dataset = self.dataset, []
        return [small for batch in whole for small in _cut(batch, self.small_batch_size)]
