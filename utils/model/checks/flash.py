"""Start-up check of flash attention's outputs and gradients, against attention written out."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dschat.utils.model.attention import Attend, Heads, attend_varlen, suits_flash
from dschat.utils.model.checks.probes import probe_heads, require_close_rows
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.tree_attention import attend_tree_varlen
from dschat.utils.packing import Pack

LENGTHS = (300, 5, 131)  # flash attention works in blocks of up to 128 tokens
LONGEST_WINDOW = 150  # any window runs the same kernel, as long as a sequence exceeds it
DROPOUT_TOLERANCE = 0.03  # how far the share of dropped weights may be from the dropout rate


def _flash(pack: Pack, heads: Heads) -> Tensor:
    """Runs flash attention with the same dropout mask in every call."""
    torch.manual_seed(torch.initial_seed())
    return attend_varlen(pack, heads)


def _dropout_factors(pack: Pack, heads: Heads, visible: Tensor) -> Tensor:
    """Returns what the kernel's dropout multiplies each weight by, as [heads, queries, keys].

    Values that are rows of the identity make the kernel show which weights it dropped.
    """
    tokens, kv_heads, dim = heads.value.shape
    columns = tokens + (-tokens % dim)  # rounded up to whole heads
    identity = torch.eye(tokens, columns, dtype=heads.value.dtype, device=visible.device)
    uniform = replace(heads, query=torch.zeros_like(heads.query))
    values = [part[:, None].repeat(1, kv_heads, 1) for part in identity.split(dim, 1)]
    weights = [_flash(pack, replace(uniform, value=value)) for value in values]
    is_kept = torch.cat(weights, 2)[..., :tokens].transpose(0, 1) > 0
    dropped = 1 - float(is_kept.sum() / len(is_kept) / visible.sum())
    if abs(dropped - heads.dropout) > DROPOUT_TOLERANCE:
        raise ArithmeticError(f"it drops {dropped:.2f} of the weights, not {heads.dropout}")
    return is_kept / (1 - heads.dropout)


def _check_pack(pack: Pack, heads: Heads) -> None:
    places = torch.arange(len(pack.ids), device=pack.ids.device)
    distance = places[:, None] - places  # from each query back to each key
    window = heads.window or len(places)
    visible = (distance >= 0) & (distance <= pack.positions[:, None]) & (distance < window)
    dropout_factors = _dropout_factors(pack, heads, visible) if heads.dropout else 1
    _compare(partial(_flash, pack), heads, visible, dropout_factors=dropout_factors)


def _written_out(heads: Heads, visible: Tensor, dropout_factors: Tensor | int) -> Tensor:
    """Computes attention by its definition, in fp32."""
    tokens = len(visible)
    group = heads.query.shape[1] // heads.key.shape[1]
    query, key, value = (tensor.float().transpose(0, 1) for tensor in (heads.query, heads.key, heads.value))
    scores = query @ key.repeat_interleave(group, 0).mT * heads.scale
    scores = scores.masked_fill(~visible, -torch.inf)
    if heads.sinks is not None:
        scores = torch.cat([scores, heads.sinks[:, None, None].expand(-1, tokens, 1)], 2)
    weights = scores.softmax(2)[..., :tokens]
    return (weights * dropout_factors @ value.repeat_interleave(group, 0)).transpose(0, 1)


def _compare(flash: Attend, heads: Heads, visible: Tensor, dropout_factors: Tensor | int = 1) -> None:
    """Requires that `flash` gives the outputs and gradients of attention written out."""
    inputs = [heads.query, heads.key, heads.value]
    if heads.sinks is not None:
        inputs.append(heads.sinks)
    for tensor in inputs:
        tensor.requires_grad_()
    with torch.enable_grad():
        wanted = _written_out(heads, visible, dropout_factors)
        found = flash(heads)
    require_close_rows(found, wanted)
    direction = torch.randn_like(found)
    found_gradients = torch.autograd.grad(found, inputs, direction)
    wanted_gradients = torch.autograd.grad(wanted, inputs, direction.float())
    for found_gradient, wanted_gradient in zip(found_gradients, wanted_gradients, strict=True):
        require_close_rows(*torch.atleast_2d(found_gradient.to(found.dtype), wanted_gradient.float()))


def _flash_probes(model: PackedModel, tokens: int) -> list[Heads]:
    """Returns the probe calls that flash attention can take, with windows that the probes exceed."""
    calls = [heads for heads in probe_heads(model, tokens) if suits_flash(heads)]
    return [replace(heads, window=min(heads.window, LONGEST_WINDOW)) for heads in calls]


def check_flash(model: PackedModel) -> None:
    """Checks each shape, window and dropout that the model's layers use in its present mode."""
    pack = Pack.ending([[0] * length for length in LENGTHS], model.device)
    for heads in _flash_probes(model, sum(LENGTHS)):
        _check_pack(pack, heads)


def check_flash_over_trees(model: PackedModel) -> None:
    """Checks a tree that branches within a block, on a block's edge, and at the last token."""
    texts = [[0] * 200, [0] * 37 + [1] * 140, [0] * 128 + [2] * 9, [0] * 200, [3] * 5]
    pack = Pack.ending(texts, model.device)
    tree = pack.tree
    assert tree is not None
    tokens = len(tree.ids)
    on_same_path = torch.zeros(tokens, tokens, dtype=torch.bool, device=model.device)
    for path in tree.places.split(pack.lengths):
        on_same_path[path[:, None], path] = True
    distance = tree.positions[:, None] - tree.positions  # from each query back to each key
    for heads in _flash_probes(model, tokens):
        visible = on_same_path & (distance >= 0) & (distance < (heads.window or tokens))
        _compare(partial(attend_tree_varlen, pack, tree), heads, visible)
