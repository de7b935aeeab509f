"""What 16 bits lose on a real small model, against fp32. It downloads SmolLM2-135M-Instruct, and prints Markdown.

python scripts/check_rounding.py [adapter] [sums] [weights] [average] [learning]    # on CPU or on a card
"""

import argparse
import gc
import importlib
import json
import random
import sys
import tempfile
from collections.abc import Iterable
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any
from unittest.mock import patch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests"), str(ROOT / "examples")]

import models
import sums as arithmetic
import torch
from pretend_card.kernels import compute
from safetensors.torch import load_file
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from dschat.cli import COMMANDS
from dschat.tools.score import parser_for_scoring, score_texts
from dschat.utils.job import ranks
from dschat.utils.model import logprobs
from dschat.utils.model.files.saving import ModelWriter
from dschat.utils.model.fusing import fused
from dschat.utils.model.lora import lora_layers
from dschat.utils.model.packed import LanguageModel
from dschat.utils.packing import Pack
from dschat.utils.rollout.sampling import Sampling
from dschat.utils.runtime.checkpoints import Checkpoint

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = ranks.device()
TASK = f"--reward_function {ROOT}/examples/sums.py:correct --max_prompt_seq_len 48 --max_answer_seq_len 12"


class ProductsInFloat32(TorchDispatchMode):
    """A card sums 16-bit products in fp32 and rounds once. So does a CPU, but most take ten times as long for it."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return compute(operation, args, kwargs or {})


def run(command: str, flags: str, output: Path) -> None:
    argv = [*flags.split(), "--output_dir", str(output), "--data_output_path", str(output.parent / "cache")]
    with redirect_stdout(sys.stderr):
        importlib.import_module(f"dschat.{COMMANDS[command][0]}").main(argv)
    for _ in range(2):  # one pass destroys its engines, and the next frees them
        gc.collect()


def table(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def kept(found: Tensor, exact: Tensor) -> str:
    """The slope of what was found on what is exact."""
    return f"{float((found.double() * exact).sum() / exact.double().square().sum()):.1%}"


def error(found: Tensor, exact: Tensor) -> str:
    return f"{float((found.double() - exact).norm() / exact.double().norm()):.2%}"


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


def prose(count: int, length: int) -> list[list[int]]:
    """Runs of tokens from Python's own help pages."""
    text = " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(NAME).encode(text, verbose=False)
    starts = random.Random(0).sample(range(0, len(ids) - length, length), count)
    return [ids[start : start + length] for start in starts]


def logprobs_of(model: LanguageModel, texts: list[list[int]], start: int = 1) -> Tensor:
    return model(Pack.predicting(texts, [start] * len(texts), DEVICE)).logprobs


def teach_adapters(model: LanguageModel, texts: list[list[int]]) -> None:
    """Their second factors take Adam's first step on the texts."""
    for name, gradient in models.gradients(model, logprobs_of(model, texts).sum()).items():
        if "lora_B" in name:
            model.get_parameter(name).data = gradient.sign()


@torch.no_grad()
def scale_adapters(model: LanguageModel, size: float) -> None:
    """Until the update is `size` of the weights, by their norms."""
    layers = lora_layers(model).values()
    update = flat(layer.get_delta_weight("default").float().norm() for layer in layers).norm()
    weights = flat(layer.base_layer.weight.float().norm() for layer in layers).norm()
    for layer in layers:
        layer.lora_B.default.weight *= size * weights / update


def plain_logprobs(model: Any, texts: list[list[int]], start: int) -> Tensor:
    """Of texts of one length, by transformers alone."""
    parts = []
    for ids in torch.tensor(texts, device=DEVICE).split(16):
        logits = model(input_ids=ids, use_cache=False).logits[:, start - 1 : -1]
        parts.append(logits.log_softmax(2).gather(2, ids[:, start:, None]))
    return flat(parts)


def sampler_logprobs(model: LanguageModel, texts: list[list[int]], start: int) -> Tensor:
    """The decoder itself, fused, and made to draw the rest of each text. A graph would replay one column for ever."""
    columns = iter(torch.tensor(texts, device=DEVICE)[:, start:].split(1, 1))

    def forced(_: Sampling, logits: Tensor, uniform: Tensor, vocabulary: int) -> Any:
        token = next(columns)
        return token, logprobs.log_distribution(logits, vocabulary, 1.0).gather(1, token)

    eager = replace(model.paths, decoding="kernel" if model.paths.decoding == "graph" else "cache")
    with patch.object(Sampling, "draw", forced), patch.object(model, "paths", eager):
        prompts = [text[:start] for text in texts]
        answers = models.answer(model, prompts, Sampling(len(texts[0]) - start, ()), rollout_rows=len(texts))
    assert [answer.tokens for answer in answers] == [text[start:] for text in texts]
    return flat(torch.from_numpy(answer.logprobs) for answer in answers).to(DEVICE)


