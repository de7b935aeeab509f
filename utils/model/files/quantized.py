"""Folders whose weights are stored as codes. Cast without their scales, the codes would be another model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers

from dschat.utils.errors import UserError
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.spec import ModelSpec

DEQUANTIZED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}  # by method, transformers' settings
INSTEAD = "Use the model that it was made from"


def require_readable(spec: ModelSpec) -> None:
    method, label = spec.source.quantization, spec.source.label
    if method == "bitsandbytes":
        if spec.zero_stage == 3 or (spec.tuning and not spec.tuning.lora_dim):
            raise UserError(f"{label} is quantized by bitsandbytes, so it needs LoRA and a ZeRO stage below 3.")
    elif method and method not in DEQUANTIZED:
        raise UserError(f"{label} is quantized by {method}, and dschat dequantizes only FP8 and MXFP4. {INSTEAD}.")
    elif method and spec.four_bit:
        raise UserError(f"{label} is quantized by {method} already. {INSTEAD}, or leave out --load_in_4bit.")


def dequantizing_options(source: ModelSource) -> dict[str, Any]:
    """For `from_pretrained`."""
    if source.quantization not in DEQUANTIZED:
        return {}
    return {"quantization_config": getattr(transformers, DEQUANTIZED[source.quantization])(dequantize=True)}


def require_scales(source: ModelSource, tensors: Mapping[str, torch.Tensor], unused: Iterable[str]) -> None:
    """Given its stored tensors, and the names of those that loading did not use."""
    codes = [name for name, tensor in tensors.items() if tensor.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]
    if codes and not source.quantization:
        raise UserError(f"{source.label} holds FP8 codes, such as {codes[0]}, but has no quantization_config.")
    lost = [name for name in codes if not any(name + ending in tensors for ending in ("_scale_inv", "_scale"))]
    lost += [name for name in unused if source.quantization == "fp8" and "weight_scale" in name]
    if lost:
        raise UserError(f"{source.label} is quantized by fp8, but its scales do not apply to {lost[0]}. {INSTEAD}.")
