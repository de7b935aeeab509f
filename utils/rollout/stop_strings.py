"""Ending an answer at a piece of text, for actors that never learned their EOS."""

from bisect import bisect_left
from collections.abc import Sequence

from dschat.utils.model.tokenizer import Tokenizer, decode_answer


def tokens_through_stop(tokenizer: Tokenizer, stops: Sequence[str], prompt: list[int], answer: list[int]) -> int | None:
    """How many of the answer's tokens it takes to complete its first stop string, however that was tokenized."""

    def has_stop(length: int) -> bool:
        text = decode_answer(tokenizer, prompt, answer[:length], with_special_tokens=True)
        return any(stop in text for stop in stops)

    return bisect_left(range(len(answer)), True, key=has_stop) if has_stop(len(answer)) else None
