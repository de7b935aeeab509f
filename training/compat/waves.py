"""Release 0.1's contiguous cache and its waves, as thin wrappers of the paged decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dschat.utils.model.attention import Heads
from dschat.utils.model.packed import LanguageModel
from dschat.utils.packing import Chunks, Tokens
from dschat.utils.rollout.episodes import Episode
from dschat.utils.rollout.looks import Agree, Rollout
from dschat.utils.rollout.paged_cache import PagedCache, attend_pages, states_of
from dschat.utils.rollout.sampler import Answer, Request, Sampling
from dschat.utils.rollout.scheduler import PAGE_TOKENS, PagedRow, Prefill
from dschat.utils.rollout.slots import FEWEST_GRAPH_SLOTS, MIN_STEPS_WORTH_CAPTURE, MOST_STEPS

CUDA_STEPS_PER_LOOK = MOST_STEPS
MIN_ROWS_WORTH_RECAPTURE = FEWEST_GRAPH_SLOTS
MIN_STEPS_WORTH_RECAPTURE = MIN_STEPS_WORTH_CAPTURE


def plain_decode_attention(heads: Heads, keys: Tensor, values: Tensor, position: Tensor, span: int) -> Tensor:
    return attend_pages(heads, keys, values, position, torch.arange(len(keys), device=keys.device)[:, None], span)


class KVCache:
    """Each row has one page, of `capacity` tokens."""

    def __init__(self, model: LanguageModel, rows: int, capacity: int) -> None:
        self.model, self.rows, self.capacity = model, rows, capacity
        self._cache = PagedCache(model, states_of(model, model.device), capacity, model.device)
        self._table = torch.arange(1, rows + 1, dtype=torch.int32, device=model.device)[:, None]
        for window in self._cache.pages:
            self._cache.grow(window, rows)

    def prefill(self, prompts: Sequence[Tokens], rows_of: Sequence[Sequence[int]], device: torch.device) -> None:
        pages = self._table.tolist()
        self._cache.prefill([
            Prefill(PagedRow(list(prompt), self.capacity, len(prompt)), 0, dict.fromkeys(self._cache.pages, pages[row]))
            for prompt, rows in zip(prompts, rows_of, strict=True)
            for row in rows
        ])  # fmt: skip

    def next_logits(self, token: Tensor, position: Tensor, span: int) -> Tensor:
        tables = dict.fromkeys(self._cache.pages, self._table)
        return self._cache.next_logits(token, position, tables, min(span, self.capacity))

    def keep(self, count: int, moved_from: Tensor, moved_to: Tensor) -> None:
        self._table[moved_to] = self._table[moved_from]
        self.rows, self._table = count, self._table[:count]


class Wave:
    """A rollout with a slot for every row."""

    def __init__(
        self, model: LanguageModel, requests: Sequence[Request], sampling: Sampling, device: torch.device
    ) -> None:
        self.model, self.requests, self.sampling, self.device = model, requests, sampling, device
        self._episodes = [Episode(request, sampling) for request in requests]
        cache = PagedCache(model, states_of(model, device), PAGE_TOKENS, device)
        self._rollout = Rollout(cache, self._episodes, sampling, Chunks(rollout_rows=len(requests)))

    def prefill(self, chunk_tokens: int, agree: Agree) -> None:
        self._rollout.prefill_tokens, self._rollout.agree = chunk_tokens, agree
        self._rollout.refill()

    def step(self) -> None:
        self._rollout.decode(1)

    def decode(self, agree: Agree, use_graph: bool) -> list[Answer]:
        self._rollout.agree, self._rollout.use_graph = agree, use_graph
        self._rollout.run()
        return [episode.turns[0] for episode in self._episodes]
