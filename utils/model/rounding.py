"""Stochastic rounding to 16 bits, which is right on average.

A 16-bit number plus less than half its step is the same number, so rounding to nearest loses a small change whole.
Rounding up with the chance that the change is of one step keeps it on average. The noise is a hash, and comes from no
generator, so the same inputs always give the same bits.
"""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

# The kernels in kernels/rounding_kernel.py use the same constants.
MULTIPLIERS = (-1640531535, 2146121005, -2073254261)  # odd, as int32
NOISE_BITS = 23
EXPONENT_MASK = 0x7F800000
LEAST_NORMAL = 2.0**-100  # below this, bf16's own steps would be subnormal in fp32
# Plain torch rounds this many elements at once, by the type of device.
PIECE_ELEMENTS = {"cpu": 2**17, "cuda": 2**22, "meta": 2**22}


def as_int32(number: int) -> int:
    """Wraps a number around, as int32 arithmetic does."""
    return (number + 2**31) % 2**32 - 2**31


def key_of(name: str) -> int:
    """Returns the key that seeds the noise of the weight with this name."""
    return as_int32(zlib.crc32(name.encode()))


def _hashed(numbers: Tensor, key: int) -> Tensor:
    """Hashes int32 numbers to noise. Both it and 1 - noise are uniform strictly between 0 and 1."""
    first, second, third = MULTIPLIERS
    mixed = (numbers * first).bitwise_xor_(key)
    mixed.bitwise_xor_(mixed >> 16).mul_(second)
    mixed.bitwise_xor_(mixed >> 15).mul_(third)
    signed = mixed.bitwise_right_shift_(32 - NOISE_BITS).float()
    return signed.add_(0.5 + 2 ** (NOISE_BITS - 1)).mul_(2.0**-NOISE_BITS)


def noise_by_place(key: int, start: int, like: Tensor) -> Tensor:
    """Returns noise for consecutive elements of a flattened weight, from its element `start` on."""
    places = torch.arange(like.numel(), dtype=torch.int32, device=like.device).add_(as_int32(start))
    return _hashed(places, key).view(like.shape)


def noise_by_value(exact: Tensor) -> Tensor:
    """Returns noise for activations. It hashes their bits, as their place depends on the batch."""
    return _hashed(exact.view(torch.int32), 0)


def round_at_random(exact: Tensor, noise: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds fp32 to one of its two neighbours in `dtype`. A number that `dtype` holds stays."""
    limits = torch.finfo(dtype)
    power_of_two = (exact.view(torch.int32) & EXPONENT_MASK).view(torch.float32)
    step = power_of_two.clamp_(min=max(limits.tiny, LEAST_NORMAL)).mul_(limits.eps)
    steps = exact / step
    below = steps.floor()
    goes_up = steps.sub_(below).gt_(noise)
    return below.add_(goes_up).mul_(step).to(dtype)


def pieces_of(tensor: Tensor) -> Iterator[slice]:
    """Cuts the flattened tensor into slices whose temporaries in fp32 stay small."""
    size = PIECE_ELEMENTS[tensor.device.type]
    return (slice(start, start + size) for start in range(0, tensor.numel(), size))


def rounded(exact: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Rounds an fp32 weight with the noise of `name`. A weight in `dtype` stays as it is."""
    if exact.dtype == dtype:
        return exact
    flat = exact.reshape(-1)
    result = torch.empty_like(flat, dtype=dtype)
    key = key_of(name)
    for piece in pieces_of(flat):
        values = flat[piece]
        result[piece] = round_at_random(values, noise_by_place(key, piece.start, values), dtype)
    return result.view(exact.shape)


def dither(master: Tensor, dtype: torch.dtype, name: str, start: int) -> None:
    """Moves each element of a flat fp32 copy of 16-bit weights to a random place among those that round to it.

    Rounding the copy to nearest, as an optimizer does after each step, then rounds its later changes at random.
    """
    numbers_in_a_step = torch.finfo(dtype).eps / torch.finfo(torch.float32).eps
    for piece in pieces_of(master):
        values = master[piece]
        noise = noise_by_place(key_of(name), start + piece.start, values)
        offsets = noise.sub_(0.5).mul_(numbers_in_a_step).int()
        values.view(torch.int32).add_(offsets.masked_fill_(values == 0, 0))
