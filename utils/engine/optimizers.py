"""AdamW's parameter groups, and the optimizer itself."""

import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn

from dschat.utils import log
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine import zero
from dschat.utils.errors import brief
from dschat.utils.job import ranks
from dschat.utils.model.lora import is_adapter
from dschat.utils.model.spec import Tuning


def grouped(shapes: Mapping[str, Sequence[int]], rank_count: int) -> list[list[str]]:
    """The names of parameters, in groups that share a rate and a decay.

    Groups are kept small, because ZeRO's step makes an fp32 copy of one group's gradients at a time.
    """
    groups: list[list[str]] = []
    filling: dict[tuple[bool, bool], list[str]] = {}
    room: Counter[tuple[bool, bool]] = Counter()
    for name, shape in shapes.items():
        kind = (is_adapter(name), len(shape) > 1)
        if room[kind] <= 0:
            filling[kind] = []
            room[kind] = zero.GROUP_ELEMENTS * rank_count
            groups.append(filling[kind])
        filling[kind].append(name)
        room[kind] -= math.prod(shape)
    return groups


def parameter_groups(model: nn.Module, tuning: Tuning) -> list[dict[str, Any]]:
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    shapes = {name: internals.whole_shape(parameter) for name, parameter in trained.items()}
    groups = []
    for names in grouped(shapes, ranks.count()):
        adapts = is_adapter(names[0])
        is_matrix = len(shapes[names[0]]) > 1
        rate = tuning.lora_learning_rate if adapts else tuning.learning_rate
        groups.append(
            {
                "params": [trained[name] for name in names],
                "elements": sum(shapes[name].numel() for name in names),
                "lr": rate,
                "peak_lr": rate,
                "adapts": adapts,
                "weight_decay": tuning.weight_decay if is_matrix else 0.0,
            }
        )
    return groups


def describe_groups(groups: list[dict[str, Any]], tuning: Tuning) -> None:
    for adapts, kind, name in ((True, "adapter", "lora_learning_rate"), (False, "other", "learning_rate")):
        members = [group for group in groups if group["adapts"] == adapts]
        if members:
            elements = sum(group["elements"] for group in members)
            log.say(f"  {elements:,} {kind} parameters at rate {members[0]['peak_lr']:g} (--{tuning.prefix}{name})")


def _use_share_of_cores() -> None:
    """torchrun gives each rank one thread, where a step on the host can use all its cores."""
    if dist.is_torchelastic_launched() and torch.get_num_threads() == 1:
        cores = min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
        torch.set_num_threads(max(1, cores // int(os.environ["LOCAL_WORLD_SIZE"])))


def adamw(groups: list[dict[str, Any]], on_host_of_gpu: bool, betas: Any) -> torch.optim.Optimizer:
    if on_host_of_gpu:
        _use_share_of_cores()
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
