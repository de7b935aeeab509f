"""Repeats a finished `dschat grpo` run with TRL's GRPO trainer, and prints both curves.

    PYTHONPATH=build/trl python scripts/benchmark/trl_learning.py output/arithmetic/run output/arithmetic/trl

TRL gets the same rows, reward function, batch, rate and Adam, and keeps its other defaults. Its model is saved, for
`dschat eval`.
"""

import json
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[2])

import datasets
import torch
import trl

from dschat.step3_rlhf_finetuning.grpo import GRPOConfig
from dschat.utils.rl.inputs import Inputs
from dschat.utils.user_code import UserCode

MICRO_BATCH = 32


def training_rows(config: GRPOConfig) -> datasets.Dataset:
    inputs = Inputs(config)
    rows, _ = inputs.data(config).rows(config.max_prompt_seq_len)
    return datasets.Dataset.from_list([json.loads(rows[number].asked)["row"] for number in range(len(rows))])


def main(run: Path, output: Path) -> None:
    config = GRPOConfig.parse(["--config", str(run / "run.yaml")])
    ours = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    settings = trl.GRPOConfig(
        output_dir=str(output),
        report_to=[],
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        gradient_checkpointing=False,
        max_steps=len(ours),
        per_device_train_batch_size=MICRO_BATCH,
        num_generations=config.samples_per_prompt,
        gradient_accumulation_steps=config.per_device_training_batch_size // MICRO_BATCH,
        max_completion_length=config.max_answer_seq_len,
        learning_rate=config.actor_learning_rate,
        lr_scheduler_type="constant",
        adam_beta2=config.adam_betas[1],
        seed=config.seed,
    )
    rewards = UserCode(config.reward_function, "--reward_function").load_here()
    trainer = trl.GRPOTrainer(config.actor_model_name_or_path, rewards, settings, training_rows(config))
    trainer.train()
    trainer.save_model()
    theirs = [row["reward"] for row in trainer.state.log_history if "reward" in row]
    print("| Update | dschat | TRL |\n|---|---|---|")
    for row, reward in zip(ours, theirs, strict=True):
        print(f"| {row['step']} | {row['reward']:.2f} | {reward:.2f} |")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
