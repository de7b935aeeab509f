"""Attention of a few new tokens a row over a paged KV cache in Triton, reading only each row's own length."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

LOW = tl.constexpr(-1e30)  # finite, so an empty split gives weight 0 and not NaN
# A row's cache is split over programs of at least SPLIT_TOKENS tokens, so that no long row holds up the rest.
# With fewer rows x KV heads than BUSY_PROGRAMS, the splits get shorter, to spread over the whole card.
SPLIT_TOKENS = 1024
FEWEST_SPLIT_TOKENS = 128
BUSY_PROGRAMS = 256
MAX_SPLITS = 16
MAX_WIDTH = 16  # the new tokens of a row
# Triton spends stages on the table, so it takes five to hold two blocks of keys and values, and three for one.
STAGES_BY_BUFFERS = {2: 5, 1: 3}
OTHER_SHARED_BYTES = 40 * 1024


@triton.jit
def _add_block(score, v, top, total, mixed):  # type: ignore[no-untyped-def]
    """One step of an online softmax.

    For each query, `top` is the largest score so far, `total` the sum of the weights exp(score - top), and `mixed`
    the sum of the values under those weights.
    """
    new_top = tl.maximum(top, tl.max(score, 1))
    weight = tl.exp(score - new_top[:, None])
    decay = tl.exp(top - new_top)
    total = total * decay + tl.sum(weight, 1)
    mixed = mixed * decay[:, None] + tl.dot(weight.to(v.dtype), v)
    return new_top, total, mixed


@triton.jit(do_not_specialize=["table_row", "width", "splits", "least_tokens"])  # these change within a run
def _attend(  # type: ignore[no-untyped-def]
    Q,
    K,
    V,
    KCache,
    VCache,
    Position,
    Length,
    Table,
    Sinks,
    Out,
    Lse,
    q_token,
    q_head,
    k_token,
    k_head,
    v_token,
    v_head,
    scale,
    table_row,
    width,
    splits,
    least_tokens,
    PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_T: tl.constexpr,
):
    """Attends for one row and KV head, over one split of that row's cache, for one block of its queries.

    Parameters such as `q_token` and `q_head` are strides. `n` counts the row's new tokens, `d` a head's features, and
    `t` the cached positions. `Lse` is None if there is only one split.
    """
    row = tl.program_id(0) // KV_HEADS
    head = tl.program_id(0) % KV_HEADS
    split = tl.program_id(1)
    position = tl.load(Position + row).to(tl.int32)
    Table += row * table_row

    # The queries that share this KV head, of all the new tokens, are the rows of one matrix, so the cache is read once.
    queries = tl.program_id(2) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    is_query = queries < width * GROUP
    ahead = queries // GROUP
    token = row * width + ahead
    query_head = head * GROUP + queries % GROUP
    out = (token * KV_HEADS * GROUP + query_head) * splits + split

    first = 0
    if WINDOW > 0:
        first = tl.maximum(position - WINDOW + 1, 0)
    split_tokens = tl.cdiv(tl.maximum(tl.cdiv(position - first, splits), least_tokens), BLOCK_T) * BLOCK_T
    start = first + split * split_tokens
    end = tl.minimum(start + split_tokens, position)
    if Lse is not None:  # noqa: SIM102, since Triton decides this test when it compiles, and the next as it runs
        if (split > 0) & (start >= end):  # the row is too short to need this split
            tl.store(Lse + out, float("-inf"), is_query)
            return

    d = tl.arange(0, BLOCK_D)
    in_dim = (d < DIM)[None, :]
    q = tl.load(Q + (token * q_token + query_head * q_head)[:, None] + d[None, :], is_query[:, None] & in_dim, 0.0)
    top = tl.full([BLOCK_Q], LOW, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    mixed = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)

    # Split 0 also has the new tokens, and stores them. No split reads those places of the cache.
    if split == 0:
        if Sinks is not None:  # one more key, whose value is zero
            top = tl.load(Sinks + query_head, is_query, 0.0)
            total += 1.0
        n = tl.arange(0, BLOCK_N)
        is_new = (n < width)[:, None] & in_dim
        new_k = tl.load(K + ((row * width + n) * k_token + head * k_head)[:, None] + d[None, :], is_new, 0.0)
        new_v = tl.load(V + ((row * width + n) * v_token + head * v_head)[:, None] + d[None, :], is_new, 0.0)
        is_stored = n < tl.load(Length + row, tl.program_id(2) == 0, 0)
        new_page = tl.load(Table + (position + n) // PAGE, is_stored, 0).to(tl.int64)
        new_offsets = ((new_page * KV_HEADS + head) * PAGE + (position + n) % PAGE)[:, None] * DIM + d[None, :]
        tl.store(KCache + new_offsets, new_k, is_stored[:, None] & in_dim)
        tl.store(VCache + new_offsets, new_v, is_stored[:, None] & in_dim)
        age = ahead[:, None] - n[None, :]
        sees_new = age >= 0
        if WINDOW > 0:
            sees_new &= age < WINDOW
        new_score = tl.where(sees_new, tl.dot(q, tl.trans(new_k)) * scale, float("-inf"))
        top, total, mixed = _add_block(new_score, new_v, top, total, mixed)

    for block in range(start, end, BLOCK_T):
        t = block + tl.arange(0, BLOCK_T)
        page = tl.load(Table + t // PAGE, t < end, 0).to(tl.int64)
        offsets = ((page * KV_HEADS + head) * PAGE + t % PAGE)[:, None] * DIM + d[None, :]
        k = tl.load(KCache + offsets, (t < end)[:, None] & in_dim, 0.0)
        v = tl.load(VCache + offsets, (t < end)[:, None] & in_dim, 0.0)
        score = tl.where((t < end)[None, :], tl.dot(q, tl.trans(k)) * scale, float("-inf"))
        if WINDOW > 0:
            score = tl.where((position + ahead)[:, None] - t[None, :] < WINDOW, score, float("-inf"))
        top, total, mixed = _add_block(score, v, top, total, mixed)

    total = tl.maximum(total, 1e-30)
    attended = (mixed / total[:, None]).to(Out.dtype.element_ty)
    tl.store(Out + out.to(tl.int64)[:, None] * DIM + d[None, :], attended, is_query[:, None] & in_dim)
    if Lse is not None:
        tl.store(Lse + out, top + tl.log(total), is_query)


@triton.jit(do_not_specialize=["splits"])
def _merge(Parts, Lse, Out, splits, DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr):  # type: ignore[no-untyped-def]
    """Averages one query's results over the splits `s` that its row has used, by their log-sum-exps."""
    query = tl.program_id(0).to(tl.int64)
    s = tl.arange(0, BLOCK_S)
    d = tl.arange(0, BLOCK_D)
    lse = tl.load(Lse + query * splits + s, s < splits, float("-inf"))
    weight = tl.exp(lse - tl.max(lse))
    is_written = (lse > float("-inf"))[:, None] & (d < DIM)[None, :]
    parts = tl.load(Parts + (query * splits + s)[:, None] * DIM + d[None, :], is_written, 0.0)
    mixed = tl.sum(parts * weight[:, None], 0) / tl.sum(weight)
    tl.store(Out + query * DIM + d, mixed.to(Out.dtype.element_ty), d < DIM)


