"""What is timed, and the least time that it could take on this device."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from random_models import DEVICE, DTYPE, EOS, TINY, config_of, save_actor, save_reward_model, save_rows, spread
from transformers import AutoModelForCausalLM

from dschat.utils.model.families import layers_of


@dataclass(frozen=True)
class Workload:
    actor: str
    critic: str
    prompt_tokens: int
    answer_tokens: int
    batch: int
    accumulation: int
    lora_rank: int = 0
    shortest_prompt: int | None = None
    stop_chance: float = 0.0  # per token

    @property
    def sequences(self) -> int:
        return self.batch * self.accumulation

    @property
    def prompt_lengths(self) -> list[int]:
        return spread(self.sequences, self.shortest_prompt or self.prompt_tokens, self.prompt_tokens)

    def shrunk(self) -> "Workload":
        """The same code paths in a moment. Its times mean nothing."""
        sizes = {"prompt_tokens": 8, "answer_tokens": 6, "batch": 4, "accumulation": 2}
        sizes |= {"lora_rank": min(self.lora_rank, 4), "shortest_prompt": self.shortest_prompt and 3}
        return replace(self, actor=TINY + self.actor, critic=TINY + self.critic, **sizes)


WORKLOADS = {
    "P": Workload("EleutherAI/polyglot-ko-5.8b", "gpt2-medium", 256, 256, 8, 16, lora_rank=128),
    "L": Workload("facebook/opt-1.3b", "facebook/opt-350m", 1024, 1024, 4, 8),
    "M": Workload(
        "EleutherAI/polyglot-ko-5.8b", "gpt2-medium", 256, 256, 8, 16, 128, shortest_prompt=32, stop_chance=0.01
    ),
    "cpu": Workload("distilbert/distilgpt2", "distilbert/distilgpt2", 16, 24, 8, 4),
}


@dataclass(frozen=True)
class Files:
    actor: str
    reward: str
    prompts: str


def prepare(workload: Workload, folder: Path, with_weights: bool = True) -> Files:
    """One tokenizer serves both models. The actor's weights set how often it stops, for every contender.

    Models that `folder` already holds are used again.
    """
    config = config_of(workload.actor)
    critic = config_of(workload.critic)

    def set_stop_chance(model: Any) -> None:
        norm = [module for name, module in model.named_modules() if name.endswith(("ln_f", "final_layer_norm"))]
        final = next(n for n in norm if n not in set(layers_of(model).modules()))
        head = model.get_output_embeddings().weight
        others = math.log(len(head)) + (head.float().std().item() ** 2 * head.shape[1]) / 2
        chance = workload.stop_chance
        # Feature 0 becomes a constant that only EOS reads.
        final.weight[0] = 0
        final.bias[0] = 1
        head[:, 0] = 0
        head[EOS] = 0
        head[EOS, 0] = others + math.log(chance / (1 - chance)) if chance else -30

    tokens = min(config.vocab_size, critic.vocab_size)
    actor = f"{workload.actor}-stopping" if workload.stop_chance else workload.actor
    return Files(
        save_actor(folder / actor, config, tokens, edit=set_stop_chance, with_weights=with_weights),
        save_reward_model(folder / f"{workload.critic}-reward", critic, tokens),
        save_rows(folder / "prompts.jsonl", workload.prompt_lengths),
    )


def now() -> float:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def device_rates(tiny: bool = False) -> tuple[float, float]:
    """Sustained FLOP/s of large products, and bytes per second of a plain read."""
    if tiny:
        size = 64
        products = 2
        elements = 2**10
    elif DEVICE.type == "cuda":
        size = 8192
        products = 1500
        elements = 2**31
    else:
        size = 1536
        products = 10
        elements = 2**27
    matrix = torch.randn(size, size, dtype=DTYPE, device=DEVICE)
    block = torch.ones(elements, dtype=DTYPE, device=DEVICE)
    rates = []
    for work, repeats, amount in ((lambda: matrix @ matrix, products, 2 * size**3), (block.sum, 20, block.nbytes)):
        work()
        start = now()
        for _ in range(repeats):
            work()
        rates.append(amount * repeats / (now() - start))
    return rates[0], rates[1]


def _sizes(shape: str) -> tuple[int, int, int]:
    """Parameters in the layers and in the head, and layers times width."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config := config_of(shape))
    in_layers = sum(parameter.numel() for parameter in layers_of(model).parameters())
    return in_layers, model.get_output_embeddings().weight.numel(), config.num_hidden_layers * config.hidden_size


def least_work(
    workload: Workload, lengths: list[tuple[int, int]], element_bytes: int = DTYPE.itemsize
) -> tuple[dict[str, float], float]:
    """FLOPs by pass with no recomputation, and the bytes that decoding reads, for these prompt and answer lengths."""
    layers, head, depth = _sizes(workload.actor)
    critic_layers, _, critic_depth = _sizes(workload.critic)
    prompts, answers = zip(*lengths, strict=True)
    tokens = sum(prompts) + sum(answers)
    squares = sum((prompt + answer) ** 2 for prompt, answer in lengths)
    products = 2 * layers * tokens + 2 * head * sum(answers)
    attention = 2 * depth * squares
    critic = 2 * critic_layers * tokens + 2 * critic_depth * squares
    adapters = 16 * depth * workload.lora_rank
    flops = {
        "prefill": 2 * layers * sum(prompts) + 2 * depth * sum(prompt**2 for prompt in prompts),
        "reference": products + attention,
        "reward": critic,
        "actor": (2 if adapters else 3) * products + 6 * adapters * tokens + 3 * attention,
        "critic": 3 * critic,
    }
    cached = sum(answer * (prompt + answer / 2) for prompt, answer in lengths)
    return flops, element_bytes * (max(answers) * (layers + head) + 2 * depth * cached)
