"""One wave of rows on the fast path: packed prefill, then a decode step that never waits for the host."""

from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np
import torch

from dschat.utils.model.packed import LanguageModel
from dschat.utils.packing import deal, on_device
from dschat.utils.rollout.graphs import run_and_capture
from dschat.utils.rollout.kv_cache import KVCache
from dschat.utils.rollout.sampler import Answer, Request, Sampling

Agree = Callable[[int], int]  # the largest value over the ranks that decode in lockstep

CUDA_STEPS_PER_LOOK = 16
# Below this, a step's products are bound by reading the weights, and fewer rows would not repay a new capture.
MIN_ROWS_WORTH_RECAPTURE = 64
MIN_STEPS_WORTH_RECAPTURE = 64


class Wave:
    def __init__(
        self, model: LanguageModel, requests: Sequence[Request], sampling: Sampling, device: torch.device
    ) -> None:
        self.model, self.requests, self.sampling, self.device = model, requests, sampling, device
        rows, self.longest_prompt = len(requests), max(len(request.prompt) for request in requests)
        self.cache = KVCache(model, rows, self.longest_prompt + sampling.max_tokens)
        self.steps_done, self.is_replayed = 0, False
        # By request. A graph replays fixed addresses, so a step updates all of these in place.
        self.uniforms = on_device(sampling.uniforms(requests), device)
        self.tokens = torch.zeros(rows, sampling.max_tokens, dtype=torch.long, device=device)
        self.logprobs = torch.zeros(rows, sampling.max_tokens, device=device)
        self.column = torch.zeros(1, dtype=torch.long, device=device)
        self.stop_ids = on_device(np.array(sampling.stop_ids, dtype=np.int64), device)
        # By cache row. The first step feeds the prompt's last token again, so prefill needs no logits.
        self.request = torch.arange(rows, device=device)
        self.token = on_device(np.array([request.prompt[-1] for request in requests]), device)
        self.position = on_device(np.array([len(request.prompt) - 1 for request in requests]), device)
        self.live = torch.ones(rows, dtype=torch.bool, device=device)

    def prefill(self, chunk_tokens: int, agree: Agree) -> None:
        groups = [list(rows) for _, rows in groupby(range(len(self.requests)), lambda row: self.requests[row].prompt)]
        prompts = [self.requests[rows[0]].prompt for rows in groups]
        chunks = [chunk for chunk in deal([len(prompt) for prompt in prompts], chunk_tokens)[0] if chunk]
        chunks += [chunks[-1][:1]] * (agree(len(chunks)) - len(chunks))
        for chunk in chunks:
            self.cache.prefill([prompts[i] for i in chunk], [groups[i] for i in chunk], self.device)

    def step(self) -> None:
        # A graph's shapes are fixed, so there torch's attention must span the whole cache.
        span = self.cache.capacity if self.is_replayed else self.longest_prompt + self.steps_done
        logits = self.cache.next_logits(self.token, self.position, span)
        uniform = self.uniforms[self.request, self.column][:, None]
        token, logprob = self.sampling.draw(logits, uniform, self.model.vocabulary, self.model.temperature)
        self.tokens[self.request, self.column], self.logprobs[self.request, self.column] = token[:, 0], logprob[:, 0]
        self.token.copy_(token[:, 0])
        self.live &= (token != self.stop_ids).all(1)
        self.position.add_(1).mul_(self.live)  # at position 0, a finished row reads none of its cache
        self.column += 1

    def decode(self, agree: Agree, use_graph: bool) -> list[Answer]:
        replay: Callable[[], None] | None = None
        self.is_replayed = use_graph
        steps_per_look = CUDA_STEPS_PER_LOOK if self.device.type == "cuda" else 1
        while self.steps_done < self.sampling.max_tokens:
            if use_graph and replay is None:
                replay = run_and_capture(self.step)
            else:
                (replay or self.step)()
            self.steps_done += 1
            if self.steps_done % steps_per_look == 0:
                live = self._live_rows()
                if not agree(len(live)):
                    break
                if self._worth_shrinking(len(live), use_graph):
                    self._shrink(live)
                    replay = None
        tokens, logprobs = self.tokens[:, : self.steps_done].tolist(), self.logprobs[:, : self.steps_done].cpu().numpy()
        return [self.sampling.finish(*row) for row in zip(self.requests, tokens, logprobs, strict=True)]

    def _live_rows(self) -> list[int]:
        rows = self.live.nonzero()[:, 0].tolist()
        if (find_stop := self.sampling.find_stop) and self.steps_done % CUDA_STEPS_PER_LOOK == 0:
            requests, tokens = self.request.tolist(), self.tokens[:, : self.steps_done].tolist()
            stopped = [row for row in rows if find_stop(self.requests[requests[row]].prompt, tokens[requests[row]])]
            self.live[stopped] = False
            rows = sorted(set(rows) - set(stopped))
        return rows

    def _worth_shrinking(self, live: int, use_graph: bool) -> bool:
        rows, steps_left = self.cache.rows, self.sampling.max_tokens - self.steps_done
        if use_graph:
            return 0 < live <= rows // 2 and rows > MIN_ROWS_WORTH_RECAPTURE and steps_left >= MIN_STEPS_WORTH_RECAPTURE
        return 0 < live < rows

    def _shrink(self, live: list[int]) -> None:
        """Live rows from the back fill the finished rows at the front, which moves as little cache as possible."""
        count = len(live)
        moved_from, moved_to = (
            on_device(np.array(rows, dtype=np.int64), self.device)
            for rows in ([row for row in live if row >= count], sorted(set(range(count)) - set(live)))
        )
        self.cache.keep(count, moved_from, moved_to)
        order = torch.arange(count, device=self.device).index_copy(0, moved_to, moved_from)
        self.request, self.token, self.position, self.live = (
            state[order] for state in (self.request, self.token, self.position, self.live)
        )
