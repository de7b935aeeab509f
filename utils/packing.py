"""Sequences laid end to end with no padding, and how an update's work is cut into such packs."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

Tokens = Sequence[int] | np.ndarray


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


@dataclass(frozen=True)
class Pack:
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sequence
    lengths: list[int]
    bounds: Tensor  # [sequences + 1] int32, the running sum of the lengths
    reads: Tensor  # [outputs], indices of the tokens whose output is wanted
    counts: list[int]  # outputs per sequence

    @staticmethod
    def of(sequences: Sequence[Tokens], spans: Sequence[Tokens], device: torch.device) -> "Pack":
        """`spans` are the positions to read in each sequence."""
        lengths = [len(sequence) for sequence in sequences]
        bounds = np.cumsum([0, *lengths])
        reads = [offset + np.asarray(span, np.int64) for offset, span in zip(bounds[:-1], spans, strict=True)]
        return Pack(
            ids=on_device(np.concatenate(sequences).astype(np.int64), device),
            positions=on_device(np.concatenate([np.arange(length) for length in lengths]), device),
            lengths=lengths,
            bounds=on_device(bounds.astype(np.int32), device),
            reads=on_device(np.concatenate(reads), device),
            counts=[len(span) for span in spans],
        )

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

    micro_batch_tokens: int = 4096
    scoring_tokens: int = 4096  # in a pass with no gradients
    recompute_layers: dict[str, int] = field(default_factory=dict)  # by role
    rollout_rows: int = 32
    prefill_tokens: int = 4096
    fuse_bytes: int = 2**30  # for the elements that unfusing could not otherwise restore
    join_projections: bool = False
    gather_actor: bool = True  # under ZeRO-3; otherwise ranks decode in lockstep
