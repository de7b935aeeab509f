"""What differs between model families, found from the `model_type` of the text model's config."""

import re
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Family:
    """What dschat must know about an architecture beyond what its config says."""

    name: str
    layers: str  # the path from the backbone to the list of layers
    qkv: tuple[str, ...] = ()  # separate projections of one input, which decoding joins
    rotary: bool = False  # whether the rotary kernel may stand in for its `apply_rotary_pos_emb`
    # This maps keys of `rope_parameters` to the names that transformers 4 has for them.
    old_rope_keys: Mapping[str, str] = field(default_factory=dict)


SEPARATE_QKV = ("q_proj", "k_proj", "v_proj")
NEOX_ROPE_KEYS = {"partial_rotary_factor": "rotary_pct", "rope_theta": "rotary_emb_base"}
FAMILIES = {
    "gpt_neox": Family("GPT-NeoX", "layers", rotary=True, old_rope_keys=NEOX_ROPE_KEYS),
    "gpt_bigcode": Family("GPTBigCode", "h"),
    "starcoder2": Family("StarCoder2", "layers", SEPARATE_QKV, rotary=True),
    "opt": Family("OPT", "decoder.layers", SEPARATE_QKV),
    "llama": Family("Llama", "layers", SEPARATE_QKV, rotary=True),
    "gpt2": Family("GPT-2", "h"),
    "qwen2": Family("Qwen2", "layers", SEPARATE_QKV, rotary=True),
    "qwen3": Family("Qwen3", "layers", SEPARATE_QKV, rotary=True),
    "qwen3_moe": Family("Qwen3-MoE", "layers", SEPARATE_QKV, rotary=True),
    "qwen3_5_text": Family("Qwen3.5", "layers", SEPARATE_QKV, rotary=True),
    "qwen3_5_moe_text": Family("Qwen3.5-MoE", "layers", SEPARATE_QKV, rotary=True),
    "qwen3_next": Family("Qwen3-Next", "layers", SEPARATE_QKV, rotary=True),
    "gemma3_text": Family("Gemma 3", "layers", SEPARATE_QKV, rotary=True),
    "gemma4_text": Family("Gemma 4", "layers", SEPARATE_QKV),
    "gemma4_unified_text": Family("Gemma 4 Unified", "layers", SEPARATE_QKV),
    "gpt_oss": Family("gpt-oss", "layers", SEPARATE_QKV),
    "mistral": Family("Mistral", "layers", SEPARATE_QKV, rotary=True),
    "mixtral": Family("Mixtral", "layers", SEPARATE_QKV, rotary=True),
}


def is_wrapper(config: PreTrainedConfig) -> bool:
    """Whether the config is that of an image-text model, which has a text model inside."""
    if "text_config" not in config.sub_configs or getattr(config, "is_encoder_decoder", False):
        return False
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    return config.text_config if is_wrapper(config) else config


def as_text_model(name: str) -> str:
    """Returns the name that a wrapper's weight has in the text model alone."""
    return re.sub(r"(^|(?<=\.))language_model\.", "", name)


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """Returns the part of the model that maps token ids to the last hidden states."""
    text_model = model.get_decoder() if is_wrapper(model.config) else model
    return text_model.base_model


def family_code(model: PreTrainedModel) -> ModuleType:
    """Returns the Python module of transformers that defines the model's backbone."""
    return sys.modules[type(backbone_of(model)).__module__]


def family_of(model: PreTrainedModel) -> Family:
    """Looks the family up. An unregistered family's layers are its largest list of modules."""
    model_type = text_config(model.config).model_type
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    list_sizes = {}
    for path, module in backbone_of(model).named_modules():
        if isinstance(module, nn.ModuleList):
            list_sizes[path] = len(list(module.modules()))
    layers = max(list_sizes, key=lambda path: list_sizes[path], default="")
    return Family(f"{model_type} (unregistered)", layers)


def layers_of(model: PreTrainedModel) -> nn.ModuleList:
    path = family_of(model).layers
    return backbone_of(model).get_submodule(path) if path else nn.ModuleList()


def layer_kinds(model: PreTrainedModel) -> list[Hashable]:
    """Returns a key for each layer. Layers that are built alike and attend alike get equal keys."""
    layer_types = getattr(text_config(model.config), "layer_types", None) or ()
    kinds: list[Hashable] = []
    for index, layer in enumerate(layers_of(model)):
        layer_type = layer_types[index : index + 1]  # empty if the config names none
        classes = [type(module) for module in layer.modules()]
        shapes = [parameter.shape for parameter in layer.parameters()]
        kind: tuple[Any, ...] = (*layer_type, *classes, *shapes)
        kinds.append(kind)
    return kinds


def position_limit(config: PreTrainedConfig) -> int | None:
    """Returns how many tokens the model can read, or None for a family with no limit (BLOOM)."""
    config = text_config(config)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if limit and "roberta" in config.model_type:
        return limit - config.pad_token_id - 1  # its positions start after the pad id
    return limit


def output_width(config: PreTrainedConfig) -> int:
    """Returns the width of the last hidden states, which OPT may project to another size."""
    config = text_config(config)
    return getattr(config, "word_embed_proj_dim", None) or config.hidden_size
