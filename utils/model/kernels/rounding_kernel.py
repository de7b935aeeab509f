"""The sums of small_sums.py, each in one Triton launch that reads and writes only 16-bit numbers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dschat.utils.model import rounding

FIRST, SECOND, THIRD = (tl.constexpr(number) for number in rounding.MULTIPLIERS)
NOISE_BITS = tl.constexpr(rounding.NOISE_BITS)
EXPONENT_MASK = tl.constexpr(rounding.EXPONENT_MASK)
TILE = {"BLOCK_ROWS": 64, "BLOCK_COLUMNS": 64, "BLOCK_RANK": 32}
BLOCK_ELEMENTS = 2048


@triton.jit
def _hashed(numbers, key):  # type: ignore[no-untyped-def]
    """Gives the same noise as `rounding._hashed`."""
    mixed = (numbers * FIRST) ^ key
    mixed = (mixed ^ (mixed >> 16)) * SECOND
    mixed = (mixed ^ (mixed >> 15)) * THIRD
    signed = (mixed >> (32 - NOISE_BITS)).to(tl.float32)
    return (signed + (0.5 + 2 ** (NOISE_BITS - 1))) * (1 / 2**NOISE_BITS)


@triton.jit
def _round_at_random(exact, noise, LEAST: tl.constexpr, EPS: tl.constexpr):  # type: ignore[no-untyped-def]
    """Rounds as `rounding.round_at_random` does, but leaves the result in fp32."""
    power_of_two = (exact.to(tl.int32, bitcast=True) & EXPONENT_MASK).to(tl.float32, bitcast=True)
    step = tl.maximum(power_of_two, LEAST) * EPS
    steps = tl.div_rn(exact, step)
    below = tl.floor(steps)
    return (below + (steps - below > noise).to(tl.float32)) * step


@triton.jit(do_not_specialize=["rows", "key", "start", "sign"])
def _add_update(  # type: ignore[no-untyped-def]
    Weight,
    Left,
    Right,
    Out,
    rows,
    columns,
    scale,
    key,
    start,
    sign,
    RANK: tl.constexpr,
    LEAST: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
):
    """Computes one tile of Weight + scale * Left @ Right. `sign` only chooses the side of the noise."""
    row = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    product = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, RANK, BLOCK_RANK):
        inner = first + tl.arange(0, BLOCK_RANK)
        left = tl.load(Left + row * RANK + inner[None, :], (row < rows) & (inner[None, :] < RANK), 0)
        right = tl.load(Right + inner[:, None] * columns + column, (inner[:, None] < RANK) & (column < columns), 0)
        # TF32 holds every number of either 16-bit type, so these products are exact.
        product = tl.dot(left.to(tl.float32), right.to(tl.float32), product)
    place = row * columns + column
    mask = (row < rows) & (column < columns)
    exact = product * scale + tl.load(Weight + place, mask, 0).to(tl.float32)
    noise = _hashed(place + start, key)
    noise = tl.where(sign > 0, noise, 1 - noise)
    tl.store(Out + place, _round_at_random(exact, noise, LEAST, EPS).to(Out.dtype.element_ty), mask)


@triton.jit
def _add_small(  # type: ignore[no-untyped-def]
    Large, Small, Out, count, LEAST: tl.constexpr, EPS: tl.constexpr, BLOCK: tl.constexpr
):
    """Computes one block of Large + Small, with noise from the bits of each exact sum."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = place < count
    exact = tl.load(Large + place, mask, 0).to(tl.float32) + tl.load(Small + place, mask, 0).to(tl.float32)
    noise = _hashed(exact.to(tl.int32, bitcast=True), 0)
    tl.store(Out + place, _round_at_random(exact, noise, LEAST, EPS).to(Out.dtype.element_ty), mask)


def _limits(dtype: torch.dtype) -> dict[str, float]:
    """Returns the constants from which `_round_at_random` finds the steps of this type."""
    return {"LEAST": max(torch.finfo(dtype).tiny, rounding.LEAST_NORMAL), "EPS": torch.finfo(dtype).eps}


def add_update(weight: Tensor, left: Tensor, right: Tensor, scale: float, key: int, start: int, sign: int) -> Tensor:
    """Returns weight + sign * scale * left @ right, rounded at random.

    `weight` must be a slice of fewer than 2^31 elements. Each element's sum has the same order,
    whatever slice it is in.
    """
    rows, columns = weight.shape
    result = weight.new_empty(rows, columns)
    grid = (triton.cdiv(columns, TILE["BLOCK_COLUMNS"]), triton.cdiv(rows, TILE["BLOCK_ROWS"]))
    tensors = [tensor.contiguous() for tensor in (weight, left, right)]
    _add_update[grid](
        *tensors,
        result,
        rows=rows,
        columns=columns,
        scale=float(sign * scale),
        key=key,
        start=rounding.as_int32(start),
        sign=sign,
        RANK=len(right),
        **_limits(weight.dtype),
        **TILE,
    )
    return result


def add_small(large: Tensor, small: Tensor) -> Tensor:
    """Returns large + small, rounded at random. Both must be contiguous, of one shape and type."""
    result = torch.empty_like(large)
    grid = (triton.cdiv(large.numel(), BLOCK_ELEMENTS),)
    _add_small[grid](large, small, result, large.numel(), **_limits(large.dtype), BLOCK=BLOCK_ELEMENTS)
    return result
