"""One token of the gated delta rule in Triton. It reads and writes each row's state once, in place."""

import triton
import triton.language as tl
from torch import Tensor

VALUE_BLOCK = 32  # each program takes this many columns of one head's state


@triton.jit
def _step(  # type: ignore[no-untyped-def]
    Q,
    K,
    V,
    LogDecay,
    Rate,
    States,
    Page,
    Position,
    Out,
    q_row,
    q_head,
    k_row,
    k_head,
    v_row,
    v_head,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Updates one block of columns in the state of one row and head.

    Parameters such as `q_row` and `q_head` are strides. `i` counts a key's features, and `j` a value's.
    """
    slot = tl.program_id(0)
    row = slot // HEADS
    head = slot % HEADS
    i = tl.arange(0, BLOCK_K)
    j = tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)
    in_key = i < KEY_DIM
    in_value = j < VALUE_DIM
    q = tl.load(Q + row * q_row + head // GROUP * q_head + i, in_key, 0.0).to(tl.float32)
    k = tl.load(K + row * k_row + head // GROUP * k_head + i, in_key, 0.0).to(tl.float32)
    v = tl.load(V + row * v_row + head * v_head + j, in_value, 0.0).to(tl.float32)
    q *= tl.rsqrt((tl.sum(q * q) + 1e-6) * KEY_DIM)
    k *= tl.rsqrt(tl.sum(k * k) + 1e-6)

    States += ((tl.load(Page + row).to(tl.int64) * HEADS + head) * KEY_DIM + i[:, None]) * VALUE_DIM + j[None, :]
    inside = in_key[:, None] & in_value[None, :]
    # At position 0 nothing is loaded, so the state starts from zeros.
    state = tl.load(States, inside & (i[:, None] * 0 + tl.load(Position + row) > 0), 0.0)
    state *= tl.exp(tl.load(LogDecay + slot).to(tl.float32))
    written = (v - tl.sum(state * k[:, None], 0)) * tl.load(Rate + slot).to(tl.float32)
    state += k[:, None] * written[None, :]
    tl.store(States, state, inside)
    tl.store(Out + slot * VALUE_DIM + j, tl.sum(state * q[:, None], 0).to(Out.dtype.element_ty), in_value)


def delta_step(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    rate: Tensor,
    states: Tensor,
    page: Tensor,
    position: Tensor,
) -> Tensor:
    """Advances the state on each row's `page` by one token, and returns the rows' outputs.

    `states` is contiguous [pages, heads, key_dim, value_dim] in fp32. A row at position 0 starts
    from zeros.
    """
    rows, heads, value_dim = value.shape
    _, key_heads, key_dim = key.shape
    assert query.stride(2) == key.stride(2) == value.stride(2) == 1
    out = value.new_empty(rows, heads, value_dim)
    gates = (log_decay.contiguous(), rate.contiguous())
    tensors = (query, key, value, *gates, states, page.contiguous(), position, out)
    strides = (*query.stride()[:2], *key.stride()[:2], *value.stride()[:2])
    _step[rows * heads, triton.cdiv(value_dim, VALUE_BLOCK)](
        *tensors,
        *strides,
        HEADS=heads,
        GROUP=heads // key_heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        BLOCK_K=triton.next_power_of_2(key_dim),
        BLOCK_V=VALUE_BLOCK,
        num_warps=4,
    )
    return out
