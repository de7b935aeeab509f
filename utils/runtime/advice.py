"""Finds changes of flags that make a run fit. Each change is planned before it is offered."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dschat.utils.errors import UserError
from dschat.utils.flags.shared import RunConfig
from dschat.utils.plan.machine import GIB, Machine
from dschat.utils.plan.planner import make_plan
from dschat.utils.plan.workload import Describe, Workload

Change = dict[str, Any]  # new values by flag; None leaves the flag out
MOST_ADVICE = 3
LORA_RANK = 64
OFFLOAD_FLAGS = {
    "reference": "offload_reference_model",
    "teacher": "offload_reference_model",
    "reward": "offload_reward_model",
}
# These values hand a size back to the plan.
LEFT_TO_THE_PLAN = {
    "micro_batch_tokens": None,
    "recompute_layers": None,
    "rollout_batch_size": None,
    "gather_actor": "auto",
}
LENGTH_FLAGS = ("max_seq_len", "max_prompt_seq_len", "max_answer_seq_len")


def _placements(config: RunConfig, workload: Workload) -> list[Change]:
    """Returns the changes that only move or shard memory, the cheapest in speed first."""
    stage_flags = [f"{spec.tuning.prefix}zero_stage" for spec in workload.models.values() if spec.tuning]
    if not stage_flags:
        stage_flags = [f"{workload.main.role}_zero_stage"]

    def stage(least: int) -> Change:
        return {name: max(least, getattr(config, name)) for name in stage_flags}

    offload_frozen: Change = {OFFLOAD_FLAGS[role]: True for role in workload.models if role in OFFLOAD_FLAGS}
    offload_trained: Change = {"offload": True}
    offload_nothing: Change = dict.fromkeys(("offload", *offload_frozen), False)
    return [
        {name: value for name, value in LEFT_TO_THE_PLAN.items() if hasattr(config, name)},
        {"grad_accum_dtype": None},
        {"save_format": "safetensors"},
        {"dtype": "auto"},
        stage(1),
        stage(2),
        stage(3),
        offload_nothing,
        offload_nothing | stage(3),
        offload_frozen,
        offload_frozen | stage(3),
        stage(2) | offload_trained,
        stage(2) | offload_frozen | offload_trained,
        stage(3) | offload_frozen | offload_trained,
    ]


def _compromises(config: RunConfig, workload: Workload) -> list[Change]:
    """Returns the changes to what is learned, the mildest first. The very first changes nothing."""
    half_lengths = {name: max(2, getattr(config, name) // 2) for name in LENGTH_FLAGS if hasattr(config, name)}
    four_bit: Change = {"load_in_4bit": True}
    tunings = [spec.tuning for spec in workload.models.values() if spec.tuning]
    if not tunings:
        return [{}, half_lengths, four_bit]
    lora_ranks = [(f"{tuning.prefix}lora_dim", tuning.lora_dim or LORA_RANK) for tuning in tunings]
    lora_on_main: Change = dict(lora_ranks[:1])
    only_lora: Change = dict(lora_ranks) | {"only_optimize_lora": True}
    return [{}, lora_on_main, only_lora, half_lengths, only_lora | four_bit]


def _candidates(config: RunConfig, workload: Workload) -> Iterator[tuple[int, Change]]:
    """Yields each level of compromise with each placement, as the flags that differ from the run's."""
    for level, compromise in enumerate(_compromises(config, workload)):
        for placement in [{}, *_placements(config, workload)]:
            wanted = compromise | placement
            change = {name: value for name, value in wanted.items() if getattr(config, name) != value}
            if change:
                yield level, change


def _as_flags(change: Change) -> str:
    """Says a change as the user would make it on the command line."""
    added = []
    negated = []
    dropped = []
    for name, value in change.items():
        if value is None:
            dropped.append(f"--{name}")
        elif value is False:
            negated.append(f"--no_{name}")
        elif value is True:
            added.append(f"--{name}")
        elif value:
            added.append(f"--{name} {value}")
    clauses = []
    if added or negated:
        clauses.append(" ".join(added + negated))
    if dropped:
        clauses.append("leave out " + " ".join(dropped))
    return ", and ".join(clauses)


def advise(config: RunConfig, describe: Describe, machine: Machine) -> tuple[str, ...]:
    """Describes the first change that fits at each level of compromise."""
    advice: dict[int, str] = {}
    tried: list[Change] = []
    for level, change in _candidates(config, describe(config)):
        if level in advice or change in tried or len(advice) == MOST_ADVICE:
            continue
        tried.append(change)
        try:
            changed = replace(config, **change)
            plan = make_plan(changed.compute, describe(changed), machine)
        except UserError:
            continue
        if plan.fits:
            learning = "changes" if level else "does not change"
            needs = f"{plan.gpu_peak / GIB:.1f} GiB per GPU, {plan.host_peak / GIB:.1f} GiB of host RAM"
            advice[level] = f"{_as_flags(change)} ({needs}; {learning} what is learned)"
    return tuple(advice.values())