def constants(heads: int, kv_heads: int, dim: int, window: int, width: int = 1) -> dict[str, int]:
    """Returns the compile-time sizes of `_attend`."""
    group = heads // kv_heads
    most_queries = 32 if dim <= 128 else 16  # more would not stay in registers
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "DIM": dim,
        "WINDOW": window,
        "BLOCK_Q": max(16, triton.next_power_of_2(max(group, min(most_queries, group * width)))),
        "BLOCK_N": MAX_WIDTH,
        "BLOCK_D": max(16, triton.next_power_of_2(dim)),
        "BLOCK_T": 64 if 64 < dim <= 128 else 32,
    }


def splits_for(rows: int, kv_heads: int, longest: int) -> tuple[int, int]:
    """Returns the most programs over which a row's cache is split, and the fewest tokens that are worth one."""
    busy_share = min(1, rows * kv_heads / BUSY_PROGRAMS)
    least_tokens = max(FEWEST_SPLIT_TOKENS, int(SPLIT_TOKENS * busy_share))
    return min(MAX_SPLITS, triton.cdiv(longest, least_tokens)), least_tokens


@cache
def _shared_bytes(device: torch.device) -> int:
    """The shared memory that one program may have. The interpreter has no limit."""
    if device.type != "cuda":
        return 2**20
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


def _stages(sizes: dict[str, int], like: Tensor) -> int:
    """With room for two blocks of keys and values, the next is fetched while this one is used."""
    buffer_bytes = 2 * sizes["BLOCK_T"] * sizes["BLOCK_D"] * like.element_size()
    has_room = 2 * buffer_bytes + OTHER_SHARED_BYTES <= _shared_bytes(like.device)
    return STAGES_BY_BUFFERS[2 if has_room else 1]


def decode_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    length: Tensor,
    scale: float,
    window: int,
    splits: int | None,
    table: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attends for each row's new tokens, which start at `position`, and stores the first `length` of them.

    Every row has equally many. `query` and the result are [tokens, heads, dim], and `key` and `value` are
    [tokens, kv_heads, dim]. The caches `keys` and `values` are contiguous [pages, kv_heads, page_tokens, dim].
    `position` and `length` are [rows], and `table` is [rows, pages of a row] in int32. A `window` of 0 is no window.
    If `splits` is None, `splits_for` chooses it.
    """
    tokens, heads, dim = query.shape
    _, kv_heads, page_tokens, _ = keys.shape
    rows, table_pages = table.shape
    width = tokens // rows
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1 and value.shape[2] == dim and width <= MAX_WIDTH
    least_tokens = 1
    if splits is None:
        capacity = table_pages * page_tokens
        splits, least_tokens = splits_for(rows, kv_heads, longest=min(window or capacity, capacity))
    sizes = constants(heads, kv_heads, dim, window=window, width=width)
    out = query.new_empty(tokens, heads, dim)
    parts = out
    lse = None
    if splits > 1:
        parts = query.new_empty(tokens * heads, splits, dim, dtype=torch.float32)
        lse = query.new_empty(tokens * heads, splits, dtype=torch.float32)
    tensors = (query, key, value, keys, values, position, length, table, sinks, parts, lse)
    strides = (*query.stride()[:2], *key.stride()[:2], *value.stride()[:2])
    query_blocks = triton.cdiv(width * sizes["GROUP"], sizes["BLOCK_Q"])
    _attend[rows * kv_heads, splits, query_blocks](
        *tensors,
        *strides,
        scale=scale,
        table_row=table.stride(0),
        width=width,
        splits=splits,
        least_tokens=least_tokens,
        PAGE=page_tokens,
        **sizes,
        num_warps=4 if dim <= 256 else 8,
        num_stages=_stages(sizes, keys),
    )
    if splits > 1:
        _merge[(tokens * heads,)](parts, lse, out, splits, DIM=dim, BLOCK_S=MAX_SPLITS, BLOCK_D=sizes["BLOCK_D"])
    return out
