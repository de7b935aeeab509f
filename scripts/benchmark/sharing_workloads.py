"""The GRPO and DPO workloads, in which answers share a prompt, and the least work that they take."""

import json
import math
import random
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest.mock import patch

import numpy as np
from random_models import EOS, TINY, config_of, random_words, save_actor

from benchmark.workloads import Floor, cost_of, decoding_bytes, text_of
from dschat.utils.model.families import layers_of
from dschat.utils.rollout.sampling import Request

QWEN = "Qwen/Qwen3-8B"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REWARD = "def reward(answers, flat):\n    return [0 if own else n for n, own in enumerate(flat)]\n"


@dataclass(frozen=True)
class SharingWorkload:
    method: Literal["grpo", "dpo"]
    model: str
    lora_rank: int
    prompts: int
    answers: int  # to each prompt
    prompt_tokens: int
    answer_tokens: int
    stop_chance: float = 0.0  # per token
    flat_share: float = 0.0
    median_answer: int = 0  # if it is not 0, the answers' lengths are log-normal, and alike within a group

    @property
    def sequences(self) -> int:
        return self.prompts * self.answers

    def is_flat(self, prompt: int) -> bool:
        return prompt < self.flat_share * self.prompts

    def shrunk(self) -> "SharingWorkload":
        """The same code paths in a moment. Its times mean nothing."""
        sizes = {"lora_rank": 4, "prompts": 4, "answers": 2, "prompt_tokens": 8, "answer_tokens": 6}
        sizes["median_answer"] = min(self.median_answer, 3)
        return replace(self, model=TINY + self.model, **sizes)

    def flags(self, model: str, rows: str = "rows.jsonl", reward: str = "reward.py") -> str:
        common = f"--data_path {rows} --eval_data_path {rows}.held_out.jsonl --only_optimize_lora"
        if self.method == "dpo":
            return f"""{common} --model_name_or_path {model} --data_split 0,1,0 --lora_dim {self.lora_rank}
                --max_seq_len {self.prompt_tokens + self.answer_tokens} --per_device_train_batch_size {self.prompts}
                --lora_learning_rate 1e-6"""
        return f"""{common} --actor_model_name_or_path {model} --data_split 0,0,1 --actor_lora_dim {self.lora_rank}
            --advantage_estimator grpo --samples_per_prompt {self.answers} --kl_ctl 0 --reward_function {reward}:reward
            --max_prompt_seq_len {self.prompt_tokens} --max_answer_seq_len {self.answer_tokens} --save_rollouts
            --per_device_generation_batch_size {self.prompts} --per_device_training_batch_size {self.sequences}
            --actor_lora_learning_rate 1e-6"""


SHARING_WORKLOADS = {
    "G": SharingWorkload("grpo", QWEN, 32, 16, 8, 512, 2048, stop_chance=1 / 512, flat_share=0.5),
    "D": SharingWorkload("dpo", QWEN, 32, 32, 2, 768, 256),
    "Q": SharingWorkload("grpo", "Qwen/Qwen3.5-9B", 32, 16, 8, 512, 2048, stop_chance=1 / 512, flat_share=0.5),
    "R": SharingWorkload("grpo", QWEN, 32, 16, 8, 512, 16384, stop_chance=1e-4, flat_share=0.5, median_answer=2048),
    "g": SharingWorkload("grpo", SMOL, 16, 2, 8, 256, 64),
    "q": SharingWorkload("grpo", "small-qwen3.5", 16, 2, 8, 256, 64),
    "d": SharingWorkload("dpo", SMOL, 16, 8, 2, 256, 64),
    "g-flat": SharingWorkload("grpo", SMOL, 16, 4, 8, 16, 64, flat_share=0.75),
}


class SharingFiles(NamedTuple):
    model: str
    rows: str
    reward: str


def set_stop_chance(chance: float, model: Any) -> None:
    """With RMS norms there is no bias to use. Feature 0 becomes a constant that outweighs all others, so that every
    logit is near 0 but that of EOS, which alone reads it."""
    head = model.get_output_embeddings().weight
    final = model.base_model.norm.weight
    off = float(final[0]) - 1  # the weight that stands for a scale of 0
    model.get_input_embeddings().weight[:, 0] = 100
    final[0] = off + 2**-6
    head[:, 0] = 0
    head[EOS, 0] = math.log(len(head) * chance / (1 - chance)) * 2**6 / len(final) ** 0.5
    for layer in layers_of(model):
        layer.input_layernorm.weight[0] = off
        layer.post_attention_layernorm.weight[0] = off


def drawn_lengths(workload: SharingWorkload) -> AbstractContextManager[Any]:
    """EOS is the first id, so a draw of 0 picks it, and one that is well above its chance never does."""
    if not workload.median_answer:
        return nullcontext()
    uniforms = Request.uniforms

    def stopping_uniforms(request: Request) -> np.ndarray:
        draws = uniforms(request).clip(min=100 * workload.stop_chance)
        of_group = np.random.default_rng([0, request.index]).normal()
        of_answer = np.random.default_rng([1, request.index, request.sample]).normal()
        draws[round(workload.median_answer * math.exp(0.7 * of_group + 0.45 * of_answer)) :] = 0
        return draws

    return patch.object(Request, "uniforms", stopping_uniforms)


def prepare_sharing(workload: SharingWorkload, folder: Path, with_weights: bool = True) -> SharingFiles:
    """The data is one update's. A model that `folder` already holds is used again."""
    chance = workload.stop_chance
    words = partial(random_words, random.Random(0))
    edit = partial(set_stop_chance, chance) if chance else None
    name = f"{workload.model}-stopping-{chance:g}"
    model = save_actor(folder / name, config_of(workload.model), edit=edit, with_weights=with_weights)

    def row(prompt_tokens: int, answer_tokens: int, is_flat: bool) -> str:
        answers = {side: words(answer_tokens - 1) for side in ("chosen", "rejected")}  # and an EOS
        columns = answers if workload.method == "dpo" else {"flat": is_flat}
        return json.dumps({"prompt": words(prompt_tokens), **columns}) + "\n"

    rows = folder / f"{workload.method}.jsonl"
    reward = folder / "reward.py"
    lengths = workload.prompt_tokens, workload.answer_tokens
    rows.write_text("".join(row(*lengths, workload.is_flat(number)) for number in range(workload.prompts)))
    Path(f"{rows}.held_out.jsonl").write_text(row(2, 3, False))
    reward.write_text(REWARD)
    return SharingFiles(model, str(rows), str(reward))


def floor_of(workload: SharingWorkload, trained: list[list[int]], flat: list[list[int]]) -> Floor:
    """From each group's answer lengths. A prompt counts once, and a flat group is not trained on."""
    cost = cost_of(workload.model, workload.lora_rank)
    text = text_of((workload.prompt_tokens, answers) for answers in trained)
    training = cost.training(text)
    if workload.method == "dpo":
        return Floor({"training": training, "reference": cost.forward(text, with_adapters=False)}, 0)
    groups = [(workload.prompt_tokens, answers) for answers in trained + flat]
    prefill = cost.forward(text_of((prompt, []) for prompt, _ in groups), with_adapters=False)
    return Floor({"training": training, "prefill": prefill}, decoding_bytes(cost, groups))
