"""Runs settings on random weights for two updates each, and compares the plan with the measured peak.

On a card: the field cases, at their real shapes. On CPU: smaller models, whose tensors still dominate the process.
    python scripts/check_plan.py [--only REGEX] [--folder SCRATCH] [--tiny]
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from dschat.entry import configure_allocators, run_module

configure_allocators()

import torch
from random_models import (
    TINY,
    config_of,
    read_jsonl,
    save_actor,
    save_reward_model,
    save_rows,
    save_tokenizer,
)

from dschat.cli import COMMANDS
from dschat.utils.flags import command_line
from dschat.utils.model import lora
from dschat.utils.runtime.run import Run

PPO = (
    "--max_prompt_seq_len {0} --max_answer_seq_len {1} --per_device_generation_batch_size {2} "
    "--per_device_training_batch_size {2}"
)
TEXT = "--max_seq_len {0} --per_device_train_batch_size {1}"
POLYGLOT = f"{PPO.format(256, 256, 8)} --gradient_accumulation_steps 16 --actor_lora_dim 128"
# Without a fixed threshold, glibc keeps freed tensors, and the peak would measure the allocator.
FIXED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536"}
Setting = tuple[str, int, str, str | None, str]  # the command, ranks, actor, reward model and flags
GPU_SETTINGS = {
    "Polyglot": ("rlhf", 1, "EleutherAI/polyglot-ko-5.8b", "gpt2-medium", f"{POLYGLOT} --gpu_memory_gib 79"),
    "Polyglot in 24 GiB": (
        "rlhf",
        1,
        "EleutherAI/polyglot-ko-5.8b",
        "gpt2-medium",
        f"{POLYGLOT} --only_optimize_lora --gpu_memory_gib 24",
    ),
    "Long row": (
        "sft",
        1,
        "meta-llama/Llama-3.1-8B",
        None,
        f"{TEXT.format(65536, 1)} --lora_dim 32 --gpu_memory_gib 32",
    ),
    "OPT": ("rlhf", 1, "facebook/opt-1.3b", "facebook/opt-350m", f"{PPO.format(1024, 1024, 32)} --gpu_memory_gib 79"),
    "StarCoder": (
        "rlhf",
        1,
        "bigcode/starcoder",
        "bigcode/starcoderbase-1b",
        f"{PPO.format(1024, 1024, 16)} --actor_lora_dim 128 --gpu_memory_gib 79",
    ),
}
# The first four were used to fit the plan's constants; the others were not.
CPU_SETTINGS = {
    "fit: sft": ("sft", 1, "llama", None, TEXT.format(128, 4)),
    "fit: sft zero2": ("sft", 2, "llama", None, f"{TEXT.format(64, 4)} --zero_stage 2 --micro_batch_tokens 128"),
    "fit: sft zero3": ("sft", 2, "llama", None, f"{TEXT.format(64, 4)} --zero_stage 3 --micro_batch_tokens 128"),
    "fit: wide head": ("sft", 1, "gemma2", None, f"{TEXT.format(256, 2)} --lora_dim 16 --only_optimize_lora"),
    "sft lora long": ("sft", 1, "gpt_neox", None, f"{TEXT.format(768, 2)} --lora_dim 16 --only_optimize_lora"),
    "sft recomputed": ("sft", 1, "starcoder2", None, f"{TEXT.format(512, 2)} --lora_dim 16 --recompute_layers 8"),
    "sft zero1": (
        "sft",
        2,
        "gpt_bigcode",
        None,
        f"{TEXT.format(64, 4)} --zero_stage 1 --micro_batch_tokens 128 --dropout 0",
    ),
    "sft offload": ("sft", 1, "opt", None, f"{TEXT.format(128, 2)} --zero_stage 2 --offload"),
    "reward": ("reward", 1, "gpt2", None, f"{TEXT.format(128, 4)} --micro_batch_tokens 512"),
    "reward zero3": ("reward", 2, "gpt_neox", None, f"{TEXT.format(64, 2)} --zero_stage 3"),
    "dpo": ("dpo", 1, "gpt_neox", None, f"{TEXT.format(128, 2)} --micro_batch_tokens 256"),
    "dpo lora zero2": ("dpo", 2, "opt", None, f"{TEXT.format(128, 2)} --lora_dim 64 --zero_stage 2"),
    "dpo wide head": ("dpo", 1, "gemma2", None, f"{TEXT.format(192, 2)} --lora_dim 16"),
    "sft padded": ("sft", 1, "bloom", None, f"{TEXT.format(768, 2)} --lora_dim 16 --only_optimize_lora"),
    "ppo": ("rlhf", 1, "opt", "opt", f"{PPO.format(96, 16, 4)} --micro_batch_tokens 224"),
    "ppo lora ema": ("rlhf", 1, "gpt_neox", "gpt2", f"{PPO.format(240, 16, 3)} --actor_lora_dim 16 --enable_ema"),
    "ppo zero3": (
        "rlhf",
        2,
        "starcoder2",
        "starcoder2",
        f"{PPO.format(48, 16, 2)} --actor_zero_stage 3 --critic_zero_stage 3",
    ),
    "grpo": (
        "rlhf",
        1,
        "llama",
        "llama",
        f"{PPO.format(112, 16, 2)} --advantage_estimator grpo --samples_per_prompt 2 --actor_zero_stage 1",
    ),
}
TODAYS = ["qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma3_text", "gemma4_text", "gpt_oss", "mistral"]
GRPO = f"{PPO.format(448, 32, 2)} --advantage_estimator grpo --samples_per_prompt 4 --actor_lora_dim 16"
for family in TODAYS:
    CPU_SETTINGS[f"today: sft {family}"] = ("sft", 1, family, None, f"{TEXT.format(512, 2)} --lora_dim 16")
    CPU_SETTINGS[f"today: grpo {family}"] = ("rlhf", 1, family, "gpt2", GRPO)
SMALL = {
    "hidden_size": 768,
    "num_hidden_layers": 8,
    "num_attention_heads": 12,
    "vocab_size": 8192,
    "max_position_embeddings": 1024,
}
SMALL_FAMILIES = {
    "llama": {"intermediate_size": 2560, "num_key_value_heads": 4, "head_dim": 64},
    "starcoder2": {"intermediate_size": 3072, "num_key_value_heads": 2},
    "gpt_neox": {"intermediate_size": 3072},
    "gemma2": {"intermediate_size": 2560, "num_key_value_heads": 4, "head_dim": 64, "vocab_size": 65536},
    "opt": {"ffn_dim": 3072, "word_embed_proj_dim": 768},
}
DENSE = SMALL_FAMILIES["llama"]
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
DELTAS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}
WINDOWS = {"sliding_window": 128, "layer_types": (["sliding_attention"] * 3 + ["full_attention"]) * 2}
SHARED_KEYS = {"num_kv_shared_layers": 4, "vocab_size_per_layer_input": 8192, "hidden_size_per_layer_input": 64}
SMALL_FAMILIES |= {
    "qwen3": DENSE,
    "qwen3_moe": DENSE | EXPERTS,
    "qwen3_5_text": DENSE | DELTAS,
    "qwen3_5_moe_text": DENSE | DELTAS | EXPERTS,
    "gemma3_text": DENSE | WINDOWS,
    "gemma4_text": DENSE | WINDOWS | SHARED_KEYS | {"global_head_dim": 128, "final_logit_softcapping": 30.0},
    "gpt_oss": DENSE | {"intermediate_size": 384, "num_local_experts": 8, "num_experts_per_tok": 2},
    "mistral": DENSE | {"sliding_window": 128},
}


def shape(name: str) -> Any:
    return config_of(name) if torch.cuda.is_available() else config_of(name, **SMALL | SMALL_FAMILIES.get(name, {}))


def run_with_grown_adapters(command: str, argv: list[str]) -> None:
    """Fresh adapters are zero and need no fuse state, so start them at a tenth of the weights' size."""
    add = lora.add_fresh_adapters

    def add_grown(model: torch.nn.Module, tuning: object) -> None:
        add(model, tuning)
        for layer in lora.lora_layers(model).values():
            down = layer.lora_A[lora.ADAPTER].weight.data
            up = layer.lora_B[lora.ADAPTER].weight.data.normal_()
            size = layer.scaling[lora.ADAPTER] * (up[:8] @ down).std()
            up *= 0.1 * layer.base_layer.weight[:8].float().std() / size

    lora.add_fresh_adapters = add_grown
    Run.save_model = lambda *_: None  # the peak is taken before it
    command_line.is_script = True  # so that embeddings and norms train beside adapters, as under the launchers
    run_module(f"dschat.{COMMANDS[command][0]}", [*argv, "--save_minutes", "0"])


