"""Layers that compute what the stock ones do, with fewer passes over the activations."""

from typing import Any

from peft.tuners import lora
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from dschat.utils.model.logprobs import Float32Head
from dschat.utils.model.lora import ADAPTER, lora_layers


def use_torch_kernels(model: nn.Module) -> None:
    """The same functions in one kernel each, with a fraction of the saved activations."""
    for name, module in list(model.named_modules()):
        if isinstance(module, NewGELUActivation | FastGELUActivation):
            model.set_submodule(name, nn.GELU("tanh"))
        elif type(module) is LlamaRMSNorm:
            norm = nn.RMSNorm(len(module.weight), module.variance_epsilon, device="meta")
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
