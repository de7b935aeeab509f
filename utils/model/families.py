"""What differs between model families, found from the config's `model_type`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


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
}


def family_of(model: PreTrainedModel) -> Family:
    """An unregistered family's layers are its largest list of modules."""
    model_type = model.config.model_type
    if model_type in FAMILIES:
        return FAMILIES[model_type]
    lists = {name: module for name, module in model.base_model.named_modules() if isinstance(module, nn.ModuleList)}
    layers = max(lists, key=lambda name: len(list(lists[name].modules())), default="")
    return Family(f"{model_type} (unregistered)", layers)


def layers_of(model: PreTrainedModel) -> nn.ModuleList:
    path = family_of(model).layers
    return model.base_model.get_submodule(path) if path else nn.ModuleList()


def position_limit(config: PreTrainedConfig) -> int | None:
    """How many tokens the model can read, or None for a family with no limit (BLOOM)."""
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if limit and "roberta" in config.model_type:
        return limit - config.pad_token_id - 1  # its positions start after the pad id
    return limit


def output_width(config: PreTrainedConfig) -> int:
    return getattr(config, "word_embed_proj_dim", None) or config.hidden_size