def run_setting(folder: Path, setting: Setting, updates: int, environment: dict[str, str]) -> tuple[Any, list[Any]]:
    """Gives the run's summary and its metrics."""
    command, ranks, actor, reward, flags = setting
    tokens = min(shape(name).vocab_size for name in (actor, reward or actor))
    model = save_actor(folder / actor, shape(actor), tokens)
    length = int(flags.split()[1])
    rows = save_rows(folder / "rows.jsonl", [length] * (2 if length > 4096 else 16), with_answers=command != "rlhf")
    argv = [
        "--data_path",
        rows,
        "--data_split",
        "1,1,1",
        "--max_steps",
        str(updates),
        "--num_warmup_steps",
        "0",
        *flags.split(),
    ]
    argv += [
        "--eval_data_path",
        save_rows(folder / "held_out.jsonl", [min(length, 4096)], with_answers=command != "rlhf"),
    ]
    save_tokenizer(folder / "tokenizer", tokens)  # beside some configs, transformers would take it for another kind
    argv += ["--tokenizer_name_or_path", str(folder / "tokenizer")]
    if reward:
        critic = save_reward_model(folder / f"{reward}-reward", shape(reward), tokens)
        argv += ["--actor_model_name_or_path", model, "--critic_model_name_or_path", critic]
    else:
        argv += ["--model_name_or_path", model]
    launcher = [sys.executable] + (
        ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks > 1 else []
    )
    output = folder / "output"
    argv += ["--output_dir", str(output), "--data_output_path", str(folder / "cache")]
    subprocess.run(
        [*launcher, __file__, "worker", command, *argv],
        env=os.environ | environment,
        check=True,
        stdout=subprocess.DEVNULL,
        stderr=None,
    )
    results = json.loads((output / "run.json").read_text()), read_jsonl(output / "metrics.jsonl")
    shutil.rmtree(output)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="")
    parser.add_argument("--folder", type=Path, default=ROOT / "output/check_plan")
    parser.add_argument("--tiny", action="store_true", help="Rehearse the card's settings, and judge no error.")
    args = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    settings = GPU_SETTINGS if on_gpu else CPU_SETTINGS
    low, high = (-3, 10) if on_gpu else (-15, 15)
    print("| Setting | Model | Ranks | Planned GiB | Measured GiB | Error |\n|---|---|---|---|---|---|")
    misses = 0
    for name, setting in settings.items():
        if re.search(args.only, name):
            command, ranks, *shapes, flags = setting
            if args.tiny:
                shapes = [shape and TINY + shape for shape in shapes]
                sizes = (
                    PPO.format(8, 8, 2)
                    if command == "rlhf"
                    else f"{TEXT.format(64, 1)} --tile_tokens 8 --offload_inputs"
                )
                flags = f"{sizes} {flags} {sizes}"
            summary, _ = run_setting(args.folder, (command, ranks, *shapes, flags), 2, FIXED_MALLOC)
            planned = summary["memory"]["planned_gib"]
            measured = summary["memory"]["measured_gib"]
            error = 100 * (planned / measured - 1)
            if not args.tiny and not low <= error <= high:
                misses += 1
            print(
                f"| {name} | {setting[2]} | {setting[1]} | {planned:.2f} | {measured:.2f} | {error:+.0f}% |", flush=True
            )
    return misses


if __name__ == "__main__":
    if sys.argv[1:2] == ["worker"]:
        run_with_grown_adapters(sys.argv[2], sys.argv[3:])
    sys.exit(main())
