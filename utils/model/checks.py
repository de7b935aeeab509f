"""Start-up checks of the packed paths against a model's own plain forward."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.errors import UserError, brief
from dschat.utils.model import rotary
from dschat.utils.model.experts import NAME as EXPERTS
from dschat.utils.model.experts import experts_run_by, fused_experts
from dschat.utils.model.families import FAMILIES, family_code, family_of, layer_kinds, layers_of
from dschat.utils.model.files.loading import place, sharing_copy
from dschat.utils.model.flash_check import check_flash, check_flash_over_trees
from dschat.utils.model.head_check import head_paths
from dschat.utils.model.packed import LanguageModel, PackedModel, Paths
from dschat.utils.model.probes import (
    failure_of,
    long_probe_texts,
    plain_hidden,
    probe_texts,
    random_like,
    require_close,
    rounding_noise,
    steady_routing,
)
from dschat.utils.model.states import trace_layers
from dschat.utils.overriding import overridden
from dschat.utils.packing import Pack


@contextmanager
def first_layers(model: PackedModel, count: int) -> Iterator[None]:
    path, layers = family_of(model.model).layers, layers_of(model.model)
    if path:
        model.backbone.set_submodule(path, layers[:count])
    try:
        yield
    finally:
        if path:
            model.backbone.set_submodule(path, layers)


def layers_of_each_kind(model: PackedModel) -> int:
    """How many layers it takes from the start to hold one of each kind, not counting the first."""
    later = layer_kinds(model.model)[1:]
    return max([2, *(later.index(kind) + 2 for kind in later)])


def short_copy(model: PackedModel, dtype: torch.dtype, device: torch.device) -> PackedModel:
    """Just enough layers to hold one of each kind, so that checking is quick and precedes any sharding."""
    with first_layers(model, layers_of_each_kind(model)):
        # Aliases of the mapped weights, so that the only copy made is the one in the run's type.
        aliases = {id(p): nn.Parameter(p.data, False) if p.is_floating_point() else p for p in model.parameters()}
        short = sharing_copy(model, aliases)
    place(short, dtype, device)
    return short


def _whole_pack(model: PackedModel, texts: list[list[int]]) -> Pack:
    return Pack.of(texts, [range(len(text)) for text in texts], model.device)


def _check_packing(model: PackedModel) -> None:
    config, states = model.backbone.config, trace_layers(model, 2, model.device)
    if not states.covers(len(layers_of(model.model))):
        raise NotImplementedError("it mixes tokens outside the registered attention function")
    # A limit that lives only in the mask could hide below the rounding of 16 bits, or lie beyond the probes.
    kinds = (getattr(config, "layer_types", None) or ["sliding_attention"])[: len(layers_of(model.model))]
    slides = getattr(config, "sliding_window", None) and "sliding_attention" in kinds
    has_windows = any(heads.window for heads in states.attention.values())
    if (slides and not has_windows) or getattr(config, "attention_chunk_size", None):
        raise NotImplementedError("its attention span is set by a mask")
    texts = probe_texts(model)
    # So could a state that runs on from one sequence into the next. But nothing at all may change with the first one.
    first, second = (model.hidden_states(_whole_pack(model, [own, *texts[1:]])) for own in (texts[0], texts[0][::-1]))
    if not torch.allclose(first[len(texts[0]) :], second[len(texts[0]) :], rtol=1e-4, atol=1e-4):
        raise ArithmeticError("its sequences see one another in a pack")
    texts, noise = texts + long_probe_texts(model), rounding_noise(model)
    found = model.hidden_states(_whole_pack(model, texts)).split(list(map(len, texts)))
    for own, wanted in zip(found, plain_hidden(model, texts), strict=True):
        require_close(own[len(own) * 2 // 3 :], wanted[len(own) * 2 // 3 :], noise)


def _check_trees(model: PackedModel) -> None:
    """A layer that mixed tokens anywhere else would miss the tokens that a sequence borrows."""
    first, second, third = probe_texts(model)
    texts = [first, first[:-6] + second, third, first[:-9], first[:4] + third[4:]]
    with overridden(model, paths=Paths("each", prefix_trees=True)):
        found = model.hidden_states(_whole_pack(model, texts))
    require_close(found, torch.cat(plain_hidden(model, texts)), rounding_noise(model))


def _check_flash(model: PackedModel, with_dropout: bool) -> None:
    try:
        for is_training in {False, with_dropout}:
            check_flash(model.train(is_training))
    finally:
        model.eval()


def check_rotary(model: PackedModel) -> None:
    """On the model's own heads and angles. In its output, a wrong turn could hide below the rounding of 16 bits."""
    code, pack, calls = family_code(model.model), _whole_pack(model, probe_texts(model)), []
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


def _check_experts(model: PackedModel) -> None:
    """On random routes, against the family's own loop over its experts."""
    module, tokens, config = fused_experts(model)[0], 9, model.backbone.config
    scores = torch.rand(tokens, module.num_experts, generator=torch.Generator().manual_seed(0)).to(model.device)
    weights, chosen = scores.to(model.model.dtype).topk(min(2, module.num_experts))
    width = module.down_proj.shape[2 if module.is_transposed else 1]
    hidden, results = random_like(weights.new_empty(tokens, width)).requires_grad_(), []
    for name in (EXPERTS, "eager"):
        with experts_run_by(config, name), torch.enable_grad():
            outputs = type(module).forward(module, hidden, chosen, weights)
            results.append((outputs.detach(), *torch.autograd.grad(outputs, hidden, hidden.detach())))
    for found, wanted in zip(*results, strict=True):
        require_close(found, wanted)


def _reads_ahead(model: PackedModel) -> bool:
    """Such a model, PaliGemma for one, would learn to copy the token that it is to predict."""
    first, _, second = probe_texts(model)
    try:
        own, other = plain_hidden(model, [first[: len(second)], first[:3] + second[3:]])
        require_close(own[:3], other[:3], rounding_noise(model))
    except Exception as error:  # a copy of a few layers may not run at all, which shows nothing
        return type(error) is ArithmeticError
    return False


@torch.no_grad()
def check_training_paths(short: PackedModel, role: str, with_dropout: bool = False) -> Paths:
    with steady_routing(short):
        paths = _passing_paths(short, role, with_dropout)
        if paths.packing == "plain" and isinstance(short, LanguageModel) and _reads_ahead(short):
            raise UserError(
                f"{short.spec.source.label} ({short.model.config.model_type}) lets a token see those after it, "
                f"so it cannot be the {role}. Use a causal language model."
            )
        return paths


def _passing_paths(short: PackedModel, role: str, with_dropout: bool) -> Paths:
    paths, is_registered = Paths(), short.backbone.config.model_type in FAMILIES
    if isinstance(short, LanguageModel):
        try:
            paths = head_paths(short)
        except Exception as error:  # as in `failure_of`
            log.warn(f"The {role} takes the plain path, with whole logits and padded batches: {brief(error)}.")
            return paths
    if fused_experts(short):
        if reason := failure_of(lambda: _check_experts(short)):
            log.warn(f"Our forward for experts failed its check for the {role} ({reason}); transformers' runs instead.")
        paths = replace(paths, own_experts=not reason)
    with overridden(short, paths=replace(paths, packing="each")):
        reason = failure_of(lambda: _check_packing(short))
    if reason:
        (log.warn if is_registered else log.say)(f"The {role} takes the plain path, with padded batches: {reason}.")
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
