"""`dschat grpo` and `dschat rlhf` on SmolLM2-135M with LoRA. It fails unless they take every fast path, the sampler
agrees with the trainer, and the saved model is the one that was sampled.

The first has no flag that chooses a type or a path. The second always drafts, and carries answers over.

python scripts/check_main_job.py                      # on a card, with random weights
bash scripts/on_pretend_card.sh python scripts/check_main_job.py --model HuggingFaceTB/SmolLM2-135M-Instruct --short
"""

import argparse
import io
import json
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from random_models import TINY, config_of, read_jsonl, save_actor, save_rows
from safetensors.torch import load_file

from dschat.entry import configure_allocators
from dschat.step3_rlhf_finetuning.grpo import main as grpo
from dschat.step3_rlhf_finetuning.main import main as rlhf
from dschat.utils.job import ranks
from dschat.utils.model.fusing import fused
from dschat.utils.model.lora import lora_layers
from dschat.utils.model.small_sums import kernels_pass
from dschat.utils.rollout.sampler import Sampler

SHAPE = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD = "def reward(answers):\n    return [sum(map(ord, answer)) % 7 / 7 for answer in answers]\n"
LARGEST_GAP = 0.05


def fused_is_saved(sampler: Sampler, folder: Path) -> bool:
    model = sampler.model
    saved = load_file(folder / "model.safetensors")
    layers = lora_layers(model.model)

    def equal() -> list[bool]:
        return [torch.equal(layer.base_layer.weight.cpu(), saved[f"{path}.weight"]) for path, layer in layers.items()]

    has_learned = not any(equal())
    with fused(model, sampler.chunks.fuse_bytes):
        return has_learned and all(equal())


def check(name: str, main: Callable[[list[str]], None], flags: str, output: Path) -> bool:
    finish = Sampler.finish
    samplers = []

    def noting(sampler: Sampler, *args: Any) -> Any:
        samplers.append(sampler)
        return finish(sampler, *args)

    with redirect_stdout(io.StringIO()) as log, patch.object(Sampler, "finish", noting):
        try:
            main([*flags.split(), "--output_dir", str(output), "--data_output_path", str(output.parent / "cache")])
        finally:
            print(log.getvalue(), file=sys.stderr)
    rows = read_jsonl(output / "metrics.jsonl")
    warnings = json.loads((output / "run.json").read_text())["warnings"]
    model = samplers[-1].model
    gap = max(row["logprob_gap"] for row in rows)
    promises = {
        "bf16": model.model.dtype == torch.bfloat16,
        "packed flash attention over trees": model.paths.packing == "varlen" and model.paths.prefix_trees,
        "the rotary kernel": model.paths.rotary_kernel,
        "the decode kernel in graphs": model.paths.decoding == "graph",
        "the rounding kernels": kernels_pass(torch.bfloat16, ranks.device()),
        "fused": "decode unfused" not in log.getvalue(),
        "no fallback": not [warning for warning in warnings if "check" in warning or "ran out" in warning],
        "no skipped update": rows[-1]["skipped_updates"] == 0,
        f"a gap of {gap:.3f} between sampler and trainer": gap < LARGEST_GAP,
        "saved as sampled": fused_is_saved(samplers[-1], output / "actor"),
    }
    verdicts = "; ".join(promise if is_kept else f"NOT {promise}" for promise, is_kept in promises.items())
    print(f"- {name}, with answers of {rows[-1]['answer_len']:.0f} tokens: {verdicts}.", flush=True)
    return all(promises.values())


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="A folder or hub id, in place of random weights.")
    parser.add_argument("--short", action="store_true", help="Few and short answers, for the pretend card.")
    parser.add_argument("--tiny", action="store_true", help="And a tiny shape, for a rehearsal.")
    args = parser.parse_args(argv)
    configure_allocators()
    is_short = args.short or args.tiny
    long_answer = 8 if is_short else 4096
    short_answer = 4 if is_short else 128
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shape = TINY + SHAPE if args.tiny else SHAPE
        model = args.model or save_actor(folder / "model", config_of(shape))
        (folder / "reward.py").write_text(REWARD)
        prompts = save_rows(folder / "prompts.jsonl", [8, 12] * 8)
        flags = f"""--actor_model_name_or_path {model} --data_path {prompts} --reward_function {folder}/reward.py:reward
            --actor_lora_dim 32 --max_steps 2 --max_prompt_seq_len 128 --per_device_generation_batch_size 2"""
        by_grpo = f"{flags} --max_answer_seq_len {long_answer}"
        by_ppo = f"{flags} --max_answer_seq_len {short_answer} --per_device_training_batch_size 2 --num_warmup_steps 0"
        by_ppo += f" --draft_tokens 3 --round_tokens {short_answer // 2}"
        results = [check("grpo", grpo, by_grpo, folder / "grpo"), check("rlhf", rlhf, by_ppo, folder / "rlhf")]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
