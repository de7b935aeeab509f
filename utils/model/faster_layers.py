"""Layers that compute what the stock ones do, with fewer passes over the activations."""

import re
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from dschat.utils.model.families import FAMILIES, text_config
from dschat.utils.model.linear_adapters import AdaptedLinear
from dschat.utils.model.lora import lora_layers


class OffsetRMSNorm(nn.RMSNorm):
    """An RMS norm that scales by 1 + weight without forming that sum, which 16 bits would round too coarsely."""

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, self.normalized_shape, eps=self.eps)
        return torch.addcmul(normed, normed, self.weight)


@cache
def _equivalent_norm(stock_class: type) -> type[nn.RMSNorm] | None:
    """Finds by trial the class, built on torch's kernel, that computes what a family's norm does."""
    width = 8
    eps = 0.1
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"), torch.no_grad():
        inputs, weight = torch.randn(2, width, generator=generator)
        for norm_class in (nn.RMSNorm, OffsetRMSNorm):
            candidate = norm_class(width, eps)
            stock = stock_class(width, eps)
            candidate.weight = nn.Parameter(weight)
            stock.weight = candidate.weight
            if torch.allclose(candidate(inputs), stock(inputs), atol=1e-5):
                return norm_class
    return None


def _faster_norm(module: Any, is_registered: bool) -> nn.RMSNorm | None:
    """Returns a norm to replace `module`, with the same weight, or None if it is no known norm."""
    stock_class: type = type(module)
    is_family_norm = is_registered and re.search(".RMSNorm$", stock_class.__name__)
    if not (stock_class is LlamaRMSNorm or is_family_norm) or not hasattr(module, "weight"):
        return None
    norm_class = _equivalent_norm(stock_class)
    if norm_class is None:
        return None
    eps = getattr(module, "eps", None) or module.variance_epsilon
    norm = norm_class(len(module.weight), eps, device="meta")
    norm.weight = module.weight
    return norm


def use_torch_kernels(model: nn.Module) -> None:
    """Replaces GELUs and RMS norms by torch's, which take one or two kernels and save far less."""
    is_registered = hasattr(model, "config") and text_config(model.config).model_type in FAMILIES
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            model.set_submodule(name, nn.GELU("tanh"))
        norm = _faster_norm(module, is_registered)
        if norm is not None:
            model.set_submodule(name, norm)


class InPlaceLoraLinear(AdaptedLinear):
    """An adapted layer whose base product accumulates into the adapter's output.

    The product sums in fp32, so the result is rounded only once.
    """

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.disable_adapters or self.merged:
            return super().forward(input, *args, **kwargs)
        # Flatten first, because backward would copy an in-place change to a view.
        tokens = input.reshape(-1, input.shape[-1])
        output = self.adapter_output(tokens).addmm_(tokens, self.base_layer.weight.T)
        return output.view(*input.shape[:-1], output.shape[1])


def add_adapters_in_place(model: nn.Module) -> None:
    """Turns each adapted linear layer that has no bias into an `InPlaceLoraLinear`.

    A bias would have to join the adapter's output first, and would round it away. Do not call this
    under ZeRO-3, which gathers a weight only when its module is called.
    """
    for layer in lora_layers(model).values():
        is_plain_linear = type(layer) is AdaptedLinear and type(layer.base_layer) is nn.Linear
        if is_plain_linear and layer.base_layer.bias is None:
            layer.__class__ = InPlaceLoraLinear
