"""torch.compile for the parts of a layer that are bound by memory traffic: norms and the feed-forward block."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.model.checks.probes import failure_of, require_close
from dschat.utils.model.experts import routed_modules
from dschat.utils.model.families import layers_of
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.spec import ModelSpec

MIN_TOKENS = 2  # torch.compile would treat a length of 1 as a special case
RECOMPILE_LIMIT = 64  # each kind of block is compiled once for each mode that it runs in


def _forward(module: nn.Module, hidden: Tensor) -> Tensor:
    """Runs the forward of the module's class, since `compile_layers` replaces the instance's."""
    return type(module).forward(module, hidden)


@cache
def _compiled() -> Callable[[nn.Module, Tensor], Tensor]:
    """All layers use this one function, so that layers of one shape share their compiled code."""
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, RECOMPILE_LIMIT)
    return torch.compile(_forward)


def _run(model: PackedModel, module: nn.Module, hidden: Tensor) -> Tensor:
    """Runs a block's compiled code, except during decoding and for a single token."""
    if model.is_decoding or hidden.shape[-2] < MIN_TOKENS:
        return _forward(module, hidden)
    tokens = hidden.reshape(-1, hidden.shape[-1])
    torch._dynamo.maybe_mark_dynamic(tokens, 0)  # so that no new length compiles again
    return _compiled()(module, tokens).view_as(hidden)


def _is_compilable(module: nn.Module) -> bool:
    """Dense MLPs and RMS norms are compiled. torch's LayerNorm is one kernel already."""
    return type(module).__name__.endswith(("MLP", "RMSNorm")) and not routed_modules(module)


def compile_layers(model: PackedModel, spec: ModelSpec) -> None:
    """Applies --compile_layers, if the first compiled block agrees with its eager forward."""
    blocks: list[nn.Module] = []
    for layer in layers_of(model.model):
        blocks += [block for block in layer.children() if _is_compilable(block)]
    if spec.zero_stage == 3 or spec.four_bit or model.paths.packing == "plain" or not blocks:
        log.say(f"--compile_layers has no effect on the {spec.role}: it is sharded, in 4 bits, or has no such blocks.")
        return

    @torch.no_grad()
    def check() -> None:
        width = model.backbone.config.hidden_size
        hidden = torch.randn(1, 24, width, dtype=model.model.dtype, device=model.device)
        require_close(_run(model, blocks[0], hidden), blocks[0](hidden))

    if reason := failure_of(check):
        log.warn(f"--compile_layers is skipped for the {spec.role}, perhaps for lack of a compiler: {reason}")
        return
    for block in blocks:
        block.forward = partial(_run, model, block)
