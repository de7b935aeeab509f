"""Puts a plan into words and tables for the user."""

from collections.abc import Iterator

from dschat.utils.plan.estimate import PARTS, Estimate, PhaseBytes
from dschat.utils.plan.machine import GIB
from dschat.utils.plan.planner import Plan
from dschat.utils.plan.workload import RolloutLoad


def _table(title: str, table: PhaseBytes) -> list[str]:
    """Returns the lines of a table with a column for each phase and a row for each part in use."""
    widths = [max(9, len(phase) + 2) for phase in table]

    def line(name: str, cells: list[str]) -> str:
        columns = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        return name.ljust(24) + "".join(columns)

    rows = {part: [parts[part] for parts in table.values()] for part in PARTS}
    rows["total"] = [sum(parts.values()) for parts in table.values()]
    lines = [line(title, list(table))]
    for name, sizes in rows.items():
        if any(sizes):
            cells = [f"{size / GIB:.2f}" if size else "-" for size in sizes]
            lines.append(line(f"  {name}", cells))
    return lines


def _training_lines(plan: Plan) -> Iterator[str]:
    chunks = plan.chunks
    workload = plan.estimator.workload
    main = plan.estimator.main
    ranks = plan.machine.ranks
    unit = "pairs" if workload.sequences_per_item == 2 else "sequences"
    recomputed = ", ".join(f"{count} of the {role}'s" for role, count in chunks.recompute_layers.items())
    yield f"Trainable parameters: {main.trainable:,} of the {workload.main.role}'s {main.parameters:,}."
    yield f"Effective batch: {workload.items * ranks} {unit} per update, on {ranks} rank(s)."
    yield f"Micro-batches: up to {chunks.micro_batch_tokens} computed tokens. Layers recomputed: {recomputed}."
    if chunks.fp32_sums:
        yield "Gradients are summed in fp32, because there are so many micro-batches."


def _rollout_lines(plan: Plan, rollouts: RolloutLoad) -> Iterator[str]:
    chunks = plan.chunks
    cache = chunks.cache_tokens or chunks.rollout_rows * plan.estimator.workload.sequence_tokens
    yield (
        f"Rollouts: {chunks.rollout_rows} slots and a cache of up to {cache} tokens, "
        f"prefilled {max(chunks.prefill_tokens, rollouts.prompt_tokens)} tokens at a time."
    )
    if not chunks.gather_actor:
        moved = plan.estimator.step_bytes(chunks)
        weights = plan.estimator.main.weight_bytes
        how = "decodes on its shards" if chunks.on_shards else "gathers each layer for each token"
        yield (
            f"The actor is not held whole: it {how}. A decode step brings each GPU up to "
            f"{moved / GIB:.3g} GiB from the others; the weights are {weights / GIB:.3g} GiB."
        )


def describe_plan(plan: Plan) -> str:
    estimator = plan.estimator
    lines = []
    if plan.machine.has_cuda:
        lines += _table("GiB per GPU (estimate)", plan.estimate.gpu)
    lines += _table("GiB of host RAM per node", plan.estimate.host)
    if estimator.trained:
        lines.extend(_training_lines(plan))
    if estimator.workload.rollouts:
        lines.extend(_rollout_lines(plan, estimator.workload.rollouts))
    if estimator.trained:
        models, checkpoint = estimator.disk_bytes()
        lines.append(
            f"Disk: {models / GIB:.2f} GiB for the saved models, {checkpoint / GIB:.2f} GiB for each checkpoint."
        )
    return "\n".join([*lines, *estimator.notes])


def verdict(plan: Plan) -> str:
    """Says that the run fits, or else which memory is short and which changes would fit."""
    machine = plan.machine
    if plan.fits:
        per_gpu = f"{plan.gpu_peak / GIB:.1f} GiB per GPU, and " if machine.has_cuda else ""
        return f"It fits: {per_gpu}{plan.host_peak / GIB:.1f} GiB of host RAM per node."

    per_node = f"per node of {machine.ranks_per_node} rank(s)"
    memories = [
        ("GPU memory", "per GPU", plan.estimate.gpu, machine.gpu_bytes),
        ("host RAM", per_node, plan.estimate.host, machine.host_bytes),
    ]
    lines = []
    for name, scope, table, limit in memories:
        phase, peak = Estimate.peak(table)
        if peak > limit:
            largest = ", ".join(f"{part} {size / GIB:.3g}" for part, size in table[phase].most_common(3))
            lines.append(
                f"The run does not fit: {name} is short by {(peak - limit) / GIB:.4g} GiB. "
                f"It needs {peak / GIB:.4g} GiB {scope} in the {phase} phase ({largest}), "
                f"and has {limit / GIB:.4g}."
            )
    if plan.advice:
        lines.append("Each of these changes fits:")
        lines += [f"  {number}. {change}" for number, change in enumerate(plan.advice, 1)]
    else:
        lines.append("No change of flags fits: it needs a larger machine.")
    return "\n".join(lines)
