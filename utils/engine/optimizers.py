"""AdamW's parameter groups, and the learning-rate schedule."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from transformers import get_scheduler

from dschat.utils import log
from dschat.utils.config import ADAM_BETAS, RunConfig
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine import zero
from dschat.utils.errors import brief
from dschat.utils.job import ranks
from dschat.utils.model.lora import is_adapter
from dschat.utils.model.spec import Tuning

BETAS = ADAM_BETAS


def grouped(shapes: Mapping[str, Sequence[int]], rank_count: int) -> list[list[str]]:
    """Names that share a rate and a decay. Groups are kept small, because ZeRO's step makes an fp32 copy of one
    group's gradients at a time."""
    groups: list[list[str]] = []
    filling: dict[tuple[bool, bool], list[str]] = {}
    room: Counter[tuple[bool, bool]] = Counter()
    for name, shape in shapes.items():
        kind = is_adapter(name), len(shape) > 1
        if room[kind] <= 0:
            filling[kind], room[kind] = [], zero.GROUP_ELEMENTS * rank_count
            groups.append(filling[kind])
        filling[kind].append(name)
        room[kind] -= math.prod(shape)
    return groups


def parameter_groups(model: nn.Module, tuning: Tuning) -> list[dict[str, Any]]:
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    shapes, groups = {name: internals.whole_shape(parameter) for name, parameter in trained.items()}, []
    for names in grouped(shapes, ranks.count()):
        adapts, decays = is_adapter(names[0]), len(shapes[names[0]]) > 1
        rate = tuning.lora_learning_rate if adapts else tuning.learning_rate
        group = {"params": [trained[name] for name in names], "elements": sum(shapes[name].numel() for name in names)}
        group |= {"lr": rate, "peak_lr": rate, "adapts": adapts, "weight_decay": tuning.weight_decay if decays else 0.0}
        groups.append(group)
    return groups


def describe_groups(role: str, groups: list[dict[str, Any]], tuning: Tuning, given: frozenset[str]) -> None:
    for adapts, what, name in ((True, "adapter", "lora_learning_rate"), (False, "other", "learning_rate")):
        flag, members = tuning.prefix + name, [group for group in groups if group["adapts"] == adapts]
        if members:
            elements = sum(group["elements"] for group in members)
            log.say(f"  {elements:,} {what} parameters at rate {members[0]['peak_lr']:g} (--{flag})")
        elif flag in given:
            log.warn(f"--{flag} governs nothing: the {role} has no {what} parameters that train.")


def adamw(groups: list[dict[str, Any]], on_host_of_gpu: bool, betas: Any = BETAS) -> torch.optim.Optimizer:
    if on_host_of_gpu:
        log.say_once("Loading DeepSpeed's CPU Adam. The first time, building it takes a minute or two.")
        try:
            with internals.building_alone("cpu_adam"):
                return zero.library().ops.adam.DeepSpeedCPUAdam(groups, betas=betas, weight_decay=0.0)
        except (
            RuntimeError,
            OSError,
            ImportError,
            zero.library().ops.op_builder.builder.CUDAMismatchException,
        ) as error:
            log.say_once(f"DeepSpeed's CPU Adam cannot be built here ({brief(error)}); using torch's AdamW.")
    return torch.optim.AdamW(groups, betas=betas, fused=True)  # fused: no temporaries the size of the state


def rate_schedule(config: RunConfig, updates: int) -> Callable[[int], float]:
    """The share of the peak rate after so many updates."""
    warmup = config.warmup_updates(updates)
    if warmup >= updates and config.lr_scheduler_type != "constant":
        log.warn(
            f"The warm-up of {warmup} updates is not shorter than the run of {updates}, so the learning rate never "
            "reaches its peak. Lower --num_warmup_steps, or use --warmup_ratio."
        )
    unit = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    return get_scheduler(config.lr_scheduler_type, unit, warmup, max(updates, warmup + 1)).lr_lambdas[0]
