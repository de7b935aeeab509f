"""torch.compile for the parts of a layer that are bound by memory traffic: norms and the feed-forward block."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.model.experts import routed_modules
from dschat.utils.model.families import layers_of
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.probes import failure_of, require_close
from dschat.utils.model.spec import ModelSpec

MIN_TOKENS = 2  # torch.compile would treat a length of 1 as a case of its own


def _forward(module: nn.Module, hidden: Tensor) -> Tensor:
    return type(module).forward(module, hidden)


@cache
def _compiled() -> Callable[[nn.Module, Tensor], Tensor]:
    """One function for all layers, so that layers of one shape share their compiled code."""
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)  # kinds of block x modes
    return torch.compile(_forward)


def _run(model: PackedModel, module: nn.Module, hidden: Tensor) -> Tensor:
    if model.is_decoding or hidden.shape[-2] < MIN_TOKENS:
        return _forward(module, hidden)
    tokens = hidden.reshape(-1, hidden.shape[-1])
    torch._dynamo.maybe_mark_dynamic(tokens, 0)  # so that no new length compiles again
    return _compiled()(module, tokens).view_as(hidden)


def _is_compilable(module: nn.Module) -> bool:
    """torch's own LayerNorm is one kernel already."""
    return type(module).__name__.endswith(("MLP", "RMSNorm")) and not routed_modules(module)


def compile_layers(model: PackedModel, spec: ModelSpec) -> None:
    blocks = [block for layer in layers_of(model.model) for block in layer.children() if _is_compilable(block)]
    if spec.zero_stage == 3 or spec.four_bit or model.paths.packing == "plain" or not blocks:
        log.say(f"--compile_layers has no effect on the {spec.role}: it is sharded, in 4 bits, or has no such blocks.")
        return

    @torch.no_grad()
    def check() -> None:
        hidden = torch.randn(1, 24, model.backbone.config.hidden_size, dtype=model.model.dtype, device=model.device)
        require_close(_run(model, blocks[0], hidden), blocks[0](hidden))

    if reason := failure_of(check):
        log.warn(f"--compile_layers is skipped for the {spec.role}, perhaps for lack of a compiler: {reason}")
        return
    for block in blocks:
        block.forward = partial(_run, model, block)
