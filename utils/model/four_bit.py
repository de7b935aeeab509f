"""Experts in 4 bits. bitsandbytes quantizes only linear layers by itself, and an MoE is nearly all experts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# bitsandbytes counts the elements of one call in int32, and rounds that count up to whole tiles.
MOST_ELEMENTS = 2**31 - 2**20


def is_four_bit(parameter: Tensor) -> bool:
    return hasattr(parameter, "quant_state")


def dequantized(parameter: Any) -> Tensor:
    """Returns the values of a 4-bit weight, whether a linear layer's or the experts'."""
    from bitsandbytes.functional import dequantize_4bit

    states = parameter.quant_state
    if not isinstance(states, list):
        return dequantize_4bit(parameter.data, states)
    run_bytes = [math.ceil(state.shape.numel() / 2) for state in states]
    codes_by_run = parameter.data.split(run_bytes)
    runs = [dequantize_4bit(codes, state) for codes, state in zip(codes_by_run, states, strict=True)]
    return torch.cat(runs) if len(runs) > 1 else runs[0]


def quantize(parameter: Any, dtype: torch.dtype, device: torch.device) -> None:
    """Quantizes the experts' weight in place, to the same format as the linear layers.

    Its `quant_state` becomes a list, with a state for each run of experts that one call can take.
    """
    from bitsandbytes.functional import quantize_4bit

    experts_per_run = max(1, MOST_ELEMENTS // parameter[0].numel())
    codes_by_run = []
    states = []
    for run in parameter.data.split(experts_per_run):
        values = run.to(device, dtype, memory_format=torch.contiguous_format)
        codes, state = quantize_4bit(values, compress_statistics=True, quant_type="nf4")
        codes_by_run.append(codes)
        states.append(state)
    parameter.data = torch.cat(codes_by_run)
    parameter.quant_state = states


def move_four_bit_layers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        if any(is_four_bit(parameter) for parameter in module.parameters(recurse=False)):
            module.to(device)


class FourBitProduct(torch.autograd.Function):
    """The product of inputs with frozen 4-bit experts.

    Backward dequantizes again: keeping every layer's values would take the memory that 4 bits save.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, is_transposed: bool, multiply: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        ctx.weight = weight
        ctx.is_transposed = is_transposed
        ctx.multiply = multiply
        values = dequantized(weight)
        return multiply(inputs, values if is_transposed else values.mT)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        values = dequantized(ctx.weight)
        grad_inputs = ctx.multiply(gradients[0].contiguous(), values.mT if ctx.is_transposed else values)
        return grad_inputs, None, None, None
