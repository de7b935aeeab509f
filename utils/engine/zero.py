"""DeepSpeed's configuration, and sharding, gathering and saving under ZeRO-3."""

import atexit
import gc
import logging
import os
import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dschat.utils.configs import MAX_GRAD_NORM
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.errors import UserError
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.files.loading import place_buffers, place_tensor
from dschat.utils.model.files.saving import ModelWriter
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.model.packed import LanguageModel, PackedModel
from dschat.utils.model.parameter_adapters import AdaptedParameter
from dschat.utils.model.rounding import rounded

BUCKET_ELEMENTS = 50_000_000
GROUP_ELEMENTS = 100_000_000  # per rank; an optimizer step makes an fp32 copy of one group's gradients at a time
NCCL_CLEANS_UP_ONLY = "2"
LONGEST_TIMEOUT_S = 2_000_000  # in milliseconds, it still fits 32 bits


@cache
def library() -> Any:
    """Imported late: it is slow, and it logs to stdout, which `score` and `plan` keep for their results."""
    import deepspeed

    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # DeepSpeed's calls
    gc.freeze()  # building an engine collects garbage many times, and need not walk the libraries for it
    atexit.register(gc.unfreeze)
    return deepspeed


def join_job(stall_timeout: float) -> None:
    ranks.describe_in_environment()
    cards = torch.cuda.device_count()
    if torch.cuda.is_available() and ranks.device().index >= cards:
        raise UserError(
            f"Local rank {ranks.device().index} has no GPU of its own: it sees {cards}. Start one rank for each "
            "GPU, and let each see all of its node's (under Slurm, --gpus-per-node)."
        )
    ranks.select_device()
    # By default, and under torchrun, NCCL ends the process when a peer is lost. So it only ends its communicators, and
    # the next collective call raises: a run can then say what has happened, and try to save.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = NCCL_CLEANS_UP_ONLY
    deepspeed = library()
    internals.skip_shared_memory_op()
    # Longer than the watchdog's limit, whose message names the phase.
    timeout = timedelta(seconds=min(stall_timeout + 120, LONGEST_TIMEOUT_S))
    with ranks.meeting_port():
        deepspeed.init_distributed(timeout=timeout, auto_mpi_discovery=False, verbose=False)


def free_models() -> None:
    """Gives back the memory of the models that nothing refers to any more."""
    for _ in range(2):  # one pass destroys the engines, and the next frees them
        gc.collect()
    torch.cuda.empty_cache()


def require_support(dtype: torch.dtype) -> None:
    if dtype == torch.float16 and not library().get_accelerator().is_fp16_supported():
        raise UserError("DeepSpeed cannot train in fp16 on this device. Use --dtype auto.")


def working_stage(stage: int, dtype: torch.dtype, offload: bool, grad_accum_dtype: str | None) -> int:
    """Stage 0 cannot offload or sum 16-bit gradients in fp32, and in fp16 it unscales what it never scaled."""
    sums_wider = grad_accum_dtype == "fp32" and dtype != torch.float32
    return 1 if stage == 0 and (offload or sums_wider or dtype == torch.float16) else stage


