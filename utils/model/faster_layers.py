"""Layers that compute what the stock ones do, with fewer passes over the activations."""

import re
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from dschat.utils.model.families import FAMILIES, text_config
from dschat.utils.model.logprobs import Float32Head
from dschat.utils.model.lora import ADAPTER, lora_layers


class OffsetRMSNorm(nn.RMSNorm):
    """Its scale is 1 + weight, which 16 bits would round too coarsely."""

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, self.normalized_shape, eps=self.eps)
        return torch.addcmul(normed, normed, self.weight)


@cache
def _torchs_norm(stock: type) -> type[nn.RMSNorm] | None:
    """The class that computes what a family's own norm does, found by trying."""
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"), torch.no_grad():
        inputs, weight = torch.randn(2, 8, generator=generator)
        for kind in (nn.RMSNorm, OffsetRMSNorm):
            ours, theirs = kind(8, 0.1), stock(8, 0.1)
            ours.weight = theirs.weight = nn.Parameter(weight)
            if torch.allclose(ours(inputs), theirs(inputs), atol=1e-5):
                return kind
    return None


def use_torch_kernels(model: nn.Module) -> None:
    """The same functions in one or two kernels each, with a fraction of the saved activations."""
    is_registered = hasattr(model, "config") and text_config(model.config).model_type in FAMILIES
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            model.set_submodule(name, nn.GELU("tanh"))
        kind: type = type(module)
        is_norm = kind is LlamaRMSNorm or (is_registered and re.search(".RMSNorm$", kind.__name__))
        if is_norm and hasattr(module, "weight") and (faster := _torchs_norm(kind)):
            norm = faster(len(module.weight), getattr(module, "eps", None) or module.variance_epsilon, device="meta")
            norm.weight = module.weight
            model.set_submodule(name, norm)


class InPlaceLoraLinear(lora.Linear):
    """The adapter's second product adds itself to the output, which peft would write, scale and add in turn."""

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.disable_adapters or self.merged:
            return super().forward(input, *args, **kwargs)
        tokens = input.reshape(-1, input.shape[-1])  # an in-place change to a view would be copied in backward
        narrow = self.lora_A[ADAPTER](self.lora_dropout[ADAPTER](tokens))
        output = self.base_layer(tokens).addmm_(narrow, self.lora_B[ADAPTER].weight.T, alpha=self.scaling[ADAPTER])
        return output.view(*input.shape[:-1], output.shape[1])


def add_adapters_in_place(model: nn.Module) -> None:
    """Not under ZeRO-3, which gathers a weight only when its module is called."""
    for layer in lora_layers(model).values():
        if type(layer) is lora.Linear and not isinstance(layer.base_layer, Float32Head):
            layer.__class__ = InPlaceLoraLinear
