"""Reward functions as users of TRL and of verl write them, and the scores that they must give."""

import re

import chats
import pytest
import tiny

SOURCE = '''
import asyncio
import numpy as np

def trl(prompts, completions, completion_ids, trainer_state, log_metric, log_extra, n, **kwargs):
    assert prompts == [[{"role": "user", "content": f"cat {own}"}] for own in n]
    assert all(len(own) == 1 and own[0]["role"] == "assistant" for own in completions)
    assert all(0 < len(ids) <= 8 for ids in completion_ids) and kwargs["answers"] == [[own] for own in n]
    log_metric("progress", trainer_state.global_step / trainer_state.max_steps)
    log_extra("seen", [own[0]["content"] for own in completions])
    return [None if own < 2 else np.float32(own) for own in n]

started = []
ADDED = {"num_turns": 2, "rollout_reward_scores": {}}  # by verl's reward manager

async def meeting(name):
    """Each coroutine waits for the other, so in sequence they would time out."""
    started.append(name)
    while len(set(started)) < 2:
        await asyncio.sleep(0.01)

async def judge(completions, n, **kwargs):
    await meeting("judge")
    return [None if own != 3 else 10 for own in n]

async def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    await meeting("verl")
    assert data_source == "sums" and extra_info == {"index": int(ground_truth) - 100, **ADDED}
    if ground_truth != "100":
        return {"score": int(ground_truth), "acc": ground_truth == "101", "said": solution_str}

def ours(prompts, answers, n, **columns):
    assert all(prompt.startswith("<|head|>user") for prompt in prompts) and "trainer_state" not in columns
    return [-1 if own == 2 else None for own in n]
'''
BY_HAND = {0: None, 1: 0.1 * 101, 2: 2 * 2 + 0.1 * 102 - 7, 3: 2 * 3 + 0.5 * 10 + 0.1 * 103}


def flags(folder):
    (folder / "rewards.py").write_text(SOURCE)
    rows = [
        {"prompt": chats.say(f"cat {n}"), "n": n, "answers": [n], "data_source": "sums", "extra_info": {"index": n}}
        | {"reward_model": {"style": "rule", "ground_truth": str(100 + n)}}
        for n in range(4)
    ]
    data = tiny.write_jsonl(folder / "verl.jsonl", rows)
    return {
        "model_name_or_path": chats.model(folder / "chat", "qwen"), "data_path": data, "eval_data_path": data,
        "reward_function": [f"{folder}/rewards.py:{name}" for name in ("trl", "judge", "compute_score", "ours")],
        "reward_weights": [2, 0.5, 0.1, 7], "reward_timeout": 60, "max_prompt_seq_len": 32, "max_answer_seq_len": 8,
        "samples_per_prompt": 2, "max_steps": 2, "save_rollouts": True, "data_output_path": folder / "cache",
        "dtype": "fp32",
    }  # fmt: skip


def assert_scored_as_by_hand(output):
    rows = tiny.read_jsonl(output / "rollouts.jsonl")
    assert len(rows) == 16
    for row in rows:
        assert row["score"] == pytest.approx(BY_HAND[n := int(re.search(r"cat (\d)", row["prompt"])[1])])
        assert row["details"]["trl/seen"] == row.get("completion", row["answer"])
        assert not n or row["details"]["compute_score/said"] == row["details"]["trl/seen"]
    for step, metrics in enumerate(tiny.metrics(output)):
        wanted = {"reward/trl": 2.5, "reward/judge": 10, "reward/compute_score": 102, "reward/ours": -1}
        wanted |= {
            "reward/compute_score/acc": 1 / 3,
            "reward/trl/progress": step / 2,
            "reward": (10.1 + 7.2 + 21.3) / 3,
        }
        assert {name: metrics[name] for name in wanted} == pytest.approx(wanted)
