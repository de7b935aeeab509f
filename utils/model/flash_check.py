"""Start-up check of flash attention over packs: its own outputs and gradients, against attention written out."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from dschat.utils.model.attention import Attend, Heads, attend_varlen, suits_flash
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.probes import probe_heads, require_close_rows
from dschat.utils.model.tree_attention import attend_tree_varlen
from dschat.utils.packing import Pack

LENGTHS = (300, 5, 131)  # flash attention works in blocks of up to 128 tokens
LONGEST_WINDOW = 150  # any window runs the same kernel, as long as a sequence exceeds it


def _flash(pack: Pack, heads: Heads) -> Tensor:
    """With the same dropout in every call."""
    torch.manual_seed(torch.initial_seed())
    return attend_varlen(pack, heads)


def _dropout_factors(pack: Pack, heads: Heads, visible: Tensor) -> Tensor:
    """[heads, queries, keys]. Values that are rows of the identity make the kernel show which weights it dropped."""
    tokens, kv_heads, dim = heads.value.shape
    identity = torch.eye(tokens, tokens + -tokens % dim, dtype=heads.value.dtype, device=visible.device)
    evenly = replace(heads, query=torch.zeros_like(heads.query))
    values = [part[:, None].repeat(1, kv_heads, 1) for part in identity.split(dim, 1)]
    shown = [_flash(pack, replace(evenly, value=value)) for value in values]
    kept = torch.cat(shown, 2)[..., :tokens].transpose(0, 1) > 0
    if abs((dropped := 1 - float(kept.sum() / len(kept) / visible.sum())) - heads.dropout) > 0.03:
        raise ArithmeticError(f"it drops {dropped:.2f} of the weights, not {heads.dropout}")
    return kept / (1 - heads.dropout)


def _check(pack: Pack, heads: Heads) -> None:
    places = torch.arange(len(pack.ids), device=pack.ids.device)
    age = places[:, None] - places
    visible = (age >= 0) & (age <= pack.positions[:, None]) & (age < (heads.window or len(places)))
    _compare(partial(_flash, pack), heads, visible, _dropout_factors(pack, heads, visible) if heads.dropout else 1)


def _compare(flash: Attend, heads: Heads, visible: Tensor, factors: Tensor | int = 1) -> None:
    inputs = [
        tensor.requires_grad_() for tensor in (heads.query, heads.key, heads.value, heads.sinks) if tensor is not None
    ]
    with torch.enable_grad():
        group = heads.query.shape[1] // heads.key.shape[1]
        query, key, value = (tensor.float().transpose(0, 1) for tensor in inputs[:3])
        scores = (query @ key.repeat_interleave(group, 0).mT * heads.scale).masked_fill(~visible, -torch.inf)
        if heads.sinks is not None:
            scores = torch.cat([scores, heads.sinks[:, None, None].expand(-1, len(visible), 1)], 2)
        weights = scores.softmax(2)[..., : len(visible)]
        wanted = (weights * factors @ value.repeat_interleave(group, 0)).transpose(0, 1)
        found = flash(heads)
    require_close_rows(found, wanted)
    direction = torch.randn_like(found)
    gradients = torch.autograd.grad(found, inputs, direction), torch.autograd.grad(wanted, inputs, direction.float())
    for ours, plain in zip(*gradients, strict=True):
        require_close_rows(*torch.atleast_2d(ours.to(found.dtype), plain.float()))


def check_flash(model: PackedModel) -> None:
    """For each shape, window and dropout that the model's layers use in its present mode."""
    pack = Pack.ending([[0] * length for length in LENGTHS], model.device)
    for heads in filter(suits_flash, probe_heads(model, sum(LENGTHS))):
        _check(pack, replace(heads, window=min(heads.window, LONGEST_WINDOW)))


def check_flash_over_trees(model: PackedModel) -> None:
    """With own ends that start within a block, on a block's edge, and at the last token."""
    pack = Pack.ending([[0] * 200, [0] * 37 + [1] * 140, [0] * 128 + [2] * 9, [0] * 200, [3] * 5], model.device)
    assert (tree := pack.tree) is not None
    on_one_path = torch.zeros(len(tree.ids), len(tree.ids), dtype=torch.bool, device=model.device)
    for path in tree.places.split(pack.lengths):
        on_one_path[path[:, None], path] = True
    age = tree.positions[:, None] - tree.positions
    for heads in filter(suits_flash, probe_heads(model, len(tree.ids))):
        window = min(heads.window, LONGEST_WINDOW)
        visible = on_one_path & (age >= 0) & (age < (window or len(age)))
        _compare(partial(attend_tree_varlen, pack, tree), replace(heads, window=window), visible)
