"""The memory that a run has, and the memory that it uses."""

import ctypes
import gc
import math
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from dschat.utils.config import RunConfig
from dschat.utils.errors import UserError
from dschat.utils.job import ranks

GIB = 2**30
CUDA_CONTEXT_BYTES = 1.0 * GIB  # the context, kernels and cuBLAS workspaces, which torch's allocator does not count
NCCL_BYTES = 1.0 * GIB


@dataclass(frozen=True)
class Machine:
    """Without CUDA, what would be on the card is in host RAM, and `gpu_bytes` is only a cap on that part."""

    ranks_per_node: int
    nodes: int
    gpu_bytes: float
    host_bytes: float
    auto_dtype: torch.dtype
    has_cuda: bool = True
    # What a rank holds before any of the run's models loads, such as a reward function's judge:
    used_gpu_bytes: float = 0
    used_host_bytes: float = 0

    @property
    def ranks(self) -> int:
        return self.ranks_per_node * self.nodes

    @property
    def untracked_gpu_bytes(self) -> float:
        return (CUDA_CONTEXT_BYTES + NCCL_BYTES * (self.ranks > 1)) * self.has_cuda


def container_limit(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest memory limit of this process's control group and those above it, in version 1 or 2."""
    limits = [math.inf]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name, below = "memory.limit_in_bytes" if controllers else "memory.max", Path(group.lstrip("/"))
            files = [root / controllers / folder / name for folder in (below, *below.parents)]
            limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(limits)


def detect(config: RunConfig) -> Machine:
    """The least that any rank has, so that all ranks make the same plan. It also applies --gpu_memory_gib."""
    gpu, has_cuda = (config.gpu_memory_gib or math.inf) * GIB, torch.cuda.is_available()
    hosts = ranks.gather(socket.gethostname())
    per_node = max(map(hosts.count, hosts))
    if has_cuda:
        for _ in range(2):  # an earlier run's models: one pass destroys their engines, and the next frees them
            gc.collect()
        free, total = torch.cuda.mem_get_info()
        gpu = min(gpu, total, free + torch.cuda.memory_reserved() + CUDA_CONTEXT_BYTES / 2)  # part is taken already
    used = torch.cuda.memory_allocated() if has_cuda else 0, psutil.Process().memory_info().rss
    host = psutil.virtual_memory().available + used[1] * per_node
    host = min(host, container_limit(), (config.host_memory_gib or math.inf) * GIB)
    gpu, host = (min(values) for values in zip(*ranks.gather((gpu, host)), strict=True))
    most_used = (max(values) for values in zip(*ranks.gather(used), strict=True))
    nodes = math.ceil(len(hosts) / per_node)
    machine = Machine(per_node, nodes, gpu, host, ranks.resolve_dtype("auto"), has_cuda, *most_used)
    if has_cuda and config.gpu_memory_gib:
        if gpu <= machine.untracked_gpu_bytes:
            raise UserError(f"--gpu_memory_gib {config.gpu_memory_gib:g} leaves nothing beside CUDA's own memory.")
        torch.cuda.set_per_process_memory_fraction((gpu - machine.untracked_gpu_bytes) / total)
    return machine


def peak_host_bytes() -> int:
    """Of this process. `getrusage` would include the peak of the process that started it."""
    status = Path("/proc/self/status")
    if not status.exists():
        return psutil.Process().memory_info().rss
    return 1024 * next(int(line.split()[1]) for line in status.read_text().splitlines() if line.startswith("VmHWM"))


def usage() -> dict[str, float]:
    """On the rank that uses most. glibc first returns what it has hoarded, which keeps a long run's RAM flat."""
    if os.name == "posix" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
    gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    return {
        "peak_gpu_gib": ranks.maximum(gpu) / GIB,
        "host_rss_gib": ranks.maximum(psutil.Process().memory_info().rss) / GIB,
    }
