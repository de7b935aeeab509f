"""Running a contender, and printing its row of a table."""

import gc
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from random_models import DEVICE, read_jsonl

from dschat.step3_rlhf_finetuning.metrics import PHASES
from dschat.utils.errors import brief
from dschat.utils.memory.machine import GIB, peak_host_bytes
from dschat.utils.runtime.run import Run

ON_GPU = DEVICE.type == "cuda"
CAP_GIB = 79
Update = dict[str, float]


def run_ours(main: Callable[[list[str]], None], folder: Path, flags: str, updates: int) -> list[Update]:
    """Through the public entry point, with the plan's own sizes."""
    common = (
        f"--max_steps {updates + 1} --num_warmup_steps 0 --output_dir {folder / 'out'} "
        f"--data_output_path {folder / 'cache'}"
    )
    with patch.object(Run, "save_model"):  # it is not timed, and would take longer than the updates
        main(f"{flags} {common} {f'--gpu_memory_gib {CAP_GIB}' * ON_GPU}".split())
    return read_jsonl(folder / "out/metrics.jsonl")


def timed(name: str, attempts: Iterable[Callable[[], Iterable[Update]]], sequences: int) -> dict[str, float]:
    """Prints a row for the first attempt that fits in memory, and returns its medians."""
    reason = "out of memory"
    for attempt in attempts:
        gc.collect()
        if ON_GPU:
            torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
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
        peak = torch.cuda.max_memory_allocated() if ON_GPU else peak_host_bytes()
        settings = ", ".join(f"{key} {value}" for key, value in getattr(attempt, "keywords", {}).items())
        cells = [f"{name} {settings}".strip(), f"{median(totals):.2f} ({min(totals):.2f}-{max(totals):.2f})"]
        cells += [f"{medians[phase]:.2f}" if phase in medians else "" for phase in PHASES]
        cells += [f"{sequences / median(totals):.2f}", f"{peak / GIB:.1f}", f"{warm_up['update_s']:.1f}"]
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
