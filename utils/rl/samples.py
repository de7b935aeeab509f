"""What passes from stage to stage: samples, and what training needs to know of each.

They are on the host, whole on every rank, and never changed: a stage returns new ones. An *action* is a token that the
actor chose. Arrays are fp32, with an entry for each action.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from dschat.utils.packing import on_device, token_list

# A sample that waits for a later update has been scored and logged, so a checkpoint need not hold these.
NOT_IN_CHECKPOINTS = (
    "question",
    "conversation",
    "asked",
    "completion",
    "messages",
    "episode",
    "environment",
    "scores",
    "details",
)


@dataclass(frozen=True)
class Transcript:
    """What happened in an episode."""

    messages: list[dict[str, Any]]  # after the prompt: the actor's turns, and the tools' results as it read them
    calls: int = 0  # that got a result
    failures: Sequence[str] = ()  # the kind of each call's failure, of those in `toolbox.FAILURES`
    is_out_of_turns: bool = False  # whether --max_turns has ended it
    reward: float | None = None  # the environment's
    reward_hung: bool = False
    agent: "AgentRecord | None" = None


@dataclass(frozen=True)
class AgentRecord:
    """What else is known of an agent's episode. The transcript's messages are those of its last conversation."""

    mark: Mapping[str, Any]  # what it has returned, as a scorer's dict
    calls: Sequence[Mapping[str, Any]]  # of the model: each one's new `messages`, and the call that it `extends`
    prompt: Sequence[dict[str, Any]] = ()  # the messages with which the last conversation began
    tools: list[dict[str, Any]] | None = None  # that it was shown
    has_cut_reply: bool = False  # in that conversation, also where the agent's own max_tokens has cut it


class Branch(NamedTuple):
    """One sequence of an episode, with the positions of the actions that carry loss in it."""

    tokens: list[int]
    action_positions: Sequence[int]


@dataclass(frozen=True, eq=False)
class Sample:
    """One answered prompt. Only its actions carry loss, KL and value; the other tokens are context."""

    tokens: list[int]  # through the answer's EOS, if it has one
    action_positions: Sequence[int]
    stopped: bool
    index: int = 0  # the prompt's place in the run's order
    prompt_text: str = ""
    answer_text: str = ""  # without special tokens; of an episode, the last turn alone
    columns: str = "{}"  # the prompt's other columns, as JSON
    sampler_logprobs: np.ndarray | None = None
    carried_tokens: int = 0  # how many of the first actions were drawn before an earlier update, under --round_tokens
    conversation: str = ""  # the prompt's, as JSON, if the reward model must lay it out in a format of its own
    asked: str = ""  # the prompt's conversation as its row has it, as JSON, for reward functions
    completion: str = ""  # all the text after the prompt, with tags that are special tokens
    messages: Sequence[dict[str, Any]] = ()  # the same as TRL gives it to reward functions, if the prompt is a chat
    episode: Transcript | None = None
    environment: Any = None  # on the rank that played the episode, until the sample has been scored
    question: str | Sequence[dict[str, Any]] = ""  # the prompt as a judge or a person reads it: messages, or its text
    # An agent's episode is a tree. `tokens` are those of its last conversation, and these are its other sequences.
    branches: Sequence[Branch] = ()

    @property
    def sequences(self) -> list[Branch]:
        """In the order of the actions. Each action is in exactly one."""
        return [*self.branches, Branch(self.tokens, self.action_positions)]

    @property
    def action_count(self) -> int:
        return sum(len(positions) for _, positions in self.sequences)

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def prompt(self) -> list[int]:
        return self.tokens[: self.action_positions[0]]

    @property
    def after_prompt(self) -> list[int]:
        """The answer, with any tools' results in it."""
        return self.tokens[self.action_positions[0] :]

    @property
    def answer(self) -> list[int]:
        """The actions."""
        return [tokens[position] for tokens, positions in self.sequences for position in positions]


