"""Requests and answers. Tokens are drawn from fixed uniforms, so they do not depend on how rows are batched."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from dschat.utils.errors import UserError
from dschat.utils.model.files.tokenizer import Tokenizer, decode_answer
from dschat.utils.model.logprobs import log_distribution

# An answer is "paused" if it has used up its budget for now, and can go on later.
FinishReason = Literal["stop_token", "stop_string", "length", "paused"]
# It takes a prompt, the answer so far, and how many of the answer's tokens are known to hold no stop string. It says
# how many of them complete one, if any do.
FindStop = Callable[[list[int], list[int], int], int | None]
DIGIT_BITS = 15  # a probability in fp32 uses only its low 30 bits
MASS_UNITS = 2.0**48


def least_in_nucleus(probs: Tensor, share: float | Tensor) -> Tensor:
    """For each row, the smallest of the largest probabilities that make up this share of its sum. It sorts nothing.

    Positive floats are ordered as their bits are, so two histograms of the mass give the result's high and low bits.
    The mass is in whole numbers, whose sums do not depend on the order in which a card adds them.
    """
    bits = probs.view(torch.int32)
    mass = (probs * MASS_UNITS).long()
    may_drop = (mass.sum(1, keepdim=True).double() * (1 - share)).long()
    least = torch.zeros_like(may_drop)
    for shift in (DIGIT_BITS, 0):
        digits = (bits >> shift).bitwise_and_(2**DIGIT_BITS - 1).long()
        histogram = mass.new_zeros(len(mass), 2**DIGIT_BITS).scatter_add_(1, digits, mass)
        up_to = histogram.cumsum(1)
        digit = torch.searchsorted(up_to, may_drop, right=True).clamp_(max=2**DIGIT_BITS - 1)
        may_drop -= up_to.gather(1, digit) - histogram.gather(1, digit)
        mass.masked_fill_(digits != digit, 0)
        least += digit << shift
    return torch.minimum(least.int().view(torch.float32), probs.amax(1, keepdim=True))


def _drawn(probs: Tensor, uniform: Tensor) -> Tensor:
    cdf = probs.cumsum(1)
    return torch.searchsorted(cdf, uniform * cdf[:, -1:], right=True).clamp_(max=probs.shape[1] - 1)


def draw_each(logits: Tensor, uniform: Tensor, vocabulary: int, settings: Tensor) -> tuple[Tensor, Tensor]:
    """As `Sampling.draw`, where each row has its own `Sampling.row_settings`."""
    temperature, top_p, is_greedy = settings.split(1, dim=1)
    logprobs = log_distribution(logits.float() / temperature, vocabulary, 1.0)
    probs = logprobs.exp()
    drawn = _drawn(probs * (probs >= least_in_nucleus(probs, top_p)), uniform)
    token = torch.where(is_greedy > 0, logprobs.argmax(1, keepdim=True), drawn)
    return token, logprobs.gather(1, token)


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
    find_stop: FindStop | None = None

    def __post_init__(self) -> None:
        if self.max_tokens < 1 or self.top_k < 0 or not 0 < self.top_p <= 1:
            raise UserError(
                "Sampling needs max_tokens of 1 or more, top_k of 0 or more, and top_p above 0 and up to 1."
            )
        if not self.temperature > 0:
            raise UserError("Sampling needs a temperature above 0. For the likeliest tokens, pass greedy=True.")

    @property
    def row_settings(self) -> tuple[float, float, float]:
        """All in which the rows of a mixed batch may differ on the device."""
        return self.temperature, self.top_p, float(self.greedy)

    def decodes_with(self, other: "Sampling") -> bool:
        """Whether rows with the two can share a step. Their seeds, lengths and stop strings are the host's affair."""
        return replace(self, max_tokens=other.max_tokens, seed=other.seed, find_stop=other.find_stop) == other

    def draw(self, logits: Tensor, uniform: Tensor, vocabulary: int) -> tuple[Tensor, Tensor]:
        """Tokens and their log-probs, both [rows, 1], by inverting the CDF at `uniform`. Reads nothing on the host."""
        logprobs = log_distribution(logits, vocabulary, self.temperature)
        token = logprobs.argmax(1, keepdim=True) if self.greedy else _drawn(self._truncated(logprobs.exp()), uniform)
        return token, logprobs.gather(1, token)

    def _truncated(self, probs: Tensor) -> Tensor:
        """Gives a probability of 0 to the tokens that top-k and top-p cut off."""
        if self.top_k:
            least = probs.topk(min(self.top_k, probs.shape[1])).values[:, -1:]
            probs = probs * (probs >= least)
        if self.top_p < 1:
            probs = probs * (probs >= least_in_nucleus(probs, self.top_p))
        return probs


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
        return self.finish_reason in ("stop_token", "stop_string")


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


@dataclass(frozen=True)
class Opening:
    """The requests that an open batch takes. Unless it `is_mixed`, all must decode with its `sampling`."""

    sampling: Sampling
    most_tokens: int  # in a prompt with its answer
    is_mixed: bool = False  # Each row then has its own temperature and top-p, or is greedy.


def through_first_stop(tokens: Sequence[int], stop_ids: Sequence[int]) -> int | None:
    """How many tokens there are up to and with the first stop token, if there is one."""
    for position, token in enumerate(tokens):
        if token in stop_ids:
            return position + 1
    return None


def tokens_through_stop(
    tokenizer: Tokenizer, stops: Sequence[str], prompt: list[int], answer: list[int], searched: int = 0
) -> int | None:
    """How many of the answer's tokens it takes to complete its first stop string, however that was tokenized.

    Of the first `searched` tokens, it decodes only as many as a stop string has bytes.
    """
    start = max(0, searched - max(len(stop.encode()) for stop in stops))
    before = answer[start - 1 : start] if start else prompt

    def has_stop(length: int) -> bool:
        text = decode_answer(tokenizer, before, answer[start:length], with_special_tokens=True)
        return any(stop in text for stop in stops)

    if not has_stop(len(answer)):
        return None
    return bisect_left(range(len(answer)), True, lo=searched, key=has_stop)
