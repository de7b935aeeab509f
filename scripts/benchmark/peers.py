"""What people would use today. Each function gives seconds by phase, for a warm-up and then each timed update."""

import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import peft
import torch
import transformers
from random_models import DEVICE, DTYPE, EOS, read_jsonl
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmark.workloads import Files, Workload, now
from dschat.step3_rlhf_finetuning import ppo_math

Timings = Iterator[dict[str, float]]
PAD = 1
WARM_UP_TOKENS = 4


def _tokenizer(files: Files) -> Any:
    return AutoTokenizer.from_pretrained(files.actor, padding_side="left")


def _prompts(files: Files, count: int) -> dict[str, Tensor]:
    texts = [row["prompt"] for row in read_jsonl(files.prompts)]
    return dict(
        _tokenizer(files)(texts[:count], padding=True, return_tensors="pt", return_token_type_ids=False).to(DEVICE)
    )


def language_model(files: Files) -> Any:
    return AutoModelForCausalLM.from_pretrained(files.actor, dtype=DTYPE, use_kernels=False).to(DEVICE).eval()


def scalar_model(files: Files) -> Any:
    renames = {r"^rwtransformer\.": "", r"^v_head\.": "score."}
    model = AutoModelForSequenceClassification.from_pretrained(
        files.reward, dtype=DTYPE, num_labels=1, key_mapping=renames, use_kernels=False
    )
    return model.to(DEVICE).eval()


def _lora(workload: Workload) -> Any:
    return (
        peft.LoraConfig(r=workload.lora_rank, lora_alpha=1, target_modules="all-linear") if workload.lora_rank else None
    )


def _generate(model: Any, prompts: dict[str, Tensor], tokens: int) -> Tensor:
    return model.generate(
        **prompts, max_new_tokens=tokens, do_sample=True, top_k=0, pad_token_id=PAD, eos_token_id=EOS, use_cache=True
    )


def adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 1e-6, fused=True
    )


def plain_loop(workload: Workload, files: Files, updates: int) -> Timings:
    """DeepSpeed-Chat's work without its hybrid engine. One batch is timed, and scaled by the accumulation steps."""
    actor = language_model(files)
    reference = language_model(files)
    critic = scalar_model(files)
    reward = scalar_model(files)
    if settings := _lora(workload):
        actor = peft.get_peft_model(actor, settings, autocast_adapter_dtype=False)
    for model in (actor, critic):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizers = [adamw(actor), adamw(critic)]
    prompts = _prompts(files, workload.batch)
    first = prompts["input_ids"].shape[1] - 1

    def logprobs(model: Any, batch: dict[str, Tensor]) -> Tensor:
        logits = model(**batch, use_cache=False).logits[:, :-1]
        return logits.log_softmax(-1).gather(2, batch["input_ids"][:, 1:, None])[:, first:].flatten().float()

    def values(model: Any, batch: dict[str, Tensor]) -> Tensor:
        return model.score(model.base_model(**batch, use_cache=False)[0])[:, first:-1, 0].float()

    for tokens in [WARM_UP_TOKENS] + [workload.answer_tokens] * updates:
        marks = [now()]
        actor.eval()
        critic.eval()
        ids = _generate(actor, prompts, tokens)
        marks.append(now())
        batch = {"input_ids": ids, "attention_mask": ids != PAD}
        lengths = [ids.shape[1] - first - 1] * len(ids)
        with torch.no_grad():
            old = logprobs(actor, batch)
            old_values = values(critic, batch).flatten()
            rewards = ppo_math.token_rewards(
                old, logprobs(reference, batch), values(reward, batch)[:, -1], lengths, 0.1
            )
            advantages, returns = ppo_math.gae(rewards, old_values, lengths, 1.0, 0.95)
        marks.append(now())
        for layer in itertools.chain(actor.modules(), critic.modules()):
            layer.training = hasattr(layer, "gradient_checkpointing")  # recomputation on, dropout still off
        ppo_math.policy_loss(logprobs(actor, batch), old, advantages, 0.2).mean().backward()
        ppo_math.value_loss(values(critic, batch).flatten(), old_values, returns, 0.2).mean().backward()
        marks.append(now())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        rollout, score, train = (workload.accumulation * (b - a) for a, b in itertools.pairwise(marks))
        yield {"rollout_s": rollout, "score_s": score, "train_s": train + now() - marks[-1]}


