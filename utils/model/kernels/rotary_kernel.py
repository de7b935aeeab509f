"""Rotary positions for all query and key heads of a pack, in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _turn_heads(  # type: ignore[no-untyped-def]
    In,
    Out,
    head_stride,
    cos,
    sin,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_REST: tl.constexpr,
):
    """Rotates each head `h` of one token. Its feature `d` pairs with its feature HALF + `d`."""
    h = tl.arange(0, BLOCK_H)[:, None]
    d = tl.arange(0, BLOCK_HALF)[None, :]
    source = In + h.to(tl.int64) * head_stride
    target = Out + h * DIM
    mask = (h < HEADS) & (d < HALF)
    x = tl.load(source + d, mask).to(tl.float32)
    y = tl.load(source + HALF + d, mask).to(tl.float32)
    tl.store(target + d, (x * cos - y * sin).to(Out.dtype.element_ty), mask)
    tl.store(target + HALF + d, (y * cos + x * sin).to(Out.dtype.element_ty), mask)
    if 2 * HALF < DIM:  # GPT-NeoX rotates only the start of each head
        rest = 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
        kept = (h < HEADS) & (rest < DIM)
        tl.store(target + rest, tl.load(source + rest, kept), kept)


@triton.jit
def _turn(  # type: ignore[no-untyped-def]
    Q,
    K,
    Cos,
    Sin,
    QOut,
    KOut,
    q_token,
    q_head,
    k_token,
    k_head,
    direction,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    BLOCK_REST: tl.constexpr,
):
    """Rotates one token's queries and keys. Parameters such as `q_token` and `q_head` are strides."""
    token = tl.program_id(0).to(tl.int64)
    d = tl.arange(0, BLOCK_HALF)[None, :]
    cos = tl.load(Cos + token * 2 * HALF + d, d < HALF).to(tl.float32)
    sin = tl.load(Sin + token * 2 * HALF + d, d < HALF).to(tl.float32) * direction
    q = Q + token * q_token
    q_out = QOut + token * HEADS * DIM
    k = K + token * k_token
    k_out = KOut + token * KV_HEADS * DIM
    _turn_heads(q, q_out, q_head, cos, sin, HEADS, DIM, HALF, BLOCK_Q, BLOCK_HALF, BLOCK_REST)
    _turn_heads(k, k_out, k_head, cos, sin, KV_HEADS, DIM, HALF, BLOCK_K, BLOCK_HALF, BLOCK_REST)


def constants(heads: int, kv_heads: int, dim: int, rotary_dim: int) -> dict[str, int]:
    """Returns the compile-time sizes of `_turn`."""
    half = rotary_dim // 2
    return {
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "DIM": dim,
        "HALF": half,
        "BLOCK_Q": triton.next_power_of_2(heads),
        "BLOCK_K": triton.next_power_of_2(kv_heads),
        "BLOCK_HALF": triton.next_power_of_2(half),
        "BLOCK_REST": triton.next_power_of_2(max(1, dim - rotary_dim)),
    }


def turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Tensor]:
    """Returns the rotated queries and keys. A `direction` of -1 rotates them back.

    `query` and `key` are [tokens, heads, dim]. `cos` and `sin` are [tokens, rotary_dim], with equal
    halves.
    """
    if query.stride(2) != 1:
        query = query.contiguous()
    if key.stride(2) != 1:
        key = key.contiguous()
    tokens, heads, dim = query.shape
    query_out = query.new_empty(query.shape)
    key_out = key.new_empty(key.shape)
    tensors = (query, key, cos.contiguous(), sin.contiguous(), query_out, key_out)
    strides = (*query.stride()[:2], *key.stride()[:2])
    sizes = constants(heads, kv_heads=key.shape[1], dim=dim, rotary_dim=cos.shape[1])
    _turn[(tokens,)](*tensors, *strides, direction, **sizes)
    return query_out, key_out
