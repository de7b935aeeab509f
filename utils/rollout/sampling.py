"""Requests and answers. Tokens are drawn from fixed uniforms, so they do not depend on how rows are batched."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from dschat.utils.errors import UserError
from dschat.utils.model.files.tokenizer import Tokenizer, decode_answer
from dschat.utils.model.logprobs import log_distribution

FinishReason = Literal["stop_token", "stop_string", "length"]


@dataclass(frozen=True)
class Sampling:
    """How the tokens of an answer are drawn, and where it ends."""

    max_tokens: int
    stop_ids: tuple[int, ...]
    seed: int = 0
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps all tokens
    top_p: float = 1.0
    greedy: bool = False
    # Given a prompt and the answer so far, this says how many of the answer's tokens complete a stop string, if any do.
    find_stop: Callable[[list[int], list[int]], int | None] | None = None

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or self.top_k < 0 or not 0 < self.top_p <= 1:
            raise UserError(
                "Sampling needs max_tokens of 1 or more, top_k of 0 or more, and top_p above 0 and up to 1."
            )
        if not self.temperature > 0:
            raise UserError("Sampling needs a temperature above 0. For the likeliest tokens, pass greedy=True.")

    def draw(self, logits: Tensor, uniform: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
        """Tokens and their log-probs, both [rows, 1], by inverting the CDF at `uniform`. Reads nothing on the host."""
        logprobs = log_distribution(logits, vocabulary, self.temperature)
        if self.greedy:
            token = logprobs.argmax(1, keepdim=True)
        else:
            cdf = self._truncated(logprobs.exp()).cumsum(1)
            token = torch.searchsorted(cdf, uniform * cdf[:, -1:], right=True)
            token.clamp_(max=logprobs.shape[1] - 1)
        return token, logprobs.gather(1, token)

    def _truncated(self, probs: Tensor) -> Tensor:
        """Gives a probability of 0 to the tokens that top-k and top-p cut off."""
        if not self.top_k and self.top_p == 1:
            return probs
        if self.top_k:
            ranked = probs.topk(min(self.top_k, probs.shape[1])).values
        else:
            ranked = probs.sort(descending=True).values
        least = ranked[:, -1:]
        if self.top_p < 1:
            mass = ranked.cumsum(1)
            last_kept = (mass < self.top_p * mass[:, -1:]).sum(1, keepdim=True)
            least = ranked.gather(1, last_kept)
        return probs * (probs >= least)


@dataclass(frozen=True)
class Answer:
    """What the model has said in one turn."""

    tokens: list[int]  # through the token that stopped it
    logprobs: np.ndarray  # the sampler's, at `temperature`, and before top-k and top-p
    finish_reason: FinishReason
    version: int = 0  # the updates that the weights had taken when its first token was drawn
    temperature: float = 1.0

    @property
    def stopped(self) -> bool:
        return self.finish_reason != "length"


@dataclass(frozen=True)
class Request:
    """A prompt to answer. Its draws are fixed by the sampling's seed, `index` and `sample`."""

    prompt: list[int]
    sampling: Sampling
    index: int  # the prompt's place in the run
    sample: int = 0  # which of that prompt's answers this is
    start: int = 0  # in a later turn of an episode: how many of the prompt's tokens the earlier turns have added

    @property
    def room(self) -> int:
        """The most tokens that this turn may have."""
        return self.sampling.max_tokens - self.start

    def uniforms(self) -> np.ndarray:
        """One draw for each position of the whole episode."""
        generator = np.random.default_rng([self.sampling.seed, self.index, self.sample])
        return generator.random(self.sampling.max_tokens, dtype=np.float32)

    def answer(self, tokens: list[int], logprobs: np.ndarray, version: int) -> Answer:
        """Cuts a row at its first stop, however many tokens were decoded past it."""
        sampling = self.sampling
        reason: FinishReason = "length"
        length = through_first_stop(tokens, sampling.stop_ids)
        if length is not None:
            reason = "stop_token"
        if sampling.find_stop:
            through_string = sampling.find_stop(self.prompt, tokens[:length])
            if through_string:
                length = through_string
                reason = "stop_string"
        return Answer(tokens[:length], logprobs[:length].copy(), reason, version, sampling.temperature)


def through_first_stop(tokens: Sequence[int], stop_ids: Sequence[int]) -> int | None:
    """How many tokens there are up to and with the first stop token, if there is one."""
    for position, token in enumerate(tokens):
        if token in stop_ids:
            return position + 1
    return None


def tokens_through_stop(tokenizer: Tokenizer, stops: Sequence[str], prompt: list[int], answer: list[int]) -> int | None:
    """How many of the answer's tokens it takes to complete its first stop string, however that was tokenized."""

    def has_stop(length: int) -> bool:
        text = decode_answer(tokenizer, prompt, answer[:length], with_special_tokens=True)
        return any(stop in text for stop in stops)

    if not has_stop(len(answer)):
        return None
    return bisect_left(range(len(answer)), True, key=has_stop)
