"""The path under which DeepSpeed-Chat's scripts import `dschat.compat.lora`."""

from dschat.compat.lora import (
    convert_linear_layer_to_lora,
    convert_lora_to_linear_layer,
    make_model_gradient_checkpointing_compatible,
    only_optimize_lora_parameters,
)

__all__ = [
    "convert_linear_layer_to_lora",
    "convert_lora_to_linear_layer",
    "make_model_gradient_checkpointing_compatible",
    "only_optimize_lora_parameters",
]
