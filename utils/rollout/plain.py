"""One wave on the plain path: transformers' `generate`, with our draws choosing every token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from dschat.utils.model.packed import LanguageModel
from dschat.utils.overriding import overridden
from dschat.utils.rollout.decode_loop import Agree
from dschat.utils.rollout.sampling import Answer, Request


def generate_plainly(
    model: LanguageModel, requests: Sequence[Request], device: torch.device, agree: Agree, version: int
) -> list[Answer]:
    """The requests have one sampling and one `start`, and so the same room for their answers."""
    sampling = requests[0].sampling
    room = requests[0].room
    prompts = [torch.tensor(request.prompt, device=device) for request in requests]
    ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
    width = ids.shape[1]
    draws = np.stack([request.uniforms()[request.start :] for request in requests])
    uniforms = torch.from_numpy(draws).to(device)
    stop_ids = torch.tensor(sampling.stop_ids, device=device)
    logprobs: list[Tensor] = []

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        position = min(len(logprobs), room - 1)  # in lockstep, another rank's answers may be longer
        token, logprob = sampling.draw(logits, uniforms[:, position, None], model.vocabulary)
        logprobs.append(logprob)
        return torch.full_like(logits, -torch.inf).scatter_(1, token, 0.0)

    def all_stopped(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        is_live = ~torch.isin(sequences[:, width:], stop_ids).any(1)
        live_rows = int(is_live.sum()) if len(logprobs) < room else 0
        return torch.full_like(is_live, not agree(live_rows))

    def generate() -> Tensor:
        return model.model.generate(
            input_ids=ids,
            attention_mask=mask,
            synced_gpus=False,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([all_stopped]),
        )

    passes_rope_switch = width <= model.rope_switch < width + room  # where transformers 5.17's cache goes wrong
    settings = GenerationConfig(
        max_new_tokens=agree(sampling.max_tokens), do_sample=False, use_cache=not passes_rope_switch, pad_token_id=0
    )
    with overridden(model.model, generation_config=settings):  # the folder's own defaults must not leak in
        sequences = model(generate)
    tokens = sequences[:, width : width + room].tolist()
    scores = torch.cat(logprobs[:room], 1).cpu().numpy()
    rows = zip(requests, tokens, scores, strict=True)
    return [request.answer(drawn, drawn_logprobs, version) for request, drawn, drawn_logprobs in rows]
