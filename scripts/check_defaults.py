"""What the defaults do to a real small model. It downloads SmolLM2-135M-Instruct, and prints Markdown.

python scripts/check_defaults.py [steps] [rates] [peft]
"""

import argparse
import json
import random
import sys
import tempfile
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
from check_rounding import DEVICE, NAME, plain_logprobs, prose, row, run, table
from peft import LoraConfig, get_peft_model
from random_models import read_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from dschat.tools.speaker import Speaker
from dschat.utils.model.files.source import ModelSource

TOPICS = "film book meal trip hotel game song class garden bike phone play museum concert course cafe album match"
OPENINGS = ("How was the {}?", "What did you think of the {}?", "Tell me about the {}.", "Did you like the {}?")
MORE = ("", " Be brief.", " Be honest.")
FRAMES = ("The {} was {}.", "I found the {} {}!", "The {} was {}, really.")
QUESTIONS = ("How was the opera?", "What is the capital of France?")


def write_pairs(folder: Path, count: int = 168) -> Path:
    """The cheerful answer is the chosen one."""
    draw = random.Random(0)
    questions = [(topic, opening + more) for topic in TOPICS.split() for opening in OPENINGS for more in MORE]
    with (folder / "pairs.jsonl").open("w") as file:
        for topic, question in draw.sample(questions, count):
            chosen = draw.choice(FRAMES).format(topic, draw.choice(["great", "lovely", "superb", "fun"]))
            rejected = draw.choice(FRAMES).format(topic, draw.choice(["awful", "dull", "poor", "grim"]))
            print(json.dumps({"prompt": question.format(topic), "chosen": chosen, "rejected": rejected}), file=file)
    return folder / "pairs.jsonl"


@cache
@torch.no_grad()
def perplexity(model: str) -> float:
    stock = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return float((-plain_logprobs(stock.to(DEVICE), prose(8, 128), 1).mean()).exp())


def against_the_start(model: Path) -> str:
    return f"{perplexity(str(model)) / perplexity(NAME) - 1:+.1%}"


def chats_alike(model: Path) -> str:
    """Its greedy replies, in plain transformers and in `dschat chat`."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    speaker = Speaker(ModelSource(str(model), "The model"))
    stock = AutoModelForCausalLM.from_pretrained(model).to(speaker.model.device)
    replies = []
    for question in QUESTIONS:
        chat = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(stock.device)
        ids = stock.generate(**inputs, max_new_tokens=16, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        replies.append(tokenizer.decode(ids, skip_special_tokens=True))
    is_same = replies == [speaker.reply([], question, 16) for question in QUESTIONS]
    return f"{'The same' if is_same else 'DIFFERENT'}: {' '.join(map(json.dumps, replies))}"


def held_out(folder: Path, name: str) -> str:
    rows = read_jsonl(folder / "metrics.jsonl")
    return f"{rows[0][f'start_eval_{name}']:.2f} to {rows[-1][f'eval_{name}']:.2f}"


def steps(folder: Path) -> None:
    """Each with only its models, the data and a folder."""
    table(f"From a perplexity of {perplexity(NAME):.1f} on prose", "Step", "Learned", "Perplexity", "Replies")
    data = f"--data_path {write_pairs(folder)}"
    sft = folder / "a"
    dpo = folder / "b"
    reward = folder / "c"
    rlhf = folder / "d"
    run("sft", f"{data} --model_name_or_path {NAME}", sft)
    row("sft", f"Held-out loss {held_out(sft, 'loss')}", against_the_start(sft), chats_alike(sft))
    run("dpo", f"{data} --model_name_or_path {sft}", dpo)
    learned = f"Held-out loss {held_out(dpo, 'loss')}, accuracy {held_out(dpo, 'acc')}"
    row("dpo", learned, against_the_start(dpo), chats_alike(dpo))
    run("reward", f"{data} --model_name_or_path {NAME}", reward)
    row("reward", f"Held-out loss {held_out(reward, 'loss')}, accuracy {held_out(reward, 'acc')}", "", "")
    run("rlhf", f"{data} --model_name_or_path {sft} --critic_model_name_or_path {reward}", rlhf)
    rewards = [update["reward"] for update in read_jsonl(rlhf / "metrics.jsonl")]
    learned = f"Reward {fmean(rewards[:2]):.2f} in the first two updates, {fmean(rewards[-2:]):.2f} in the last two"
    row("rlhf", learned, against_the_start(rlhf / "actor"), chats_alike(rlhf / "actor"))


def rates(folder: Path) -> None:
    table("After five updates at a constant rate", "Step", "LoRA rank", "Rate", "Held-out loss", "Perplexity")
    flags = f"--data_path {write_pairs(folder)} --model_name_or_path {NAME} --max_steps 5 --lr_scheduler_type constant"
    tried = {("sft", 0): "2e-5 1e-4 1e-3", ("sft", 16): "2e-4 2e-3", ("dpo", 0): "1e-6 2e-5", ("dpo", 16): "1e-5 2e-4"}
    for (command, rank), tried_rates in tried.items():
        for rate in tried_rates.split():
            output = folder / f"{command}-{rank}-{rate}"
            run(command, f"{flags} --lora_dim {rank} --learning_rate {rate} --save_minutes 0", output)
            row(command, rank or "None", rate, held_out(output, "loss"), against_the_start(output))


def losses_by_peft(file: Path, seed: int, updates: int) -> list[float]:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    stock = AutoModelForCausalLM.from_pretrained(NAME).float()
    torch.manual_seed(seed)
    model: Any = get_peft_model(stock, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    chats = [[{"role": "user", "content": pair["prompt"]}] for pair in read_jsonl(file)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True)["input_ids"]
    answers = tokenizer([pair["chosen"] + tokenizer.eos_token for pair in read_jsonl(file)]).input_ids
    batch = tokenizer.pad({"input_ids": list(map(list.__add__, prompts, answers))}, return_tensors="pt")
    in_prompt = torch.arange(batch.input_ids.shape[1]) < torch.tensor(list(map(len, prompts)))[:, None]
    labels = batch.input_ids.masked_fill(in_prompt | (batch.attention_mask == 0), -100)
    adamw = torch.optim.AdamW(model.parameters(), 2e-4, betas=(0.9, 0.95), weight_decay=0)
    losses = []
    for _ in range(updates):
        loss = model(**batch, labels=labels).loss
        adamw.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        adamw.step()
        losses.append(loss.item())
    return losses


def peft(folder: Path) -> None:
    """Every update takes the same four rows, so only the adapters' start differs between seeds."""
    file = write_pairs(folder, 4)
    updates = 8
    table("The range of the loss over three seeds, by update", "Trainer", *map(str, range(2, updates + 1, 2)))
    flags = f"--data_path {file} --model_name_or_path {NAME} --lora_dim 16 --per_device_train_batch_size 4"
    curves: dict[str, list[list[float]]] = {"dschat": [], "peft": []}
    for seed in range(3):
        run("sft", f"{flags} --max_steps {updates} --lr_scheduler_type constant --seed {seed}", folder / str(seed))
        curves["dschat"].append([update["loss"] for update in read_jsonl(folder / str(seed) / "metrics.jsonl")])
        curves["peft"].append(losses_by_peft(file, seed, updates))
    for name, by_seed in curves.items():
        row(name, *(f"{min(losses):.3f} to {max(losses):.3f}" for losses in list(zip(*by_seed, strict=True))[1::2]))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steps, rates, peft)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
