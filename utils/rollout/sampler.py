"""Drawing tokens from fixed uniforms, so that what is sampled does not depend on how rows are batched."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dschat.utils.model.files.tokenizer import Tokenizer, decode_answer
from dschat.utils.model.logprobs import log_distribution


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    index: int  # of the prompt, in the run's global order
    sample: int = 0  # which of that prompt's answers
    start: int = 0  # in a later turn of an episode: how many of the prompt's tokens the earlier turns have added


@dataclass(frozen=True)
class Answer:
    tokens: list[int]  # through the token that stopped it
    logprobs: np.ndarray  # the sampler's, before top-k and top-p
    stopped: bool


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    stop_ids: tuple[int, ...]
    seed: int = 0
    top_k: int = 0
    top_p: float = 1.0
    greedy: bool = False
    # Given a prompt and the answer so far: how many of its tokens complete a stop string, if any do.
    find_stop: Callable[[list[int], list[int]], int | None] | None = None

    def uniforms(self, requests: Sequence[Request]) -> np.ndarray:
        """By row, from the first draw of its turn."""
        draws = (np.random.default_rng([self.seed, request.index, request.sample]) for request in requests)
        rows = (own.random(self.max_tokens, dtype=np.float32) for own in draws)
        return np.stack([np.roll(row, -request.start) for row, request in zip(rows, requests, strict=True)])

    def draw(self, logits: Tensor, uniform: Tensor, vocabulary: int, temperature: float) -> tuple[Tensor, Tensor]:
        """Tokens and their log-probs, both [rows, 1], by inverting the CDF at `uniform`. Reads nothing on the host."""
        logprobs = log_distribution(logits, vocabulary, temperature)
        if self.greedy:
            token = logprobs.argmax(1, keepdim=True)
        else:
            cdf = self._truncated(logprobs.exp()).cumsum(1)
            token = torch.searchsorted(cdf, uniform * cdf[:, -1:], right=True).clamp_(max=logprobs.shape[1] - 1)
        return token, logprobs.gather(1, token)

    def _truncated(self, probs: Tensor) -> Tensor:
        if not self.top_k and self.top_p == 1:
            return probs
        ranked = (
            probs.topk(min(self.top_k, probs.shape[1])).values if self.top_k else probs.sort(descending=True).values
        )
        least = ranked[:, -1:]
        if self.top_p < 1:
            mass = ranked.cumsum(1)
            least = ranked.gather(1, (mass < self.top_p * mass[:, -1:]).sum(1, keepdim=True))
        return probs * (probs >= least)

    def finish(self, request: Request, tokens: list[int], logprobs: np.ndarray) -> Answer:
        """Cuts a row at its first stop, however many tokens were decoded past it."""
        length = next((at + 1 for at, token in enumerate(tokens) if token in self.stop_ids), None)
        if self.find_stop:
            length = self.find_stop(request.prompt, tokens[:length]) or length
        return Answer(tokens[:length], logprobs[:length].copy(), stopped=length is not None)


def tokens_through_stop(tokenizer: Tokenizer, stops: Sequence[str], prompt: list[int], answer: list[int]) -> int | None:
    """How many of the answer's tokens it takes to complete its first stop string, however that was tokenized."""

    def has_stop(length: int) -> bool:
        text = decode_answer(tokenizer, prompt, answer[:length], with_special_tokens=True)
        return any(stop in text for stop in stops)

    return bisect_left(range(len(answer)), True, key=has_stop) if has_stop(len(answer)) else None
