"""What a run needs to know of one of its models, before any weight is read."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dschat.utils.configs import STOCK_SCOPE
from dschat.utils.errors import UserError
from dschat.utils.model.families import position_limit
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import AnswerEnding
from dschat.utils.model.rope_scaling import scaling_for
from dschat.utils.packages import require

Head = Literal["language", "value", "classifier"]


def require_four_bit(source: ModelSource, stage: int, prefix: str) -> None:
    if stage == 3:
        raise UserError(f"--load_in_4bit does not work with --{prefix}zero_stage 3. Use stage 0, 1 or 2.")
    if not source.planning:
        require(["bitsandbytes>=0.50"], "--load_in_4bit")


@dataclass(frozen=True)
class Tuning:
    """What trains in a model, and at which rates."""

    prefix: str  # that messages put before a setting's name: "", "actor_" or "critic_"
    learning_rate: float = 0.0
    weight_decay: float = 0.0
    lora_dim: int = 0
    lora_scope: str = STOCK_SCOPE
    lora_alpha: float = 1.0
    lora_learning_rate: float = 0.0
    only_lora: bool = False
    trains_experts: bool = False  # under LoRA, as if they were any other layer
    lora_start: str = "original"


@dataclass(frozen=True)
class ModelSpec:
    """One of a run's models: where it comes from, what trains in it, and where it is placed."""

    role: str
    source: ModelSource
    head: Head
    vocabulary: int = 0  # embeddings grow to hold this many ids
    tuning: Tuning | None = None  # None for a frozen model
    dropout: float | None = None  # None keeps the config's rates
    zero_stage: int = 0
    offload: bool = False
    four_bit: bool = False
    label: int = 0  # the classifier's label that is scored
    record: dict[str, Any] = field(default_factory=dict, compare=False)  # saved with the model, for later steps
    new_ending: tuple[int, int] | None = None  # an added token that a frozen head must give, and the EOS before it
    only_real_tokens: bool = False  # rows of the head past `vocabulary` get no probability, as sampling needs

    @property
    def four_bit_experts(self) -> bool:
        return self.four_bit and not (self.tuning and self.tuning.trains_experts)

    def ending_with(self, ending: AnswerEnding) -> "ModelSpec":
        is_frozen = self.tuning is not None and self.tuning.only_lora
        if ending.is_new and ending.former is not None and is_frozen:
            return replace(self, new_ending=(ending.stop_ids[-1], ending.former))
        return self

    def as_reference(self, offload: bool) -> "ModelSpec":
        return replace(self, role="reference", tuning=None, dropout=None, offload=offload)

    @property
    def only_fresh_adapters_train(self) -> bool:
        """Then the model with its adapters switched off is the model that the run started from."""
        return self.tuning is not None and self.tuning.only_lora and not self.source.adapter

    def check_length(self, tokens: int, flags: str) -> None:
        limit = position_limit(self.source.config)
        if limit is None or tokens <= limit:
            return
        way = ""
        scaling = scaling_for(self.source.config, tokens)
        if scaling:
            where = "" if self.role in ("model", "actor") else " in the step that trains it"
            way = f", or extend them{where} with --rope_scaling '{scaling}'"
        raise UserError(
            f"{flags} is {tokens} tokens, but the {self.role} ({self.source.label}) has {limit} positions. "
            f"Lower it by {tokens - limit}{way}."
        )
