"""Times a rollout on two ranks whose actor stays sharded, and counts the bytes that a decode step moves."""

import argparse
from functools import partial
from pathlib import Path

import torch
from random_models import DTYPE, TINY, config_of, read_jsonl, save_actor, save_rows

from benchmark.timing import ON_GPU, Update, run_apart, run_arguments, table, timed, updates_in

ROOT = Path(__file__).resolve().parents[2]
RANKS = 2
ROWS = 4  # on each rank
PROMPT_TOKENS = 16
ANSWER_TOKENS = 32
SHAPE = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8, "num_attention_heads": 8}


def _run(folder: Path, flags: str, updates: int) -> list[Update]:
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", f"--nproc_per_node={RANKS}"]
    rank = str(Path(__file__).with_name("sharded_rank.py"))
    run_apart([*launcher, rank, str(folder / "moved.jsonl"), *run_arguments(folder, flags, updates)], ROOT)
    return updates_in(folder)


def compare_sharded(folder: Path, args: argparse.Namespace) -> bool:
    if ON_GPU and torch.cuda.device_count() < RANKS:
        print(f"\nDecoding on the shards is not timed: it needs {RANKS} cards.")
        return True
    name = f"{TINY}llama" if args.tiny else "llama"
    actor = save_actor(folder / name, config_of(name, **SHAPE, vocab_size=2048))
    prompts = save_rows(folder / "short.jsonl", [PROMPT_TOKENS] * RANKS * ROWS)
    reward = folder / "length.py"
    reward.write_text("def reward(answers):\n    return [len(answer) for answer in answers]\n")
    flags = f"""--actor_model_name_or_path {actor} --data_path {prompts} --data_split 0,0,1 --actor_zero_stage 3
        --reward_function {reward}:reward --kl_ctl 0 --max_prompt_seq_len {PROMPT_TOKENS}
        --max_answer_seq_len {6 if args.tiny else ANSWER_TOKENS} --actor_learning_rate 1e-6 --gather_actor no
        --per_device_generation_batch_size {ROWS} --per_device_training_batch_size {ROWS}"""
    weights = sum(file.stat().st_size for file in Path(actor).glob("*.safetensors"))
    table(f"{weights / DTYPE.itemsize / 1e6:.0f}M parameters on {RANKS} ranks, with {ROWS} rows on each")
    ours = timed("dschat", [partial(_run, folder, flags, args.updates)], RANKS * ROWS)
    if not ours:
        return False
    (moved,) = read_jsonl(folder / "moved.jsonl")
    line = f"A step brings a rank {moved['bytes'] / 1e6:.2f} MB, or {moved['bytes'] / weights:.1%} of the weights."
    print(f"\n{line}")
    return True