def kept_aside(model: LanguageModel) -> str:
    with patch("torch.nonzero_static", wraps=torch.nonzero_static) as finding, fused(model, 2**40):
        count = sum(call.kwargs["size"] for call in finding.call_args_list)
    return f"{count / sum(layer.base_layer.weight.numel() for layer in lora_layers(model).values()):.3%}"


def adapter(folder: Path) -> None:
    """The effect is the change in the log-probs of the texts that it was taught. Exact is transformers in fp32."""
    torch.manual_seed(0)
    model = models.load(NAME, torch.bfloat16, DEVICE, lora_dim=32, only_lora=True)
    stock = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)
    texts = prose(64, 64)
    start = 4

    @torch.no_grad()
    def measured(saved: Any) -> list[Tensor]:
        by_sampler = sampler_logprobs(model, texts, start)
        return [by_sampler, logprobs_of(model, texts, start), plain_logprobs(saved, texts, start)]

    before = measured(stock)
    teach_adapters(model, texts)
    table("The share of an adapter's effect that is kept", "Update", "Sampler", "Trainer", "Saved", "Kept aside")
    for size in (1e-4, 4e-4, 1e-3):
        scale_adapters(model, size)
        ModelWriter(model, AutoTokenizer.from_pretrained(NAME), torch.bfloat16).save(folder, "safetensors")
        after = measured(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(DEVICE))
        with torch.no_grad():
            for path, layer in lora_layers(model.model).items():
                update = layer.lora_B.default.weight.float() @ layer.lora_A.default.weight.float()
                stock.get_submodule(path).weight.copy_(layer.base_layer.weight + layer.scaling["default"] * update)
            exact = plain_logprobs(stock, texts, start) - before[-1]
        row(f"{size:g}", *(kept(new - old, exact) for new, old in zip(after, before, strict=True)), kept_aside(model))


def last_layers_train(dtype: torch.dtype) -> LanguageModel:
    model = models.load(NAME, dtype, DEVICE).requires_grad_(False)
    model.backbone.layers[-2:].requires_grad_()
    return model


def sums(_: Path) -> None:
    """Each 16-bit sum against the fp32 sum of the very same parts."""
    table("Sums in bf16", "Sum", "Parts", "Error", "Kept")
    narrow = last_layers_train(torch.bfloat16)
    wide = last_layers_train(torch.float32)
    texts = prose(8, 128)
    found, exact = (flat(models.gradients(m, logprobs_of(m, texts).sum()).values()) for m in (narrow, wide))
    row("For scale: one backward pass, against the fp32 model's", 1, error(found, exact), kept(found, exact))

    exact = torch.zeros_like(found)
    found = torch.zeros_like(found, dtype=torch.bfloat16)
    for count, text in enumerate(prose(1024, 16), 1):
        part = flat(models.gradients(narrow, logprobs_of(narrow, [text]).sum()).values())
        found += part.bfloat16()
        exact += part
        if count in (8, 32, 256, 1024):
            row("Gradients over micro-batches", count, error(found, exact), kept(found, exact))

    pack = Pack.predicting(prose(16, 257), [1] * 16, DEVICE)
    with torch.no_grad():
        hidden = narrow.hidden_states(pack)

    def head_gradient(dtype: torch.dtype, slices: int) -> Tensor:
        weight = narrow.head.weight.detach().to(dtype).requires_grad_()
        with patch.object(logprobs, "slice_tokens", lambda *_: len(hidden) // slices):
            scores = logprobs.SlicedLogprobs.apply(hidden.to(dtype), weight, None, pack.targets, len(weight), 1, False)
        return torch.autograd.grad(scores[0].sum(), weight)[0]

    exact = head_gradient(torch.float32, 16)
    for slices in (1, 32, 256):
        found = head_gradient(torch.bfloat16, slices)
        row("The head's weight gradient over slices", slices, error(found, exact), kept(found, exact))

    system = prose(1, 24)[0]
    texts = [system + text for text in prose(256, 4)]
    found, exact = (flat(models.gradients(m, logprobs_of(m, texts).sum()).values()) for m in (narrow, wide))
    row("A pass whose rows share a system prompt", len(texts), error(found, exact), kept(found, exact))


def pairs(folder: Path) -> tuple[str, list[str]]:
    """A file of rows for steps 1 and 2, and each chosen and rejected text in turn."""
    rows = [{"prompt": f"Shelf {n} holds", "chosen": " brass bolts.", "rejected": " old books."} for n in range(16)]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in rows))
    texts = [pair["prompt"] + pair[side] for pair in rows for side in ("chosen", "rejected")]
    return str(folder / "pairs.jsonl"), texts


