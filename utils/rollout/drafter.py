"""Guesses a row's next tokens: each is the token that last followed the same few tokens.

A guess is only a draft. A step keeps it if the position's fixed draw picks it, so no answer depends on this file.
The table is a tensor, and no method reads it on the host, so guessing and learning can run inside a CUDA graph.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dschat.utils.packing import on_device

# The kinds of context, best first: how many of the last tokens must match, and whether only within the row's group.
# A group is a prompt with all its answers.
CONTEXTS = ((6, True), (3, True), (2, True), (2, False), (1, True), (1, False))
HISTORY = max(tokens for tokens, _ in CONTEXTS)
MOST_ENTRIES = 2**22
# An entry has a token in its low bits, and above them the rest of its context's hash.
TOKEN_BITS = 24
TOKEN_MASK = 2**TOKEN_BITS - 1
FACTOR_BITS = 36  # so a sum of HISTORY + 1 products stays within 63 bits
UNUSED_ENTRY = 0  # takes the writes that do not count


def history_of(tokens: Sequence[int]) -> list[int]:
    """The last HISTORY tokens, after zeros if there are fewer."""
    return [0] * (HISTORY - len(tokens)) + list(tokens[-HISTORY:])


def _hash_factors() -> np.ndarray:
    """[contexts, 1 + HISTORY]: a factor for the group and for each token, which is 0 for those that do not count."""
    factors = np.random.default_rng(0).integers(1, 2**FACTOR_BITS, (len(CONTEXTS), 1 + HISTORY))
    for context, (tokens, is_within_group) in zip(factors, CONTEXTS, strict=True):
        context[1:-tokens] = 0
        if not is_within_group:
            context[0] = 0
    return factors


class Drafter:
    """A hash table from contexts to the tokens that followed them, with room for texts of so many `tokens` in all."""

    def __init__(self, tokens: int, device: torch.device) -> None:
        entries = min(MOST_ENTRIES, 4 * len(CONTEXTS) * (1 + tokens))
        self.table = torch.zeros(entries, dtype=torch.long, device=device)
        self._factors = on_device(_hash_factors(), device)

    def _hashes(self, group: Tensor, history: Tensor) -> Tensor:
        """From [rows] and [rows, HISTORY] to [rows, contexts]."""
        numbers = torch.cat([group[:, None] & TOKEN_MASK, history], 1)
        return (numbers[:, None] * self._factors).sum(2)

    def _places(self, hashes: Tensor) -> Tensor:
        return 1 + hashes % (len(self.table) - 1)

    def guess(self, group: Tensor, history: Tensor, count: int) -> Tensor:
        """The next `count` tokens of each row, as [rows, count]. Where nothing matches, it is any known token."""
        text = history
        for _ in range(count):
            hashes = self._hashes(group, text[:, -HISTORY:])
            entries = self.table[self._places(hashes)]
            matches = (entries ^ hashes) <= TOKEN_MASK
            best = matches.byte().argmax(1, keepdim=True)
            text = torch.cat([text, entries.gather(1, best) & TOKEN_MASK], 1)
        return text[:, HISTORY:]

    def learn(self, group: Tensor, text: Tensor, counts: Tensor) -> None:
        """Each row of `text` is a history and then new tokens, of which the first `counts` are learned."""
        following = text[:, HISTORY:]
        width = following.shape[1]
        histories = text[:, :-1].unfold(1, HISTORY, 1).flatten(0, 1)
        hashes = self._hashes(group[:, None].expand(-1, width).flatten(), histories)
        is_learned = torch.arange(width, device=text.device) < counts[:, None]
        places = torch.where(is_learned.reshape(-1, 1), self._places(hashes), UNUSED_ENTRY)
        entries = hashes & ~TOKEN_MASK | following.reshape(-1, 1)
        # Where writes meet, the largest wins. A plain scatter would leave that to chance.
        self.table.scatter_reduce_(0, places.flatten(), entries.flatten(), "amax", include_self=False)

    def learn_text(self, group: int, tokens: Sequence[int], start: int = 0) -> None:
        """Learns a text that no step has drawn, such as a prompt or a tool's output, from `start` on."""
        device = self.table.device
        text = np.array([history_of(tokens[:start]) + list(tokens[start:])])
        group_and_count = on_device(np.array([[group], [len(tokens) - start]]), device)
        self.learn(group_and_count[0], on_device(text, device), counts=group_and_count[1])
