"""One wave on the plain path: transformers' `generate`, with our sampler choosing every token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from dschat.utils.model.packed import LanguageModel
from dschat.utils.overriding import overridden
from dschat.utils.rollout.looks import Agree
from dschat.utils.rollout.sampler import Answer, Request, Sampling


def generate_plainly(
    model: LanguageModel, requests: Sequence[Request], sampling: Sampling, device: torch.device, agree: Agree
) -> list[Answer]:
    """The requests have one `start`, and so the same room for their answers."""
    room = sampling.max_tokens - requests[0].start
    prompts = [torch.tensor(request.prompt, device=device) for request in requests]
    ids = pad_sequence(prompts, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
    uniforms = torch.from_numpy(sampling.uniforms(requests)).to(device)
    stop_ids, logprobs = torch.tensor(sampling.stop_ids, device=device), list[Tensor]()

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        token, logprob = sampling.draw(logits, uniforms[:, len(logprobs), None], model.vocabulary, model.temperature)
        logprobs.append(logprob)
        return torch.full_like(logits, -torch.inf).scatter_(1, token, 0.0)

    def all_stopped(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        live = ~torch.isin(sequences[:, ids.shape[1] :], stop_ids).any(1)
        return torch.full_like(live, not agree(int(live.sum()) * (len(logprobs) < room)))

    caches = not ids.shape[1] <= model.rope_switch < ids.shape[1] + room  # transformers 5.17's goes wrong at the switch
    # The folder's own generation defaults must not leak in.
    settings = GenerationConfig(max_new_tokens=sampling.max_tokens, do_sample=False, use_cache=caches, pad_token_id=0)
    hooks = {
        "logits_processor": LogitsProcessorList([choose]),
        "stopping_criteria": StoppingCriteriaList([all_stopped]),
    }
    with overridden(model.model, generation_config=settings):
        sequences = model(lambda: model.model.generate(input_ids=ids, attention_mask=mask, synced_gpus=False, **hooks))
    tokens, scores = sequences[:, ids.shape[1] :][:, :room].tolist(), torch.cat(logprobs[:room], 1).cpu().numpy()
    rows = zip(requests, tokens, scores, strict=True)
    return [sampling.finish(*row) for row in rows]
