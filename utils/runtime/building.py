"""From a run's flags to the builder of its models."""

from collections.abc import Callable

import torch
from transformers import get_scheduler

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.configs import OptimizerConfig
from dschat.utils.engine.building import Builder
from dschat.utils.engine.trainer import Trainer
from dschat.utils.flags.shared import RunConfig


def builder_for(config: RunConfig, chunks: Chunks, updates: int) -> Builder:
    optimizer = OptimizerConfig(
        adam_betas=config.adam_betas, max_grad_norm=config.max_grad_norm, schedule=_rate_schedule(config, updates)
    )
    return Builder(config.compute, chunks, optimizer, config.sequence_tokens)


def _rate_schedule(config: RunConfig, updates: int) -> Callable[[int], float]:
    """Gives the share of the peak rate after so many updates."""
    warmup = config.warmup_updates(updates)
    if warmup >= updates and config.lr_scheduler_type != "constant":
        log.warn(
            f"The warm-up of {warmup} updates is not shorter than the run of {updates}, so the learning rate never "
            "reaches its peak. Lower --num_warmup_steps, or use --warmup_ratio."
        )
    unit = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    return get_scheduler(config.lr_scheduler_type, unit, warmup, max(updates, warmup + 1)).lr_lambdas[0]


def warn_of_idle_rates(trainer: Trainer, config: RunConfig) -> None:
    """Names each rate that was given for a kind of parameter which does not train."""
    for model in trainer.models:
        tuning = model.tuning
        adapts = [group["adapts"] for group in model.optimizer.param_groups]
        idle = {}
        if not any(adapts):
            idle["lora_learning_rate"] = "adapter"
        if all(adapts) and tuning.learning_rate != tuning.lora_learning_rate:
            idle["learning_rate"] = "other"
        for name, kind in idle.items():
            if tuning.prefix + name in config.given:
                log.warn(
                    f"--{tuning.prefix}{name} governs nothing: the {model.role} has no {kind} parameters that train."
                )
