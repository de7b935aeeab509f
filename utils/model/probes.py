"""What the start-up checks are made of: probe inputs, and comparisons that allow for rounding."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from dschat.utils.errors import brief
from dschat.utils.model.attention import Heads
from dschat.utils.model.families import position_limit
from dschat.utils.model.packed import PackedModel

SCORE_DEVIATION = 2.0  # of the probes' attention scores: far from uniform, yet spread over many keys


def probe_texts(model: PackedModel) -> list[list[int]]:
    rows, limit = len(model.model.get_input_embeddings().weight), position_limit(model.model.config) or 32
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(rows, (min(length, limit),), generator=generator).tolist() for length in (21, 5, 12)]


def random_like(tensor: Tensor, deviation: float = 1.0) -> Tensor:
    """With the same strides and alignment, for which a kernel is compiled."""
    values = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.element_size()).normal_(std=deviation)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def probe_heads(model: PackedModel, tokens: int) -> list[Heads]:
    """One call of each kind that the layers make to attention, with random values.

    Trained heads would hide a wrong kernel: some attend to one key alone, and a few features outweigh all others.
    """
    config, calls = model.model.config, {}
    has_both_spans = {"sliding_attention", "full_attention"} <= set(getattr(config, "layer_types", None) or ())

    def note(heads: Heads) -> Tensor:
        layout = [(tensor.shape, tensor.stride()) for tensor in (heads.query, heads.key, heads.value)]
        for window in (0, config.sliding_window) if has_both_spans else (heads.window,):  # a short copy may lack one
            query = random_like(heads.query, SCORE_DEVIATION / heads.scale / heads.query.shape[2] ** 0.5)
            key, value = random_like(heads.key), random_like(heads.value)
            calls[*layout, window, heads.dropout] = replace(heads, query=query, key=key, value=value, window=window)
        return heads.query.new_zeros(*heads.query.shape[:2], heads.value.shape[2])

    zeros = torch.zeros(tokens, dtype=torch.long, device=model.device)
    model.run_backbone(zeros, zeros, note)
    return list(calls.values())


def _require_small(error: Tensor, dtype: torch.dtype) -> None:
    if not float(error) <= (2e-3 if dtype == torch.float32 else 5e-2):
        raise ArithmeticError(f"it differs from plain torch by {float(error):.1e}")


def require_close(found: Tensor, wanted: Tensor) -> None:
    _require_small((found.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-12), wanted.dtype)


def require_close_rows(found: Tensor, wanted: Tensor) -> None:
    """Row by row, so that a fault at one length cannot hide among the others."""
    sizes, errors = wanted.flatten(1).norm(dim=1), (found.float() - wanted).flatten(1).norm(dim=1)
    _require_small((errors / sizes.clamp(min=sizes.median())).max(), found.dtype)


def require_close_logits(found: Tensor, wanted: Tensor, dtype: torch.dtype) -> None:
    """Less each row's mean, which changes no probability and can be a hundred times the size of the rest."""
    require_close(*((logits.float() - logits.float().mean(-1, keepdim=True)).to(dtype) for logits in (found, wanted)))


def failure_of(check: Callable[[], None]) -> str | None:
    """An unknown family may fail a fast path in any way, and each of them only means that the path is not for it."""
    try:
        check()
    except Exception as error:
        return brief(error)
    return None
