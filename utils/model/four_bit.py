"""Experts in 4 bits. bitsandbytes quantizes only linear layers by itself, and an MoE is nearly all experts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


def is_four_bit(parameter: Tensor) -> bool:
    return hasattr(parameter, "quant_state")


def dequantized(parameter: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(parameter.data, parameter.quant_state)


def quantize(parameter: Any, dtype: torch.dtype, device: torch.device) -> None:
    """In place, and in the same format as the linear layers."""
    from bitsandbytes.functional import quantize_4bit

    values = parameter.data.to(device, dtype, memory_format=torch.contiguous_format)
    parameter.data, parameter.quant_state = quantize_4bit(values, compress_statistics=True, quant_type="nf4")


def move_four_bit_layers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        if any(map(is_four_bit, module.parameters(recurse=False))):
            module.to(device)


class FourBitProduct(torch.autograd.Function):
    """Backward dequantizes again. Keeping every layer's values would take the memory that 4 bits are to save."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, weight: Tensor, is_transposed: bool, multiply: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        ctx.weight, ctx.is_transposed, ctx.multiply = weight, is_transposed, multiply
        return multiply(inputs, dequantized(weight) if is_transposed else dequantized(weight).mT)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        values = dequantized(ctx.weight)
        return ctx.multiply(gradients[0].contiguous(), values.mT if ctx.is_transposed else values), None, None, None
