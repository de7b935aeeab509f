"""One-token attention over a paged KV cache in Triton, reading only each row's own length."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOW = tl.constexpr(-1e30)  # finite, so an empty split gives weight 0 and not NaN
BUSY_PROGRAMS = 256  # with fewer rows x KV heads than this, each cache is split over several programs


@triton.jit(do_not_specialize=["table_row"])  # it changes from rollout to rollout
def _attend(  # type: ignore[no-untyped-def]
    Q, K, V, KCache, VCache, Position, Table, Sinks, Out, Lse,
    q_row, q_head, k_row, k_head, v_row, v_head, scale, table_row,
    PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, WINDOW: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_T: tl.constexpr,
):  # fmt: skip
    slot, split = tl.program_id(0), tl.program_id(1)
    row, head = slot // KV_HEADS, slot % KV_HEADS
    g, d = tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)
    in_dim = d < DIM
    in_query = (g < GROUP)[:, None] & in_dim[None, :]
    position = tl.load(Position + row).to(tl.int32)
    Table += row * table_row

    # The query heads that share this KV head are the rows of one matrix, so the cache is read once.
    q = tl.load(Q + row * q_row + (head * GROUP + g)[:, None] * q_head + d[None, :], in_query, 0.0)
    new_k = tl.load(K + row * k_row + head * k_head + d, in_dim, 0.0)
    new_v = tl.load(V + row * v_row + head * v_head + d, in_dim, 0.0)

    # Split 0 stores the new token and starts from it; no split reads that cache slot.
    if split == 0:
        own = ((tl.load(Table + position // PAGE).to(tl.int64) * KV_HEADS + head) * PAGE + position % PAGE) * DIM
        tl.store(KCache + own + d, new_k, in_dim)
        tl.store(VCache + own + d, new_v, in_dim)
    total = tl.where(g * 0 + split == 0, 1.0, 0.0)
    top = tl.where(total > 0, tl.sum(q.to(tl.float32) * new_k.to(tl.float32)[None, :], 1) * scale, LOW)
    mixed = total[:, None] * new_v.to(tl.float32)[None, :]
    if Sinks is not None:  # one more key for split 0, whose value is zero
        sink = tl.where(total > 0, tl.load(Sinks + head * GROUP + g, g < GROUP, 0.0), float("-inf"))
        with_sink = tl.maximum(top, sink)
        mixed *= tl.exp(top - with_sink)[:, None]
        total = total * tl.exp(top - with_sink) + tl.exp(sink - with_sink)
        top = with_sink

    first = 0
    if WINDOW > 0:
        first = tl.maximum(position - WINDOW + 1, 0)
    share = tl.cdiv(position - first, SPLITS * BLOCK_T) * BLOCK_T
    start = first + split * share
    end = tl.minimum(start + share, position)
    for block in range(start, end, BLOCK_T):
        t = block + tl.arange(0, BLOCK_T)
        page = tl.load(Table + t // PAGE, t < end, 0).to(tl.int64)
        place = (page * KV_HEADS + head) * PAGE + t % PAGE
        where, live = place[:, None] * DIM + d[None, :], (t < end)[:, None] & in_dim[None, :]
        k, v = tl.load(KCache + where, live, 0.0), tl.load(VCache + where, live, 0.0)
        score = tl.where((t < end)[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1))
        weight, decay = tl.exp(score - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weight, 1)
        mixed = mixed * decay[:, None] + tl.dot(weight.to(v.dtype), v)
        top = new_top

    total = tl.maximum(total, 1e-30)
    out = (slot * GROUP + g) * SPLITS + split
    tl.store(Out + out[:, None] * DIM + d[None, :], (mixed / total[:, None]).to(Out.dtype.element_ty), in_query)
    if SPLITS > 1:
        tl.store(Lse + out, top + tl.log(total), g < GROUP)


@triton.jit
def _merge(Parts, Lse, Out, DIM: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr):  # type: ignore[no-untyped-def]
    head, s, d = tl.program_id(0), tl.arange(0, SPLITS), tl.arange(0, BLOCK_D)
    lse = tl.load(Lse + head * SPLITS + s)
    weight = tl.exp(lse - tl.max(lse))
    parts = tl.load(Parts + (head * SPLITS + s)[:, None] * DIM + d[None, :], (d < DIM)[None, :], 0.0)
    mixed = tl.sum(parts * weight[:, None], 0) / tl.sum(weight)
    tl.store(Out + head * DIM + d, mixed.to(Out.dtype.element_ty), d < DIM)


def constants(heads: int, kv_heads: int, dim: int, window: int, splits: int) -> dict[str, int]:
    group = heads // kv_heads
    return {
        "KV_HEADS": kv_heads, "GROUP": group, "DIM": dim, "WINDOW": window, "SPLITS": splits,
        "BLOCK_G": max(16, triton.next_power_of_2(group)),
        "BLOCK_D": max(16, triton.next_power_of_2(dim)),
        "BLOCK_T": 64 if 64 < dim <= 256 else 32,
    }  # fmt: skip


def splits_for(rows: int, kv_heads: int) -> int:
    return min(16, triton.next_power_of_2(triton.cdiv(BUSY_PROGRAMS, rows * kv_heads)))


def decode_attention(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, position: Tensor,
    scale: float, window: int = 0, splits: int | None = None,
    table: Tensor | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Writes `key` and `value` at `position` and attends up to it.

    `query` and the result are [rows, heads, dim]; `key` and `value` are [rows, kv_heads, dim]; the caches are
    contiguous [pages, kv_heads, page_tokens, dim]; `position` is [rows]; `table` is [rows, pages of a row], in int32.
    With no table, each row has the one page of its own number.
    """
    (rows, heads, dim), (_, kv_heads, page_tokens, _) = query.shape, keys.shape
    table = torch.arange(rows, dtype=torch.int32, device=query.device)[:, None] if table is None else table
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1 and value.shape[2] == dim
    splits = splits or splits_for(rows, kv_heads)
    sizes = constants(heads, kv_heads, dim, window, splits)
    out = query.new_empty(rows, heads, dim)
    parts = query.new_empty(rows * heads, splits, dim, dtype=torch.float32) if splits > 1 else out
    lse = query.new_empty(rows * heads, splits, dtype=torch.float32)
    _attend[rows * kv_heads, splits](
        query, key, value, keys, values, position, table, sinks, parts, lse,
        *query.stride()[:2], *key.stride()[:2], *value.stride()[:2], scale, table.stride(0),
        page_tokens, **sizes, num_warps=4 if dim <= 256 else 8,
        num_stages=3,  # one stage for the table, and two for its pages
    )  # fmt: skip
    if splits > 1:
        _merge[(rows * heads,)](parts, lse, out, dim, splits, sizes["BLOCK_D"])
    return out
