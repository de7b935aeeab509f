"""Times TRL's GRPO or DPO trainer. It runs as a process of its own, since the PPO peer needs an older TRL."""

import itertools
import json
import runpy
import sys
from pathlib import Path
from typing import Any

sys.path[:1] = [str(Path(__file__).resolve().parents[n]) for n in (2, 1)]

import datasets
import peft
import torch
import transformers
import trl
from random_models import DTYPE, read_jsonl

from benchmark.sharing_workloads import SharingFiles, SharingWorkload
from benchmark.timing import ON_GPU, OUT_OF_MEMORY, cap_memory, peak_gib
from benchmark.workloads import now


def trainer_for(
    workload: SharingWorkload, files: SharingFiles, updates: int, micro_batch: int, checkpointing: bool, vllm: bool
) -> Any:
    """`micro_batch` is in sequences. An update's answers are all generated together."""
    model = transformers.AutoModelForCausalLM.from_pretrained(files.model, dtype=DTYPE, use_kernels=False)
    lora = peft.LoraConfig(r=workload.lora_rank, lora_alpha=1, target_modules="all-linear", task_type="CAUSAL_LM")
    parts = {
        "model": peft.get_peft_model(model, lora, autocast_adapter_dtype=False),
        "train_dataset": datasets.Dataset.from_list(read_jsonl(files.rows)),
        "processing_class": transformers.AutoTokenizer.from_pretrained(files.model, padding_side="left"),
    }
    common = {
        "output_dir": str(Path(files.rows).parent / "trl"),
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
        "logging_strategy": "no",
        "use_cpu": not ON_GPU,
        "bf16": ON_GPU,
        "max_steps": updates + 1,
        "gradient_checkpointing": checkpointing,
        "gradient_accumulation_steps": workload.sequences // micro_batch,
    }
    if workload.method == "dpo":
        length = workload.prompt_tokens + workload.answer_tokens
        settings = trl.DPOConfig(**common, per_device_train_batch_size=micro_batch // 2, max_length=length)
        return trl.DPOTrainer(**parts, args=settings)
    with_vllm = {
        "use_vllm": True,
        "vllm_enable_sleep_mode": True,
        "vllm_gpu_memory_utilization": 0.6,
        "vllm_max_model_length": workload.prompt_tokens + workload.answer_tokens,
        "vllm_importance_sampling_correction": False,  # which would cost it a further pass
    }
    settings = trl.GRPOConfig(
        **common,
        **with_vllm if vllm else {},
        per_device_train_batch_size=micro_batch,
        beta=0.0,
        num_generations=workload.answers,
        max_completion_length=workload.answer_tokens,
    )
    ours = runpy.run_path(files.reward)["reward"]

    def reward(completions: list[str], flat: list[bool], **_: Any) -> list[float]:
        return list(map(float, ours(completions, flat)))

    return trl.GRPOTrainer(**parts, args=settings, reward_funcs=reward)


def main(job: dict[str, Any]) -> None:
    marks: list[float] = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            marks.append(now())

        on_step_end = on_train_begin

    cap_memory()
    try:
        trainer = trainer_for(SharingWorkload(**job["workload"]), SharingFiles(*job["files"]), **job["settings"])
        trainer.add_callback(Clock())
        trainer.train()
    except torch.OutOfMemoryError:
        sys.exit(OUT_OF_MEMORY)
    updates = [{"update_s": end - start, "peak_gib": peak_gib()} for start, end in itertools.pairwise(marks)]
    Path(job["results"]).write_text(json.dumps(updates))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
