"""What passes from stage to stage: samples, their groups, and what training needs to know of each.

They are on the host, whole on every rank, and never changed: a stage returns new ones. Arrays are fp32, with one entry
for each token that the actor chose.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from dschat.utils.packing import Pack, on_device

# A sample that waits for a later update has been scored and logged, so a checkpoint need not hold these.
NOT_IN_CHECKPOINTS = ("conversation", "asked", "completion", "episode", "environment", "scores", "details")


@dataclass(frozen=True)
class Transcript:
    """What happened in an episode."""

    messages: list[dict[str, Any]]  # after the prompt: the actor's turns, and the tools' results
    calls: int = 0  # that got a result
    failures: int = 0  # those that were malformed, raised, took too long, or had their result cut
    reward: float | None = None  # the environment's


@dataclass(frozen=True, eq=False)
class Sample:
    """One answered prompt. Only the chosen tokens carry loss, KL and value; the others are context."""

    tokens: list[int]  # through the answer's EOS, if it has one
    chosen: Sequence[int]  # the positions of the tokens that the actor chose
    stopped: bool
    index: int = 0  # of the prompt, in the run's order
    prompt_text: str = ""
    answer_text: str = ""  # without special tokens; of an episode, the last turn alone
    columns: str = "{}"  # the prompt's other columns, as JSON
    sampler_logprobs: np.ndarray | None = None
    conversation: str = ""  # the prompt's, as JSON, if the reward model must lay it out in a format of its own
    asked: str = ""  # the prompt's conversation as its row has it, as JSON, for reward functions
    completion: str = ""  # all the text after the prompt, with tags that are special tokens
    episode: Transcript | None = None
    environment: Any = None  # on the rank that played the episode, until the sample has been scored

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.chosen[0]]

    @property
    def answer(self) -> list[int]:
        return [self.tokens[position] for position in self.chosen]


@dataclass(frozen=True, eq=False)
class Experience(Sample):
    """A sample that has been scored."""

    score: float = 0.0  # as it is logged
    reward: float = 0.0  # as it is learned from: clipped and penalised
    was_clipped: bool = False
    ref_logprobs: np.ndarray | None = None  # None with no reference
    # Under the weights that sampled it. None where the training pass stands in for them: see `needs_old_pass`.
    old_logprobs: np.ndarray | None = None
    old_values: np.ndarray | None = None
    # Of the whole answer, under RLOO and GRPO. None while it waits for the KL from the training pass.
    advantage: float | None = None
    scores: Mapping[str, float | None] = field(default_factory=dict)  # by scorer, before its weight
    details: Mapping[str, Any] = field(default_factory=dict)  # what else the scorers said, by "scorer/key"
    is_scored: bool = True  # unless every scorer has passed over it, so that there is nothing to learn from it
    teacher_logprobs: np.ndarray | None = None

    @property
    def kl(self) -> float:
        """Summed over the answer; 0 with no reference."""
        if self.ref_logprobs is None or self.old_logprobs is None:
            return 0.0
        return float((self.old_logprobs - self.ref_logprobs).sum())

    @property
    def teacher_kl(self) -> float:
        assert self.old_logprobs is not None and self.teacher_logprobs is not None
        return float((self.old_logprobs - self.teacher_logprobs).sum())

    def to_json(self) -> dict[str, Any]:
        fields = {
            name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in vars(self).items()
        }
        fields = {name: v for name, v in fields.items() if name not in ("tokens", "chosen", *NOT_IN_CHECKPOINTS)}
        rest = self.tokens[self.chosen[0] :]
        gaps = {} if len(rest) == len(self.chosen) else {"chosen": list(map(int, self.chosen))}
        return {"prompt": self.prompt, "answer": rest, **gaps, **fields}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Experience":
        own = {name: value for name, value in fields.items() if name not in ("prompt", "answer", "chosen")}
        own |= {name: np.array(value, np.float32) for name, value in own.items() if isinstance(value, list)}
        tokens = fields["prompt"] + fields["answer"]
        return Experience(tokens, fields.get("chosen", range(len(fields["prompt"]), len(tokens))), **own)


Member = TypeVar("Member", bound=Sample)


@dataclass(frozen=True)
class Group(Generic[Member]):
    """The answers to one prompt."""

    samples: list[Member]


def members(groups: Iterable[Group[Member]]) -> list[Member]:
    return [sample for group in groups for sample in group.samples]


def in_groups(samples: Iterable[Member], sizes: Iterable[int]) -> list[Group[Member]]:
    remaining = iter(samples)
    return [Group([next(remaining) for _ in range(size)]) for size in sizes]


def by_prompt(samples: Iterable[Member]) -> list[Group[Member]]:
    return [Group(list(run)) for _, run in groupby(samples, lambda sample: sample.index)]


def scores_of(samples: Iterable[Experience]) -> np.ndarray:
    """Of those that have one. If none has, it holds a NaN."""
    return np.array([sample.score for sample in samples if sample.is_scored] or [np.nan])


def answer_lengths(samples: Sequence[Sample]) -> list[int]:
    return [len(sample.chosen) for sample in samples]


def pack_answers(samples: Sequence[Sample], device: torch.device) -> Pack:
    """Reads the position before each chosen token, which is where that token is predicted."""
    return Pack.of([sample.tokens for sample in samples], [np.subtract(s.chosen, 1) for s in samples], device)


def joined(samples: Sequence[Sample], name: str, device: torch.device, otherwise: Tensor | None = None) -> Tensor:
    """A per-token field of all the samples, end to end. `otherwise` fills in for the samples that lack it."""
    parts, lengths = [getattr(sample, name) for sample in samples], answer_lengths(samples)
    is_missing = [part is None for part in parts]
    if otherwise is None or not any(is_missing):
        return on_device(np.concatenate(parts), device)
    if all(is_missing):
        return otherwise.detach()
    known = [np.zeros(n, np.float32) if part is None else part for part, n in zip(parts, lengths, strict=True)]
    gaps = on_device(np.repeat(is_missing, lengths), device)
    return torch.where(gaps, otherwise.detach(), on_device(np.concatenate(known), device))


def split_answers(per_token: Tensor, samples: Sequence[Sample]) -> list[np.ndarray]:
    return [part.numpy() for part in per_token.float().cpu().split(answer_lengths(samples))]
