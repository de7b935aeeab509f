"""Measures agents on SmolLM2-135M-Instruct: how they learn beside --tools, and a rollout of 256 episodes at once.

python scripts/check_agents.py [learning] [crowd] [--folder DIR]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean, median
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

EXAMPLES = ROOT / "examples"
WAYS = {
    "tools": f"--tools {EXAMPLES}/products.py:multiply --reward_function {EXAMPLES}/products.py:correct",
    "agent": f"--agent {EXAMPLES}/products_agent.py:solve",
}
LENGTHS = "--max_prompt_seq_len 160 --max_answer_seq_len 96"
SEEDS = (1234, 1, 2)
CROWD_ROLLOUTS = 3


def run(command: str) -> None:
    subprocess.run([sys.executable, ROOT / "dschat.py", *command.split()], check=True, stdout=subprocess.DEVNULL)


def prepare(folder: Path) -> None:
    """As examples/run_tools.sh does."""
    subprocess.run([sys.executable, EXAMPLES / "products.py", folder], check=True)
    run(
        f"sft --model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --data_path {folder}/episodes.jsonl --resume "
        f"--chat_template {EXAMPLES}/chatml_with_tools.jinja --hold_out original --data_split 1,0,0 "
        f"--learning_rate 2e-4 --output_dir {folder}/sft"
    )


def learning(folder: Path) -> None:
    print("| Seed | Way | pass@1 before | After | Rollouts, s | Answer tokens | Largest logprob_gap |")
    for seed in SEEDS:
        for way, flags in WAYS.items():
            output = folder / f"{way}-{seed}"
            run(
                f"grpo --model_name_or_path {folder}/sft --data_path {folder}/questions.jsonl {flags} {LENGTHS} "
                "--per_device_generation_batch_size 4 --samples_per_prompt 4 --learning_rate 1e-5 --max_steps 6 "
                f"--eval_steps 6 --hold_out original --save_minutes 0 --seed {seed} --output_dir {output}"
            )
            rows = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
            print(
                f"| {seed} | {way} | {rows[0]['start_eval_pass_at_1']:.2f} | {rows[-1]['eval_pass_at_1']:.2f} | "
                f"{sum(row['rollout_s'] for row in rows):.1f} | {16 * sum(row['answer_len'] for row in rows):,.0f} | "
                f"{max(row['logprob_gap'] for row in rows):.0e} |",
                flush=True,
            )


def crowd(folder: Path) -> None:
    import psutil

    import dschat
    from dschat.utils.rollout.decode_loop import DecodeLoop

    rollouts: list[list[tuple[int, int, int]]] = []  # at each step: the rows in slots, those in all, and bytes of RAM
    decode = DecodeLoop.decode

    def watched(loop: DecodeLoop, *arguments: Any) -> None:
        scheduler = loop.scheduler
        if loop.is_open and scheduler.held:
            if not loop.steps_done:
                rollouts.append([])
            rows = len(scheduler.held) + len(scheduler.waiting)
            in_slots = min(scheduler.slots, len(scheduler.held))
            rollouts[-1].append((in_slots, rows, psutil.Process().memory_info().rss))
        decode(loop, *arguments)

    DecodeLoop.decode = watched
    dschat.train(
        "eval",
        model_name_or_path=folder / "sft",
        eval_data_path=folder / "questions.jsonl",
        agent=f"{EXAMPLES}/products_agent.py:solve",
        max_prompt_seq_len=160,
        max_answer_seq_len=96,
        eval_samples=8,
        eval_prompts=32 * CROWD_ROLLOUTS,
        rollout_batch_size=64,  # which makes rollouts of 256 episodes
        output_dir=folder / "crowd",
    )
    for seen in rollouts:
        crowded = [in_slots / 64 for in_slots, rows, _ in seen if rows >= 64]
        memory = [rss / 2**30 for _, _, rss in seen]
        print(
            f"{len(seen)} steps, {fmean(in_slots / 64 for in_slots, _, _ in seen):.0%} full; in the {len(crowded)} "
            f"with 64 calls or more open, {fmean(crowded):.1%}. "
            f"RAM: median {median(memory):.2f} GiB, peak {max(memory):.2f}."
        )


def main() -> None:
    checks = {"learning": learning, "crowd": crowd}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--folder", type=Path, default=ROOT / "output/check-agents")
    args = parser.parse_args()
    prepare(args.folder)
    for name in args.checks:
        checks[name](args.folder)


if __name__ == "__main__":
    main()
