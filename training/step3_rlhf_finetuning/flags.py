"""The flags of step 3's algorithm. To add one, add a field. Those for models, data and sampling are in `RLConfig`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from dschat.api import RLConfig, Topic, UserError, flag

# The names of the classes in advantages.py.
EstimatorName = Literal[
    "gae",
    "rloo",
    "grpo",
]
CLIPS = {"ppo": (0.2, None), "gspo": (3e-4, 4e-4), "cispo": (0.2, 4.0)}  # below and above a ratio of 1
SAMPLER_WEIGHT_CAP = 2.0


@dataclass(frozen=True, kw_only=True)
class RLHFConfig(RLConfig):
    """Step 3: trains a language model on rewards for its own answers."""

    command = "rlhf"
    headline = ("reward", "kl", "teacher_kl", "answer_len", "flat_groups", "carried_share", "critic_loss", "grad_norm")

    _loss = Topic.LOSS
    advantage_estimator: EstimatorName = flag(
        "gae", "How advantages are estimated. rloo and grpo need no critic.", fixed=True
    )
    advantage_scale: Literal["group", "none"] = flag("group", "Whether GRPO divides by its group's deviation.")
    policy_loss: Literal["ppo", "gspo", "cispo"] = flag(
        "ppo", "The actor's loss. gspo clips an answer's ratio, and cispo a weight."
    )
    cliprange: float = flag(
        None,
        "The ratio is clipped this far below 1. Default: 0.2, or 0.0003 under gspo.",
        above=0,
        follows=("policy_loss",),
    )
    cliprange_high: float | None = flag(
        None,
        "The ratio is clipped this far above 1. Default: --cliprange; 0.0004 under gspo, and 4 under cispo.",
        above=0,
        follows=("policy_loss", "cliprange"),
    )
    sampler_weight_cap: float | None = flag(
        None,
        "Weigh each token by the trainer's probability over the sampler's, up to this; 0 for no weight. "
        f"Default: {SAMPLER_WEIGHT_CAP:g} in 16 bits or with --round_tokens, and otherwise 0.",
        at_least=0,
    )
    cliprange_value: float = flag(0.2, "PPO's clip on the change of a value.", above=0)
    gamma: float = flag(1.0, "Discount per token.", at_least=0, at_most=1)
    lam: float | None = flag(
        None, "GAE's lambda. Default: 0.95, or 1 with a value head or an agent.", at_least=0, at_most=1
    )
    whiten_advantages: bool = flag(False, "Give each update's advantages mean 0 and deviation 1.")
    unsup_coef: float = flag(27.8, "Weight of the loss on the text in --unsupervised_dataset_name.", at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        estimator = f"--advantage_estimator {self.advantage_estimator}"
        if 0 < (self.sampler_weight_cap or 0) < 1:
            raise UserError("--sampler_weight_cap must be at least 1, or 0 for no weight.")
        if self.advantage_scale == "none" and self.has_critic:
            raise UserError("--advantage_scale is for --advantage_estimator grpo; PPO has --whiten_advantages.")
        if self.compares_answers and self.samples_per_prompt < 2 and self.has_reward:
            raise UserError(f"{estimator} compares answers: add --samples_per_prompt 4.")
        if self.critic_warmup_steps and not self.has_critic:
            raise UserError(f"--critic_warmup_steps needs a critic, and {estimator} has none.")

    def derived_defaults(self) -> Iterator[tuple[str, Any]]:
        yield from super().derived_defaults()
        low, high = CLIPS[self.policy_loss]
        follows_cliprange = not self.is_open("cliprange") and self.policy_loss != "cispo"
        yield "cliprange_high", None if follows_cliprange else high
        yield "cliprange", low
        if self.round_tokens:  # It is stored, so old tokens keep their weight in a run that resumes without that flag.
            yield "sampler_weight_cap", SAMPLER_WEIGHT_CAP

    @property
    def has_critic(self) -> bool:
        return self.advantage_estimator == "gae"

    @property
    def compares_answers(self) -> bool:
        """Whether the estimator needs two answers to a prompt. One that does not may get a group of one."""
        return not self.has_critic

    @property
    def weight_cap(self) -> float:
        """The cap on the weight for the sampler's gap, or 0 for no weight."""
        if self.greedy or self.top_k == 1:  # such a draw is certain, whatever its log-prob says
            return 0.0
        if self.sampler_weight_cap is not None:
            return self.sampler_weight_cap
        return SAMPLER_WEIGHT_CAP if self.is_in_16_bits else 0.0

    @property
    def clips(self) -> tuple[float, float]:
        """How far the ratio may go below 1, and above."""
        return self.cliprange, self.cliprange_high or self.cliprange
