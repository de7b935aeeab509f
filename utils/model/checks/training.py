"""Start-up checks of the packed paths against a model's own plain forward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.errors import UserError, brief
from dschat.utils.model import rotary
from dschat.utils.model.checks.delta import check_fla
from dschat.utils.model.checks.flash import check_flash, check_flash_over_trees
from dschat.utils.model.checks.head import head_paths
from dschat.utils.model.checks.probes import (
    failure_of,
    long_probe_texts,
    plain_hidden,
    probe_texts,
    random_like,
    require_close,
    rounding_noise,
    steady_routing,
)
from dschat.utils.model.experts import NAME as EXPERTS
from dschat.utils.model.experts import expert_matrices, experts_run_by, fused_experts
from dschat.utils.model.families import FAMILIES, family_code, family_of, layer_kinds, layers_of
from dschat.utils.model.files.loading import place, sharing_copy
from dschat.utils.model.packed import LanguageModel, PackedModel, Paths
from dschat.utils.model.recurrence import fla_rule
from dschat.utils.model.recurrence.hooks import is_recurrent
from dschat.utils.model.states import trace_layers
from dschat.utils.overriding import overridden
from dschat.utils.packing import Pack

CHECKED_EXPERTS = 4  # the gradients of all of them can take gigabytes


@contextmanager
def first_layers(model: PackedModel, count: int) -> Iterator[None]:
    """Inside this block the model has only its first `count` layers."""
    path = family_of(model.model).layers
    layers = layers_of(model.model)
    if path:
        model.backbone.set_submodule(path, layers[:count])
    try:
        yield
    finally:
        if path:
            model.backbone.set_submodule(path, layers)


def layers_of_each_kind(model: PackedModel) -> int:
    """Returns how many leading layers it takes to hold each kind of layer, not counting the first."""
    later_kinds = layer_kinds(model.model)[1:]
    last_new_kind = max((later_kinds.index(kind) for kind in later_kinds), default=0)
    return last_new_kind + 2  # that layer itself, and the first


def short_copy(model: PackedModel, dtype: torch.dtype, device: torch.device) -> PackedModel:
    """Copies just enough layers to hold each kind, so that checking is quick and precedes sharding."""
    with first_layers(model, layers_of_each_kind(model)):
        # The copy starts with aliases of the mapped weights, so only `place` copies their data.
        aliases = {}
        for parameter in model.parameters():
            if parameter.is_floating_point():
                aliases[id(parameter)] = nn.Parameter(parameter.data, requires_grad=False)
            else:
                aliases[id(parameter)] = parameter
        short = sharing_copy(model, aliases)
    place(short, dtype, device)
    return short


def _whole_pack(model: PackedModel, texts: list[list[int]]) -> Pack:
    """Packs the texts so that every position is read."""
    return Pack.of(texts, [range(len(text)) for text in texts], model.device)


def _require_registered_attention(model: PackedModel) -> None:
    """Requires that the registered functions mix all tokens, and are told each layer's span."""
    config = model.backbone.config
    layer_count = len(layers_of(model.model))
    states = trace_layers(model, 2, model.device)
    if not states.covers(layer_count):
        raise NotImplementedError("it mixes tokens outside the registered attention function")
    # A limit that lives only in the mask could hide below 16-bit rounding, or lie beyond the probes.
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    slides = getattr(config, "sliding_window", None) and "sliding_attention" in layer_types[:layer_count]
    has_windows = any(heads.window for heads in states.attention.values())
    if (slides and not has_windows) or getattr(config, "attention_chunk_size", None):
        raise NotImplementedError("its attention span is set by a mask")


def _require_separate_sequences(model: PackedModel) -> None:
    """Requires that nothing at all changes in later sequences when the first one is reversed.

    A state that runs on from one sequence into the next could hide below the rounding of 16 bits.
    """
    first, *others = probe_texts(model)
    usual = model.hidden_states(_whole_pack(model, [first, *others]))
    changed = model.hidden_states(_whole_pack(model, [first[::-1], *others]))
    if not torch.allclose(usual[len(first) :], changed[len(first) :], rtol=1e-4, atol=1e-4):
        raise ArithmeticError("its sequences see one another in a pack")