@dataclass(frozen=True, eq=False)
class Experience(Sample):
    """A sample that has been scored."""

    score: float = 0.0  # as it is logged
    reward: float = 0.0  # as it is learned from: clipped and penalised
    was_clipped: bool = False
    token_rewards: np.ndarray | None = None  # the part of the reward that scorers have given to single actions
    ref_logprobs: np.ndarray | None = None  # None with no reference
    teacher_logprobs: np.ndarray | None = None
    # These are under the weights that sampled it. They are None where the training pass stands in for them.
    old_logprobs: np.ndarray | None = None
    old_values: np.ndarray | None = None
    # The whole answer's, under RLOO and GRPO. It is None while it waits for the KL from the training pass.
    advantage: float | None = None
    scores: Mapping[str, float | None] = field(default_factory=dict)  # by scorer, before its weight
    details: Mapping[str, Any] = field(default_factory=dict)  # what else the scorers said, by "scorer/key"
    is_scored: bool = True  # unless every scorer has passed over it, so that there is nothing to learn from it

    @property
    def kl(self) -> float:
        """The KL to the reference, summed over the answer; 0 with no reference."""
        if self.ref_logprobs is None or self.old_logprobs is None:
            return 0.0
        return float((self.old_logprobs - self.ref_logprobs).sum())

    @property
    def teacher_kl(self) -> float:
        assert self.old_logprobs is not None and self.teacher_logprobs is not None
        return float((self.old_logprobs - self.teacher_logprobs).sum())

    def to_json(self) -> dict[str, Any]:
        """In the layout that checkpoints have. `chosen` is there only if the actions have gaps between them."""
        stored: dict[str, Any] = {
            "prompt": np.array(self.prompt, np.int32),
            "answer": np.array(self.after_prompt, np.int32),
        }
        if len(stored["answer"]) != len(self.action_positions):
            stored["chosen"] = np.array(self.action_positions, np.int32)
        if self.branches:
            stored["branches"] = [[np.array(part, np.int32) for part in branch] for branch in self.branches]
        for name, value in vars(self).items():
            if name not in ("tokens", "action_positions", "branches", *NOT_IN_CHECKPOINTS):
                stored[name] = value
        return stored

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Experience":
        """Checkpoints before version 3 have lists in place of the arrays."""
        tokens = token_list(np.concatenate([stored["prompt"], stored["answer"]]))
        action_positions: Sequence[int] = range(len(stored["prompt"]), len(tokens))
        if "chosen" in stored:
            action_positions = token_list(np.asarray(stored["chosen"]))
        fields: dict[str, Any] = {}
        for name, value in stored.items():
            if name not in ("prompt", "answer", "chosen", "branches"):
                fields[name] = np.array(value, np.float32) if isinstance(value, list) else value
        branches = [Branch(token_list(ids), token_list(positions)) for ids, positions in stored.get("branches", ())]
        return Experience(tokens, action_positions, branches=branches, **fields)


AnySample = TypeVar("AnySample", bound=Sample)


def in_groups(samples: Sequence[AnySample], size: int) -> list[list[AnySample]]:
    """The answers to each prompt, which stand side by side."""
    if len(samples) % size:
        raise ValueError("Under RLOO and GRPO, a batch must hold all the answers to each of its prompts.")
    return [list(samples[first : first + size]) for first in range(0, len(samples), size)]


def by_prompt(samples: Iterable[AnySample]) -> list[list[AnySample]]:
    """As `in_groups`, where the groups may differ in size."""
    return [list(group) for _, group in groupby(samples, lambda sample: sample.index)]


def scores_of(samples: Iterable[Experience]) -> np.ndarray:
    """The scores of the samples that have one. If none has, it holds a NaN."""
    return np.array([sample.score for sample in samples if sample.is_scored] or [np.nan])


def answer_lengths(samples: Sequence[Sample]) -> list[int]:
    return [sample.action_count for sample in samples]


def joined(samples: Sequence[Sample], name: str, device: torch.device, otherwise: Tensor | None = None) -> Tensor:
    """A per-action field of all the samples, end to end. `otherwise` fills in for the samples that lack it."""
    parts = [getattr(sample, name) for sample in samples]
    lengths = answer_lengths(samples)
    is_missing = [part is None for part in parts]
    if otherwise is None or not any(is_missing):
        return on_device(np.concatenate(parts), device)
    if all(is_missing):
        return otherwise.detach()
    known = [
        np.zeros(length, np.float32) if part is None else part for part, length in zip(parts, lengths, strict=True)
    ]
    gaps = on_device(np.repeat(is_missing, lengths), device)
    return torch.where(gaps, otherwise.detach(), on_device(np.concatenate(known), device))


def split_answers(per_action: Tensor, samples: Sequence[Sample]) -> list[np.ndarray]:
    """The inverse of `joined`."""
    return [part.numpy() for part in per_action.float().cpu().split(answer_lengths(samples))]
