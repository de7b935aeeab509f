"""DeepSpeed-Chat's LoRA helpers, on peft's layers. Each changes the model in place and returns it."""

import re
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from dschat.compat.model_utils import SHARDED_BY, packed_view
from dschat.utils import log
from dschat.utils.engine import zero
from dschat.utils.errors import UserError
from dschat.utils.model import lora
from dschat.utils.model.files.loading import BACKBONE_PREFIX
from dschat.utils.model.merging import adapter_matrices, merge_into
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.spec import Tuning

Model = TypeVar("Model")


def convert_linear_layer_to_lora(
    model: Model, part_module_name: str, lora_dim: int = 0, lora_scaling: float = 1, lora_droppout: float = 0
) -> Model:
    """Adds adapters to the layers that `part_module_name` names, which is read as --lora_module_name is.

    Only the adapted matrices, the experts and the routers are frozen.
    """
    if lora_dim < 1:
        raise UserError(f"convert_linear_layer_to_lora needs a lora_dim of at least 1, not {lora_dim}.")
    packed = packed_view(model)
    trainable = [parameter for parameter in packed.parameters() if parameter.requires_grad]
    earlier_layers = lora.lora_layers(packed)
    tuning = Tuning("", lora_dim=lora_dim, lora_scope=part_module_name, lora_alpha=lora_scaling)
    lora.add_fresh_adapters(packed, tuning)

    for parameter in trainable:  # peft has frozen them all
        parameter.requires_grad_()
    for parameter in lora.routed_weights(packed):
        parameter.requires_grad_(False)
    for name, layer in lora.lora_layers(packed).items():
        weight = lora.adapted_weight(layer)
        weight.requires_grad_(False)
        if name not in earlier_layers:
            layer.lora_dropout[lora.ADAPTER] = nn.Dropout(lora_droppout).train(layer.base_layer.training)
            layer.lora_A.to(weight.dtype)
            layer.lora_B.to(weight.dtype)

    if earlier_layers:
        _describe_all_adapters(packed)
    if sharding := SHARDED_BY.get(packed.model):
        zero.shard(packed.model, *sharding)
    return model


def _describe_all_adapters(packed: PackedModel) -> None:
    """Lists every adapter in peft's config, which remembers only the last call. An adapter folder needs them all."""
    settings = packed.model.peft_config[lora.ADAPTER]
    layers = lora.lora_layers(packed.model)
    settings.target_modules = set(layers)
    settings.rank_pattern = {name: layer.r[lora.ADAPTER] for name, layer in layers.items()}
    settings.alpha_pattern = {name: layer.lora_alpha[lora.ADAPTER] for name, layer in layers.items()}


def only_optimize_lora_parameters(model: Model, force_optimize_params: Sequence[str] = ()) -> Model:
    """Freezes all but the adapters and the parameters that `force_optimize_params` names."""
    assert isinstance(model, nn.Module)
    parameters = dict(model.named_parameters())
    if not any(lora.is_adapter(name) for name in parameters):
        raise UserError("only_optimize_lora_parameters found no adapters. Call convert_linear_layer_to_lora first.")
    forced = {re.sub(BACKBONE_PREFIX, "model.", name) for name in force_optimize_params}
    unknown = forced - parameters.keys()
    if unknown:
        log.warn(f"force_optimize_params names {min(unknown)}, which the model lacks.")
    for name, parameter in parameters.items():
        parameter.requires_grad_(lora.is_adapter(name) or name in forced)
    return model


def make_model_gradient_checkpointing_compatible(model: Model) -> Model:
    """Makes the embeddings' output require gradients. Otherwise a recomputed layer gives its adapters none."""
    packed_view(model).model.enable_input_require_grads()
    return model


def _warn_if_training(module: nn.Module, _: Any) -> None:
    if module.training and torch.is_grad_enabled():
        log.warn(
            "convert_lora_to_linear_layer has merged this model's adapters, so they no longer learn. To save in the "
            "midst of a run, call save_hf_format alone, which merges a copy."
        )


@torch.no_grad()
def convert_lora_to_linear_layer(model: Model) -> Model:
    """Merges the adapters for good. Under ZeRO-3 every rank must call it.

    Step 3's models stay as they are, since the reference shares their weights; saving them merges a copy.
    """
    if not isinstance(model, nn.Module):
        return model
    packed = packed_view(model)
    layers = lora.lora_layers(packed)
    if layers:
        packed.model.get_input_embeddings().register_forward_pre_hook(_warn_if_training)
    for path, layer in layers.items():
        weight = lora.adapted_weight(layer)
        down, up = map(zero.whole, adapter_matrices(layer))
        with zero.gathered([weight], modify=True):
            merge_into(weight, path, layer, down=down, up=up)
    lora.remove_adapters(packed)
    return model
