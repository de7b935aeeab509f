"""A moving average of the weights that train."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine import zero
from dschat.utils.engine.pieces import Piece, Pieces
from dschat.utils.engine.trained import Trained
from dschat.utils.job import ranks

DECAY_PER_BATCH = 0.992


class WeightAverage:
    """A moving average of a model's trained weights. It is in fp32, since steps this small vanish in 16 bits.

    It is sharded and offloaded like the model.
    """

    def __init__(self, model: Trained, offload: bool) -> None:
        self.module = model.module
        self.parameters = model.parameters
        self.decay = DECAY_PER_BATCH
        self.parts = {
            name: internals.local_part(parameter).to("cpu" if offload else None, torch.float32, copy=True)
            for name, parameter in self.parameters.items()
        }

    def update(self, batches: int) -> None:
        for name, part in self.parts.items():
            part.lerp_(internals.local_part(self.parameters[name]).to(part), 1 - self.decay**batches)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, part in self.parts.items():
            yield name, zero.whole(self.parameters[name], part)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, part in self.parts.items():
            part.copy_(zero.shard_of(self.parameters[name], weights[name]))

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        for name, part in self.parts.items():
            shape = internals.whole_shape(self.parameters[name])
            start = ranks.rank() * part.numel()
            if start < shape.numel():  # where it is not sharded, that is on the first rank alone
                yield f"weights/{name}", Piece(part.reshape(-1)[: shape.numel() - start], start, shape, part.dtype)

    def counters(self) -> dict[str, Any]:
        """It moves only after its model's step, whose counters tell."""
        return {}

    def load_pieces(self, stored: Pieces, counters: dict[str, Any]) -> None:
        self.load_weights(stored.below("weights"))
