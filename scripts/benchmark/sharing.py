"""Times GRPO and DPO beside TRL's trainers, and beside an earlier release."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from random_models import read_jsonl

from benchmark.sharing_workloads import (
    SHARING_WORKLOADS,
    SharingFiles,
    SharingWorkload,
    drawn_lengths,
    floor_of,
    prepare_sharing,
)
from benchmark.timing import (
    ON_GPU,
    Update,
    against_release,
    how_it_ran,
    needs_weight_files,
    ratio,
    run_apart,
    run_ours,
    run_release,
    table,
    timed,
)
from benchmark.workloads import device_rates
from dschat.step2_dpo_finetuning.main import main as dpo
from dschat.step3_rlhf_finetuning.main import main as rlhf

TRL_FOLDER = Path(__file__).resolve().parents[2] / "build/trl"
# Sequences in a micro-batch, and whether layers are recomputed.
TRL_SETTINGS = [(2, False), (4, False), (8, True)] if ON_GPU else [(2, False), (4, False), (8, False)]


def _answer_lengths(workload: SharingWorkload, files: SharingFiles, folder: Path) -> list[list[list[int]]]:
    """Of the last update, by group: the trained ones, then the flat ones."""
    if workload.method == "dpo":
        return [[[workload.answer_tokens] * 2] * workload.prompts, []]
    is_flat = {row["prompt"].strip(): row["flat"] for row in read_jsonl(files.rows)}
    trained: list[list[int]] = []
    flat: list[list[int]] = []
    rollouts = read_jsonl(folder / "out/rollouts.jsonl")[-workload.sequences :]
    for prompt, rows in groupby(rollouts, lambda row: row["prompt"].strip()):
        groups = flat if is_flat[prompt] else trained
        groups.append([min(len(row["answer"].split()) + 1, workload.answer_tokens) for row in rows])
    return [trained, flat]


def _near_the_floor(workload: SharingWorkload, files: SharingFiles, folder: Path, ours: Update, tiny: bool) -> str:
    flops_rate, bandwidth = device_rates(tiny)
    floor = floor_of(workload, *_answer_lengths(workload, files, folder))
    whole = floor.flops() / flops_rate + floor.decoding_bytes / bandwidth
    last = read_jsonl(folder / "out/metrics.jsonl")
    training = ""
    if workload.method == "grpo":
        training = f" Training is at {floor.flops('training') / flops_rate / ours['train_s']:.0%} of its own floor."
    return (
        f"At this device's {flops_rate / 1e12:.3g} TFLOP/s and {bandwidth / 1e9:.4g} GB/s, the floor is {whole:.2f} s, "
        f"or {whole / ours['update_s']:.0%} of dschat's time.{training} It computed "
        f"{last[-1]['tokens_computed']:,} of {last[-1]['tokens']:,} tokens in training. {how_it_ran(folder)}"
    )


def _run_trl(
    workload: SharingWorkload, files: SharingFiles, folder: Path, updates: int, **settings: int
) -> list[Update]:
    results = folder / "trl.json"
    job = {"workload": asdict(workload), "files": files, "results": str(results)}
    job["settings"] = settings | {"updates": updates}
    run_apart([str(Path(__file__).with_name("trl_trainers.py")), json.dumps(job)], TRL_FOLDER)
    return json.loads(results.read_text())


def _beside_trl(
    workload: SharingWorkload, files: SharingFiles, folder: Path, ours: Update, updates: int
) -> Iterator[str]:
    """Each of its settings gets a row, and the fastest is compared."""
    if not TRL_FOLDER.exists():
        yield "not compared with TRL, which run_benchmark.sh installs"
        return
    vllm_choices = [False, True] if workload.method == "grpo" else [False]
    for vllm in vllm_choices:
        name = "TRL with vLLM" if vllm else "TRL"
        if vllm and not find_spec("vllm"):
            yield f"not compared with {name}, which is not installed"
            return
        run = partial(_run_trl, workload, files, folder, updates)
        settings = [{"micro_batch": size, "checkpointing": again, "vllm": vllm} for size, again in TRL_SETTINGS]
        measured = [timed("TRL", [partial(run, **setting)], workload.sequences) for setting in settings]
        yield ratio(name, min(filter(None, measured), key=lambda medians: medians["update_s"], default={}), ours)


def compare_sharing(name: str, folder: Path, args: argparse.Namespace) -> bool:
    """As `compare_ppo`."""
    workload = SHARING_WORKLOADS[name].shrunk() if args.tiny else SHARING_WORKLOADS[name]
    if workload.median_answer and needs_weight_files(args):
        raise SystemExit(f"Only dschat can be given the answers' lengths of {name}. Add --contenders dschat.")
    files = prepare_sharing(workload, folder, needs_weight_files(args))
    medians = folder / f"{name}.json"
    lines = []
    main = dpo if workload.method == "dpo" else rlhf
    flags = workload.flags(*files)
    table(f"Workload {name}: {workload}")
    if "dschat" in args.contenders:
        with drawn_lengths(workload):
            ours = timed("dschat", [partial(run_ours, main, folder, flags, args.updates)], workload.sequences)
        medians.write_text(json.dumps(ours))
        lines += [_near_the_floor(workload, files, folder, ours, args.tiny)] if ours else []
    ours = json.loads(medians.read_text()) if medians.exists() else {}
    if args.release:
        run = partial(run_release, args.release, main, folder, flags, args.updates)
        lines.append(against_release(timed("The release", [run], workload.sequences), ours))
    if "peers" in args.contenders:
        lines.append(f"dschat is {', and '.join(_beside_trl(workload, files, folder, ours, args.peer_updates))}.")
    print("", *lines, sep="\n")
    return bool(ours) or "dschat" not in args.contenders
