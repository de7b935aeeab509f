"""DeepSpeed-Chat's padded data sets, for scripts that import them. Nothing in dschat uses this module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dschat.compat.supervised import Encoder
from dschat.utils.config import EOT_TOKEN, DataFlags
from dschat.utils.data.rows import Rows, load_rows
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
    """The rows that dschat's own step would use: texts end as they do there, and the cache is never stale."""
    paths = tuple(map(str, [data_path] if isinstance(data_path, str) else data_path))
    flags = DataFlags(
        data_path=paths, data_split=data_split, data_output_path=str(output_path), seed=1234 if seed is None else seed
    )
    encoder = Encoder(tokenizer, PURPOSES[train_phase], max_seq_len)
    train, held_out = load_rows(flags, encoder, None, sft_only_data_path if train_phase == 1 else ())
    layout = train_phase, max_seq_len, padding_id(tokenizer)
    return PromptDataset(train, *layout), PromptDataset(held_out, *layout)


class DataCollatorRLHF:
    def __init__(self, max_token_len: int, inference_tp_size: int) -> None:
        self.max_token_len, self.inference_tp_size = max_token_len, inference_tp_size

    def __call__(self, data: Sequence[tuple[Tensor, Tensor, int]]) -> dict[str, Tensor]:
        ids, masks = zip(*(_padded(ids, self.max_token_len, pad_id, left=True) for ids, _, pad_id in data), strict=True)
        return {"prompt": torch.stack(ids), "prompt_att_mask": torch.stack(masks)}