def weights(folder: Path) -> None:
    """Whole models at a rate of 1e-6. Their gain is measured on the saved folder, in fp32."""
    table("Weights that train in bf16", "What", "Kept")
    file, texts = pairs(folder)
    common = f"--model_name_or_path {NAME} --data_path {file} --eval_data_path {file} --prompt_format plain"
    common += " --max_seq_len 32 --max_steps 3 --lr_scheduler_type constant"

    @torch.no_grad()
    def likelihood(model: Path) -> float:
        stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        ids = AutoTokenizer.from_pretrained(NAME)(texts[::2]).input_ids
        return sum(float(models.plain_logprobs(stock, text).sum()) for text in ids)

    def margin(model: Path) -> float:
        scores = score_texts(parser_for_scoring("", "").parse_args(["--model_name_or_path", str(model)]), texts)
        return sum(scores[::2]) - sum(scores[1::2])

    for what, command, measure in (
        ("A language model's gain in log-prob", "sft", likelihood),
        ("A reward model's gain in margin, with its value head", "reward", margin),
    ):
        gains = []
        for dtype in ("bf16", "fp32"):
            for rate in ("0", "1e-6"):
                run(command, f"{common} --save_minutes 0 --dtype {dtype} --learning_rate {rate}", folder / rate)
            gains.append(measure(folder / "1e-6") - measure(folder / "0"))
        row(what, f"{gains[0] / gains[1]:.1%}")


def average(folder: Path) -> None:
    table("The moving average in bf16", "What", "Kept")
    arithmetic.write_rows(folder)
    flags = f"--model_name_or_path {NAME} {TASK} --data_path {folder}/train.jsonl --dtype bf16 --max_steps 3"
    run("grpo", f"{flags} --per_device_generation_batch_size 4 --enable_ema --save_steps 3", folder / "grpo")
    exact = Checkpoint(folder / "grpo/checkpoints/step-3").weights("actor_ema")
    saved = load_file(folder / "grpo/actor_ema/model.safetensors")
    start = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).state_dict()
    changes = flat(saved[name] - start[name] for name in saved), flat(exact[f"model.{n}"] - start[n] for n in saved)
    row("The saved moving average's change, against its fp32 sums", kept(*changes))


def learning(folder: Path) -> None:
    """GRPO with LoRA on the sums of examples/sums.py, at a low rate."""
    arithmetic.write_rows(folder)

    def pass_at_1(model: Path | str) -> float:
        flags = f"--model_name_or_path {model} {TASK} --eval_data_path {folder}/test.jsonl --eval_samples 2"
        run("eval", f"{flags} --dtype fp32", folder / "eval")
        return json.loads((folder / "eval/eval.json").read_text())["eval_pass_at_1"]

    before = pass_at_1(NAME)
    seeds = range(3)
    table(f"The saved model's pass@1, from {before:.3f}", "Type", *(f"Seed {seed}" for seed in seeds), "Mean gain")
    flags = f"--model_name_or_path {NAME} {TASK} --data_path {folder}/train.jsonl --max_steps 6"
    flags += " --lora_dim 32 --learning_rate 3e-5 --per_device_generation_batch_size 8"
    for dtype in ("bf16", "fp32"):
        after = []
        for seed in seeds:
            output = folder / f"{dtype}-{seed}"
            run("grpo", f"{flags} --dtype {dtype} --seed {seed}", output)
            after.append(pass_at_1(output / "actor"))
        row(dtype, *(f"{value:.3f}" for value in after), f"{fmean(after) - before:.3f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (adapter, sums, weights, average, learning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch, ProductsInFloat32() if DEVICE.type == "cpu" else nullcontext():
            parts[name](Path(scratch))
