"""One-token attention over a paged KV cache in Triton, reading only each row's own length."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOW = tl.constexpr(-1e30)  # finite, so an empty split gives weight 0 and not NaN
# With fewer rows x KV heads than this, each row's cache is split over several programs.
BUSY_PROGRAMS = 256
MAX_SPLITS = 16


@triton.jit(do_not_specialize=["table_row"])  # that stride changes from rollout to rollout
def _attend(  # type: ignore[no-untyped-def]
    Q,
    K,
    V,
    KCache,
    VCache,
    Position,
    Table,
    Sinks,
    Out,
    Lse,
    q_row,
    q_head,
    k_row,
    k_head,
    v_row,
    v_head,
    scale,
    table_row,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_G: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    """Attends for one row and KV head, over one split of that row's cache, by an online softmax.

    Parameters such as `q_row` and `q_head` are strides. `g` counts the query heads that share the
    KV head, `d` a head's features, and `t` positions.
    """
    slot = tl.program_id(0)
    split = tl.program_id(1)
    row = slot // KV_HEADS
    head = slot % KV_HEADS
    g = tl.arange(0, BLOCK_G)
    d = tl.arange(0, BLOCK_D)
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
        new_page = tl.load(Table + position // PAGE).to(tl.int64)
        new_offset = ((new_page * KV_HEADS + head) * PAGE + position % PAGE) * DIM
        tl.store(KCache + new_offset + d, new_k, in_dim)
        tl.store(VCache + new_offset + d, new_v, in_dim)
    # For each query head, `top` is the largest score so far, `total` the sum of the weights
    # exp(score - top), and `mixed` the sum of the values under those weights.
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
    split_tokens = tl.cdiv(position - first, SPLITS * BLOCK_T) * BLOCK_T
    start = first + split * split_tokens
    end = tl.minimum(start + split_tokens, position)
    for block in range(start, end, BLOCK_T):
        t = block + tl.arange(0, BLOCK_T)
        page = tl.load(Table + t // PAGE, t < end, 0).to(tl.int64)
        place = (page * KV_HEADS + head) * PAGE + t % PAGE
        offsets = place[:, None] * DIM + d[None, :]
        mask = (t < end)[:, None] & in_dim[None, :]
        k = tl.load(KCache + offsets, mask, 0.0)
        v = tl.load(VCache + offsets, mask, 0.0)
        score = tl.where((t < end)[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(score, 1))
        weight = tl.exp(score - new_top[:, None])
        decay = tl.exp(top - new_top)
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
    """Averages one query head's results over the splits `s`, by their log-sum-exps."""
    head = tl.program_id(0)
    s = tl.arange(0, SPLITS)
    d = tl.arange(0, BLOCK_D)
    lse = tl.load(Lse + head * SPLITS + s)
    weight = tl.exp(lse - tl.max(lse))
    parts = tl.load(Parts + (head * SPLITS + s)[:, None] * DIM + d[None, :], (d < DIM)[None, :], 0.0)
    mixed = tl.sum(parts * weight[:, None], 0) / tl.sum(weight)
    tl.store(Out + head * DIM + d, mixed.to(Out.dtype.element_ty), d < DIM)


def constants(heads: int, kv_heads: int, dim: int, window: int, splits: int) -> dict[str, int]:
    """Returns the compile-time sizes of `_attend`."""
    group = heads // kv_heads
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": dim,
        "WINDOW": window,
        "SPLITS": splits,
        "BLOCK_G": max(16, triton.next_power_of_2(group)),
        "BLOCK_D": max(16, triton.next_power_of_2(dim)),
        "BLOCK_T": 64 if 64 < dim <= 256 else 32,
    }


def splits_for(rows: int, kv_heads: int) -> int:
    """Returns over how many programs to split each row's cache, so that the card is kept busy."""
    wanted = triton.cdiv(BUSY_PROGRAMS, rows * kv_heads)
    return min(MAX_SPLITS, triton.next_power_of_2(wanted))


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    scale: float,
    window: int,
    splits: int | None,
    table: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    """Writes `key` and `value` at `position` and attends up to it.

    `query` and the result are [rows, heads, dim], and `key` and `value` are [rows, kv_heads, dim].
    The caches `keys` and `values` are contiguous [pages, kv_heads, page_tokens, dim]. `position` is
    [rows], and `table` is [rows, pages of a row] in int32. A `window` of 0 is no window. If `splits`
    is None, `splits_for` chooses it.
    """
    rows, heads, dim = query.shape
    _, kv_heads, page_tokens, _ = keys.shape
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1 and value.shape[2] == dim
    splits = splits or splits_for(rows, kv_heads)
    sizes = constants(heads, kv_heads, dim, window=window, splits=splits)
    out = query.new_empty(rows, heads, dim)
    parts = query.new_empty(rows * heads, splits, dim, dtype=torch.float32) if splits > 1 else out
    lse = query.new_empty(rows * heads, splits, dtype=torch.float32)
    tensors = (query, key, value, keys, values, position, table, sinks, parts, lse)
    strides = (*query.stride()[:2], *key.stride()[:2], *value.stride()[:2])
    _attend[rows * kv_heads, splits](
        *tensors,
        *strides,
        scale=scale,
        table_row=table.stride(0),
        PAGE=page_tokens,
        **sizes,
        num_warps=4 if dim <= 256 else 8,
        num_stages=3,  # one stage for the table, and two for its pages
    )
    if splits > 1:
        _merge[(rows * heads,)](parts, lse, out, DIM=dim, SPLITS=splits, BLOCK_D=sizes["BLOCK_D"])
    return out
