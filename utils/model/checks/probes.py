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
LONGEST_SPAN = 8192  # no probe is made to pass a window that is longer than this
MOST_NOISE = 0.1  # a comparison allows for no more rounding noise than this
# With this deviation of scores, a probe's attention is far from uniform, yet spread over many keys.
SCORE_DEVIATION = 2.0
FLOAT32_TOLERANCE = 2e-3
HALF_TOLERANCE = 5e-2
# Several checks ask for the rounding noise of the same model, so it is measured once.
_noise_by_model: WeakKeyDictionary[PackedModel, float] = WeakKeyDictionary()


def _length_limit(model: PackedModel) -> int:
    return position_limit(model.model.config) or sys.maxsize


def random_texts(model: PackedModel, lengths: Iterable[int]) -> list[list[int]]:
    """Draws texts from the first half of the ids, the same on every call.

    The last ids may stand for images, which an image-text model treats specially.
    """
    id_count = len(model.model.get_input_embeddings().weight) // 2
    limit = _length_limit(model)
    generator = torch.Generator().manual_seed(0)
    texts = []
    for length in lengths:
        ids = torch.randint(id_count, (min(length, limit),), generator=generator)
        texts.append(ids.tolist())
    return texts


def probe_texts(model: PackedModel) -> list[list[int]]:
    return random_texts(model, (21, 5, 12))


def long_probe_texts(model: PackedModel) -> list[list[int]]:
    """Returns a text that goes well past the model's windows and its rope's switch.

    The list is empty if the model has none that a text can pass.
    """
    config = model.backbone.config
    longest = min(_length_limit(model) - 1, LONGEST_SPAN)
    settings = [model.rope_switch, *(getattr(config, name, None) for name in SPAN_SETTINGS)]
    spans = [span for span in settings if isinstance(span, int) and 0 < span <= longest]
    return random_texts(model, [max(spans) * 3 // 2 + 8] if spans else [])


def plain_hidden(model: PackedModel, texts: list[list[int]]) -> list[Tensor]:
    """Returns each text's last hidden states from the stock forward, one text at a time."""
    hidden_states = []
    for text in texts:
        ids = torch.tensor([text], device=model.device)
        output = model.backbone(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
        hidden_states.append(output[0][0])
    return hidden_states


def _to_first_experts(forward: Callable[..., Tensor], hidden: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """Ignores the router, and sends every token to the first experts with equal weights."""
    top_k = expert_ids.shape[1]
    first_ids = torch.arange(top_k, device=expert_ids.device).expand_as(expert_ids).contiguous()
    return forward(hidden, first_ids, torch.full_like(weights, 1 / top_k))


@contextmanager
def steady_routing(model: PackedModel, in_fp32_too: bool = False) -> Iterator[None]:
    """Inside this block, a 16-bit model sends all tokens to the same experts.

    Otherwise rounding alone sends some to other experts, which a comparison would take for a fault.
    """
    with ExitStack() as stack:
        if in_fp32_too or model.model.dtype != torch.float32:
            for module in fused_experts(model):
                forward = partial(_to_first_experts, module.forward)
                stack.enter_context(overridden(module, forward=forward))
        yield


def random_like(tensor: Tensor, deviation: float = 1.0) -> Tensor:
    """Returns normal noise with the tensor's strides and alignment, for which a kernel is compiled."""
    storage_elements = tensor.untyped_storage().nbytes() // tensor.element_size()
    values = tensor.new_empty(storage_elements).normal_(std=deviation)
    return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def probe_heads(model: PackedModel, tokens: int) -> list[Heads]:
    """Returns one call of each kind that the layers make to attention, with random values.

    Trained heads would hide a wrong kernel: some attend to one key alone, and a few features outweigh all others.
    """
    calls = {}
    for heads in trace_layers(model, tokens, model.device).attention.values():
        layout = [(tensor.shape, tensor.stride()) for tensor in (heads.query, heads.key, heads.value)]
        query = random_like(heads.query, SCORE_DEVIATION / heads.scale / heads.query.shape[2] ** 0.5)
        key = random_like(heads.key)
        value = random_like(heads.value)
        sinks = None
        if heads.sinks is not None:
            sinks = random_like(heads.sinks, SCORE_DEVIATION) + 2 * SCORE_DEVIATION
        kind = (*layout, heads.window, heads.dropout)
        calls[kind] = replace(heads, query=query, key=key, value=value, sinks=sinks)
    return list(calls.values())


def _relative_error(found: Tensor, wanted: Tensor) -> Tensor:
    return (found.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-12)


def _nudge(_module: object, _inputs: object, embedded: Tensor) -> Tensor:
    """This forward hook moves each element up or down by about one rounding step, or leaves it."""
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(-1, 2, embedded.shape, generator=generator).to(embedded.device)
    return (embedded.float() * (1 + signs * torch.finfo(embedded.dtype).eps)).to(embedded.dtype)


def rounding_noise(model: PackedModel) -> float:
    """Measures how far the model's outputs move when its embeddings are rounded another way.

    Very sharp attention makes that large.
    """
    if model not in _noise_by_model:
        texts = probe_texts(model)
        usual = torch.cat(plain_hidden(model, texts))
        with model.model.get_input_embeddings().register_forward_hook(_nudge):
            nudged = torch.cat(plain_hidden(model, texts))
        _noise_by_model[model] = min(float(_relative_error(nudged, usual)), MOST_NOISE)
    return _noise_by_model[model]


def _require_small(error: Tensor, dtype: torch.dtype, noise: float = 0.0) -> None:
    tolerance = FLOAT32_TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE
    if not float(error) <= max(tolerance, 2 * noise):  # written so that NaN fails
        raise ArithmeticError(f"it differs from plain torch by {float(error):.1e}")


def require_close(found: Tensor, wanted: Tensor, noise: float = 0.0) -> None:
    """Raises ArithmeticError if the tensors differ by more than their type and `noise` explain."""
    _require_small(_relative_error(found, wanted), wanted.dtype, noise)


def require_close_rows(found: Tensor, wanted: Tensor) -> None:
    """Compares row by row, so that a fault at one length cannot hide among the others."""
    sizes = wanted.flatten(1).norm(dim=1)
    errors = (found.float() - wanted).flatten(1).norm(dim=1)
    _require_small((errors / sizes.clamp(min=sizes.median())).max(), found.dtype)


def _centered(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return (logits.float() - logits.float().mean(-1, keepdim=True)).to(dtype)


def require_close_logits(found: Tensor, wanted: Tensor, dtype: torch.dtype, noise: float = 0.0) -> None:
    """Compares logits less each row's mean.

    That mean changes no probability, and can be a hundred times the size of the rest.
    """
    require_close(_centered(found, dtype), _centered(wanted, dtype), noise)


def failure_of(check: Callable[[], None]) -> str | None:
    """Runs a check, and returns why it failed, or None if it passed.

    An unknown family may fail a fast path in any way, and each only means that the path is not for it.
    """
    try:
        check()
    except Exception as error:
        return brief(error)
    return None
