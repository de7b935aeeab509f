"""What drafts and carry-over save, and how long a checkpoint of many long answers takes. It prints Markdown.

python scripts/check_long_answers.py [drafts] [carry-over] [checkpoint] [--model NAME]
"""

import argparse
import math
import os
import random
import sys
import tempfile
import time
from contextlib import redirect_stdout
from copy import copy
from itertools import accumulate
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import numpy as np
from check_rounding import row, table
from random_models import config_of, save_actor

import dschat
from dschat.api import Sampling, TrainerConfig, load_trainer
from dschat.utils.packing import token_list
from dschat.utils.rl.samples import Experience
from dschat.utils.runtime.progress_files import snapshot, write_progress

QUESTIONS = (
    "A baker makes 14 trays of 12 rolls. She sells three quarters of them at 0.40 each, and the rest at half that "
    "price. What does she earn?",
    "A tank holds 960 litres. One pipe fills it in 8 hours and another in 12. Both run for 3 hours. How many litres "
    "are still missing?",
    "Write a Python function that merges overlapping intervals in a list of pairs, and explain it briefly.",
    "The sum of three consecutive odd numbers is 141. What is the product of the smallest and the largest?",
)
NUMBERS = range(3, 130)  # each is one word of the made-up tokenizer
FILLER = 2
FILLER_CHANCE = 0.08
ROUND_TOKENS = 16
UPDATES = 20


def check_drafts(model: str) -> None:
    with redirect_stdout(sys.stderr):
        trainer = load_trainer(model, TrainerConfig(lora_dim=1, dtype="fp32"))
    chats = [[{"role": "user", "content": f"{question} Think step by step."}] for question in QUESTIONS]
    prompts = trainer.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    table(f"{model}, 8 answers to each of 4 prompts", "Drafts", "Decode steps", "Tokens a step", "Equal answers")
    plain_answers = []
    for draft_tokens in (0, 3):
        sampler = copy(trainer.sampler)  # which has sampled nothing, and so makes the same draws
        sampler.counts = copy(sampler.counts)
        sampler.chunks.draft_tokens = draft_tokens
        groups = sampler.sample(prompts, Sampling(400, trainer.stop_ids), group_size=8)
        answers = [answer.tokens for group in groups for answer in group]
        plain_answers = plain_answers or answers
        equal = sum(answer == plain for answer, plain in zip(answers, plain_answers, strict=True))
        counts = sampler.counts
        row(draft_tokens, counts.steps, f"{counts.tokens / counts.row_steps:.2f}", f"{equal} of {len(answers)}")


def words(numbers: Any) -> str:
    return "".join(f" w{number}" for number in numbers)


def counting_rows(draw: random.Random, count: int, filler_chance: float = 0.0) -> list[dict[str, str]]:
    """The prompt has two numbers, and the answer counts from one to the other. Its length is log-normal."""
    rows = []
    for _ in range(count):
        length = min(len(NUMBERS), 2 + round(14 * math.exp(draw.gauss(0, 0.8))))
        first = draw.randrange(NUMBERS.start, NUMBERS.stop - length + 1)
        last = first + length - 1
        said = [FILLER if draw.random() < filler_chance else number for number in range(first, last)]
        rows.append({"prompt": words([last, first]), "answer": words([*said, last])})
    return rows


def counted_right(answers: list[str], answer: list[str]) -> list[bool]:
    return [said.split() == wanted.split() for said, wanted in zip(answers, answer, strict=True)]


def train(command: str, **flags: Any) -> Any:
    with redirect_stdout(sys.stderr):
        return dschat.train(command, **flags, save_minutes=0)


def careless_counter(folder: Path) -> Path:
    """A tiny model that has learned to count from examples which have a filler in place of a number now and then."""
    sizes = {"hidden_size": 96, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4}
    start = save_actor(folder / "start", config_of("llama", vocab_size=NUMBERS.stop, **sizes))
    rows = counting_rows(random.Random(0), 32_000, FILLER_CHANCE)
    flags = {"learning_rate": 3e-3, "per_device_train_batch_size": 32, "num_warmup_steps": 50}
    return train("sft", model_name_or_path=start, data_path=rows, output_dir=folder / "sft", **flags).model_dir


def check_carry_over(folder: Path) -> None:
    flags = {
        "model_name_or_path": careless_counter(folder),
        "data_path": counting_rows(random.Random(1), 1000),
        "eval_data_path": counting_rows(random.Random(2), 500),
        "reward_function": counted_right,
        "max_answer_seq_len": len(NUMBERS) + 1,
        "per_device_generation_batch_size": 8,
        "learning_rate": 2e-4,
        "draft_tokens": 0,
        "eval_steps": 5,
        "eval_prompts": 500,
    }
    table(
        f"Held-out reward and decode steps, plain and with --round_tokens {ROUND_TOKENS}",
        *(
            "Seed",
            "At the start",
            f"Plain, after {UPDATES} updates",
            "Carried, after as many",
            "Carried, to reach that",
        ),
        "Mean carried_share",
    )
    for seed in range(3):
        plain = train("grpo", **flags, seed=seed, max_steps=UPDATES, output_dir=folder / f"plain{seed}").metrics
        more = {"round_tokens": ROUND_TOKENS, "max_steps": UPDATES * 3 // 2}
        carried = train("grpo", **flags, **more, seed=seed, output_dir=folder / f"carried{seed}").metrics
        goal = plain[-1]["eval_reward"]
        plain_steps = sum(update["decode_steps"] for update in plain)
        steps = list(accumulate(update["decode_steps"] for update in carried))
        reached = [
            f"{steps[number]:,} steps, or {steps[number] / plain_steps:.0%}, in {number + 1} updates"
            for number, update in enumerate(carried)
            if update.get("eval_reward", 0) >= goal
        ]
        row(
            seed,
            f"{plain[0]['start_eval_reward']:.2f}",
            f"{goal:.2f} in {plain_steps:,} steps",
            f"{carried[UPDATES - 1]['eval_reward']:.2f} in {steps[UPDATES - 1]:,} steps",
            reached[0] if reached else "Never",
            f"{np.mean([update['carried_share'] for update in carried]):.2f}",
        )


def check_checkpoint(folder: Path, answers: int = 8192, length: int = 8192) -> None:
    """The part of a checkpoint that grows with the round. Its weights take the same time as ever."""
    draw = np.random.default_rng(0)
    samples = []
    for _ in range(answers):
        tokens = token_list(draw.integers(150_000, size=512 + length))
        logprobs = -draw.random(length, np.float32)
        samples.append(Experience(tokens, range(512, len(tokens)), True, sampler_logprobs=logprobs))
    began = time.monotonic()
    progress = snapshot({"samples": samples})
    noted = time.monotonic()
    write_progress(progress, folder)
    size = 0
    for file in folder.glob("progress.*"):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
        size += file.stat().st_size
    print(
        f"\nA round of {answers:,} answers of {length:,} tokens is noted in {noted - began:.3f} s after each update. "
        f"A checkpoint writes and flushes its {size / 1e6:.0f} MB in {time.monotonic() - noted:.1f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", default=["drafts", "carry-over", "checkpoint"])
    parser.add_argument("--model", default="ibm-granite/granite-4.0-350m", help="For drafts. It is downloaded.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if "drafts" in args.checks:
            check_drafts(args.model)
        if "carry-over" in args.checks:
            check_carry_over(Path(scratch))
        if "checkpoint" in args.checks:
            check_checkpoint(Path(scratch))


if __name__ == "__main__":
    main()
