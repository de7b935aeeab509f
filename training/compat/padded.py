"""Samples as the padded tensors of DeepSpeed-Chat's Python API, and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dschat.utils.rl.samples import Experience, Sample

# The per-token entries of an experience, each with its field of a sample. The last is there only with a teacher.
PER_TOKEN = {
    "logprobs": "old_logprobs",
    "ref_logprobs": "ref_logprobs",
    "value": "old_values",
    "teacher_logprobs": "teacher_logprobs",
}


def to_padded(samples: Sequence[Experience], prompts: Tensor, mask: Tensor, pad_id: int) -> dict[str, Tensor]:
    """Entry `t` of a per-token tensor belongs to token `t + 1`, and is 0 outside the answer."""
    answers = [torch.tensor(sample.answer) for sample in samples]
    padded_answers = pad_sequence(answers, batch_first=True, padding_value=pad_id)
    answer_mask = pad_sequence([torch.ones_like(answer) for answer in answers], batch_first=True)
    start = prompts.shape[1] - 1
    experience = {"prompts": prompts}
    for key, field in PER_TOKEN.items():
        if field == "teacher_logprobs" and samples[0].teacher_logprobs is None:
            continue
        experience[key] = torch.zeros(len(samples), start + padded_answers.shape[1])
        for row, sample in enumerate(samples):
            values = getattr(sample, field)
            if values is None and field == "ref_logprobs":  # with no reference, the KL is 0
                values = sample.old_logprobs
            if values is not None:
                experience[key][row, start : start + len(values)] = torch.from_numpy(values)
    experience["rewards"] = torch.tensor([sample.score for sample in samples])
    experience["input_ids"] = torch.cat([prompts.cpu(), padded_answers], 1)
    experience["attention_mask"] = torch.cat([mask.cpu().long(), answer_mask], 1)
    return {key: tensor.to(prompts.device) for key, tensor in experience.items()}


def from_padded(
    experience: Mapping[str, Tensor], has_stopped: Callable[[list[int], list[int]], bool]
) -> list[Experience]:
    width = experience["prompts"].shape[1]
    keys = [key for key in PER_TOKEN if key != "teacher_logprobs" or key in experience]
    host = {key: experience[key].detach().cpu() for key in ("input_ids", "attention_mask", "rewards", *keys)}
    samples = []
    for row, (ids, mask) in enumerate(zip(host["input_ids"], host["attention_mask"].bool(), strict=True)):
        is_answer = mask[width:]
        prompt = ids[:width][mask[:width]].tolist()
        answer = ids[width:][is_answer].tolist()
        if not prompt or not answer:
            raise ValueError(f"Row {row} of the experience has no prompt or no answer under its attention_mask.")
        fields: dict[str, Any] = {
            PER_TOKEN[key]: np.array(host[key][row, width - 1 :][is_answer].float().numpy()) for key in keys
        }
        fields["score"] = host["rewards"][row].item()
        actions = range(len(prompt), len(prompt) + len(answer))
        samples.append(Experience(prompt + answer, actions, has_stopped(prompt, answer), **fields))
    return samples


def answered_rows(samples: Sequence[Sample], prompts: Tensor, pad_id: int) -> Tensor:
    """Each padded prompt, followed by its answer and padding."""
    answers = pad_sequence([torch.tensor(sample.answer) for sample in samples], batch_first=True, padding_value=pad_id)
    return torch.cat([prompts, answers.to(prompts.device)], 1)


def without_right_padding(ids: list[int], pad_id: int) -> list[int]:
    length = len(ids)
    while length and ids[length - 1] == pad_id:
        length -= 1
    return ids[:length]
