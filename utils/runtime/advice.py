"""Finds changes of flags that make a run fit, or keep it from crawling. Each is planned before it is offered."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dschat.utils.errors import UserError
from dschat.utils.flags.shared import RunConfig
from dschat.utils.plan.describing import duration
from dschat.utils.plan.machine import GIB
from dschat.utils.plan.planner import Plan
from dschat.utils.plan.workload import Describe, Workload
from dschat.utils.runtime.placement import PlacementSearch, as_flags, placement_flags

Change = dict[str, Any]  # new values by flag; None leaves the flag out
MOST_ADVICE = 3
LORA_RANK = 64
# These values hand a size back to the plan.
LEFT_TO_THE_PLAN = {
    "micro_batch_tokens": None,
    "recompute_layers": None,
    "offload_inputs": None,
    "tile_tokens": None,
    "rollout_batch_size": None,
    "gather_actor": "auto",
}
LENGTH_FLAGS = ("max_seq_len", "max_prompt_seq_len", "max_answer_seq_len")
# A run crawls if its updates take this long, and so many times as long as they would with unlimited memory.
CRAWLING_SECONDS = 10
CRAWLING_SLOWDOWN = 2
WORTHWHILE_SPEED_UP = 1.5


def _differing(config: RunConfig, change: Change) -> Change:
    return {name: value for name, value in change.items() if getattr(config, name, value) != value}


def _changed(config: RunConfig, change: Change) -> RunConfig:
    """The flags as they would be with that change typed, and so with the defaults that follow from it."""
    stale_defaults: Change = dict.fromkeys(config.derived & config.following(set(change)))
    return replace(config, **stale_defaults | change)


def _as_advice(config: RunConfig, change: Change) -> str:
    """A flag to leave out is named as it was typed."""
    negated = {name for name, value in change.items() if value is None and getattr(config, name) is False}
    return as_flags({f"no_{name}" if name in negated else name: value for name, value in change.items()})


def _compromises(config: RunConfig, workload: Workload) -> list[Change]:
    """Returns the changes to what is learned, the mildest first."""
    half_lengths = {name: max(2, getattr(config, name) // 2) for name in LENGTH_FLAGS if hasattr(config, name)}
    four_bit: Change = {"load_in_4bit": True}
    tunings = [spec.tuning for spec in workload.models.values() if spec.tuning]
    lora_ranks = [(f"{tuning.prefix}lora_dim", tuning.lora_dim or LORA_RANK) for tuning in tunings]
    only_lora: Change = dict(lora_ranks)
    if tunings and not _changed(config, only_lora).only_optimize_lora:
        only_lora["only_optimize_lora"] = True
    compromises: list[Change] = []
    for wanted in (dict(lora_ranks[:1]), only_lora, half_lengths, only_lora | four_bit):
        change = _differing(config, wanted)
        if change and change not in compromises:
            compromises.append(change)
    return compromises


def _with_open_placement(config: RunConfig, workload: Workload) -> RunConfig:
    plainest = {name: values[0] for name, values in placement_flags(workload).items()}
    return replace(config, **plainest, derived=config.derived.union(plainest))  # type: ignore[arg-type]


def _planned_with(config: RunConfig, describe: Describe, plan: Plan, change: Change) -> Iterator[tuple[Change, Plan]]:
    """Yields that change with each remedy that leaves the learning as it is, where the run then fits."""
    workload = plan.estimator.workload
    remedies: list[Change] = [{"grad_accum_dtype": None}, {"save_format": "safetensors"}, {"dtype": "auto"}]
    remedies = [_differing(config, remedy) for remedy in [LEFT_TO_THE_PLAN, *remedies]]
    has_given_placement = not all(map(config.is_open, placement_flags(workload)))
    for opens_placement in (False, True) if has_given_placement else (False,):
        for remedy in [{}, *filter(None, remedies)]:
            try:
                changed = _changed(config, change | remedy)
                if opens_placement:
                    changed = _with_open_placement(changed, workload)
                search = PlacementSearch(changed, describe, plan.machine)
                if not search.any_fits():
                    continue
            except UserError:
                continue
            placement, changed_plan = search.best()
            plainest = {name: getattr(changed, name) for name in placement_flags(workload)}
            overruled = {name: value for name, value in (plainest | placement).items() if not config.is_open(name)}
            yield change | remedy | _differing(config, overruled), changed_plan


def _advice(config: RunConfig, describe: Describe, plan: Plan, is_good: Callable[[Plan], bool]) -> tuple[str, ...]:
    """Describes the first good change at each level of compromise."""
    advice: list[str] = []
    for compromise in [{}, *_compromises(config, plan.estimator.workload)]:
        for change, changed in _planned_with(config, describe, plan, compromise):
            if change and is_good(changed):
                seconds = sum(replace(changed, measured_rates=plan.measured_rates).seconds_by_phase().values())
                needs = f"{changed.gpu_peak / GIB:.1f} GiB per GPU, {changed.host_peak / GIB:.1f} GiB of host RAM"
                learning = "changes" if compromise else "does not change"
                flags = _as_advice(config, change)
                advice.append(f"{flags} ({needs}, {duration(seconds)} an update; {learning} what is learned)")
                break
        if len(advice) == MOST_ADVICE:
            break
    return tuple(advice)


def _slowdown(config: RunConfig, describe: Describe, plan: Plan) -> float:
    """The plan's time, over that on a machine with unlimited memory."""
    unlimited = replace(plan.machine, gpu_bytes=math.inf, host_bytes=math.inf)
    free = replace(config, **_differing(config, LEFT_TO_THE_PLAN))
    free = _with_open_placement(free, plan.estimator.workload)
    _, ideal = PlacementSearch(free, describe, unlimited).best()
    return plan.listed_seconds / ideal.listed_seconds


def with_advice(config: RunConfig, describe: Describe, plan: Plan) -> Plan:
    """Adds the changes that would make the run fit, or much faster if it crawls."""
    if not plan.fits:
        return plan if config.skip_memory_check else replace(plan, advice=_advice(config, describe, plan, bool))
    slowdown = _slowdown(config, describe, plan) if plan.listed_seconds > CRAWLING_SECONDS else 1
    if slowdown < CRAWLING_SLOWDOWN:
        return plan
    most_seconds = plan.listed_seconds / WORTHWHILE_SPEED_UP
    advice = _advice(config, describe, plan, lambda changed: changed.listed_seconds < most_seconds)
    return replace(plan, slowdown=slowdown, advice=advice)
