"""Stand-ins for what only a card computes, in plain torch and with the real kernels' rules for their inputs.

Under TRITON_INTERPRET=1 the Triton kernels are the real ones.
"""

import importlib
import itertools
import os
from functools import wraps

import torch

from pretend_card.state import card, place, side_of, tensors_in, unseen

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm"}
flash_library = torch.library.Library("aten", "IMPL")


def _grouped_product(operation, args, kwargs):
    """Blackwell does not write the weight gradient of an empty group."""
    result = operation(*args, **kwargs)
    if card.capability[0] == 10 and args[0].ndim == args[1].ndim == 2:
        result[args[2].diff(prepend=args[2].new_zeros(1)) == 0] = 1e4
    return result


def compute(operation, args, kwargs):
    """16-bit products are summed in fp32, as on a card. Most CPUs are also very slow at them otherwise."""
    if operation is torch.ops.aten.histc.default:  # only a card counts integers
        return operation(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
    if operation._overloadpacket.__name__ == "_grouped_mm":
        return _grouped_product(operation, args, kwargs)
    if operation._overloadpacket.__name__ not in PRODUCTS or args[0].is_meta:
        return operation(*args, **kwargs)
    matrices, has_out_dtype = tensors_in(args), operation._overloadname == "dtype"
    if args[0].element_size() > 2 and not has_out_dtype:
        return operation(*args, **kwargs)
    assert len({matrix.dtype for matrix in matrices}) == 1, "mat1 and mat2 must have the same dtype"
    assert not has_out_dtype or side_of(args[0]) == "cuda", "only CUDA has out_dtype"
    options = {name: value for name, value in kwargs.items() if name != "out"}
    wide = operation._overloadpacket.default(*(matrix.float() for matrix in matrices), **options)
    if operation._schema.is_mutable:
        return kwargs.get("out", args[0]).copy_(wide)
    return wide.to(args[-1] if has_out_dtype else args[0].dtype)


def _sequences(query, key, value, layout, dropout, seed, scale, window):
    """For each: its queries and keys, [heads, tokens, dim] of q, k and v in fp32, its scores, and its dropout
    factors. The causal mask is aligned at the bottom right."""
    generator, group = torch.Generator().manual_seed(int(seed[0])), query.shape[1] // key.shape[1]
    assert all(bounds.dtype == torch.int32 for bounds in layout[:2])
    spans = ([slice(*ends) for ends in itertools.pairwise(bounds.tolist())] for bounds in layout[:2])
    for rows, columns in zip(*spans, strict=True):
        q, k, v = (tensor.float().transpose(0, 1) for tensor in (query[rows], key[columns], value[columns]))
        queries, keys = q.shape[1], k.shape[1]
        assert 0 < queries <= layout[2] and queries <= keys <= layout[3]
        k, v = k.repeat_interleave(group, 0), v.repeat_interleave(group, 0)
        age = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        hidden = (age < 0) | (age > (keys if window is None or window < 0 else window))
        scores = (q @ k.mT * scale).masked_fill(hidden, -torch.inf)
        kept = (torch.rand(scores.shape, generator=generator) >= dropout) / (1 - dropout) if dropout else 1
        yield rows, columns, q, k, v, scores, kept


def flash_forward(query, key, value, *arguments, scale, **options):
    *layout, dropout, _, _ = arguments
    assert all(t.dtype in (torch.half, torch.bfloat16) and t.stride(2) == 1 for t in (query, key, value))
    assert query.shape[2] % 8 == 0 and query.shape[2] <= 256 and dropout < 1
    assert options["window_size_right"] == 0 and query.shape[1] % key.shape[1] == 0
    seed, mixed = torch.randint(2**62, (2,)) if dropout else torch.zeros(2), query.new_empty(query.shape)
    window = options.get("window_size_left")
    log_sums = query.new_empty(query.shape[1], len(query), dtype=torch.float32)
    for rows, _, _, _, v, scores, kept in _sequences(query, key, value, layout, dropout, seed, scale, window):
        mixed[rows], log_sums[:, rows] = (scores.softmax(2) * kept @ v).transpose(0, 1), scores.logsumexp(2)
    return mixed, log_sums, seed, torch.empty(()), query.new_empty(0)


def flash_backward(by_mixed, query, key, value, *saved, scale, **options):
    """Like the real one, it trusts the output and the sums that it is given."""
    mixed, log_sums, *layout, dropout, _, seed, _ = saved
    gradients, window = [t.new_empty(t.shape) for t in (query, key, value)], options.get("window_size_left")
    for rows, columns, q, k, v, scores, kept in _sequences(query, key, value, layout, dropout, seed, scale, window):
        probs, by_output = (scores - log_sums[:, rows, None]).exp(), by_mixed[rows].float().transpose(0, 1)
        by_probs = by_output @ v.mT * kept
        by_scores = probs * (by_probs - (by_output * mixed[rows].transpose(0, 1)).sum(2, keepdim=True)) * scale
        parts = by_scores @ k, by_scores.mT @ q, (probs * kept).mT @ by_output
        for gradient, span, part in zip(gradients, (rows, columns, columns), parts, strict=True):
            gradient[span] = part.unflatten(0, (gradient.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(gradients)


def _one_launch(stand_in):
    """A kernel's inner steps are no operations of the card's, and watching each of them would take most of the time.

    They are watched where a graph must record them, and where a tensor from the host must be refused.
    """

    @wraps(stand_in)
    def launch(*args, **kwargs):
        if card.capturing or any(side_of(tensor) != "cuda" for tensor in tensors_in((args, kwargs))):
            return stand_in(*args, **kwargs)
        with unseen():
            result = stand_in(*args, **kwargs)
        for tensor in tensors_in(result):
            place(tensor, "cuda")
        return result

    return launch


@_one_launch
def decode_attention(query, key, value, keys, values, position, length, scale, window, splits, table, sinks=None):
    assert keys.is_contiguous() and values.is_contiguous() and all(t.stride(2) == 1 for t in (query, key, value))
    assert table.dtype == torch.int32 and (table.stride(1) == 1 or table.shape[1] == 1)
    assert position.is_contiguous() and length.is_contiguous() and len(query) <= 16 * len(table)
    card.counts["decode kernel"] += 1
    width, page_tokens = len(query) // len(table), keys.shape[2]
    rows = torch.arange(len(query), device=query.device) // width
    ahead = torch.arange(len(query), device=query.device) % width
    is_stored = ahead < length[rows]
    position = position[rows] + ahead * is_stored
    own = table[rows, position // page_tokens] * is_stored, slice(None), position % page_tokens
    keys[own], values[own] = key, value
    keys, values = (cache[table[rows]].transpose(1, 2).flatten(2, 3) for cache in (keys, values))
    slots = torch.arange(keys.shape[2], device=query.device)
    age = position[:, None] - slots
    hidden = ((age < 0) | (age >= (window or len(slots))))[:, None, None]
    keys, values = (cache.float().masked_fill(hidden.mT, 0) for cache in (keys, values))  # the kernel never reads them
    scores = query.float().unflatten(1, (keys.shape[1], -1)) @ keys.mT * scale
    scores = scores.masked_fill(hidden, -torch.inf)
    share = 1 if sinks is None else (scores.logsumexp(3) - sinks.view(keys.shape[1], -1)).sigmoid()[..., None]
    return (scores.softmax(3) @ values * share).flatten(1, 2).to(query.dtype)


@_one_launch
def delta_step(query, key, value, log_decay, rate, states, page, position):
    assert states.is_contiguous() and states.dtype == torch.float32 and position.is_contiguous()
    assert all(t.stride(2) == 1 for t in (query, key, value))
    card.counts["delta kernel"] += 1
    group = value.shape[1] // key.shape[1]
    q, k = (
        torch.nn.functional.normalize(t.float(), dim=2).repeat_interleave(group, 1)[..., None] for t in (query, key)
    )
    state = states[page].masked_fill((position == 0)[:, None, None, None], 0) * log_decay.exp()[..., None, None]
    state = state + k * ((value - (state * k).sum(2)) * rate[..., None])[:, :, None]
    states[page] = state
    return ((state * q).sum(2) * key.shape[2] ** -0.5).to(value.dtype)


@_one_launch
def turn(query, key, cos, sin, direction):
    card.counts["rotary kernel"] += 1
    half = cos.shape[1] // 2
    cos, sin = cos[:, None, :half].float(), sin[:, None, :half].float() * direction

    def turned(heads):
        x, y, rest = heads.float().split([half, half, heads.shape[2] - 2 * half], 2)
        return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], 2).to(heads.dtype).contiguous()

    return turned(query), turned(key)


def _rounded_at_random(exact, numbers, key, is_mirrored, dtype):
    """In int64 and fp64, and by the neighbours' own bits, so that it shares no arithmetic with the plain twin."""

    def wrapped(wide):
        return wide.int().long()

    mixed = wrapped(wrapped(numbers) * -1640531535) ^ key
    mixed = wrapped((mixed ^ (mixed >> 16)) * 2146121005)
    mixed = wrapped((mixed ^ (mixed >> 15)) * -2073254261)
    noise = ((mixed >> 9).double() + 2**22 + 0.5) / 2**23
    nearest = exact.to(dtype)
    other = nearest.nextafter(torch.where(nearest > exact, -torch.inf, torch.inf).to(dtype))
    below, above = torch.minimum(nearest, other), torch.maximum(nearest, other)
    share = (exact.double() - below) / (above.double() - below)
    return torch.where(share > (1 - noise if is_mirrored else noise), above, below)


@_one_launch
def add_update(weight, left, right, scale, key, start, sign):
    card.counts["merge kernel"] += 1
    exact = (left.double() @ right.double()).float() * (sign * scale) + weight
    places = torch.arange(start, start + weight.numel(), device=weight.device).view(weight.shape)
    return _rounded_at_random(exact, places, key, sign < 0, weight.dtype)


@_one_launch
def add_small(large, small):
    assert large.is_contiguous() and small.is_contiguous() and (large.shape, large.dtype) == (small.shape, small.dtype)
    card.counts["sum kernel"] += 1
    exact = large.float() + small
    return _rounded_at_random(exact, exact.view(torch.int32).long(), 0, False, large.dtype)


def _interpret_as_launches():
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def launch(kernel, *args, **options):
        assert all(side_of(t) == "cuda" for t in tensors_in(args)), "Triton cannot read a tensor on the host"
        assert torch.bfloat16 not in (t.dtype for t in tensors_in(args)), "the interpreter's bf16 is wrong; use fp16"
        card.counts[f"triton {kernel.fn.__name__}"] += 1
        with unseen():
            if card.capturing:
                return card.capturing.record(lambda *args: interpret(kernel, *args, **options), *args)
            return interpret(kernel, *args, **options)

    InterpretedFunction.run = launch


def install():
    flash_library.impl("_flash_attention_forward", flash_forward, "CPU")
    flash_library.impl("_flash_attention_backward", flash_backward, "CPU")
    if os.environ.get("TRITON_INTERPRET") == "1":
        return _interpret_as_launches()
    importlib.import_module("dschat.utils.model.kernels.decode_kernel").decode_attention = decode_attention
    importlib.import_module("dschat.utils.model.kernels.rotary_kernel").turn = turn
    importlib.import_module("dschat.utils.model.kernels.delta_kernel").delta_step = delta_step
    rounding_kernel = importlib.import_module("dschat.utils.model.kernels.rounding_kernel")
    rounding_kernel.add_update, rounding_kernel.add_small = add_update, add_small
