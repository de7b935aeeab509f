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

from dschat.utils.configs import ComputeConfig
from dschat.utils.errors import UserError
from dschat.utils.job import ranks
from dschat.utils.model.rates import Rates, listed_rates

GIB = 2**30
CUDA_CONTEXT_BYTES = 1.0 * GIB  # the context, kernels and cuBLAS workspaces, which torch's allocator does not count
NCCL_BYTES = 1.0 * GIB


@dataclass(frozen=True)
class Machine:
    """The ranks of a run and the memory that they have.

    Without CUDA, what would be on the card is in host RAM, and `gpu_bytes` is only a cap on that part.
    """

    ranks_per_node: int
    nodes: int
    gpu_bytes: float
    host_bytes: float
    auto_dtype: torch.dtype
    rates: Rates  # the table's, by which the plan chooses
    # A rank holds these before any of the run's models loads, as for a reward function's judge.
    used_gpu_bytes: float = 0
    used_host_bytes: float = 0

    @property
    def has_cuda(self) -> bool:
        return self.rates.is_card

    @property
    def ranks(self) -> int:
        return self.ranks_per_node * self.nodes

    @property
    def untracked_gpu_bytes(self) -> float:
        """The GPU memory that a rank takes outside torch's allocator."""
        if not self.has_cuda:
            return 0.0
        return CUDA_CONTEXT_BYTES + NCCL_BYTES if self.ranks > 1 else CUDA_CONTEXT_BYTES


def container_limit(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> float:
    """Returns the tightest memory limit of this process's control group and the groups above it."""
    limit = math.inf
    if not membership.exists():
        return limit
    for line in membership.read_text().splitlines():
        _, controllers, group_name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        # Version 1 of control groups names the controller, and version 2 names none.
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        group = Path(group_name.lstrip("/"))
        for folder in (group, *group.parents):
            file = root / controllers / folder / file_name
            text = file.read_text().strip() if file.exists() else ""
            if text.isdigit():
                limit = min(limit, int(text))
    return limit


def detect(config: ComputeConfig) -> Machine:
    """Measures the least memory that any rank has, so that all ranks make the same plan.

    It also caps torch's allocator at --gpu_memory_gib.
    """
    has_cuda = torch.cuda.is_available()
    hosts = ranks.gather(socket.gethostname())
    ranks_per_node = max(hosts.count(host) for host in hosts)

    gpu_bytes = (config.gpu_memory_gib or math.inf) * GIB
    used_gpu_bytes = 0
    if has_cuda:
        # An earlier run's models need two passes: the first destroys their engines, the second frees them.
        gc.collect()
        gc.collect()
        free, total = torch.cuda.mem_get_info()
        # Part of the context is taken already, and the plan counts all of it.
        available = free + torch.cuda.memory_reserved() + CUDA_CONTEXT_BYTES / 2
        gpu_bytes = min(gpu_bytes, total, available)
        used_gpu_bytes = torch.cuda.memory_allocated()

    used_host_bytes = psutil.Process().memory_info().rss
    host_bytes = psutil.virtual_memory().available + used_host_bytes * ranks_per_node
    host_bytes = min(host_bytes, container_limit(), (config.host_memory_gib or math.inf) * GIB)

    limits = ranks.gather((gpu_bytes, host_bytes))
    in_use = ranks.gather((used_gpu_bytes, used_host_bytes))
    machine = Machine(
        ranks_per_node=ranks_per_node,
        nodes=math.ceil(len(hosts) / ranks_per_node),
        gpu_bytes=min(gpu for gpu, _ in limits),
        host_bytes=min(host for _, host in limits),
        auto_dtype=ranks.resolve_dtype("auto"),
        rates=min(ranks.gather(listed_rates(ranks.device())), key=lambda rates: rates.flops),
        used_gpu_bytes=max(gpu for gpu, _ in in_use),
        used_host_bytes=max(host for _, host in in_use),
    )
    if has_cuda and config.gpu_memory_gib:
        for_tensors = machine.gpu_bytes - machine.untracked_gpu_bytes
        if for_tensors <= 0:
            raise UserError(f"--gpu_memory_gib {config.gpu_memory_gib:g} leaves nothing beside CUDA's own memory.")
        torch.cuda.set_per_process_memory_fraction(for_tensors / total)
    return machine


def peak_host_bytes() -> int:
    """Returns this process's peak RAM. `getrusage` would include the peak of the process that started it."""
    status = Path("/proc/self/status")
    if not status.exists():
        return psutil.Process().memory_info().rss
    peak_line = next(line for line in status.read_text().splitlines() if line.startswith("VmHWM"))
    return 1024 * int(peak_line.split()[1])


def usage() -> dict[str, float]:
    """Returns the memory metrics of the rank that uses the most."""
    if os.name == "posix":
        # glibc first returns what it has hoarded, which keeps a long run's RAM flat.
        libc = ctypes.CDLL(None)
        if hasattr(libc, "malloc_trim"):
            libc.malloc_trim(0)
    gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    return {
        "peak_gpu_gib": ranks.maximum(gpu) / GIB,
        "host_rss_gib": ranks.maximum(psutil.Process().memory_info().rss) / GIB,
    }
