"""The flags of the preference losses. To add one, add a field."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from dschat.api import SupervisedConfig, Topic, UserError, flag, flag_of

# A reward that is a mean over the tokens is far smaller than their sum, and so needs a larger beta.
BETAS = {"dpo": 0.1, "normalized": 5.0, "ipo": 0.1, "simpo": 2.0, "kto": 0.1}
# The losses in which each of these flags has a meaning.
LOSSES_OF_FLAG = {
    "label_smoothing": ("dpo", "normalized", "simpo"),
    "simpo_gamma": ("simpo",),
    "desirable_weight": ("kto",),
    "undesirable_weight": ("kto",),
}
KTO_WEIGHT_HELP = "Under kto, the weight of a {} answer. Default: the rarer kind is weighed up until both count alike."


@dataclass(frozen=True, kw_only=True)
class DPOConfig(SupervisedConfig):
    """Fine-tunes a language model directly on pairs of a chosen and a rejected answer, or on thumbs up and down."""

    command = "dpo"
    rates = {"": (1e-6, 1e-5)}

    dropout: float | None = flag_of(SupervisedConfig, "dropout", 0.0)  # or the model would differ from its reference

    _loss = Topic.LOSS
    preference_loss: Literal["dpo", "normalized", "ipo", "simpo", "kto"] = flag(
        "dpo",
        "normalized is DPO on means over the tokens. simpo needs no reference model. kto learns from single answers "
        "that are marked as good or bad.",
        fixed=True,
    )
    beta: float = flag(
        None,
        "Scales the rewards; higher keeps the model closer to its start. Default: 0.1; 5 under normalized, and 2 "
        "under simpo.",
        above=0,
        follows=("preference_loss",),
    )
    sft_weight: float = flag(
        0.0, "Weight of an added next-token loss on the chosen or good answers.", at_least=0, fixed=True
    )
    label_smoothing: float = flag(
        0.0, "Share of the pairs that are taken to be the wrong way round.", at_least=0, at_most=1
    )
    simpo_gamma: float = flag(0.5, "Under simpo, the margin by which the chosen answer must win.", at_least=0)
    desirable_weight: float | None = flag(None, KTO_WEIGHT_HELP.format("good"), above=0)
    undesirable_weight: float | None = flag(None, KTO_WEIGHT_HELP.format("bad"), above=0)

    _memory = Topic.MEMORY
    offload_reference_model: bool = flag(
        None, "Keep the reference's own weights in host RAM between passes. Default: planned."
    )

    _logs = Topic.LOGS
    save_rollouts: bool = flag(False, "Keep a few answers from before and after training, for the report.")

    _no_effect = Topic.NO_EFFECT
    num_padding_at_beginning: int = flag(1, "lengths mark the end of each text.", no_effect=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, losses in LOSSES_OF_FLAG.items():
            is_changed = getattr(self, name) != self.__dataclass_fields__[name].default
            if is_changed and self.preference_loss not in losses:
                raise UserError(f"--{name} is for --preference_loss {' or '.join(losses)}, not {self.preference_loss}.")

    def derived_defaults(self) -> Iterator[tuple[str, Any]]:
        yield from super().derived_defaults()
        yield "beta", BETAS[self.preference_loss]

    @property
    def has_reference(self) -> bool:
        return self.preference_loss != "simpo"

    @property
    def takes_means(self) -> bool:
        """Whether an answer's reward is a mean over its tokens, and not their sum."""
        return self.preference_loss in ("normalized", "ipo", "simpo")

    def kto_weights(self, good_rows: int, bad_rows: int) -> tuple[float, float]:
        """Those of a good answer and of a bad one."""
        if self.desirable_weight or self.undesirable_weight or not (good_rows and bad_rows):
            return self.desirable_weight or 1.0, self.undesirable_weight or 1.0
        most = max(good_rows, bad_rows)
        return most / good_rows, most / bad_rows
