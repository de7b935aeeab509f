"""Knowing before the optimizer's step whether it will meet anything that is not finite."""

from collections import Counter
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.job import ranks


class GradientBounds:
    """Notes the largest element of every gradient in an update, and from those bounds what the optimizer will meet.

    Gradients that are finite can still overflow later: in their sum over micro-batches and ranks, or in their norm.
    DeepSpeed would then skip its step, or clip the gradient to nothing, when another model has already taken its step.
    """

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self._sizes: list[int] = []  # each parameter's number of elements
        self._largest: list[Tensor] = []  # each gradient's largest magnitude
        self._indices: list[int] = []  # the parameter that each entry of `_largest` belongs to
        for index, parameter in enumerate(parameters):
            self._sizes.append(internals.whole_shape(parameter).numel())
            parameter.register_hook(partial(self._note, index))

    def _note(self, index: int, gradient: Tensor) -> None:
        self._indices.append(index)
        self._largest.append(torch.linalg.vector_norm(gradient, torch.inf))

    def stay_finite(self) -> bool:
        """Whether the summed gradients and their norm are sure to be finite.

        If this is true on each rank, it holds for all ranks' gradients together.
        """
        largest = torch.stack(self._largest)
        bounds: Counter[int] = Counter()
        for index, magnitude in zip(self._indices, largest.tolist(), strict=True):
            bounds[index] += magnitude * ranks.count()
        squared_norm = sum(self._sizes[index] * bound**2 for index, bound in bounds.items())
        norm_is_finite = squared_norm < torch.finfo(torch.float32).max
        return norm_is_finite and max(bounds.values()) < torch.finfo(largest.dtype).max

    def clear(self) -> None:
        self._indices.clear()
        self._largest.clear()
