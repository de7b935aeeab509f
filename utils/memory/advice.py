"""Flag changes that make a run fit. Each one has been planned."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dschat.utils.config import RunConfig
from dschat.utils.errors import UserError
from dschat.utils.memory.machine import GIB, Machine
from dschat.utils.memory.plan import make_plan
from dschat.utils.memory.workload import Describe, Workload

Change = dict[str, Any]
MOST_ADVICE = 3
LORA_RANK = 64
OFFLOAD_FLAGS = dict.fromkeys(("reference", "teacher"), "offload_reference_model") | {"reward": "offload_reward_model"}


def _placements(config: RunConfig, workload: Workload) -> list[Change]:
    """Changes that only move or shard memory, the cheapest in speed first."""
    stages = [f"{spec.tuning.prefix}zero_stage" for spec in workload.models.values() if spec.tuning]
    stages = stages or [f"{workload.main.role}_zero_stage"]
    frozen = {OFFLOAD_FLAGS[role]: True for role in workload.models if role in OFFLOAD_FLAGS}

    def stage(least: int) -> Change:
        return {name: max(least, getattr(config, name)) for name in stages}

    planned = dict.fromkeys(("micro_batch_tokens", "recompute_layers", "rollout_batch_size")) | {"gather_actor": "auto"}
    on_gpu = dict.fromkeys(("offload", *frozen), False)
    return [
        {name: value for name, value in planned.items() if hasattr(config, name)},
        {"grad_accum_dtype": None}, {"save_format": "safetensors"}, {"dtype": "auto"},
        stage(1), stage(2), stage(3), on_gpu, on_gpu | stage(3), frozen, frozen | stage(3),
        stage(2) | {"offload": True}, stage(2) | frozen | {"offload": True}, stage(3) | frozen | {"offload": True},
    ]  # fmt: skip


def _compromises(config: RunConfig, workload: Workload) -> list[Change]:
    """Changes to what is learned, the mildest first."""
    tunings = [spec.tuning for spec in workload.models.values() if spec.tuning]
    ranks = [{f"{tuning.prefix}lora_dim": tuning.lora_dim or LORA_RANK} for tuning in tunings]
    only_lora = {name: rank for change in ranks for name, rank in change.items()} | {"only_optimize_lora": True}
    lengths = [name for name in ("max_seq_len", "max_prompt_seq_len", "max_answer_seq_len") if hasattr(config, name)]
    halved = {name: max(2, getattr(config, name) // 2) for name in lengths}
    if not tunings:
        return [{}, halved, {"load_in_4bit": True}]
    return [{}, ranks[0], only_lora, halved, only_lora | {"load_in_4bit": True}]


def _candidates(config: RunConfig, workload: Workload) -> Iterator[tuple[int, Change]]:
    for level, compromise in enumerate(_compromises(config, workload)):
        for placement in [{}, *_placements(config, workload)]:
            if change := {
                name: value for name, value in (compromise | placement).items() if getattr(config, name) != value
            }:
                yield level, change


def _as_flags(change: Change) -> str:
    added = [f"--{name}" + ("" if value is True else f" {value}") for name, value in change.items() if value]
    dropped = [f"--{name}" for name, value in change.items() if not value]
    return ", and ".join(filter(None, [" ".join(added), dropped and f"leave out {' '.join(dropped)}"]))  # type: ignore[list-item]


def advise(config: RunConfig, describe: Describe, machine: Machine) -> tuple[str, ...]:
    """The first change that fits at each level of compromise."""
    advice: dict[int, str] = {}
    tried: list[Change] = []
    for level, change in _candidates(config, describe(config)):
        if level in advice or change in tried or len(advice) == MOST_ADVICE:
            continue
        tried.append(change)
        try:
            changed = replace(config, **change)
            plan = make_plan(changed, describe(changed), machine)
        except UserError:
            continue
        if plan.fits:
            learning = "changes" if level else "does not change"
            needs = f"{plan.gpu_peak / GIB:.1f} GiB per GPU, {plan.host_peak / GIB:.1f} GiB of host RAM"
            advice[level] = f"{_as_flags(change)} ({needs}; {learning} what is learned)"
    return tuple(advice.values())