@patch.dict(os.environ)
def trl_ppo(workload: Workload, files: Files, updates: int, rollout_batch: int, train_batch: int) -> Timings:
    """With no gradient checkpointing, one PPO epoch, one optimizer step for each update, and no sample printing."""
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # left by our own run; accelerate would wrap TRL in DDP
        os.environ.pop(name, None)
    tokenizer = _tokenizer(files)
    marks = list[float]()
    texts = [row["prompt"] for row in read_jsonl(files.prompts)]
    data = datasets.Dataset.from_dict({"input_ids": tokenizer(texts)["input_ids"]})
    settings = PPOConfig(
        output_dir=str(Path(files.actor).parent / "trl"),
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
        logging_strategy="no",
        use_cpu=DEVICE.type == "cpu",
        bf16=DEVICE.type == "cuda",
        gradient_checkpointing=False,
        per_device_train_batch_size=train_batch,
        gradient_accumulation_steps=workload.sequences // train_batch,
        local_rollout_forward_batch_size=rollout_batch,
        total_episodes=workload.sequences * (updates + 1),
        response_length=workload.answer_tokens,
        num_ppo_epochs=1,
        num_sample_generations=0,
        temperature=1.0,
        stop_token="eos",
    )

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            marks.append(now())

        on_step_end = on_train_begin

    actor = language_model(files)
    if lora := _lora(workload):
        actor = peft.get_peft_model(actor, lora, autocast_adapter_dtype=False)
    trainer = PPOTrainer(
        settings,
        tokenizer,
        actor,
        None,
        scalar_model(files),
        data,
        scalar_model(files),
        eval_dataset=data,
        callbacks=[Clock()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return ({"update_s": end - start} for start, end in itertools.pairwise(marks))


def _rollouts(
    workload: Workload, files: Files, updates: int, batch: int, generate: Callable[[dict[str, Tensor], int], Any]
) -> Timings:
    """One batch is timed, and scaled to the update."""
    prompts = _prompts(files, batch)
    for tokens in [WARM_UP_TOKENS] + [workload.answer_tokens] * updates:
        start = now()
        generate(prompts, tokens)
        yield {"rollout_s": (now() - start) * workload.sequences / batch}


def generate(workload: Workload, files: Files, updates: int, batch: int) -> Timings:
    model = language_model(files)  # as if any adapters were merged
    return _rollouts(workload, files, updates, batch, lambda prompts, tokens: _generate(model, prompts, tokens))


def hybrid_engine_rollout(workload: Workload, files: Files, updates: int, batch: int) -> Timings:
    from deepspeed.runtime.rollout import HybridEngineRollout, RolloutRequest, SamplingConfig
    from deepspeed.runtime.rollout.hybrid_engine_rollout import HybridEngineRolloutConfig

    from dschat.utils.engine import zero

    zero.join_job(600)
    engine = zero.library().initialize(
        model=language_model(files), config=zero.engine_config(0, DTYPE, False, 0, trains=False)
    )[0]
    rollout = HybridEngineRollout(
        engine, _tokenizer(files), HybridEngineRolloutConfig(use_graph_capture=DEVICE.type == "cuda")
    )

    def answer(prompts: dict[str, Tensor], tokens: int) -> None:
        rollout.generate(RolloutRequest(prompts["input_ids"], prompts["attention_mask"]), SamplingConfig(tokens))

    return _rollouts(workload, files, updates, batch, answer)


def padded_training(files: Files, command: str, rows: str, max_tokens: int, updates: int) -> Timings:
    """Step 1 or 2 with every text padded to the maximum, as in DeepSpeed-Chat."""
    tokenizer = AutoTokenizer.from_pretrained(files.actor)
    data = read_jsonl(rows)
    sides = ["chosen", "rejected"] if command == "reward" else ["chosen"]
    texts = [row["prompt"] + row[side] for side in sides for row in data]
    batch = tokenizer(
        texts, padding="max_length", max_length=max_tokens, return_tensors="pt", return_token_type_ids=False
    ).to(DEVICE)
    model = language_model(files) if command == "sft" else scalar_model(files)
    optimizer = adamw(model)
    for _ in range(updates + 1):
        start = now()
        if command == "sft":
            loss = model(
                **batch, labels=batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100), use_cache=False
            ).loss
        else:
            chosen, rejected = model.score(model.base_model(**batch, use_cache=False)[0]).chunk(2)
            loss = -torch.nn.functional.logsigmoid(chosen - rejected).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield {"train_s": now() - start}
