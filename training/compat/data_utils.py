"""DeepSpeed-Chat's padded data sets, for scripts that import them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dschat.utils import log
from dschat.utils.configs import EOT_TOKEN
from dschat.utils.data.blocks import load_blocks
from dschat.utils.data.format import Format
from dschat.utils.data.purposes import PROMPTS, SCORED_PAIRS, WHOLE_TEXTS
from dschat.utils.data.rows import Data, Rows
from dschat.utils.data.tokenizing import RowEncoder
from dschat.utils.flags.shared import DataFlags
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import Tokenizer, padding_id

PURPOSES = {1: WHOLE_TEXTS, 2: SCORED_PAIRS, 3: PROMPTS}  # by `train_phase`, which is the step's number
IGNORED_LABEL = -100


def _cache_folder(folder: str | None) -> str | None:
    """Returns the script's cache folder, or None for our default.

    DeepSpeed-Chat's scripts name one folder for all users, in which only the first of them can write.
    """
    if folder is None or Path(folder) == Path("/tmp/data_files"):
        return None
    return str(folder)


def _padded(ids: Sequence[int] | Tensor, length: int, pad_id: int, left: bool = False) -> tuple[Tensor, Tensor]:
    """Returns the padded ids and their attention mask."""
    ids = torch.as_tensor(ids)
    padding = length - len(ids)
    sides = (padding, 0) if left else (0, padding)
    padded_ids = torch.nn.functional.pad(ids, sides, value=pad_id)
    mask = torch.nn.functional.pad(torch.ones_like(ids), sides)
    return padded_ids, mask


class PromptDataset(torch.utils.data.Dataset[Any]):
    """Gives each row in the form that DeepSpeed-Chat's step `train_phase` expects."""

    def __init__(self, rows: Rows, train_phase: int, length: int, pad_id: int) -> None:
        self.rows = rows
        self.train_phase = train_phase
        self.length = length
        self.pad_id = pad_id

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        row = self.rows[index]
        if self.train_phase == 3:  # The collator pads prompts.
            mask = torch.ones(len(row.tokens), dtype=torch.long)
            return torch.tensor(row.tokens), mask, self.pad_id
        ids, mask = _padded(row.tokens, self.length, self.pad_id)
        if self.train_phase == 1:
            labels = ids.masked_fill(mask == 0, IGNORED_LABEL)
            return {"input_ids": ids, "attention_mask": mask, "labels": labels}
        rejected_ids, rejected_mask = _padded(row.rejected, self.length, self.pad_id)
        return ids[None], mask[None], rejected_ids[None], rejected_mask[None]


def _saved_format(tokenizer: Tokenizer) -> Format:
    """Returns the format that was saved with the tokenizer's model, or the default one."""
    is_model_folder = Path(tokenizer.name_or_path, "config.json").exists()
    record = ModelSource(tokenizer.name_or_path, "The model").record if is_model_folder else {}
    return Format.saved(record, tokenizer)


def create_prompt_dataset(
    local_rank: int,
    data_path: Sequence[str],
    data_split: str,
    output_path: str,
    train_phase: int,
    seed: int,
    tokenizer: Tokenizer,
    max_seq_len: int,
    end_of_conversation_token: str = EOT_TOKEN,
    sft_only_data_path: Sequence[str] = (),
    reload: bool = False,
) -> tuple[PromptDataset, PromptDataset]:
    """Returns the training and held-out rows that dschat's own step would use.

    They are in any format that was saved with the tokenizer's model.
    """
    paths = [data_path] if isinstance(data_path, str) else data_path
    flags = DataFlags(
        data_path=tuple(str(path) for path in paths),
        data_split=data_split,
        hold_out="original",
        data_output_path=_cache_folder(output_path),
        seed=1234 if seed is None else seed,
    )
    encoder = RowEncoder(tokenizer, PURPOSES[train_phase], max_seq_len)
    if end_of_conversation_token not in (EOT_TOKEN, tokenizer.eos_token):
        log.warn("end_of_conversation_token has no effect. To end texts with it, make it the tokenizer's eos_token.")
    format = _saved_format(tokenizer).with_flags(flags)
    whole_paths = sft_only_data_path if train_phase == 1 else ()
    train, held_out = Data(flags, encoder, format, whole_paths=whole_paths).rows(max_seq_len)
    pad_id = padding_id(tokenizer)
    return (
        PromptDataset(train, train_phase, length=max_seq_len, pad_id=pad_id),
        PromptDataset(held_out, train_phase, length=max_seq_len, pad_id=pad_id),
    )


class DataCollatorRLHF:
    """Makes a batch of step 3's prompts, each padded on the left to `max_token_len`."""

    def __init__(self, max_token_len: int, inference_tp_size: int) -> None:
        self.max_token_len = max_token_len
        self.inference_tp_size = inference_tp_size

    def __call__(self, data: Sequence[tuple[Tensor, Tensor, int]]) -> dict[str, Tensor]:
        prompts = []
        masks = []
        for ids, _, pad_id in data:
            prompt, mask = _padded(ids, self.max_token_len, pad_id, left=True)
            prompts.append(prompt)
            masks.append(mask)
        return {"prompt": torch.stack(prompts), "prompt_att_mask": torch.stack(masks)}


class DataCollatorReward:
    """Makes a batch of step 2's pairs: all the chosen rows, and then all the rejected ones."""

    def __call__(self, data: Sequence[Sequence[Tensor]]) -> dict[str, Tensor]:
        chosen_ids, chosen_masks, rejected_ids, rejected_masks = zip(*data, strict=True)
        return {
            "input_ids": torch.cat(chosen_ids + rejected_ids),
            "attention_mask": torch.cat(chosen_masks + rejected_masks),
        }


def get_unsupervised_data(args: Any, tokenizer: Tokenizer) -> PromptDataset:
    """Returns the unsupervised text, in blocks that are as long as a prompt and its answer."""
    length = args.max_prompt_seq_len + args.max_answer_seq_len
    name = args.unsupervised_dataset_name
    config_name = getattr(args, "unsupervised_dataset_config_name", None)
    cache_folder = _cache_folder(getattr(args, "data_output_path", None))
    flags = DataFlags.from_args(args, data_output_path=cache_folder)
    blocks = load_blocks(name, config_name, flags, tokenizer=tokenizer, length=length)
    return PromptDataset(blocks, train_phase=1, length=length, pad_id=padding_id(tokenizer))


def _split_batch(batch: Any, size: int) -> list[Any]:
    """Cuts a tensor, or a dict or a list of columns, into batches of `size` rows."""
    if isinstance(batch, dict):
        parts = _split_batch(list(batch.values()), size)
        return [dict(zip(batch, columns, strict=True)) for columns in parts]
    if isinstance(batch, list | tuple):
        parts = []
        for start in range(0, len(batch[0]), size):
            parts.append([column[start : start + size] for column in batch])
        return parts
    return list(batch.split(size))


class MiniDataset:
    """Collects `max_size` batches, and then gives them cut into small ones."""

    def __init__(self, max_size: int, small_batch_size: int) -> None:
        self.max_size = max_size
        self.small_batch_size = small_batch_size
        self.dataset: list[Any] = []

    def add(self, data: Any) -> list[Any] | None:
        """Returns None until the last batch has been added, and then all the small batches."""
        self.dataset.append(data)
        if len(self.dataset) < self.max_size:
            return None
        batches = self.dataset
        self.dataset = []
        small_batches = []
        for batch in batches:
            small_batches += _split_batch(batch, self.small_batch_size)
        return small_batches
