"""The two sums that add an adapter's small part to something large in 16 bits, and round the result at random.

Each is one Triton launch on a card. Its plain twin makes about twenty passes, and so works piece by piece.
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from dschat.utils import log
from dschat.utils.errors import brief
from dschat.utils.model.rounding import PIECE_ELEMENTS, noise_by_place, noise_by_value, pieces_of, round_at_random

# Plain torch cuts a matrix into at least this many slices, so no fp64 temporary nears its size.
PLAIN_SLICES = 16
LEAST_SLICE_ELEMENTS = 2**17  # On smaller slices, the host would take longer than the arithmetic.
# A kernel and its twin may differ in this share of elements, as their fp32 sums differ in last bits.
MOST_DIFFERING = 1e-3


@dataclass(frozen=True)
class Update:
    """What an adapter adds to consecutive rows of a weight: `scale` times the product of its two factors."""

    left: Tensor  # [rows, rank]
    right: Tensor  # [rank, columns]
    scale: float
    key: int  # seeds the weight's rounding noise
    start: int = 0  # the place of the first element in the flattened weight

    def of_rows(self, rows: slice) -> "Update":
        """Returns the part of the update that belongs to these rows."""
        columns = self.right.shape[1]
        return replace(self, left=self.left[rows], start=self.start + rows.start * columns)

    def added_to(self, weight: Tensor, sign: int = 1) -> Tensor:
        """Returns the weight plus the update, rounded at random.

        A `sign` of -1 subtracts it with the mirrored noise, which brings nearly every element back.
        """
        if not has_kernels(weight):
            return _add_update_plainly(weight, self, sign)
        from dschat.utils.model.kernels import rounding_kernel  # CPU builds of torch bring no Triton

        return rounding_kernel.add_update(
            weight, self.left, self.right, scale=self.scale, key=self.key, start=self.start, sign=sign
        )


def row_slices(weight: Tensor, fewest: int, most_elements: int) -> list[slice]:
    """Returns the slices in which to add an update to a matrix. Plain torch gets smaller ones."""
    if not has_kernels(weight):
        fewest = max(fewest, PLAIN_SLICES)
        most_elements = min(most_elements, PIECE_ELEMENTS[weight.device.type])
    elements = min(max(weight.numel() / fewest, LEAST_SLICE_ELEMENTS), most_elements)
    rows = math.ceil(elements / weight.shape[1])
    return [slice(start, start + rows) for start in range(0, len(weight), rows)]


def _add_update_plainly(weight: Tensor, update: Update, sign: int) -> Tensor:
    # In fp32, the order of the product's sums would show in its last bits, and BLAS chooses that by the slice's size.
    product = (update.left.double() @ update.right.double()).float()
    exact = product.mul_(sign * update.scale).add_(weight)
    if weight.dtype == torch.float32:
        return exact
    noise = noise_by_place(update.key, update.start, weight)
    if sign < 0:
        noise = 1 - noise
    return round_at_random(exact, noise, weight.dtype)


def _rounded_sum(large: Tensor, small: Tensor) -> Tensor:
    exact = large.float().add_(small)
    return round_at_random(exact, noise_by_value(exact), large.dtype)


def _add_small_plainly(large: Tensor, small: Tensor) -> Tensor:
    result = torch.empty_like(large)
    for piece in pieces_of(large):
        result.view(-1)[piece] = _rounded_sum(large.view(-1)[piece], small.view(-1)[piece])
    return result


class _SmallSum(torch.autograd.Function):
    """A sum that is rounded at random, and has the gradient of an exact sum."""

    @staticmethod
    def forward(ctx: Any, large: Tensor, small: Tensor) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler makes one kernel of the plain sum
            return _rounded_sum(large, small)
        if not has_kernels(large):
            return _add_small_plainly(large.contiguous(), small.contiguous())
        from dschat.utils.model.kernels import rounding_kernel

        return rounding_kernel.add_small(large.contiguous(), small.contiguous())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        return gradients[0], gradients[0]


def add_small(large: Tensor, small: Tensor) -> Tensor:
    """Returns `large + small`, for a `large` that has been rounded already.

    The noise stands in for what that first rounding has dropped. Where `small` is 0, no bit changes
    but a zero's sign.
    """
    if large.element_size() > 2 or large.is_meta:
        return large + small
    return _SmallSum.apply(large, small.to(large.dtype))


def _require_nearly_equal(found: Tensor, wanted: Tensor) -> None:
    differing = float((found != wanted).float().mean())
    if differing > MOST_DIFFERING:
        raise ArithmeticError(f"{differing:.1%} of the elements differ from plain torch's")


def _check_kernels(dtype: torch.dtype, device: torch.device) -> None:
    """Compares both kernels with their twins.

    The sizes fill no block evenly, and the changes are of about one step, so the noise decides them.
    """
    from dschat.utils.model.kernels import rounding_kernel

    generator = torch.Generator().manual_seed(0)

    def random_matrix(rows: int, columns: int) -> Tensor:
        return torch.randn((rows, columns), generator=generator).to(device, dtype)

    weight = random_matrix(75, 144)
    small = random_matrix(75, 144)
    left = random_matrix(75, 40)
    right = random_matrix(40, 144)
    step = torch.finfo(dtype).eps
    update = Update(left, right, scale=step / 8, key=-12345, start=2**31 - 1000)
    for sign in (1, -1):
        found = rounding_kernel.add_update(
            weight, left, right, scale=update.scale, key=update.key, start=update.start, sign=sign
        )
        _require_nearly_equal(found, _add_update_plainly(weight, update, sign))
    found = rounding_kernel.add_small(weight, step * small)
    _require_nearly_equal(found, _add_small_plainly(weight, step * small))


@cache
def kernels_pass(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the rounding kernels work for this type on this device.

    Call it at start-up, so that the check falls neither in a graph's capture nor in the final save.
    """
    if device.type != "cuda" or dtype.itemsize > 2:
        return False
    try:
        _check_kernels(dtype, device)
    except Exception as error:
        # Triton can fail in any way, and each only means that the kernels are not for this card.
        log.warn(f"The rounding kernels failed their check ({brief(error)}); plain torch adds the adapters instead.")
        return False
    return True


def has_kernels(tensor: Tensor) -> bool:
    return kernels_pass(tensor.dtype, tensor.device)
