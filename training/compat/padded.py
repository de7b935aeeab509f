"""Samples as the padded tensors of DeepSpeed-Chat's Python API, and back."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dschat.compat.experience import Sample

PER_TOKEN = {"logprobs": "old_logprobs", "ref_logprobs": "ref_logprobs", "value": "old_values"}


def to_padded(samples: Sequence[Sample], prompts: Tensor, mask: Tensor, pad_id: int) -> dict[str, Tensor]:
    """Entry `t` of a per-token tensor belongs to token `t + 1`, and is 0 outside the answer."""
    rows, width, longest = len(samples), prompts.shape[1], max(len(sample.answer) for sample in samples)
    answers, answer_mask = torch.full((rows, longest), pad_id), torch.zeros(rows, longest, dtype=torch.long)
    per_token = {key: torch.zeros(rows, width + longest - 1) for key in PER_TOKEN}
    for row, sample in enumerate(samples):
        length = len(sample.answer)
        answers[row, :length], answer_mask[row, :length] = torch.tensor(sample.answer), 1
        for key, name in PER_TOKEN.items():
            values = (
                sample.old_logprobs if name == "ref_logprobs" and sample.ref_logprobs is None else getattr(sample, name)
            )
            if values is not None:
                per_token[key][row, width - 1 : width - 1 + length] = torch.from_numpy(values)
    experience = {
        "prompts": prompts,
        **per_token,
        "rewards": torch.tensor([sample.score for sample in samples]),
        "input_ids": torch.cat([prompts.cpu(), answers], 1),
        "attention_mask": torch.cat([mask.cpu().long(), answer_mask], 1),
    }
    return {key: tensor.to(prompts.device) for key, tensor in experience.items()}


def from_padded(experience: Mapping[str, Tensor], has_stopped: Callable[[list[int], list[int]], bool]) -> list[Sample]:
    width, samples = experience["prompts"].shape[1], []
    host = {key: experience[key].detach().cpu() for key in ("input_ids", "attention_mask", "rewards", *PER_TOKEN)}
    for row, (ids, mask) in enumerate(zip(host["input_ids"], host["attention_mask"].bool(), strict=True)):
        prompt, answer = ids[:width][mask[:width]].tolist(), ids[width:][mask[width:]].tolist()
        if not prompt or not answer:
            raise ValueError(f"Row {row} of the experience has no prompt or no answer under its attention_mask.")
        sample = Sample(prompt, answer, has_stopped(prompt, answer), score=float(host["rewards"][row]))
        for key, name in PER_TOKEN.items():
            setattr(sample, name, host[key][row, width - 1 :][mask[width:]].float().numpy().astype(np.float32))
        samples.append(sample)
    return samples


def answered_rows(samples: Sequence[Sample], prompts: Tensor, pad_id: int) -> Tensor:
    """Each padded prompt, followed by its answer and padding."""
    answers = pad_sequence([torch.tensor(sample.answer) for sample in samples], True, pad_id)
    return torch.cat([prompts, answers.to(prompts.device)], 1)


def without_padding(ids: list[int], pad_id: int) -> list[int]:
    """On the right."""
    return ids[: max((at + 1 for at, token in enumerate(ids) if token != pad_id), default=0)]
