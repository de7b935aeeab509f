"""Cutting data, which every rank holds whole, into micro-batches of nearly equal tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dschat.utils.engine.batches import Datum
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.trained import Trained
from dschat.utils.job import ranks
from dschat.utils.model.packed import PackedModel
from dschat.utils.partitioning import fits, flattened, partition, partition_trees
from dschat.utils.prefixes import computed_tokens


@dataclass(frozen=True)
class MicroBatch:
    """Some of the data, by their indices."""

    indices: list[int]
    is_filler: bool  # it only keeps this rank's collective calls in step with the others'
    is_last: bool


@dataclass(frozen=True)
class TokenCost:
    """How some models lay out a micro-batch, which decides what its sequences cost."""

    takes_trees: bool  # a token that sequences share counts once
    is_padded: bool  # every sequence costs as much as the longest
    keys_per_token: int

    @staticmethod
    def of(models: Sequence[Trained | Frozen], keys_per_token: int) -> "TokenCost":
        """In the present kind of pass: dropout, which flattens a tree, acts only where there are gradients."""
        packed = [model for model in models if isinstance(model.module, PackedModel)]
        drops = torch.is_grad_enabled() and any(isinstance(model, Trained) and model.drops for model in packed)
        takes_trees = not drops and all(model.module.paths.prefix_trees for model in packed)
        is_padded = any(model.module.paths.packing == "plain" for model in packed)
        return TokenCost(takes_trees, is_padded, keys_per_token)

    def tokens(self, data: Sequence[Datum]) -> int:
        """The tokens that are computed for these data in one pack."""
        sequences = flattened([datum.sequences for datum in data])
        if self.takes_trees:
            return computed_tokens(sequences)
        lengths = [len(sequence) for sequence in sequences]
        if self.is_padded:
            return len(lengths) * max(lengths, default=0)
        return sum(lengths)

    def fits(self, datum: Datum, budget: int) -> bool:
        if self.takes_trees:
            return fits(datum.sequences, budget, self.keys_per_token)
        return self.tokens([datum]) <= budget

    def micro_batches(self, data: Sequence[Datum], budget: int) -> list[MicroBatch]:
        """This rank's. All ranks get equally many, and data with a common start stay together."""
        lengths = [datum.tokens for datum in data]
        shortest = lengths.index(min(lengths))
        if self.takes_trees:
            by_rank = partition_trees([datum.sequences for datum in data], budget, ranks.count(), self.keys_per_token)
        elif self.is_padded:
            longest = max(len(sequence) for datum in data for sequence in datum.sequences)
            by_rank = partition([longest * len(datum.sequences) for datum in data], budget, ranks.count())
        else:
            by_rank = partition(lengths, budget, ranks.count())
        share = by_rank[ranks.rank()]
        return [
            MicroBatch(indices or [shortest], is_filler=not indices, is_last=number == len(share))
            for number, indices in enumerate(share, 1)
        ]
