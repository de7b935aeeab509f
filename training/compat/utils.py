"""DeepSpeed-Chat's general helpers, for scripts that import them. Nothing in dschat uses this module."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from dschat.utils import log
from dschat.utils.engine.zero import save_on_all_ranks
from dschat.utils.model.files.loading import wrap_loaded
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import Tokenizer, add_token, find_tokenizer
from dschat.utils.model.packed import PackedModel


def load_hf_tokenizer(
    model_name_or_path: str, fast_tokenizer: bool = True, add_special_tokens: str | Sequence[str] | None = None
) -> Tokenizer:
    """With a pad token, padding on the right. transformers 5 has only fast tokenizers."""
    tokenizer = find_tokenizer(ModelSource(str(model_name_or_path), "model_name_or_path"))
    if tokenizer.eos_token:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = "right"
    for token in [add_special_tokens] if isinstance(add_special_tokens, str) else add_special_tokens or []:
        add_token(tokenizer, token)
    return tokenizer


def to_device(batch: Mapping[str, Any], device: torch.device | str) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


def print_rank_0(msg: object, rank: int | None = None) -> None:
    if rank is None:
        log.say(str(msg))
    elif rank <= 0:
        print(msg)


def save_hf_format(model: Any, tokenizer: Tokenizer, args: Any, sub_folder: str = "") -> None:
    """Takes one of an engine's models, or one from `create_hf_model` or `create_critic_model`.

    Under ZeRO-3 every rank must call it; otherwise rank 0 alone may.
    """
    module = getattr(model, "module", model)
    packed = module if isinstance(module, PackedModel) else wrap_loaded(module)
    folder, save_format = Path(args.output_dir, sub_folder), getattr(args, "save_format", "safetensors")
    save_on_all_ranks(packed, getattr(model, "parts", {}), tokenizer, folder, save_format)
