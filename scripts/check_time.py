"""Compares the planned time of an update with the measured one, on CPU and on the settings of check_plan.py.

python scripts/check_time.py [--only REGEX] [--folder SCRATCH]
"""

import argparse
import re
import sys
from itertools import combinations
from pathlib import Path
from statistics import fmean

from check_plan import CPU_SETTINGS, ROOT, TEXT, Setting, run_setting

from dschat.tools.plan import plan_for

FITTED = ("fit: sft", "fit: sft zero3", "fit: wide head", "grpo")
NOT_FITTED = (
    "sft lora long",
    "sft recomputed",
    "sft zero1",
    "reward",
    "dpo",
    "dpo lora zero2",
    "ppo",
    "ppo lora ema",
    "today: sft qwen3_moe",
    "today: grpo qwen3",
)
# On two ranks, each of these runs at every stage.
PLACED = {
    "in full": f"{TEXT.format(32, 4)} --micro_batch_tokens 32",
    "with LoRA": f"{TEXT.format(64, 2)} --lora_dim 16 --only_optimize_lora",
}
UPDATES = 3
MOST_ERROR = 0.3
CLEAR_DIFFERENCE = 1.2


def seconds(folder: Path, setting: Setting) -> tuple[float, float]:
    """Planned and measured. The first update warms up."""
    summary, metrics = run_setting(folder, setting, UPDATES, {})
    phases = [sum(row.get(name, 0) for name in ("rollout_s", "score_s", "train_s")) for row in metrics[1:]]
    print(summary["planned_seconds_by_phase"], summary["plan"]["rates"], metrics[-1], file=sys.stderr)
    return sum(summary["planned_seconds_by_phase"].values()), fmean(phases)


def check_settings(folder: Path, only: str) -> int:
    print("| Setting | Model | Ranks | Planned, s | Measured, s | Error |\n|---|---|---|---|---|---|")
    misses = 0
    for name in filter(re.compile(only).search, (*FITTED, *NOT_FITTED)):
        _, ranks, model, *_ = setting = CPU_SETTINGS[name]
        planned, measured = seconds(folder, setting)
        error = planned / measured - 1
        misses += abs(error) > MOST_ERROR
        print(f"| {name} | {model} | {ranks} | {planned:.1f} | {measured:.1f} | {error:+.0%} |", flush=True)
    return misses


def check_placements(folder: Path, only: str) -> int:
    """The plan compares placements at the listed rates, so those are shown."""
    print("\n| Step 1 on two ranks | Stage | Planned, s | Measured, s |\n|---|---|---|---|")
    misses = 0
    for name in filter(re.compile(only).search, PLACED):
        pairs = []
        for stage in range(4):
            flags = f"{PLACED[name]} --zero_stage {stage}"
            _, measured = seconds(folder, ("sft", 2, "llama", None, flags))
            model = ["--model_name_or_path", str(folder / "llama")]
            planned = plan_for(["sft", *model, "--cpu", "--gpus", "2", *flags.split()]).listed_seconds
            pairs.append((measured, planned))
            print(f"| {name} | {stage} | {planned:.1f} | {measured:.1f} |", flush=True)
        for faster, slower in combinations(sorted(pairs), 2):
            misses += slower[0] > CLEAR_DIFFERENCE * faster[0] and slower[1] <= faster[1]
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--folder", type=Path, default=ROOT / "output/check_plan")
    args = parser.parse_args()
    return check_settings(args.folder, args.only) + check_placements(args.folder, args.only)


if __name__ == "__main__":
    sys.exit(main())
