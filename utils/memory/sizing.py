"""The plan in words, and its use at the start of a real run."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from dschat.utils import log
from dschat.utils.config import RunConfig
from dschat.utils.errors import DoesNotFit
from dschat.utils.memory.advice import advise
from dschat.utils.memory.estimate import PARTS, Estimate, PhaseBytes
from dschat.utils.memory.machine import GIB, Machine, detect
from dschat.utils.memory.plan import Plan, make_plan
from dschat.utils.memory.workload import Describe, Rollouts, Workload
from dschat.utils.packing import Chunks


def advised_plan(
    config: RunConfig, workload: Workload, describe: Describe, machine: Machine, earlier: Chunks | None = None
) -> Plan:
    plan = make_plan(config, workload, machine, earlier)
    return plan if plan.fits or config.skip_memory_check else replace(plan, advice=advise(config, describe, machine))


def _table(title: str, table: PhaseBytes) -> list[str]:
    def row(name: str, cells: list[str]) -> str:
        return f"{name:<24}" + "".join(
            f"{cell:>{max(9, len(phase) + 2)}}" for cell, phase in zip(cells, table, strict=True)
        )

    sizes = {f"  {part}": [parts[part] for parts in table.values()] for part in PARTS}
    sizes["  total"] = [sum(parts.values()) for parts in table.values()]
    rows = [
        row(name, [f"{size / GIB:.2f}" if size else "-" for size in line]) for name, line in sizes.items() if any(line)
    ]
    return [row(title, list(table)), *rows]


def _rollout_lines(plan: Plan, rollouts: Rollouts) -> Iterator[str]:
    chunks, weights = plan.chunks, plan.estimator.main.weight_bytes
    cache = chunks.cache_tokens or chunks.rollout_rows * plan.estimator.workload.sequence_tokens
    yield (
        f"Rollouts: {chunks.rollout_rows} slots and a cache of up to {cache} tokens, "
        f"prefilled {max(chunks.prefill_tokens, rollouts.prompt_tokens)} tokens at a time."
    )
    if not chunks.gather_actor:
        moved = plan.estimator.step_bytes(chunks)
        how = "decodes on its shards" if chunks.on_shards else "gathers each layer for each token"
        yield (
            f"The actor is not held whole: it {how}. A decode step brings each GPU up to "
            f"{moved / GIB:.3g} GiB from the others; the weights are {weights / GIB:.3g} GiB."
        )


def describe_plan(plan: Plan) -> str:
    chunks, workload, main = plan.chunks, plan.estimator.workload, plan.estimator.main
    models, checkpoint = plan.estimator.disk_bytes()
    recomputed = ", ".join(f"{count} of the {role}'s" for role, count in chunks.recompute_layers.items())
    unit = "pairs" if workload.sequences_per_item == 2 else "sequences"
    lines = [
        *(_table("GiB per GPU (estimate)", plan.estimate.gpu) if plan.machine.has_cuda else []),
        *_table("GiB of host RAM per node", plan.estimate.host),
    ]
    rollouts = list(_rollout_lines(plan, workload.rollouts)) if workload.rollouts else []
    if not plan.estimator.trained:
        return "\n".join([*lines, *rollouts, *plan.estimator.notes])
    lines += [
        f"Trainable parameters: {main.trainable:,} of the {workload.main.role}'s {main.parameters:,}.",
        f"Effective batch: {workload.items * plan.machine.ranks} {unit} per update, on {plan.machine.ranks} rank(s).",
        f"Micro-batches: up to {chunks.micro_batch_tokens} computed tokens. Layers recomputed: {recomputed}.",
        *rollouts,
        f"Disk: {models / GIB:.2f} GiB for the saved models, {checkpoint / GIB:.2f} GiB for each checkpoint.",
    ]
    return "\n".join([*lines, *plan.estimator.notes])


def verdict(plan: Plan) -> str:
    machine = plan.machine
    memories = [
        ("GPU memory", "per GPU", plan.estimate.gpu, machine.gpu_bytes),
        ("host RAM", f"per node of {machine.ranks_per_node} rank(s)", plan.estimate.host, machine.host_bytes),
    ]
    if plan.fits:
        per_gpu = f"{plan.gpu_peak / GIB:.1f} GiB per GPU, and " * machine.has_cuda
        return f"It fits: {per_gpu}{plan.host_peak / GIB:.1f} GiB of host RAM per node."
    lines = []
    for name, per, table, limit in memories:
        phase, peak = Estimate.peak(table)
        if peak > limit:
            largest = ", ".join(f"{part} {size / GIB:.3g}" for part, size in table[phase].most_common(3))
            lines.append(
                f"The run does not fit: {name} is short by {(peak - limit) / GIB:.4g} GiB. "
                f"It needs {peak / GIB:.4g} GiB {per} in the {phase} phase ({largest}), and has {limit / GIB:.4g}."
            )
    lines.append(
        "Each of these changes fits:" if plan.advice else "No change of flags fits: it needs a larger machine."
    )
    return "\n".join([*lines, *(f"  {number}. {change}" for number, change in enumerate(plan.advice, 1))])


def size_run(config: RunConfig, workload: Workload, describe: Describe, earlier: Chunks | None = None) -> Plan:
    plan = advised_plan(config, workload, describe, detect(config), earlier)
    log.say(describe_plan(plan))
    if not plan.fits and not config.skip_memory_check:
        raise DoesNotFit(f"{verdict(plan)}\n--skip_memory_check starts it all the same.")
    if not plan.fits:
        log.warn("The plan says that this run does not fit; starting it because of --skip_memory_check.")
    models, checkpoint = plan.estimator.disk_bytes()
    kept = (config.save_total_limit if config.save_steps else 0) + config.keep_best
    needed = models + checkpoint * (kept + 1 if kept else 0)  # a new one is written before the oldest is removed
    if (
        config.output_dir
        and Path(config.output_dir).exists()
        and needed > (free := shutil.disk_usage(config.output_dir).free)
    ):
        log.warn(f"Saves need about {needed / GIB:.3g} GiB of disk, and --output_dir has {free / GIB:.3g} GiB free.")
    return plan
