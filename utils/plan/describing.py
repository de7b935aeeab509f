"""Puts a plan into words and tables for the user."""

from collections.abc import Iterator

from dschat.utils.plan.estimate import PARTS, Estimate, PhaseBytes
from dschat.utils.plan.machine import GIB
from dschat.utils.plan.planner import Plan
from dschat.utils.plan.workload import Lengths, RolloutLoad
from dschat.utils.rollout.prefill_passes import piece_tokens


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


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
    unit = "pairs" if workload.sequences_per_item == 2 and not workload.rollouts else "sequences"
    recomputed = ", ".join(
        f"{count} of the {role}'s {plan.estimator.footprints[role].layers}"
        for role, count in chunks.recompute_layers.items()
    )
    yield f"Trainable parameters: {main.trainable:,} of the {workload.main.role}'s {main.parameters:,}."
    yield f"Effective batch: {workload.items * ranks} {unit} per update, on {ranks} rank(s)."
    yield f"Micro-batches: up to {chunks.micro_batch_tokens} computed tokens. Layers recomputed: {recomputed}."
    if chunks.offload_inputs and any(chunks.recompute_layers.values()):
        yield "The recomputed layers keep their inputs in host RAM."
    if chunks.fp32_sums:
        yield "Gradients are summed in fp32, because there are so many micro-batches."


def _rollout_lines(plan: Plan, rollouts: RolloutLoad) -> Iterator[str]:
    chunks = plan.chunks
    longest_piece = min(rollouts.prompt_tokens, piece_tokens(chunks.prefill_tokens))
    cache = chunks.cache_tokens or chunks.rollout_rows * plan.estimator.workload.sequence_tokens
    yield (
        f"Rollouts: {chunks.rollout_rows} slots and a cache of up to {cache} tokens, "
        f"prefilled {max(chunks.prefill_tokens, longest_piece)} tokens at a time."
    )
    full_rows = cache // plan.estimator.workload.sequence_tokens
    if cache < rollouts.cache_tokens(chunks.rollout_rows):
        yield f"The cache holds {full_rows:,} rows at full length. If more than that get so long, some wait their turn."
    if chunks.draft_tokens and (plan.estimator.main.row_states or not plan.estimator.main.packs):
        yield "--draft_tokens has no effect: a model with recurrent layers, or on the plain path, never drafts."
    if not chunks.gather_actor:
        moved = plan.estimator.step_bytes(chunks)
        weights = plan.estimator.main.weight_bytes
        how = "decodes on its shards" if chunks.on_shards else "gathers each layer for each token"
        yield (
            f"The actor is not held whole: it {how}. A decode step brings each GPU up to "
            f"{moved / GIB:.3g} GiB from the others; the weights are {weights / GIB:.3g} GiB."
        )


def _time_line(plan: Plan) -> str:
    seconds = plan.seconds_by_phase()
    phases = ", ".join(f"{phase} {duration(part)}" for phase, part in seconds.items())
    rates = "rates measured here" if plan.rates.is_measured else f"the listed rates for the {plan.rates.name}"
    work = "an update" if plan.estimator.trained else f"a round of {plan.estimator.workload.items:,} answers a rank"
    total = duration(sum(seconds.values()))
    return f"Time (estimate, at {rates}): {work} at full length takes {total} ({phases})."


def run_time(plan: Plan, updates: int, lengths: Lengths | None) -> str:
    """Without `lengths`, all rows are as long as they may be."""
    seconds = sum(plan.seconds_by_phase(lengths).values())
    rows = "On rows like these" if lengths else "At full length"
    if lengths and plan.estimator.workload.rollouts:
        rows = "On prompts like these, with answers that run to their limit"
    return f"{rows}, an update takes about {duration(seconds)}, and {updates:,} take {duration(updates * seconds)}."


def _numbered(advice: tuple[str, ...]) -> list[str]:
    return [f"  {number}. {change}" for number, change in enumerate(advice, 1)]


def crawling(plan: Plan) -> str:
    first = (
        f"The run fits, but it crawls: an update takes {plan.slowdown:.1f} times as long as it would with more "
        "memory, on larger cards or on more of them."
    )
    if not plan.advice:
        return f"{first} No change of flags gains much."
    return "\n".join([f"{first} Each of these changes is faster too:", *_numbered(plan.advice)])


def describe_plan(plan: Plan) -> str:
    estimator = plan.estimator
    lines = []
    if plan.machine.has_cuda:
        lines += _table("GiB per GPU (estimate)", plan.estimate.gpu)
    lines += _table("GiB of host RAM per node", plan.estimate.host)
    if estimator.trained:
        lines.extend(_training_lines(plan))
    if plan.chunks.tile_tokens:
        lines.append(f"Feed-forward blocks run in tiles of {plan.chunks.tile_tokens} tokens.")
    if estimator.workload.rollouts:
        lines.extend(_rollout_lines(plan, estimator.workload.rollouts))
    if estimator.trained:
        models, checkpoint = estimator.disk_bytes()
        lines.append(
            f"Disk: {models / GIB:.2f} GiB for the saved models, {checkpoint / GIB:.2f} GiB for each checkpoint."
        )
    return "\n".join([*lines, _time_line(plan), *estimator.notes])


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
        lines += _numbered(plan.advice)
    else:
        lines.append(
            "No change that the plan has tried fits, not even half the length. "
            "It needs a larger machine, or much shorter rows."
        )
    return "\n".join(lines)
