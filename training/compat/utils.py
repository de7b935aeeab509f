"""DeepSpeed-Chat's general helpers, for scripts that import them. Nothing in dschat uses this module."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from dschat.compat.saving import save_hf_format as save_hf_format
from dschat.compat.saving import save_zero_three_model as save_zero_three_model
from dschat.utils import log
from dschat.utils.engine import zero
from dschat.utils.engine.deepspeed_internals import skip_shared_memory_op, whole_shape
from dschat.utils.engine.ema import DECAY_PER_BATCH, WeightAverage
from dschat.utils.job import ranks
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import Tokenizer, add_token, find_tokenizer
from dschat.utils.model.lora import is_adapter

if "deepspeed" in sys.modules:  # the script is about to call `init_distributed`
    skip_shared_memory_op()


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


def is_rank_0() -> bool:
    return ranks.rank() == 0


def set_random_seed(seed: int | None) -> None:
    if seed is not None:
        transformers.set_seed(seed)


def get_all_reduce_mean(tensor: Tensor) -> Tensor:
    return ranks.total(tensor.detach().clone()) / ranks.count()


def get_optimizer_grouped_parameters(
    model: nn.Module, weight_decay: float, lora_lr: float = 5e-4, no_decay_name_list: Sequence[str] | None = None,
    lora_name_list: Sequence[str] = (),
) -> list[dict[str, Any]]:  # fmt: skip
    """Decayed weights, adapters at their own rate, and undecayed ones: the vectors, unless a list names others."""
    groups: list[dict[str, Any]] = [
        {"params": [], "weight_decay": weight_decay},
        {"params": [], "weight_decay": weight_decay, "lr": lora_lr},
        {"params": [], "weight_decay": 0.0},
    ]
    for name, parameter in model.named_parameters():
        adapts = is_adapter(name) or any(part in name.lower() for part in lora_name_list)
        is_spared = len(whole_shape(parameter)) < 2
        if no_decay_name_list is not None:
            is_spared = any(part in name.lower() for part in no_decay_name_list)
        if parameter.requires_grad:
            groups[2 if is_spared else adapts]["params"].append(parameter)
    return [group for group in groups if group["params"]]


@torch.no_grad()
def moving_average(
    model: Any, model_ema: Any, beta: float = DECAY_PER_BATCH, device: Any = None, zero_stage: int = 0
) -> None:
    """The engine's own average moves with each update of the trainer, so for that one this only sets the rate."""
    if isinstance(model_ema, WeightAverage):
        model_ema.decay = beta
        return
    for pair in zip(*(getattr(one, "module", one).parameters() for one in (model, model_ema)), strict=True):
        with zero.gathered(list(pair), modify=True):
            pair[1].data.lerp_(pair[0].data.to(pair[1].data), 1 - beta)


class ExponentialMovingAverage:
    def __init__(self, alpha: float = 0.9) -> None:
        self.alpha = alpha
        self.ema: float | None = None

    def update(self, num: float) -> float:
        self.ema = num if self.ema is None else self.alpha * self.ema + (1 - self.alpha) * num
        return self.ema

    def get(self) -> float:
        return self.ema or 0.0
