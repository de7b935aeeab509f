"""DeepSpeed-Chat's general helpers, for scripts that import them."""

import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.engine import zero
from dschat.utils.engine.deepspeed_internals import skip_shared_memory_op, whole_shape
from dschat.utils.engine.ema import DECAY_PER_BATCH, WeightAverage
from dschat.utils.job import ranks
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import Tokenizer, add_token, find_tokenizer
from dschat.utils.model.lora import is_adapter
from dschat.utils.model.rounding import rounded

_averaging_calls = itertools.count()

if "deepspeed" in sys.modules:  # the script is about to call `init_distributed`
    skip_shared_memory_op()


def load_hf_tokenizer(
    model_name_or_path: str, fast_tokenizer: bool = True, add_special_tokens: str | Sequence[str] | None = None
) -> Tokenizer:
    """Loads a tokenizer that has a pad token and pads on the right. It is always fast: transformers 5 has no others."""
    tokenizer = find_tokenizer(ModelSource(str(model_name_or_path), "model_name_or_path"))
    if tokenizer.eos_token:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.padding_side = "right"
    if isinstance(add_special_tokens, str):
        add_special_tokens = [add_special_tokens]
    for token in add_special_tokens or []:
        add_token(tokenizer, token)
    return tokenizer


def to_device(batch: Mapping[str, Any], device: torch.device | str) -> dict[str, Any]:
    moved = {}
    for name, value in batch.items():
        moved[name] = value.to(device) if isinstance(value, Tensor) else value
    return moved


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


def _contains_any(name: str, parts: Sequence[str]) -> bool:
    return any(part in name.lower() for part in parts)


def get_optimizer_grouped_parameters(
    model: nn.Module,
    weight_decay: float,
    lora_lr: float = 5e-4,
    no_decay_name_list: Sequence[str] | None = None,
    lora_name_list: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Returns up to three groups: decayed weights, adapters at their own rate, and weights with no decay.

    The weights with no decay are the vectors, unless `no_decay_name_list` names others.
    """
    decayed = []
    adapters = []
    undecayed = []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if no_decay_name_list is None:
            skips_decay = len(whole_shape(parameter)) < 2
        else:
            skips_decay = _contains_any(name, no_decay_name_list)
        if skips_decay:
            undecayed.append(parameter)
        elif is_adapter(name) or _contains_any(name, lora_name_list):
            adapters.append(parameter)
        else:
            decayed.append(parameter)
    groups: list[dict[str, Any]] = [
        {"params": decayed, "weight_decay": weight_decay},
        {"params": adapters, "weight_decay": weight_decay, "lr": lora_lr},
        {"params": undecayed, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


@torch.no_grad()
def moving_average(
    model: Any, model_ema: Any, beta: float = DECAY_PER_BATCH, device: Any = None, zero_stage: int = 0
) -> None:
    """Moves the weights of `model_ema` towards those of `model`.

    The engine's own average moves with each update of the trainer, so for that one this only sets the rate.
    """
    if isinstance(model_ema, WeightAverage):
        model_ema.decay = beta
        return
    # Each call rounds with new noise. With the same noise each time, an average that stood still would never move.
    call = next(_averaging_calls)
    weights = getattr(model, "module", model).named_parameters()
    averages = getattr(model_ema, "module", model_ema).parameters()
    for (name, weight), average in zip(weights, averages, strict=True):
        with zero.gathered([weight, average], modify=True):
            exact = average.data.float().lerp(weight.data.to(average.device, torch.float32), 1 - beta)
            average.data.copy_(rounded(exact, average.dtype, f"{name} {call}"))


class ExponentialMovingAverage:
    """A running average of numbers, in which the past has the weight `alpha`."""

    def __init__(self, alpha: float = 0.9) -> None:
        self.alpha = alpha
        self.ema: float | None = None

    def update(self, num: float) -> float:
        if self.ema is None:
            self.ema = num
        else:
            self.ema = self.alpha * self.ema + (1 - self.alpha) * num
        return self.ema

    def get(self) -> float:
        return self.ema or 0.0
