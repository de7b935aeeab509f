"""Start-up checks of the packed paths against a model's own plain forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.model import rotary
from dschat.utils.model.attention import Heads, attend_each
from dschat.utils.model.families import FAMILIES, family_of, layers_of
from dschat.utils.model.files.loading import place, sharing_copy
from dschat.utils.model.flash_check import check_flash, check_flash_over_trees
from dschat.utils.model.logprobs import Float32Head
from dschat.utils.model.packed import LanguageModel, PackedModel, Paths
from dschat.utils.model.probes import failure_of, probe_texts, random_like, require_close, require_close_logits
from dschat.utils.overriding import overridden
from dschat.utils.packing import Pack


@contextmanager
def first_layers(model: PackedModel, count: int) -> Iterator[None]:
    path, layers = family_of(model.model).layers, layers_of(model.model)
    if path:
        model.model.base_model.set_submodule(path, layers[:count])
    try:
        yield
    finally:
        if path:
            model.model.base_model.set_submodule(path, layers)


def short_copy(model: PackedModel, dtype: torch.dtype, device: torch.device) -> PackedModel:
    """Just enough layers to hold one of each kind, so that checking is quick and precedes any sharding."""
    kinds = [frozenset(map(type, layer.modules())) for layer in layers_of(model.model)]
    with first_layers(model, max([2, *(kinds.index(kind) + 1 for kind in set(kinds))])):
        # Aliases of the mapped weights, so that the only copy made is the one in the run's type.
        aliases = {id(p): nn.Parameter(p.data, False) if p.is_floating_point() else p for p in model.parameters()}
        short = sharing_copy(model, aliases)
    place(short, dtype, device)
    return short


def _whole_pack(model: PackedModel, texts: list[list[int]]) -> Pack:
    return Pack.of(texts, [range(len(text)) for text in texts], model.device)


def _plain_hidden(model: PackedModel, texts: list[list[int]]) -> Tensor:
    rows = [torch.tensor([text], device=model.device) for text in texts]
    backbone = model.model.base_model
    return torch.cat(
        [backbone(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)[0][0] for ids in rows]
    )


def _check_packing(model: PackedModel) -> None:
    texts, windows, config = probe_texts(model), [], model.model.config
    pack = _whole_pack(model, texts)

    def attend(heads: Heads) -> Tensor:
        windows.append(heads.window)
        return attend_each(pack, heads)

    found = model.run_backbone(pack.ids, pack.positions, attend)
    if not windows or len(windows) < len(layers_of(model.model)):
        raise NotImplementedError("it ignores registered attention functions")
    # A limit that lives only in the mask would not show on texts this short.
    kinds = (getattr(config, "layer_types", None) or ["sliding_attention"])[: len(windows)]
    slides = getattr(config, "sliding_window", None) and "sliding_attention" in kinds
    if (slides and not any(windows)) or getattr(config, "attention_chunk_size", None):
        raise NotImplementedError("its attention span is set by a mask")
    require_close(found, _plain_hidden(model, texts))


def _check_trees(model: PackedModel) -> None:
    """A layer that mixed tokens anywhere but in attention would miss the tokens that a sequence borrows."""
    first, second, third = probe_texts(model)
    texts = [first, first[:-6] + second, third, first[:-9], first[:4] + third[4:]]
    with overridden(model, paths=Paths("each", prefix_trees=True)):
        require_close(model.hidden_states(_whole_pack(model, texts)), _plain_hidden(model, texts))


def _check_flash(model: PackedModel, with_dropout: bool) -> None:
    try:
        for is_training in {False, with_dropout}:
            check_flash(model.train(is_training))
    finally:
        model.eval()


def check_rotary(model: PackedModel) -> None:
    """On the model's own heads and angles. In its output, a wrong turn could hide below the rounding of 16 bits."""
    code, pack, calls = rotary.family_code(model.model), _whole_pack(model, probe_texts(model)), []
    stock = code.apply_rotary_pos_emb

    def note(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        calls.append(tensors)
        return stock(*tensors)

    with overridden(code, apply_rotary_pos_emb=note), overridden(model, paths=Paths("each")):
        model.hidden_states(pack)
    query, key, cos, sin = calls[0]
    # Random heads in the real layout: trained ones have a few features so large that they would hide the rest.
    heads, results = [random_like(tensor).requires_grad_() for tensor in (query, key)], []
    with torch.enable_grad():
        for function in (stock, rotary.rotate):
            turned = function(heads[0], heads[1], cos, sin)
            results.append([*turned, *torch.autograd.grad(turned, heads, [tensor.detach() for tensor in turned])])
    for wanted, found in zip(*results, strict=True):
        require_close(found.detach(), wanted.detach())


def _check_head(model: LanguageModel) -> None:
    if type(model.head) not in (nn.Linear, Float32Head) or getattr(model.model.config, "final_logit_softcapping", None):
        raise NotImplementedError("its head is not a plain linear layer")
    text = probe_texts(model)[0]
    ids = torch.tensor([text], device=model.device)
    wanted = model.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]
    require_close_logits(model.head(_plain_hidden(model, [text])), wanted, model.model.dtype)


@torch.no_grad()
def check_training_paths(short: PackedModel, role: str, with_dropout: bool = False) -> Paths:
    paths = Paths()
    if isinstance(short, LanguageModel):
        if reason := failure_of(lambda: _check_head(short)):
            log.warn(f"The {role} takes the plain path, with whole logits and padded batches: {reason}.")
            return paths
        paths = Paths(sliced_head=True)
    if reason := failure_of(lambda: _check_packing(short)):
        tell = log.warn if short.model.config.model_type in FAMILIES else log.say
        tell(f"The {role} takes the plain path, with padded batches: {reason}.")
        return paths
    paths = replace(paths, packing="each")
    if short.device.type == "cuda" and short.model.dtype != torch.float32:
        paths = _with_cuda_kernels(paths, short, role, with_dropout)
    reason = failure_of(lambda: _check_trees(short))
    if not reason and paths.packing == "varlen":
        reason = failure_of(lambda: check_flash_over_trees(short))
    if reason:
        log.warn(f"Prefix trees failed their check for the {role} ({reason}); shared tokens are computed repeatedly.")
    return replace(paths, prefix_trees=not reason)


def _with_cuda_kernels(paths: Paths, short: PackedModel, role: str, with_dropout: bool) -> Paths:
    if reason := failure_of(lambda: _check_flash(short, with_dropout)):
        log.warn(f"Flash attention failed its check for the {role} ({reason}); attention runs sequence by sequence.")
    else:
        paths = replace(paths, packing="varlen")
    if family_of(short.model).rotary:
        if reason := failure_of(lambda: check_rotary(short)):
            log.warn(f"The rotary kernel failed its check for the {role} ({reason}); its own rotary runs instead.")
        paths = replace(paths, rotary_kernel=not reason)
    return paths
