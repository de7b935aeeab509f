"""A model's training state as pieces of whole tensors, so that it can go on under any sharding."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class Piece(NamedTuple):
    """Some consecutive elements of a flattened tensor."""

    values: Tensor
    start: int
    shape: Sequence[int]  # of the whole
    dtype: torch.dtype  # in which the model holds it; `values` may be its fp32 master

    @staticmethod
    def whole(tensor: Tensor) -> "Piece":
        return Piece(tensor.detach().reshape(-1), 0, tensor.shape, tensor.dtype)


class Pieces(Mapping[str, Tensor]):
    """Tensors by name. Each is put together when it is asked for, so memory never holds them all."""

    def __init__(self, pieces: Mapping[str, Sequence[Piece]]) -> None:
        self._pieces = pieces

    def below(self, prefix: str) -> "Pieces":
        names = [name for name in self._pieces if name.startswith(f"{prefix}/")]
        return Pieces({name[len(prefix) + 1 :]: self._pieces[name] for name in names})

    def renamed(self, new_name: Callable[[str], str]) -> "Pieces":
        return Pieces({new_name(name): pieces for name, pieces in self._pieces.items()})

    def read_into(self, flat: Tensor, name: str, start: int) -> None:
        for piece in self._pieces[name]:
            first = max(start, piece.start)
            end = min(start + len(flat), piece.start + len(piece.values))
            if first < end:
                flat[first - start : end - start].copy_(piece.values[first - piece.start : end - piece.start])

    def __getitem__(self, name: str) -> Tensor:
        _, _, shape, dtype = self._pieces[name][0]
        flat = torch.empty(math.prod(shape), dtype=dtype)
        self.read_into(flat, name, 0)
        return flat.view(list(shape))

    def __contains__(self, name: object) -> bool:
        return name in self._pieces

    def __iter__(self) -> Iterator[str]:
        return iter(self._pieces)

    def __len__(self) -> int:
        return len(self._pieces)


class Resumable(Protocol):
    """A part of a checkpoint. Saving makes no collective call, so a rank can do it while another has failed."""

    parameters: dict[str, Any]  # those that it stores, by name

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        """This rank's, named `weights/<name>` or `<other kind>/<name>`. No two ranks give the same element."""

    def counters(self) -> dict[str, Any]:
        """The same on every rank. They change before any piece does."""

    def load_pieces(self, stored: Pieces, counters: dict[str, Any]) -> None: ...
    def load_weights(self, weights: Mapping[str, Tensor]) -> None: ...
