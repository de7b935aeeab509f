"""Release 0.1's `Sample`, which is filled in as it goes. Today's stages only read a sample, so they take it too."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from types import MappingProxyType
from typing import Any

import numpy as np

from dschat.step3_rlhf_finetuning import samples
from dschat.step3_rlhf_finetuning.samples import Experience, answer_lengths, joined, pack_answers, split_answers

__all__ = ["Sample", "answer_lengths", "joined", "pack_answers", "split_answers"]


@dataclass(eq=False)
class Sample:
    prompt: list[int]
    answer: list[int]
    stopped: bool
    index: int = 0
    prompt_text: str = ""
    answer_text: str = ""
    columns: str = "{}"
    score: float = 0.0
    reward: float = 0.0
    was_clipped: bool = False
    sampler_logprobs: np.ndarray | None = None
    ref_logprobs: np.ndarray | None = None
    old_logprobs: np.ndarray | None = None
    old_values: np.ndarray | None = None
    advantage: float | None = None
    conversation: str = ""
    asked: str = ""
    completion: str = ""

    kl = Experience.kl
    # What only today's main.py makes:
    is_scored = True
    episode = environment = teacher_logprobs = None
    scores = details = MappingProxyType[str, Any]({})

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.answer

    @property
    def chosen(self) -> Sequence[int]:
        return range(len(self.prompt), len(self))

    def to_json(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in ("prompt", "answer")}
        return Experience(self.tokens, self.chosen, **own).to_json()

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Sample":
        return mutable_copy(Experience.from_json(fields))


def mutable_copy(sample: samples.Sample) -> Sample:
    return Sample(
        **{field.name: getattr(sample, field.name) for field in fields(Sample) if hasattr(sample, field.name)}
    )
