"""What the start-up checks are made of: probe inputs, and comparisons that allow for rounding."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from dschat.utils.errors import brief
from dschat.utils.model.attention import Heads
from dschat.utils.model.experts import fused_experts
from dschat.utils.model.families import position_limit
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.states import trace_layers
from dschat.utils.overriding import overridden

SPAN_SETTINGS = ("sliding_window", "window_size", "attention_chunk_size")
LONGEST_SPAN = 8192  # that a probe passes
MOST_NOISE = 0.1  # that a comparison allows for
SCORE_DEVIATION = 2.0  # of the probes' attention scores: far from uniform, yet spread over many keys
_noises: WeakKeyDictionary[PackedModel, float] = WeakKeyDictionary()  # several checks ask for the same one


def _random_texts(model: PackedModel, lengths: Iterable[int]) -> list[list[int]]:
    """From the first half of the ids. The last ones may stand for images, which a wrapper reads in its own way."""
    rows, limit = len(model.model.get_input_embeddings().weight), position_limit(model.model.config) or sys.maxsize
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(rows // 2, (min(length, limit),), generator=generator).tolist() for length in lengths]


def probe_texts(model: PackedModel) -> list[list[int]]:
    return _random_texts(model, (21, 5, 12))


def long_probe_texts(model: PackedModel) -> list[list[int]]:
    """One that goes well past the model's windows and its rope's switch, if it has any that a text can pass."""
    config, limit = model.backbone.config, position_limit(model.model.config) or sys.maxsize
    settings = [model.rope_switch, *(getattr(config, name, None) for name in SPAN_SETTINGS)]
    spans = [span for span in settings if isinstance(span, int) and 0 < span < min(limit, LONGEST_SPAN + 1)]
    return _random_texts(model, [max(spans) * 3 // 2 + 8] if spans else [])


def plain_hidden(model: PackedModel, texts: list[list[int]]) -> list[Tensor]:
    """By the model's own forward, one text at a time."""
    rows = (torch.tensor([text], device=model.device) for text in texts)
    return [model.backbone(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0][0] for ids in rows]


def _to_first_experts(forward: Callable[..., Tensor], hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    first = torch.arange(chosen.shape[1], device=chosen.device).expand_as(chosen).contiguous()
    return forward(hidden, first, torch.full_like(weights, 1 / chosen.shape[1]))


@contextmanager
def steady_routing(model: PackedModel) -> Iterator[None]:
    """In 16 bits, rounding alone sends some tokens to other experts, which a comparison would take for a fault."""
    with ExitStack() as stack:
        for module in fused_experts(model) if model.model.dtype != torch.float32 else ():
            stack.enter_context(overridden(module, forward=partial(_to_first_experts, module.forward)))
        yield


def random_like(tensor: Tensor, deviation: float = 1.0) -> Tensor:
    """With the same strides and alignment, for which a kernel is compiled."""
    values = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.element_size()).normal_(std=deviation)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def probe_heads(model: PackedModel, tokens: int) -> list[Heads]:
    """One call of each kind that the layers make to attention, with random values.

    Trained heads would hide a wrong kernel: some attend to one key alone, and a few features outweigh all others.
    """
    calls = {}
    for heads in trace_layers(model, tokens, model.device).attention.values():
        layout = [(tensor.shape, tensor.stride()) for tensor in (heads.query, heads.key, heads.value)]
        query = random_like(heads.query, SCORE_DEVIATION / heads.scale / heads.query.shape[2] ** 0.5)
        key, value = random_like(heads.key), random_like(heads.value)
        sinks = None if heads.sinks is None else random_like(heads.sinks, SCORE_DEVIATION) + 2 * SCORE_DEVIATION
        calls[*layout, heads.window, heads.dropout] = replace(heads, query=query, key=key, value=value, sinks=sinks)
    return list(calls.values())


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    return (found.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-12)


def rounding_noise(model: PackedModel) -> float:
    """How far its outputs move when its embeddings are rounded another way. Very sharp attention makes that large."""

    def nudge(_: object, __: object, embedded: Tensor) -> Tensor:
        signs = torch.randint(-1, 2, embedded.shape, generator=torch.Generator().manual_seed(0)).to(embedded.device)
        return (embedded.float() * (1 + signs * torch.finfo(embedded.dtype).eps)).to(embedded.dtype)

    if model not in _noises:
        usual = torch.cat(plain_hidden(model, texts := probe_texts(model)))
        with model.model.get_input_embeddings().register_forward_hook(nudge):
            _noises[model] = min(float(_relative_error(torch.cat(plain_hidden(model, texts)), usual)), MOST_NOISE)
    return _noises[model]


def _require_small(error: Tensor, dtype: torch.dtype, noise: float = 0.0) -> None:
    if not float(error) <= max(2e-3 if dtype == torch.float32 else 5e-2, 2 * noise):
        raise ArithmeticError(f"it differs from plain torch by {float(error):.1e}")


def require_close(found: Tensor, wanted: Tensor, noise: float = 0.0) -> None:
    _require_small(_relative_error(found, wanted), wanted.dtype, noise)


def require_close_rows(found: Tensor, wanted: Tensor) -> None:
    """Row by row, so that a fault at one length cannot hide among the others."""
    sizes, errors = wanted.flatten(1).norm(dim=1), (found.float() - wanted).flatten(1).norm(dim=1)
    _require_small((errors / sizes.clamp(min=sizes.median())).max(), found.dtype)


def require_close_logits(found: Tensor, wanted: Tensor, dtype: torch.dtype, noise: float = 0.0) -> None:
    """Less each row's mean, which changes no probability and can be a hundred times the size of the rest."""
    found, wanted = ((logits.float() - logits.float().mean(-1, keepdim=True)).to(dtype) for logits in (found, wanted))
    require_close(found, wanted, noise)


def failure_of(check: Callable[[], None]) -> str | None:
    """An unknown family may fail a fast path in any way, and each of them only means that the path is not for it."""
    try:
        check()
    except Exception as error:
        return brief(error)
    return None
