"""Sequences laid end to end with no padding, and how an update's work is cut into such packs."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dschat.utils.prefixes import Tokens, is_worth_sharing, neighbours


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


@dataclass(frozen=True)
class Tree:
    """A pack with each shared token once. A sequence keeps the end that is its own, and borrows its start."""

    ids: Tensor  # [computed tokens]
    positions: Tensor
    lengths: list[int]  # of each sequence's own end
    bounds: Tensor  # int32, the running sum of those
    places: Tensor  # [the pack's tokens], where each of them is among the computed ones
    distinct_outputs: Tensor  # one output for each prediction of a token, which shared tokens would repeat
    output_places: Tensor  # [outputs], where each of them is among the distinct ones
    parents: list[int]  # for each own end, the place of the token before it; -1 for none

    @staticmethod
    def of(sequences: Sequence[np.ndarray], reads: np.ndarray, device: torch.device) -> "Tree | None":
        """None if too little is shared."""
        order, shared = neighbours(sequences)
        if not is_worth_sharing(sum(shared), sum(map(len, sequences))):
            return None
        starts = dict(zip(order, shared, strict=True))
        ends = [np.arange(starts[index], len(sequence)) for index, sequence in enumerate(sequences)]
        bounds, paths, path = np.cumsum([0, *map(len, ends)]), {}, np.arange(0)
        for index in order:
            paths[index] = path = np.concatenate([path[: starts[index]], np.arange(*bounds[index : index + 2])])
        places = np.concatenate([paths[index] for index in range(len(sequences))])
        predictions = places[reads] * len(places) + places.take(reads + 1, mode="clip")
        _, distinct, repeated = np.unique(predictions, return_index=True, return_inverse=True)
        return Tree(
            ids=on_device(np.concatenate([ids[end] for ids, end in zip(sequences, ends, strict=True)]), device),
            positions=on_device(np.concatenate(ends), device),
            lengths=list(map(len, ends)),
            bounds=on_device(bounds.astype(np.int32), device),
            places=on_device(places, device),
            distinct_outputs=on_device(distinct, device),
            output_places=on_device(repeated, device),
            parents=[int(paths[index][starts[index] - 1]) if starts[index] else -1 for index in range(len(ends))],
        )


@dataclass(frozen=True)
class Pack:
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sequence
    lengths: list[int]
    bounds: Tensor  # [sequences + 1] int32, the running sum of the lengths
    reads: Tensor  # [outputs], indices of the tokens whose output is wanted
    counts: list[int]  # outputs per sequence
    tree: Tree | None = field(default=None, init=False)  # no argument, so that `replace` cannot keep a stale one

    @staticmethod
    def of(sequences: Sequence[Tokens], spans: Sequence[Tokens], device: torch.device) -> "Pack":
        """`spans` are the positions to read in each sequence."""
        arrays, lengths = [np.asarray(sequence, np.int64) for sequence in sequences], list(map(len, sequences))
        bounds = np.cumsum([0, *lengths])
        reads = np.concatenate([at + np.asarray(span, np.int64) for at, span in zip(bounds[:-1], spans, strict=True)])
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
        return Pack.of(sequences, [range(len(tokens) - 1, len(tokens)) for tokens in sequences], device)

    @property
    def targets(self) -> Tensor:
        return self.ids[self.reads + 1]

    def padded(self, pad_id: int = 0) -> tuple[Tensor, Tensor]:
        """Ids padded on the right, and the mask of real tokens."""
        columns = torch.arange(max(self.lengths), device=self.ids.device)
        mask = columns < self.bounds.diff()[:, None]
        return self.ids.new_full(mask.shape, pad_id).masked_scatter(mask, self.ids), mask


def balanced(lengths: Sequence[int], bins: int) -> list[list[int]]:
    """Deals indices into bins of nearly equal token counts, heaviest bin first."""
    heap: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(bins)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, number, members = heap[0]
        members.append(index)
        heapq.heapreplace(heap, (load + lengths[index], number, members))
    return [sorted(members) for _, _, members in sorted(heap, key=lambda entry: (-entry[0], entry[1]))]


def deal(lengths: Sequence[int], budget: int, ranks: int = 1) -> list[list[list[int]]]:
    """Indices by rank and micro-batch. All ranks get the same number of micro-batches, of which some may be empty.

    Only a micro-batch of one sequence may exceed `budget` tokens.
    """
    each = max(1, math.ceil(sum(min(length, budget) for length in lengths) / (budget * ranks)))
    while True:
        bins = balanced(lengths, each * ranks)
        if all(len(members) == 1 or sum(lengths[index] for index in members) <= budget for members in bins):
            return [bins[rank::ranks] for rank in range(ranks)]
        each += 1 + each // 16


def sum_by_sequence(per_output: Tensor, counts: Sequence[int]) -> Tensor:
    return torch.stack([part.sum() for part in per_output.split(list(counts))])


@dataclass
class Chunks:
    """How an update's work is cut, which never changes what is learned. A run halves a chunk that is too large."""

    micro_batch_tokens: int = 4096  # that are computed, so a shared one counts once
    scoring_tokens: int = 4096  # in a pass with no gradients
    recompute_layers: dict[str, int] = field(default_factory=dict)  # by role
    rollout_rows: int = 32  # the slots
    prefill_tokens: int = 4096
    fuse_bytes: int = 2**30  # for the elements that unfusing could not otherwise restore
    join_projections: bool = False
    gather_actor: bool = True  # under ZeRO-3; otherwise all ranks take each step together
    keys_per_token: int = 3  # a tree's sequences, in full, may have this many times those tokens
    cache_tokens: int = 0  # the most that the KV cache may grow to; 0 for every slot at its full length
    on_shards: bool = False  # where the actor is not gathered: activations travel, and not each layer for each token
