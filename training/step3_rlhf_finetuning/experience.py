"""One answered prompt, with everything that is known about it so far."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dschat.utils.packing import Pack, on_device


@dataclass(eq=False)
class Sample:
    """On the host, and whole on every rank. Arrays are fp32, with one entry for each answer token."""

    prompt: list[int]
    answer: list[int]  # through its EOS, if it has one
    stopped: bool
    index: int = 0  # of the prompt, in the run's order
    prompt_text: str = ""
    answer_text: str = ""
    columns: str = "{}"  # the prompt's other columns, as JSON
    score: float = 0.0  # as it is logged
    reward: float = 0.0  # as it is learned from: clipped and penalised
    was_clipped: bool = False
    sampler_logprobs: np.ndarray | None = None
    ref_logprobs: np.ndarray | None = None
    # These stay None if the update's own forward pass can stand in for them.
    old_logprobs: np.ndarray | None = None
    old_values: np.ndarray | None = None
    advantage: float | None = None  # of the whole answer, under RLOO and GRPO

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer)

    @property
    def kl(self) -> float:
        """Summed over the answer; 0 with no reference."""
        if self.ref_logprobs is None or self.old_logprobs is None:
            return 0.0
        return float((self.old_logprobs - self.ref_logprobs).sum())

    def to_json(self) -> dict[str, Any]:
        return {name: value.tolist() if isinstance(value, np.ndarray) else value for name, value in vars(self).items()}

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Sample":
        names = [name for name in fields if name.endswith(("_logprobs", "_values")) and fields[name] is not None]
        arrays: dict[str, Any] = {name: np.array(fields[name], np.float32) for name in names}
        return Sample(**fields | arrays)


def answer_lengths(samples: Sequence[Sample]) -> list[int]:
    return [len(sample.answer) for sample in samples]


def pack_answers(samples: Sequence[Sample], device: torch.device) -> Pack:
    return Pack.predicting([s.prompt + s.answer for s in samples], [len(s.prompt) for s in samples], device)


def joined(samples: Sequence[Sample], name: str, device: torch.device, otherwise: Tensor | None = None) -> Tensor:
    """A per-token field of all the samples, end to end."""
    if getattr(samples[0], name) is None and otherwise is not None:
        return otherwise.detach()
    return on_device(np.concatenate([getattr(sample, name) for sample in samples]), device)


def split_answers(per_token: Tensor, samples: Sequence[Sample]) -> list[np.ndarray]:
    return [part.numpy() for part in per_token.float().cpu().split(answer_lengths(samples))]
