"""`torch.cuda`, as far as dschat and its dependencies use it, and gloo in place of NCCL."""

import os
import signal
import socket
import threading
from contextlib import nullcontext, suppress
from functools import cache, wraps
from unittest.mock import MagicMock

import cpuinfo
import torch
import torch.distributed as dist

from pretend_card.graphs import Graph
from pretend_card.state import card, sync

NAME = "Pretend card (no GPU; its times mean nothing)"
COLLECTIVES = ("all_reduce", "all_gather_object", "all_gather_into_tensor", "all_to_all", "all_to_all_single")
selected = threading.local()  # as on a card, each thread starts on device 0


class Stream:
    """Also an event. Work is done as it is queued, so one stream never has to wait for another."""

    def __init__(self, *args, **kwargs):
        pass

    def synchronize(self):
        sync("synchronize")

    def __getattr__(self, name):
        return lambda *args, **kwargs: True


def set_device(device):
    selected.index = device if isinstance(device, int) else torch.device(device).index


def _on_gloo(backend, timeout, **_):
    rank, size, port = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    hosts = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listening = socket.create_server(("127.0.0.1", port)).detach() if hosts else None
    store = dist.TCPStore("127.0.0.1", port, size, hosts, master_listen_fd=listening)
    dist.distributed_c10d.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)


def _as_nccl(collective):
    @wraps(collective)
    def call(*args, **kwargs):
        if collective.__name__.startswith("all_to_all"):  # it connects every pair of ranks, for good
            card.held_by_nccl = 3 * 2**30
        try:
            return collective(*args, **kwargs)
        except RuntimeError as error:
            if "by peer" not in str(error):
                raise
        if os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") in ("1", "3"):
            os.kill(os.getpid(), signal.SIGKILL)  # NCCL's watchdog takes the process down
        raise dist.DistBackendError(f"NCCL communicator was aborted on rank {dist.get_rank()}.")

    return call


def _named(**properties):
    mock = MagicMock(**properties)
    mock.name = NAME
    return mock


def _counting_in_int32(quantize):
    @wraps(quantize)
    def call(values, *args, **kwargs):
        assert values.numel() < 2**31, "bitsandbytes' CUDA kernels count elements in int32"
        return quantize(values, *args, **kwargs)

    return call


def install():
    # These choose their back ends at import, and must choose the CPU's.
    import torch._dynamo

    with suppress(ImportError):
        from bitsandbytes import functional

        functional.quantize_4bit = _counting_in_int32(functional.quantize_4bit)

    constants = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": int(os.environ.get("WORLD_SIZE", "1")),
        "get_device_name": NAME,
        "get_device_properties": _named(
            total_memory=card.total,
            major=9,
            minor=0,
            memory_clock_rate=2_619_000,
            memory_bus_width=5120,
            shared_memory_per_block_optin=227 * 1024,
        ),
        "memory_stats": {},
        "current_stream": Stream(),
        "default_stream": Stream(),
        "stream": nullcontext(),
        "get_rng_state": torch.get_rng_state(),  # random numbers come from the CPU's generator
        **dict.fromkeys(["set_rng_state", "manual_seed", "manual_seed_all", "empty_cache", "_lazy_init"]),
    }
    vars(torch.cuda).update({name: lambda *args, value=value, **kwargs: value for name, value in constants.items()})
    vars(torch.cuda).update(
        Stream=Stream,
        Event=Stream,
        CUDAGraph=Graph,
        nvtx=Stream(),  # which also takes any call
        set_device=set_device,
        get_device_capability=lambda *_: card.capability,
        current_device=lambda: getattr(selected, "index", 0),
        synchronize=lambda *_: sync("synchronize"),
        is_current_stream_capturing=lambda: bool(card.capturing),
        set_sync_debug_mode=lambda mode: setattr(card, "forbids_syncs", mode == "error"),
        mem_get_info=lambda *_: (card.total - card.used - card.held_by_nccl, card.total),
        memory_allocated=lambda *_: card.used,
        memory_reserved=lambda *_: card.used,
        max_memory_allocated=lambda *_: card.peak,
        max_memory_reserved=lambda *_: card.peak,
        reset_peak_memory_stats=lambda *_: setattr(card, "peak", card.used),
        get_per_process_memory_fraction=lambda *_: card.limit / card.total,
        set_per_process_memory_fraction=lambda share, *_: setattr(card, "limit", share * card.total),
    )
    torch.cuda.nccl.version = lambda: (2, 28, 9)  # torch adds it to a collective call's error
    dist.init_process_group = _on_gloo
    for name in COLLECTIVES:
        setattr(dist, name, _as_nccl(getattr(dist, name)))
    dist.get_backend = lambda group=None: "nccl"
    dist.distributed_c10d._get_object_coll_device = lambda group=None: "cuda"
    cpuinfo.get_cpu_info = cache(cpuinfo.get_cpu_info)  # CPU Adam starts a slow process for it, for each model
    os.environ.update(DS_ACCELERATOR="cuda", TORCHDYNAMO_DISABLE="1")
