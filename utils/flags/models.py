"""From a model's flags to its `ModelSpec`."""

from typing import Any

from dschat.utils.errors import UserError
from dschat.utils.flags.shared import RunConfig
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.spec import Head, ModelSpec, Tuning, require_four_bit


def trained_spec(
    role: str, source: ModelSource, head: Head, config: RunConfig, *, vocabulary: int, prefix: str = ""
) -> ModelSpec:
    """Reads the flags that start with `prefix`, such as `actor_`, and those that all models share."""

    def value_of(name: str) -> Any:
        return getattr(config, prefix + name)

    lora_dim = value_of("lora_dim")
    is_critic = prefix == "critic_"
    four_bit = config.load_in_4bit and not is_critic
    advice = f"Add --{prefix}lora_dim, for example 16."
    if config.only_optimize_lora and not config.has_adapters and not is_critic:
        raise UserError(f"--only_optimize_lora needs adapters to train. {advice}")
    if four_bit and not lora_dim:
        raise UserError(f"--load_in_4bit needs adapters to train. {advice}")
    if four_bit:
        require_four_bit(source, value_of("zero_stage"), prefix)

    tuning = Tuning(
        prefix=prefix,
        learning_rate=value_of("learning_rate"),
        weight_decay=value_of("weight_decay"),
        lora_dim=lora_dim,
        lora_scope=value_of("lora_module_name"),
        lora_alpha=config.lora_alpha,
        lora_learning_rate=value_of("lora_learning_rate"),
        only_lora=config.only_optimize_lora and lora_dim > 0,
        trains_experts=config.train_experts,
        lora_start=config.lora_start,
    )
    return ModelSpec(
        role,
        source,
        head,
        vocabulary=vocabulary,
        tuning=tuning,
        dropout=value_of("dropout"),
        zero_stage=value_of("zero_stage"),
        offload=config.offload,
        four_bit=four_bit,
    )
