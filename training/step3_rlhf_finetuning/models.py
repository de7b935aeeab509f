"""Step 3's models: actor, reference, teacher, reward model and critic."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch import Tensor

from dschat.utils import log
from dschat.utils.engine.answering import Answerer
from dschat.utils.engine.building import Builder
from dschat.utils.engine.ema import WeightAverage
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.passes import Runnables, run_without_gradients
from dschat.utils.engine.trained import Trained
from dschat.utils.job import ranks
from dschat.utils.model.families import output_width
from dschat.utils.model.files.tokenizer import Tokenizer, vocabulary_size
from dschat.utils.model.files.weight_files import write_one_file
from dschat.utils.model.packed import TokenScores
from dschat.utils.model.spec import ModelSpec, Tuning
from dschat.utils.model.value_head import ValueHead
from dschat.utils.packing import Chunks
from dschat.utils.rollout.sampler import Sampling, tokens_through_stop
from dschat.utils.runtime.checkpoints import Resumable
from dschat.utils.runtime.run import Run

from .flags import RLHFConfig
from .inputs import Inputs
from .samples import Sample, pack_answers
from .tool_use import ToolUse
from .toolbox import Toolbox

CRITIC_FLAGS = {"critic_learning_rate", "critic_lora_dim", "critic_lora_learning_rate", "critic_weight_decay"}


@dataclass(eq=False)
class Models:
    actor: Trained
    reference: Frozen | None  # None at --kl_ctl 0
    critic: Trained | None  # None under RLOO and GRPO
    reward: Frozen | None
    actor_ema: WeightAverage | None
    has_value_head: bool  # the critic is then a line through the actor's hidden states
    specs: dict[str, ModelSpec]  # by role
    tokenizer: Tokenizer
    sampling: Sampling
    chunks: Chunks
    teacher: Frozen | None = None
    tool_use: ToolUse | None = None

    @cached_property
    def answerer(self) -> Answerer:
        return Answerer(self.actor, self.chunks)

    @property
    def trained(self) -> list[Trained]:
        return [model for model in (self.actor, self.critic) if model]

    @property
    def resumable(self) -> dict[str, Resumable]:
        parts = {"actor": self.actor, "critic": self.critic, "actor_ema": self.actor_ema}
        return {role: part for role, part in parts.items() if part}

    def forward(self, samples: Sequence[Sample], with_entropy: bool = False) -> tuple[TokenScores, Tensor | None]:
        """The actor's scores and the critic's values, for each chosen token."""
        pack = pack_answers(samples, ranks.device())
        scores = self.actor(pack, with_entropy)
        return scores, self.critic(scores.hidden if self.has_value_head else pack) if self.critic else None

    def without_gradients(
        self, phase: str, items: Sequence[Any], used: Runnables, work: Callable[[list[Any]], Sequence[Any]]
    ) -> list[Any]:
        """Each rank does `work` on a share of the samples or token lists, and every rank gets all the results."""
        texts = [[getattr(item, "tokens", item)] for item in items]
        return run_without_gradients(phase, items, list(map(len, items)), self.chunks, used, work, texts)

    def save(self, run: Run) -> None:
        run.save_model("actor", self.actor, self.tokenizer)
        if self.actor_ema:
            run.save_model("actor_ema", self.actor_ema, self.tokenizer)
        if self.critic and not self.has_value_head:
            run.save_model("critic", self.critic, self.tokenizer)
        elif self.critic and run.folder and ranks.rank() == 0:
            write_one_file(self.critic.weights(), Path(run.folder, "critic", "value_head.safetensors"))


def build_models(
    config: RLHFConfig, inputs: Inputs, chunks: Chunks, updates: int, toolbox: Toolbox | None = None
) -> Models:
    specs, tokenizer, build = inputs.workload(config).models, inputs.tokenizer, Builder(config, chunks, updates)
    stops = [text.replace("\\n", "\n") for text in config.stop_strings]
    find_stop = partial(tokens_through_stop, tokenizer, stops) if stops else None
    draws = config.seed, config.top_k, config.top_p, config.greedy
    sampling = Sampling(config.max_answer_seq_len, inputs.stop_ids, *draws, find_stop)

    with_dropout, reference = bool(config.actor_dropout), None
    actor: Any
    if not specs["actor"].tuning:  # for `dschat eval`
        actor = build.frozen(specs["actor"], sampling)
    elif "reference" in specs:
        actor, reference = build.trained_with_reference(specs["actor"], specs["reference"], with_dropout, sampling)
    else:
        actor = build.trained(specs["actor"], with_dropout, sampling)
        log.say("At --kl_ctl 0 there is no reference model, and the KL is not measured.")
    teacher, reward = (build.frozen(specs[role]) if role in specs else None for role in ("teacher", "reward"))
    for model in filter(None, (actor, reference, teacher)):
        model.module.vocabulary, model.module.temperature = vocabulary_size(tokenizer), config.temperature

    has_value_head = config.advantage_estimator == "gae" and "critic" not in specs and bool(specs["actor"].tuning)
    critic = _critic(config, specs, build, has_value_head)
    average = WeightAverage(actor, config.offload) if config.enable_ema else None
    use = None
    if toolbox:
        use = ToolUse(toolbox, inputs.tool_turns, inputs.format, inputs.encoder(config), config.max_turns)
    return Models(
        actor, reference, critic, reward, average, has_value_head, specs, tokenizer, sampling, chunks, teacher, use
    )


def _critic(config: RLHFConfig, specs: dict[str, ModelSpec], build: Builder, has_value_head: bool) -> Trained | None:
    idle = config.given & ({"value_head_learning_rate"} if not has_value_head else set())
    idle |= config.given & (CRITIC_FLAGS if "critic" not in specs else set())
    critic = None
    if "critic" in specs:
        critic = build.trained(specs["critic"], with_dropout=bool(config.critic_dropout))
    elif has_value_head:
        why = "the reward model does not read the actor's tokens" if "reward" in specs else "there is no reward model"
        log.say(f"The critic is a value head on the actor's hidden states, because {why}.")
        head = ValueHead(output_width(specs["actor"].source.config)).to(ranks.device())
        tuning = Tuning("value_head_", config.value_head_learning_rate)
        critic = Trained(head, "value head", tuning, config, build.updates)
    for name in sorted(idle):
        what = "a value head" if has_value_head else "a whole model" if critic else "not needed"
        log.warn(f"--{name} governs nothing: the critic is {what} in this run.")
    return critic
