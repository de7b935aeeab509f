"""Rotary positions for all query and key heads of a pack, in one Triton launch."""

import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _turn_heads(  # type: ignore[no-untyped-def]
    In, Out, head_stride, cos, sin,
    HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_HALF: tl.constexpr, BLOCK_REST: tl.constexpr,
):  # fmt: skip
    h, d = tl.arange(0, BLOCK_H)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    source, target, live = In + h.to(tl.int64) * head_stride, Out + h * DIM, (h < HEADS) & (d < HALF)
    x, y = tl.load(source + d, live).to(tl.float32), tl.load(source + HALF + d, live).to(tl.float32)
    tl.store(target + d, (x * cos - y * sin).to(Out.dtype.element_ty), live)
    tl.store(target + HALF + d, (y * cos + x * sin).to(Out.dtype.element_ty), live)
    if 2 * HALF < DIM:  # GPT-NeoX turns only the start of each head
        rest = 2 * HALF + tl.arange(0, BLOCK_REST)[None, :]
        kept = (h < HEADS) & (rest < DIM)
        tl.store(target + rest, tl.load(source + rest, kept), kept)


@triton.jit
def _turn(  # type: ignore[no-untyped-def]
    Q, K, Cos, Sin, QOut, KOut, q_token, q_head, k_token, k_head, direction,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, HALF: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_HALF: tl.constexpr, BLOCK_REST: tl.constexpr,
):  # fmt: skip
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_HALF)[None, :]
    cos = tl.load(Cos + token * 2 * HALF + d, d < HALF).to(tl.float32)
    sin = tl.load(Sin + token * 2 * HALF + d, d < HALF).to(tl.float32) * direction
    q, q_out = Q + token * q_token, QOut + token * HEADS * DIM
    k, k_out = K + token * k_token, KOut + token * KV_HEADS * DIM
    _turn_heads(q, q_out, q_head, cos, sin, HEADS, DIM, HALF, BLOCK_Q, BLOCK_HALF, BLOCK_REST)
    _turn_heads(k, k_out, k_head, cos, sin, KV_HEADS, DIM, HALF, BLOCK_K, BLOCK_HALF, BLOCK_REST)


def constants(heads: int, kv_heads: int, dim: int, turned: int) -> dict[str, int]:
    blocks = {"BLOCK_Q": heads, "BLOCK_K": kv_heads, "BLOCK_HALF": turned // 2, "BLOCK_REST": max(1, dim - turned)}
    sizes = {"HEADS": heads, "KV_HEADS": kv_heads, "DIM": dim, "HALF": turned // 2}
    return sizes | {name: triton.next_power_of_2(size) for name, size in blocks.items()}


def turn(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, direction: float) -> tuple[Tensor, Tensor]:
    """`query` and `key` are [tokens, heads, dim]; `cos` and `sin` are [tokens, turned], with equal halves."""
    query, key = (tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (query, key))
    turned_query, turned_key = query.new_empty(query.shape), key.new_empty(key.shape)
    _turn[(len(query),)](
        query, key, cos.contiguous(), sin.contiguous(), turned_query, turned_key,
        *query.stride()[:2], *key.stride()[:2], direction,
        **constants(query.shape[1], key.shape[1], query.shape[2], cos.shape[1]),
    )  # fmt: skip
    return turned_query, turned_key
