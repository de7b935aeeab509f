"""Running a contender, and printing its row of a table."""

import argparse
import gc
import json
import os
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from random_models import DEVICE, building_unsaved_models, read_jsonl

from benchmark.stages import Stages
from dschat.entry import HUGE_PAGES
from dschat.utils.errors import brief
from dschat.utils.plan.machine import GIB, peak_host_bytes
from dschat.utils.rl.reporting.metrics import PHASES
from dschat.utils.runtime.run import Run

ON_GPU = DEVICE.type == "cuda"
CAP_GIB = 79
OUT_OF_MEMORY = 77  # the exit status of a peer's process
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
Update = dict[str, float]
Main = Callable[[list[str]], None]


def cap_memory() -> None:
    if ON_GPU:
        torch.backends.cuda.enable_cudnn_sdp(False)  # for the peers too: it stalls on every new length
        torch.cuda.set_per_process_memory_fraction(min(1.0, (CAP_GIB - 1) * GIB / torch.cuda.mem_get_info()[1]))


def peak_gib() -> float:
    return (torch.cuda.max_memory_allocated() if ON_GPU else peak_host_bytes()) / GIB


def run_arguments(folder: Path, flags: str, updates: int) -> list[str]:
    shutil.rmtree(folder / "out", ignore_errors=True)
    flags += f" --max_steps {updates + 1} --num_warmup_steps 0"
    if ON_GPU:
        flags += f" --gpu_memory_gib {CAP_GIB}"
    return [*flags.split(), "--output_dir", str(folder / "out"), "--data_output_path", str(folder / "cache")]


def updates_in(folder: Path) -> list[Update]:
    """An update's time is that of its phases, without any evaluation."""
    rows = read_jsonl(folder / "out/metrics.jsonl")
    return [{name: value for name, value in row.items() if name != "update_s"} for row in rows]


def run_ours(main: Main, folder: Path, flags: str, updates: int) -> list[Update]:
    """Through the public entry point, with the plan's own sizes."""
    stages = Stages()
    not_saving = patch.object(Run, "save_model")  # it is not timed, and would take longer than the updates
    with not_saving, building_unsaved_models(), stages.watching():
        main([*run_arguments(folder, flags, updates), "--save_minutes", "0"])
    rows = updates_in(folder)
    (folder / "out/stages.txt").write_text(stages.described(int(rows[-1].get("decode_steps", 0))))
    return rows


def needs_weight_files(args: argparse.Namespace) -> bool:
    return "peers" in args.contenders or bool(args.release)


def run_apart(arguments: list[str], imports: Path) -> None:
    """A Python script in a process of its own, free of what our own run has left in the environment."""
    environment = {name: value for name, value in os.environ.items() if name not in (*LAUNCHER_VARIABLES, HUGE_PAGES)}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(imports), os.environ.get("PYTHONPATH")]))
    status = subprocess.run([sys.executable, *arguments], env=environment, stdout=sys.__stderr__).returncode
    if status:
        raise torch.OutOfMemoryError if status == OUT_OF_MEMORY else RuntimeError(f"it exited with status {status}")


def run_release(checkout: Path, main: Main, folder: Path, flags: str, updates: int) -> list[Update]:
    """The same recipe with the same flags, from another checkout."""
    script = checkout / "training" / main.__module__.split(".")[1] / "main.py"
    run_apart([str(script), *run_arguments(folder, flags, updates)], checkout)
    peak = json.loads((folder / "out/run.json").read_text())["memory"]["measured_gib"]
    return [update | {"peak_gib": peak} for update in updates_in(folder)]


def how_it_ran(folder: Path) -> str:
    """The last run's memory, fallbacks and stages."""
    summary = json.loads((folder / "out/run.json").read_text())
    warnings = [warning for warning in summary["warnings"] if "check" in warning or "ran out" in warning]
    planned = summary["memory"]["planned_gib"]
    measured = summary["memory"]["measured_gib"]
    return (
        f"The plan gave {planned:.1f} GiB for a peak of {measured:.1f}. Fallbacks: {' '.join(warnings) or 'none.'} "
        + (folder / "out/stages.txt").read_text()
    )


def timed(name: str, attempts: Iterable[Callable[[], Iterable[Update]]], sequences: int) -> dict[str, float]:
    """Prints a row for the first attempt that fits in memory, and returns its medians."""
    reason = "out of memory"
    for attempt in attempts:
        gc.collect()
        if ON_GPU:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        try:
            with redirect_stdout(sys.stderr):
                warm_up, *updates = ({"update_s": sum(u.get(phase, 0) for phase in PHASES)} | u for u in attempt())
        except torch.OutOfMemoryError:
            continue
        except Exception as error:  # one broken peer must not cost the others their figures
            traceback.print_exc()
            reason = brief(error)
            break
        totals = [update["update_s"] for update in updates]
        medians = {key: median(update[key] for update in updates) for key in (*PHASES, "update_s") if key in updates[0]}
        peak = updates[-1].get("peak_gib") or peak_gib()
        settings = ", ".join(f"{key} {value}" for key, value in getattr(attempt, "keywords", {}).items())
        cells = [f"{name} {settings}".strip(), f"{median(totals):.2f} ({min(totals):.2f}-{max(totals):.2f})"]
        cells += [f"{medians[phase]:.2f}" if phase in medians else "" for phase in PHASES]
        cells += [f"{sequences / median(totals):.2f}", f"{peak:.1f}", f"{warm_up['update_s']:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        return medians
    print(f"| {name} | not measured: {reason} |||||||", flush=True)
    return {}


def table(title: str) -> None:
    print(
        f"\n{title}\n\n| | Seconds, median (range) | Rollout | Scoring | Training | Sequences/s | "
        f"Peak GiB | Warm-up s |\n{'|---' * 8}|"
    )


def ratio(name: str, theirs: dict[str, float], ours: dict[str, float], key: str = "update_s") -> str:
    return f"{theirs[key] / ours[key]:.2f}x {name}" if theirs and ours else f"not compared with {name}"


def against_release(theirs: Update, ours: Update) -> str:
    if not theirs or not ours:
        return "dschat is not compared with the release."
    parts: dict[str, Sequence[str]] = {"the whole update": ["update_s"]}
    if "rollout_s" in ours:
        parts |= {"scoring and training": ["score_s", "train_s"], "training": ["train_s"]}
    ratios = [
        f"{sum(theirs[phase] for phase in phases) / sum(ours[phase] for phase in phases):.2f}x in {name}"
        for name, phases in parts.items()
    ]
    return f"Against the release, dschat is {', '.join(ratios)}."
