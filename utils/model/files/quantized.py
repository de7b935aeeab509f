"""Folders whose weights are stored as codes. Cast without their scales, the codes would be another model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import transformers

from dschat.utils.errors import UserError
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.spec import ModelSpec

# For each method that dschat dequantizes, this names the class of its settings in transformers.
DEQUANTIZED = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
INSTEAD = "Use the model that it was made from"


def require_readable(spec: ModelSpec) -> None:
    """Refuses a quantized folder that this run cannot use."""
    method = spec.source.quantization
    label = spec.source.label
    if method == "bitsandbytes":
        if spec.zero_stage == 3 or (spec.tuning and not spec.tuning.lora_dim):
            raise UserError(f"{label} is quantized by bitsandbytes, so it needs LoRA and a ZeRO stage below 3.")
    elif method and method not in DEQUANTIZED:
        raise UserError(f"{label} is quantized by {method}, and dschat dequantizes only FP8 and MXFP4. {INSTEAD}.")
    elif method and spec.four_bit:
        raise UserError(f"{label} is quantized by {method} already. {INSTEAD}, or leave out --load_in_4bit.")


def dequantizing_options(source: ModelSource) -> dict[str, Any]:
    """Returns the arguments with which `from_pretrained` dequantizes the weights."""
    if source.quantization not in DEQUANTIZED:
        return {}
    config_class = getattr(transformers, DEQUANTIZED[source.quantization])
    return {"quantization_config": config_class(dequantize=True)}


def require_scales(source: ModelSource, tensors: Mapping[str, torch.Tensor], unused: Iterable[str]) -> None:
    """Refuses FP8 codes whose scales are missing from the stored `tensors`, or were left `unused` by loading."""
    codes = [name for name, tensor in tensors.items() if tensor.dtype in FP8_DTYPES]
    if codes and not source.quantization:
        raise UserError(f"{source.label} holds FP8 codes, such as {codes[0]}, but has no quantization_config.")
    unscaled = [name for name in codes if f"{name}_scale_inv" not in tensors and f"{name}_scale" not in tensors]
    if source.quantization == "fp8":
        unscaled += [name for name in unused if "weight_scale" in name]
    if unscaled:
        raise UserError(f"{source.label} is quantized by fp8, but its scales do not apply to {unscaled[0]}. {INSTEAD}.")