def _check_packing(model: PackedModel) -> None:
    """Checks that texts get the same hidden states in a pack as they do alone."""
    _require_registered_attention(model)
    _require_separate_sequences(model)
    texts = probe_texts(model) + long_probe_texts(model)
    noise = rounding_noise(model)
    packed = model.hidden_states(_whole_pack(model, texts)).split([len(text) for text in texts])
    for found, wanted in zip(packed, plain_hidden(model, texts), strict=True):
        last_third = slice(len(found) * 2 // 3, None)
        require_close(found[last_third], wanted[last_third], noise)


def _check_trees(model: PackedModel) -> None:
    """Checks that texts get the same hidden states in a prefix tree as they do alone.

    A layer that mixed tokens outside the registered functions would miss a shared prefix.
    """
    first, second, third = probe_texts(model)
    texts = [first, first[:-6] + second, third, first[:-9], first[:4] + third[4:]]
    with overridden(model, paths=Paths("each", prefix_trees=True)):
        found = model.hidden_states(_whole_pack(model, texts))
    require_close(found, torch.cat(plain_hidden(model, texts)), rounding_noise(model))


def _check_flash(model: PackedModel, with_dropout: bool) -> None:
    """Checks flash attention in evaluation mode, and in training mode too if dropout is on."""
    modes = [False, True] if with_dropout else [False]
    try:
        for is_training in modes:
            check_flash(model.train(is_training))
    finally:
        model.eval()


def check_rotary(model: PackedModel) -> None:
    """Compares the rotary kernel with the stock function, on the model's head layout and angles.

    In the model's output, a wrong rotation could hide below the rounding of 16 bits.
    """
    code = family_code(model.model)
    pack = _whole_pack(model, probe_texts(model))
    stock = code.apply_rotary_pos_emb
    calls = []

    def record_call(*tensors: Tensor) -> tuple[Tensor, Tensor]:
        calls.append(tensors)
        return stock(*tensors)

    with overridden(code, apply_rotary_pos_emb=record_call), overridden(model, paths=Paths("each")):
        model.hidden_states(pack)
    query, key, cos, sin = calls[0]
    # The heads are random, because trained ones have a few features large enough to hide the rest.
    query = random_like(query).requires_grad_()
    key = random_like(key).requires_grad_()

    @torch.enable_grad()
    def outputs_and_gradients(rotate: Callable[..., tuple[Tensor, ...]]) -> list[Tensor]:
        outputs = rotate(query, key, cos, sin)
        directions = [output.detach() for output in outputs]
        return [*outputs, *torch.autograd.grad(outputs, [query, key], directions)]

    stock_results = outputs_and_gradients(stock)
    kernel_results = outputs_and_gradients(rotary.rotate)
    for found, wanted in zip(kernel_results, stock_results, strict=True):
        require_close(found.detach(), wanted.detach())


def _check_experts(model: PackedModel) -> None:
    """Compares `run_experts` with the family's loop, on random routes that leave an expert idle."""
    module = fused_experts(model)[0]
    config = model.backbone.config
    tokens = 9
    count = min(CHECKED_EXPERTS, module.num_experts)
    first_experts = {}
    for name, parameter in module.named_parameters(recurse=False):
        first_experts[name] = parameter[:count].detach().requires_grad_()
    scores = torch.rand(tokens, count, generator=torch.Generator().manual_seed(0))
    scores[:, 0] = 0
    weights, expert_ids = scores.to(model.device, model.model.dtype).topk(min(2, count))
    width = module.down_proj.shape[2 if module.is_transposed else 1]
    hidden = random_like(weights.new_empty(tokens, width)).requires_grad_()

    @torch.enable_grad()
    def outputs_and_gradients(implementation: str) -> list[Tensor]:
        with experts_run_by(config, implementation), overridden(module, num_experts=count, **first_experts):
            outputs = type(module).forward(module, hidden, expert_ids, weights)
            gradients = torch.autograd.grad(outputs, [hidden, *expert_matrices(module)], hidden.detach())
        return [outputs.detach(), *gradients]

    for found, wanted in zip(outputs_and_gradients(EXPERTS), outputs_and_gradients("eager"), strict=True):
        require_close(found, wanted)


def _reads_ahead(model: PackedModel) -> bool:
    """Whether a token's hidden state depends on later tokens.

    Such a model, PaliGemma for one, would learn to copy the token that it is to predict.
    """
    first, _, second = probe_texts(model)
    shared = 3
    texts = [first[: len(second)], first[:shared] + second[shared:]]
    try:
        usual, changed = plain_hidden(model, texts)
        require_close(usual[:shared], changed[:shared], rounding_noise(model))
    except Exception as error:  # a copy of a few layers may not run at all, which shows nothing
        return type(error) is ArithmeticError
    return False


@torch.no_grad()
def check_training_paths(short: PackedModel, role: str, with_dropout: bool = False) -> Paths:
    """Returns the fast paths that a model's `short_copy` passes, and refuses a non-causal model."""
    with steady_routing(short):
        paths = _passing_paths(short, role, with_dropout)
        if paths.packing == "plain" and isinstance(short, LanguageModel) and _reads_ahead(short):
            raise UserError(
                f"{short.spec.source.label} ({short.model.config.model_type}) lets a token see those after it, "
                f"so it cannot be the {role}. Use a causal language model."
            )
        return paths


def _passing_paths(short: PackedModel, role: str, with_dropout: bool) -> Paths:
    """Runs the checks in order. If the head or packing fails, the later paths are not tried."""
    paths = Paths()
    if isinstance(short, LanguageModel):
        try:
            paths = head_paths(short)
        except Exception as error:  # any failure only means that the path is not for this model
            log.warn(f"The {role} takes the plain path, with whole logits and padded batches: {brief(error)}.")
            return paths
    if fused_experts(short):
        paths = replace(paths, grouped_experts=_experts_pass(short, role))
    if not _packing_passes(paths, short, role):
        return paths
    paths = replace(paths, packing="each")
    if short.device.type == "cuda" and short.model.dtype != torch.float32:
        if _flash_passes(short, role, with_dropout):
            paths = replace(paths, packing="varlen")
        if family_of(short.model).rotary:
            paths = replace(paths, rotary_kernel=_rotary_passes(short, role))
        if is_recurrent(short.backbone) and fla_rule.is_installed():
            paths = replace(paths, fla=_fla_passes(short, role))
    return replace(paths, prefix_trees=_trees_pass(paths, short, role))


def _experts_pass(short: PackedModel, role: str) -> bool:
    reason = failure_of(lambda: _check_experts(short))
    if reason:
        log.warn(f"Our forward for experts failed its check for the {role} ({reason}); transformers' runs instead.")
    return not reason


def _packing_passes(paths: Paths, short: PackedModel, role: str) -> bool:
    with overridden(short, paths=replace(paths, packing="each")):
        reason = failure_of(lambda: _check_packing(short))
    if reason:
        is_registered = short.backbone.config.model_type in FAMILIES
        report = log.warn if is_registered else log.say
        report(f"The {role} takes the plain path, with padded batches: {reason}.")
    return not reason


def _flash_passes(short: PackedModel, role: str, with_dropout: bool) -> bool:
    reason = failure_of(lambda: _check_flash(short, with_dropout))
    if reason:
        log.warn(f"Flash attention failed its check for the {role} ({reason}); attention runs sequence by sequence.")
    return not reason


def _rotary_passes(short: PackedModel, role: str) -> bool:
    reason = failure_of(lambda: check_rotary(short))
    if reason:
        log.warn(f"The rotary kernel failed its check for the {role} ({reason}); its own rotary runs instead.")
    return not reason


def _fla_passes(short: PackedModel, role: str) -> bool:
    reason = failure_of(lambda: check_fla(short))
    if reason:
        log.warn(f"fla failed its check for the {role} ({reason}); the delta nets run in plain torch.")
    return not reason


def _trees_pass(paths: Paths, short: PackedModel, role: str) -> bool:
    reason = failure_of(lambda: _check_trees(short))
    if not reason and paths.packing == "varlen":
        reason = failure_of(lambda: check_flash_over_trees(short))
    if reason:
        log.warn(f"Prefix trees failed their check for the {role} ({reason}); shared tokens are computed repeatedly.")
    return not reason
