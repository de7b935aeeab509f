"""What differs between model families, found from the `model_type` of the text model's config."""

import re
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from types import ModuleType

from torch import nn
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedConfig, PreTrainedModel


@dataclass(frozen=True)
class Family:
    name: str
    layers: str  # path of the layer list, from the backbone
    qkv: tuple[str, ...] = ()  # separate projections of one input, which decoding joins into one product
    rotary: bool = False  # whether the rotary kernel may stand in for its `apply_rotary_pos_emb`
    old_rope_keys: Mapping[str, str] = field(default_factory=dict)  # rope_parameters key -> transformers 4's key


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
    """Whether it is an image-text model, with a text model inside."""
    has_text_model = "text_config" in config.sub_configs and not getattr(config, "is_encoder_decoder", False)
    return has_text_model and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def text_config(config: PreTrainedConfig) -> PreTrainedConfig:
    return config.text_config if is_wrapper(config) else config


def as_text_model(name: str) -> str:
    """The name that a wrapper's weight has in the text model alone."""
    return re.sub(r"(^|(?<=\.))language_model\.", "", name)


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """From token ids to the last hidden states."""
    return (model.get_decoder() if is_wrapper(model.config) else model).base_model


def family_code(model: PreTrainedModel) -> ModuleType:
    return sys.modules[type(backbone_of(model)).__module__]


def family_of(model: PreTrainedModel) -> Family:
    """An unregistered family's layers are its largest list of modules."""
    model_type = text_config(model.config).model_type
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    lists = {name: module for name, module in backbone_of(model).named_modules() if isinstance(module, nn.ModuleList)}
    layers = max(lists, key=lambda name: len(list(lists[name].modules())), default="")
    return Family(f"{model_type} (unregistered)", layers)


def layers_of(model: PreTrainedModel) -> nn.ModuleList:
    path = family_of(model).layers
    return backbone_of(model).get_submodule(path) if path else nn.ModuleList()


def layer_kinds(model: PreTrainedModel) -> list[Hashable]:
    """Equal for the layers that are built alike and attend alike."""
    spans = getattr(text_config(model.config), "layer_types", None) or ()
    return [
        (*spans[index : index + 1], *map(type, layer.modules()), *(own.shape for own in layer.parameters()))
        for index, layer in enumerate(layers_of(model))
    ]


def position_limit(config: PreTrainedConfig) -> int | None:
    """How many tokens the model can read, or None for a family with no limit (BLOOM)."""
    config = text_config(config)
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if limit and "roberta" in config.model_type:
        return limit - config.pad_token_id - 1  # its positions start after the pad id
    return limit


def output_width(config: PreTrainedConfig) -> int:
    config = text_config(config)
    return getattr(config, "word_embed_proj_dim", None) or config.hidden_size
