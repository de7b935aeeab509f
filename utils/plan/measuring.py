"""Measures the device at hand, in a fraction of a second."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from statistics import geometric_mean, median

import torch

from dschat.utils.job import ranks
from dschat.utils.model.rates import Rates, listed_rates
from dschat.utils.plan.planner import Plan

ENOUGH_S = 0.004  # for one product
SMALLEST_SIDE = 64
LINK_ELEMENTS = 2**21
ELEMENTS_ON_CUDA = 2**26
ELEMENTS_ON_CPU = 2**23


def _seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median of five timings, after a warm-up."""
    work()
    timings = []
    for _ in range(5):
        ranks.seconds_since(0)
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        timings.append(ranks.seconds_since(began) / repeats)
    return median(timings)


def _product_rate(dtype: torch.dtype, most_elements: int) -> float:
    """The matrices grow until a product takes long enough, since some CPUs are very slow in 16 bits."""
    side = SMALLEST_SIDE
    while True:
        matrix = torch.linspace(-1, 1, side**2, device=ranks.device()).mul_(1e4).sin_().view(side, side).to(dtype)
        seconds = _seconds(partial(torch.mm, matrix[: side // 4], matrix.T), repeats=3)
        side *= 2
        if seconds > ENOUGH_S or side**2 > most_elements:
            return len(matrix) ** 3 / 2 / seconds


def _link_rates(elements: int) -> dict[str, float]:
    """All ranks call it. A sum over the ranks brings each twice the others' share."""
    block = torch.zeros(elements, device=ranks.device())
    call_s = _seconds(partial(ranks.total, block[:1]), repeats=4)
    received = 2 * block.nbytes * (ranks.count() - 1) / ranks.count()
    link = received / _seconds(partial(ranks.total, block))
    return {"link": link, "network": link, "call_s": call_s}


@cache
def measured_rates(dtype: torch.dtype, elements: int) -> Rates:
    """The table's rates, with those of products, memory and the link measured on tensors of so many elements."""
    device = ranks.device()
    listed = listed_rates(device)
    block = torch.zeros(elements, device=device)
    # On CPU, writing a new tensor is several times as slow as writing an old one. A pass does some of each.
    seconds = geometric_mean(_seconds(partial(add, 1), repeats=3) for add in (block.add, block.add_))
    measured = {"bandwidth": 2 * block.nbytes / seconds, "flops": _product_rate(dtype, elements)}
    if ranks.count() > 1:
        measured |= _link_rates(min(elements, LINK_ELEMENTS * (16 if listed.is_card else 1)))
    del block
    if listed.is_card:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return replace(listed, **measured, is_measured=True)  # type: ignore[arg-type]


def with_measured_rates(plan: Plan) -> Plan:
    """All ranks call it. The tensors that it times are no larger than the run's weights."""
    most = ELEMENTS_ON_CUDA if plan.machine.has_cuda else ELEMENTS_ON_CPU
    elements = min(most, 2 ** (plan.estimator.main.parameters.bit_length() - 2))
    return replace(plan, measured_rates=measured_rates(plan.estimator.dtype, elements))
