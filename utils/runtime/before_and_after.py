"""A few answers from before training and from after it, for the report of SFT and DPO."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dschat.utils.data.rows import Rows
from dschat.utils.engine.trainer import Trainer
from dschat.utils.job import watchdog
from dschat.utils.model.files.tokenizer import decode, decode_with_tags
from dschat.utils.plan.workload import RolloutLoad
from dschat.utils.rollout.sampling import Sampling

PROMPTS = 6
ANSWER_TOKENS = 128
ROWS_SEARCHED = 200


def load_of_answers(sequence_tokens: int) -> RolloutLoad:
    """What the plan must leave room for."""
    return RolloutLoad(sequence_tokens, ANSWER_TOKENS, rows=PROMPTS, rows_per_update=0, most_slots=None)


def likeliest(stop_ids: Sequence[int]) -> Sampling:
    return Sampling(ANSWER_TOKENS, tuple(stop_ids), greedy=True)


def first_prompts(rows: Rows, positions: int) -> list[list[int]]:
    """Distinct prompts that leave room for an answer. A text that is learned whole has none."""
    prompts: list[list[int]] = []
    for index in range(min(len(rows), ROWS_SEARCHED)):
        row = rows[index]
        prompt = row.tokens[: row.answer_start]
        if prompt and len(prompt) < positions and prompt not in prompts:
            prompts.append(prompt)
    return prompts[:PROMPTS]


def answer_rows(
    trainer: Trainer, prompts: Sequence[list[int]], sampling: Sampling, *, positions: int, step: int
) -> list[dict[str, Any]]:
    """The model's answers as the report takes them."""
    watchdog.enter("answering for the report")
    tokenizer = trainer.tokenizer
    room = positions - max(map(len, prompts))
    answers = trainer.sampler.sample(prompts, replace(sampling, max_tokens=min(sampling.max_tokens, room)))
    return [
        {
            "step": step,
            "prompt": decode(tokenizer, prompt, with_special_tokens=True),
            "answer": decode_with_tags(tokenizer, prompt, answer.tokens, sampling.stop_ids),
        }
        for prompt, (answer,) in zip(prompts, answers, strict=True)
    ]
