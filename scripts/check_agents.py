"""Measures agents on SmolLM2-135M-Instruct: their learning and speed beside --tools, and 256 episodes at once.

python scripts/check_agents.py [learning] [speed] [crowd] [--folder DIR]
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


def trained(folder: Path, way: str, name: str, flags: str) -> list[dict[str, Any]]:
    """The metrics of a run of GRPO. One that has finished is not repeated."""
    output = folder / f"{way}-{name}"
    run(
        f"grpo --data_path {folder}/questions.jsonl {WAYS[way]} {LENGTHS} --per_device_generation_batch_size 4 "
        f"--samples_per_prompt 4 --hold_out original --save_minutes 0 --resume --output_dir {output} {flags}"
    )
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def rollouts_in_words(rows: list[dict[str, Any]]) -> str:
    seconds = sum(row["rollout_s"] for row in rows)
    return f"rollouts take {seconds:.1f} s for {16 * sum(row['answer_len'] for row in rows):,.0f} tokens"


def learning(folder: Path) -> None:
    for seed in SEEDS:
        for way in WAYS:
            flags = f"--model_name_or_path {folder}/sft --learning_rate 1e-5 --max_steps 6 --eval_steps 6 --seed {seed}"
            rows = trained(folder, way, str(seed), flags)
            before = rows[0]["start_eval_pass_at_1"]
            print(
                f"Seed {seed}, {way}: pass@1 {before:.2f} -> {rows[-1]['eval_pass_at_1']:.2f}; "
                f"{rollouts_in_words(rows)}; logprob_gap at most {max(row['logprob_gap'] for row in rows):.0e}",
                flush=True,
            )


def speed(folder: Path) -> None:
    """The two ways draw differently. With the likeliest tokens of a model that `learning` has left, they play alike."""
    for way in WAYS:
        flags = f"--model_name_or_path {folder}/tools-{SEEDS[0]}/actor --top_k 1 --learning_rate 0 --max_steps 4"
        print(f"The same episodes, {way}: {rollouts_in_words(trained(folder, way, 'speed', flags))}", flush=True)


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
    checks = {"learning": learning, "speed": speed, "crowd": crowd}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=list(checks))
    parser.add_argument("--folder", type=Path, default=ROOT / "output/check-agents")
    args = parser.parse_args()
    prepare(args.folder)
    for name in args.checks:
        checks[name](args.folder)


if __name__ == "__main__":
    main()
