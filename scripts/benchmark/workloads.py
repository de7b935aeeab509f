"""What is timed, and the least time that it could take on this device."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from random_models import DEVICE, DTYPE, EOS, TINY, config_of, save_actor, save_reward_model, save_rows, spread

from dschat.utils.model.cost import ModelCost, Text
from dschat.utils.model.families import layers_of
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.rates import Work
from dschat.utils.model.spec import ModelSpec, Tuning
from dschat.utils.plan.footprint import footprint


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


def cost_of(shape: str, lora_rank: int = 0, dtype: torch.dtype = DTYPE) -> ModelCost:
    """The plan's own counts for that shape. With a rank, only the adapters train."""
    with TemporaryDirectory() as folder:
        config_of(shape).save_pretrained(folder)
        tuning = Tuning("", lora_dim=lora_rank, only_lora=bool(lora_rank))
        spec = ModelSpec("actor", ModelSource(folder, "", planning=True), "language", tuning=tuning)
        return footprint(spec, dtype, tokens=2, with_dropout=False, on_cuda=dtype.itemsize == 2).cost


@dataclass(frozen=True)
class Floor:
    """The least that an update must do: its products with no recomputation, and what decoding reads."""

    passes: dict[str, Work]
    decoding_bytes: float

    def flops(self, *passes: str) -> float:
        return sum(self.passes[name].flops + self.passes[name].attention_flops for name in passes or self.passes)


def text_of(groups: Iterable[tuple[int, Sequence[int]]]) -> Text:
    """Each group has a prompt's length, and those of its answers."""
    tokens = 0
    read = 0
    pairs = 0.0
    for prompt, answers in groups:
        tokens += prompt + sum(answers)
        read += sum(answers)
        pairs += prompt**2 / 2 + sum(answer * (prompt + answer / 2) for answer in answers)
    return Text(tokens, read, pairs / max(1, tokens))


def decoding_bytes(cost: ModelCost, groups: Sequence[tuple[int, Sequence[int]]]) -> float:
    """The weights are read for each token of the longest answer, and a prompt's cache once for its group."""
    steps = max(max(answers) for _, answers in groups)
    total = steps * cost.weight_bytes(sum(len(answers) for _, answers in groups))
    for prompt, answers in groups:
        total += max(answers) * (cost.cached_bytes(prompt) - cost.cached_bytes(0))
        total += sum(answer * cost.cached_bytes(answer / 2) for answer in answers)
    return total


def least_work(workload: Workload, lengths: list[tuple[int, int]], dtype: torch.dtype = DTYPE) -> Floor:
    """For rows with these prompt and answer lengths."""
    actor = cost_of(workload.actor, workload.lora_rank, dtype)
    critic = replace(cost_of(workload.critic, dtype=dtype), head=0)
    groups = [(prompt, [answer]) for prompt, answer in lengths]
    text = text_of(groups)
    passes = {
        "prefill": actor.forward(text_of((prompt, []) for prompt, _ in lengths), with_adapters=False),
        "reference": actor.forward(text, with_adapters=False),
        "reward": critic.forward(text),
        "actor": actor.training(text),
        "critic": critic.training(text),
    }
    return Floor(passes, decoding_bytes(actor, groups))
