"""Sequences laid end to end with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dschat.utils.prefixes import Tokens, is_worth_sharing, neighbours


@cache
def _shared_ids(count: int) -> np.ndarray:
    return np.arange(count).astype(object)


def token_list(ids: np.ndarray) -> list[Any]:
    """As `tolist`, but equal ids share one Python object, so a token takes 8 bytes and not 40."""
    return _shared_ids(1 << int(ids.max(initial=0)).bit_length())[ids].tolist()


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


@dataclass(frozen=True)
class Tree:
    """A pack with each shared token once. A sequence computes its suffix, and borrows its prefix from others."""

    ids: Tensor  # [computed tokens]
    positions: Tensor  # [computed tokens]
    lengths: list[int]  # the length of each sequence's suffix
    bounds: Tensor  # [sequences + 1] int32, the running sum of the lengths
    places: Tensor  # [the pack's tokens], the index of each among the computed tokens
    distinct_outputs: Tensor  # one output for each prediction of a token, which shared tokens would repeat
    output_places: Tensor  # [outputs], the index of each among the distinct outputs
    parents: list[int]  # for each suffix, the index of the computed token before it; -1 for none

    @staticmethod
    def of(sequences: Sequence[np.ndarray], reads: np.ndarray, device: torch.device) -> "Tree | None":
        """Builds the tree of a pack, or returns None if its sequences share too little."""
        order, shared = neighbours(sequences)
        if not is_worth_sharing(sum(shared), sum(map(len, sequences))):
            return None
        prefix_lengths = dict(zip(order, shared, strict=True))
        positions = [np.arange(prefix_lengths[index], len(ids)) for index, ids in enumerate(sequences)]
        suffixes = [ids[prefix_lengths[index] :] for index, ids in enumerate(sequences)]
        lengths = [len(suffix) for suffix in suffixes]
        bounds = np.cumsum([0, *lengths])

        # A sequence's path has the index of each of its tokens among the computed ones. It starts as
        # the path of the sequence before it in `order` does.
        paths = {}
        parents = [-1] * len(sequences)
        path = np.arange(0)
        for index in order:
            prefix = path[: prefix_lengths[index]]
            path = np.concatenate([prefix, np.arange(bounds[index], bounds[index + 1])])
            paths[index] = path
            if len(prefix):
                parents[index] = int(prefix[-1])
        places = np.concatenate([paths[index] for index in range(len(sequences))])

        # Two outputs are the same if they read the same computed token and predict the same next one.
        predictions = places[reads] * len(places) + places.take(reads + 1, mode="clip")
        _, distinct_outputs, output_places = np.unique(predictions, return_index=True, return_inverse=True)
        return Tree(
            ids=on_device(np.concatenate(suffixes), device),
            positions=on_device(np.concatenate(positions), device),
            lengths=lengths,
            bounds=on_device(bounds.astype(np.int32), device),
            places=on_device(places, device),
            distinct_outputs=on_device(distinct_outputs, device),
            output_places=on_device(output_places, device),
            parents=parents,
        )


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass: sequences laid end to end, and the positions whose output is wanted."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sequence
    lengths: list[int]
    bounds: Tensor  # [sequences + 1] int32, the running sum of the lengths
    reads: Tensor  # [outputs], indices of the tokens whose output is wanted
    counts: list[int]  # outputs per sequence
    # The tree is no argument of the constructor, so that `replace` cannot keep a stale one.
    tree: Tree | None = field(default=None, init=False)

    @staticmethod
    def of(sequences: Sequence[Tokens], spans: Sequence[Tokens], device: torch.device) -> "Pack":
        """`spans` are the positions to read in each sequence."""
        arrays = [np.asarray(sequence, np.int64) for sequence in sequences]
        lengths = [len(sequence) for sequence in sequences]
        bounds = np.cumsum([0, *lengths])
        shifted_spans = [start + np.asarray(span, np.int64) for start, span in zip(bounds[:-1], spans, strict=True)]
        reads = np.concatenate(shifted_spans)
        pack = Pack(
            ids=on_device(np.concatenate(arrays), device),
            positions=on_device(np.concatenate([np.arange(length) for length in lengths]), device),
            lengths=lengths,
            bounds=on_device(bounds.astype(np.int32), device),
            reads=on_device(reads, device),
            counts=[len(span) for span in spans],
        )
        object.__setattr__(pack, "tree", Tree.of(arrays, reads, device))
        return pack

    @staticmethod
    def predicting(sequences: Sequence[Tokens], starts: Sequence[int], device: torch.device) -> "Pack":
        """Reads the position before each token from `start` on, which is where that token is predicted."""
        spans = [range(start - 1, len(tokens) - 1) for tokens, start in zip(sequences, starts, strict=True)]
        return Pack.of(sequences, spans, device)

    @staticmethod
    def ending(sequences: Sequence[Tokens], device: torch.device) -> "Pack":
        """Reads each sequence's last position."""
        spans = [range(len(tokens) - 1, len(tokens)) for tokens in sequences]
        return Pack.of(sequences, spans, device)

    @property
    def targets(self) -> Tensor:
        """The token that follows each position that is read."""
        return self.ids[self.reads + 1]

    def padded(self, pad_id: int = 0) -> tuple[Tensor, Tensor]:
        """Returns the ids padded on the right, and the mask of real tokens."""
        columns = torch.arange(max(self.lengths), device=self.ids.device)
        mask = columns < self.bounds.diff()[:, None]
        return self.ids.new_full(mask.shape, pad_id).masked_scatter(mask, self.ids), mask
