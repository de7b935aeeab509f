"""Chooses a model's type under `--dtype auto`.

bf16 has range to spare, but is too coarse for some models that were trained in fp16. Pythia's
queries and keys are so large that bf16 raises its perplexity by a tenth or more.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.checks.probes import plain_hidden, random_texts, steady_routing
from dschat.utils.model.families import layers_of
from dschat.utils.model.files.loading import load_mapped, place_buffers
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.spec import ModelSpec
from dschat.utils.overriding import overridden

PROBE_TOKENS = 128
# fp16 is tried if bf16 moves the hidden states by more than this share. Pythia's drift by 0.2 to
# 0.5, and GPT-2's and SmolLM2's by 0.03.
MOST_DRIFT = 0.1


@contextmanager
def _placed(parameters: set[nn.Parameter], dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Inside this block the parameters are copies on `device`. Then they are memory-mapped again."""
    mapped = {parameter: parameter.data for parameter in parameters if parameter.is_floating_point()}
    try:
        for parameter, data in mapped.items():
            parameter.data = data.to(device, dtype)
        yield
    finally:
        for parameter, data in mapped.items():
            parameter.data = data


def _probe(model: PackedModel, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the model's last hidden states on random tokens.

    Only one layer is on the card at a time, so any model fits.
    """

    def run_layer(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        watchdog.beat()
        with _placed(set(layer.parameters()), dtype, device):
            return type(layer).forward(layer, *args, **kwargs)

    layers = layers_of(model.model)
    outside_layers = set(model.parameters()) - set(layers.parameters())
    with ExitStack() as stack:
        stack.enter_context(_placed(outside_layers, dtype, device))
        stack.enter_context(steady_routing(model, in_fp32_too=True))
        for layer in layers:
            stack.enter_context(overridden(layer, forward=partial(run_layer, layer)))
        return plain_hidden(model, random_texts(model, [PROBE_TOKENS]))[0].float()


@torch.no_grad()
def _is_better_in_fp16(spec: ModelSpec, device: torch.device) -> bool:
    """Whether bf16 drifts too far from fp32, and fp16 less than half as far."""
    model = load_mapped(replace(spec, tuning=None, four_bit=False), torch.float16, device)
    place_buffers(model, device)
    exact = _probe(model, torch.float32, device)

    def drift(dtype: torch.dtype) -> float:
        error = (_probe(model, dtype, device) - exact).norm()
        spread = (exact - exact.mean(0)).norm()
        return float(error / spread)

    in_bf16 = drift(torch.bfloat16)
    if not in_bf16 > MOST_DRIFT:
        return False
    in_fp16 = drift(torch.float16)
    if not in_fp16 < in_bf16 / 2:
        return False
    log.say(
        f"The {spec.role} runs in fp16, as it is stored: its hidden states are then off by {in_fp16:.0%}, and in bf16 "
        f"by {in_bf16:.0%}. --dtype bf16 overrides this."
    )
    return True


def auto_dtype(spec: ModelSpec) -> torch.dtype:
    """Returns the type that the model runs in. Every rank must call this, and rank 0 decides."""
    usual = ranks.resolve_dtype("auto")
    source = spec.source.base
    can_be_probed = spec.head != "classifier" and not source.quantization
    if usual != torch.bfloat16 or not can_be_probed or source.stored_dtype != torch.float16:
        return usual
    is_better = ranks.rank() == 0 and _is_better_in_fp16(spec, ranks.device())
    return torch.float16 if ranks.gather(is_better)[0] else usual