def bucket_elements(parameters: int) -> int:
    return max(1024, min(BUCKET_ELEMENTS, parameters // 8))


def overlaps_reduction(stage: int, rank_count: int, has_cuda: bool) -> bool:
    """Whether we ask for gradients to be reduced during backward, as stage 3 does unasked. It takes one more bucket."""
    return stage in (1, 2) and rank_count > 1 and has_cuda


def engine_config(
    stage: int,
    dtype: torch.dtype,
    offload: bool,
    parameters: int,
    *,
    trains: bool,
    grad_accum_dtype: str | None = None,
    max_grad_norm: float = MAX_GRAD_NORM,
) -> dict[str, Any]:
    bucket = bucket_elements(parameters)
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": 4 * BUCKET_ELEMENTS}
    if overlaps_reduction(stage, ranks.count(), torch.cuda.is_available()):
        zero["overlap_comm"] = True
    if stage == 3:
        zero |= {
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": 4 * bucket,
            "stage3_max_reuse_distance": 4 * bucket,
            "stage3_param_persistence_threshold": min(20_000, bucket // 100),
            "sub_group_size": GROUP_ELEMENTS,
        }
    if offload and stage == 3:
        zero["offload_param"] = {"device": "cpu"}
    if offload and trains:
        zero["offload_optimizer"] = {"device": "cpu"}
    config = {
        # The caller marks the last micro-batch and scales the loss, so DeepSpeed's batch sizes are placeholders.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": max_grad_norm,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.float16, "loss_scale_window": 100, "hysteresis": 1},
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU in every forward and step
    }
    if grad_accum_dtype and dtype != torch.float32:
        config["data_types"] = {"grad_accum_dtype": grad_accum_dtype}
    return config


def destroy_with(owner: object, engine: Any) -> None:
    """An engine's hooks close a circle through C++ that the garbage collector cannot see, so it is never freed."""
    weakref.finalize(owner, engine.destroy).atexit = False


def count_parameters(model: nn.Module) -> int:
    return sum(internals.whole_shape(parameter).numel() for parameter in model.parameters())


def shard(model: nn.Module, dtype: torch.dtype, offload: bool) -> None:
    """Converts and partitions one module at a time, so that no rank ever holds the whole model."""
    config = engine_config(3, dtype, offload, count_parameters(model), trains=False)
    for module in reversed(list(model.modules())):  # children first
        whole = [parameter for parameter in module.parameters(recurse=False) if not internals.is_sharded(parameter)]
        if whole:
            for parameter in whole:
                place_tensor(parameter, dtype, ranks.device())
            if offload:  # the engine moves shards that train into a buffer of its own, and torch never unpins a block
                config["zero_optimization"]["offload_param"]["pin_memory"] = not all(p.requires_grad for p in whole)
            library().zero.Init(module=module, config_dict_or_path=config, dtype=dtype)
        watchdog.beat()
    place_buffers(model, ranks.device())
    if isinstance(model, LanguageModel):  # it reads the head's weights without calling the head
        for parameter in model.head.parameters():
            library().zero.register_external_parameter(model, parameter)
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, nn.Conv1d):  # and so does a recurrent layer with its convolution
                for parameter in child.parameters():
                    library().zero.register_external_parameter(module, parameter)
            # Gathered as one: such an adapter calls none of its parts, and ranks may call different experts of a list.
            if isinstance(child, AdaptedParameter):
                library().utils.set_z3_leaf_module(child, True)
            elif name == "experts" and isinstance(child, nn.ModuleList | nn.ModuleDict):
                library().utils.set_z3_leaf_module(module, True)


def gathered(parameters: list[nn.Parameter], modify: bool = False) -> AbstractContextManager[Any]:
    """With `modify`, the first rank's changes are kept."""
    if not any(map(internals.is_sharded, parameters)):
        return nullcontext()
    return library().zero.GatheredParameters(parameters, modifier_rank=0 if modify else None)


@contextmanager
def as_plain_torch(module: nn.Module) -> Iterator[None]:
    """The module on every rank: gathered if it is sharded, and free of DeepSpeed's hooks."""
    with gathered(list(module.parameters())), internals.without_hooks(module):
        yield


def whole(parameter: Tensor, part: Tensor | None = None) -> Tensor:
    """The whole parameter, or the whole of a tensor that is sharded like it. Every rank must call this."""
    part = internals.local_part(parameter) if part is None else part
    if not internals.is_sharded(parameter):
        return part
    flat = part.to(ranks.device())
    shape = internals.whole_shape(parameter)
    joined = flat.new_empty(ranks.count() * len(flat))
    dist.all_gather(list(joined.chunk(ranks.count())), flat)
    return joined[: shape.numel()].view(shape)


def shard_of(parameter: Tensor, tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that is sharded like the parameter. It is the inverse of `whole`."""
    if not internals.is_sharded(parameter):
        return tensor
    size = internals.local_part(parameter).numel()
    part = tensor.flatten()[ranks.rank() * size : (ranks.rank() + 1) * size]
    return nn.functional.pad(part, (0, size - len(part)))


def save_on_all_ranks(
    model: PackedModel, averaged: Mapping[str, Tensor], tokenizer: Tokenizer, folder: Path, save_format: str
) -> None:
    """`averaged` tensors, sharded like the parameters of their names, are saved in their place."""
    watchdog.enter(f"saving {folder}")

    def fetch(name: str, parameter: Tensor) -> Tensor:
        watchdog.beat()
        if name in averaged:
            return rounded(whole(parameter, averaged[name]), model.model.dtype, name)
        return whole(parameter)

    ModelWriter(model, tokenizer, model.model.dtype, fetch).save(folder, save_format, writes=ranks.rank() == 0)
