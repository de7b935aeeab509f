"""The processes of a job, and the few things they tell each other outside DeepSpeed."""

import os
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from dschat.utils.errors import UserError
from dschat.utils.job.launching import NeedsRanks

Item = TypeVar("Item")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0
# What gloo and NCCL say.
LOST_RANK_SIGNS = (
    "Connection closed by peer",
    "Connection reset by peer",
    "remote process exited",
    "communicator was aborted",
)


def _is_started_by_srun() -> bool:
    """A batch script and the shell of salloc or `srun --pty` have a task's variables too, but no other task starts."""
    step = os.environ.get("SLURM_STEP_ID", "")
    is_own_step = step.isdigit() and int(step) < FIRST_SPECIAL_SLURM_STEP
    return is_own_step and "SLURM_PROCID" in os.environ and "SLURM_PTY_PORT" not in os.environ


def describe_in_environment() -> None:
    """Fills in what `deepspeed` and `torchrun` would have set, for `srun` and plain `python`."""
    env = os.environ
    if "RANK" not in env and _is_started_by_srun():
        tasks = env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"]
        env.update(RANK=env["SLURM_PROCID"], WORLD_SIZE=tasks, LOCAL_RANK=env.get("SLURM_LOCALID", "0"))
        if "MASTER_ADDR" not in env and int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1")) > 1:
            raise UserError("On several Slurm nodes, export MASTER_ADDR first, as scripts/slurm.sbatch does.")
        env.setdefault("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", "0")) % 10000))
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1"}.items():
        env.setdefault(name, value)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def require_on_node(wanted: int | None, is_given: bool) -> None:
    """Raises `NeedsRanks` where --gpus asks for ranks that no launcher has started."""
    if wanted is None:
        return
    env = os.environ
    started = env.get("LOCAL_SIZE") or env.get("LOCAL_WORLD_SIZE")
    if is_given and started and int(started) != wanted:
        raise UserError(f"--gpus is {wanted}, but the launcher has started {started} rank(s). Leave out --gpus.")
    if started or env.get("WORLD_SIZE", "1") != "1" or _is_started_by_srun():
        return
    cards = torch.cuda.device_count()
    if torch.cuda.is_available() and wanted > cards:
        raise UserError(f"--gpus is {wanted}, but there are only {cards} GPU(s) to be seen here.")
    if wanted > 1:
        raise NeedsRanks(wanted, _free_port())


@contextmanager
def meeting_port() -> Iterator[None]:
    """Sets a free port if no launcher has. It is unset again, or commands that this process starts would take it."""
    if "MASTER_PORT" in os.environ:
        yield
        return
    os.environ["MASTER_PORT"] = str(_free_port())
    try:
        yield
    finally:
        del os.environ["MASTER_PORT"]


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))


def select_device() -> None:
    """Every thread that may use the card calls this, since each starts on the node's first GPU."""
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
        torch.backends.cuda.enable_cudnn_sdp(False)  # it spends 60 ms or more on each new sequence length
        # cuBLAS may split a product's sum, and would round each part to 16 bits before it adds an adapter's output.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False


def resolve_dtype(name: str) -> torch.dtype:
    if not torch.cuda.is_available():
        return DTYPES.get(name, torch.float32)
    has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "bf16" and not has_bf16:
        raise UserError("This GPU has no bf16. Use --dtype fp16.")
    return DTYPES.get(name, torch.bfloat16 if has_bf16 else torch.float16)


@cache
def shared_store() -> dist.Store:
    """Where one rank leaves news for the others, with no call that all must make together."""
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    client = dist.TCPStore(address, port, timeout=timedelta(seconds=30), wait_for_workers=False)
    return dist.PrefixStore(f"dschat/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", client)


def gather(value: Item) -> list[Item]:
    if count() == 1:
        return [value]
    values = [value] * count()
    dist.all_gather_object(values, value)
    return values


def concatenate(items: list[Item]) -> list[Item]:
    return [item for part in gather(items) for item in part]


def share_of(items: Sequence[Item]) -> list[Item]:
    """This rank's share is a run of consecutive items, so that `concatenate` restores the order."""
    return list(items[len(items) * rank() // count() : len(items) * (rank() + 1) // count()])


def total(tensor: Tensor) -> Tensor:
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor


def maximum(value: float) -> float:
    if count() == 1:
        return value
    tensor = torch.tensor(value, dtype=torch.float64, device=device())
    dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def seconds_since(start: float) -> float:
    """Waits until the GPU has finished what was queued."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def barrier() -> None:
    maximum(0)


def tells_of_a_lost_rank(error: BaseException) -> bool:
    return count() > 1 and isinstance(error, RuntimeError) and any(sign in str(error) for sign in LOST_RANK_SIGNS)


def leave_job() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
