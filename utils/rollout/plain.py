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
from dschat.utils.rollout.episodes import Episode
from dschat.utils.rollout.sampling import through_first_stop
from dschat.utils.rollout.slots import Drawn


def generate_plainly(
    model: LanguageModel, episodes: Sequence[Episode], device: torch.device, agree: Agree, steps: int
) -> list[Drawn]:
    """Draws for each episode until its turn ends, for so many steps at most. The episodes have one sampling."""
    sampling = episodes[0].request.sampling
    texts = [torch.tensor(episode.text, device=device) for episode in episodes]
    ids = pad_sequence(texts, batch_first=True, padding_side="left")
    mask = pad_sequence([torch.ones_like(text) for text in texts], batch_first=True, padding_side="left")
    width = ids.shape[1]
    rooms = [min(episode.room, steps) for episode in episodes]
    draws = np.zeros((len(episodes), steps), np.float32)
    for row_draws, episode, room in zip(draws, episodes, rooms, strict=True):
        row_draws[:room] = episode.next_uniforms(room)
    uniforms = torch.from_numpy(draws).to(device)
    steps_left = torch.tensor(rooms, device=device)
    stop_ids = torch.tensor(sampling.stop_ids, device=device)
    logprobs: list[Tensor] = []

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        token, logprob = sampling.draw(logits, uniforms[:, len(logprobs), None], model.vocabulary)
        logprobs.append(logprob)
        steps_left.sub_(1).mul_((token != stop_ids).all(1))
        return torch.full_like(logits, -torch.inf).scatter_(1, token, 0.0)

    def all_stopped(*_: Any, **__: Any) -> Tensor:
        is_live = steps_left > 0
        return torch.full_like(is_live, not agree(int(is_live.sum())))

    def generate() -> Tensor:
        return model.model.generate(
            input_ids=ids,
            attention_mask=mask,
            synced_gpus=False,
            logits_processor=LogitsProcessorList([choose]),
            stopping_criteria=StoppingCriteriaList([all_stopped]),
        )

    passes_rope_switch = width <= model.rope_switch < width + steps  # where transformers 5.17's cache goes wrong
    settings = GenerationConfig(max_new_tokens=steps, do_sample=False, use_cache=not passes_rope_switch, pad_token_id=0)
    with overridden(model.model, generation_config=settings):  # the folder's own defaults must not leak in
        sequences = model(generate)
    drawn = []
    rows = zip(sequences[:, width:].tolist(), torch.cat(logprobs, 1).tolist(), rooms, strict=True)
    for tokens, row_logprobs, room in rows:
        length = through_first_stop(tokens[:room], sampling.stop_ids) or room
        drawn.append(Drawn(tokens[:length], row_logprobs[:length], steps=length, hits=0))
    return drawn
