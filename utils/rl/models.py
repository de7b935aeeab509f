"""Step 3's models: actor, reference, teacher, reward model and critic."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.engine.batches import Datum
from dschat.utils.engine.building import Builder
from dschat.utils.engine.ema import WeightAverage
from dschat.utils.engine.pieces import Resumable
from dschat.utils.engine.predictor import Predictor
from dschat.utils.engine.trained import Trained
from dschat.utils.engine.trainer import Trainer
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks
from dschat.utils.model.files.weight_files import write_one_file
from dschat.utils.model.spec import ModelSpec, Tuning
from dschat.utils.model.value_head import ValueHead
from dschat.utils.rl.inputs import Inputs
from dschat.utils.rl.judge.judge import Judge
from dschat.utils.rl.samples import Experience, Sample
from dschat.utils.rl.tools.episodes import ToolUse
from dschat.utils.rollout.sampling import Sampling
from dschat.utils.runtime.building import builder_for, warn_of_idle_rates
from dschat.utils.runtime.run import Run

CRITIC_FLAGS = {"critic_learning_rate", "critic_lora_dim", "critic_lora_learning_rate", "critic_weight_decay"}


@dataclass(eq=False, kw_only=True)
class Models:
    """All the models of a run, and how the actor answers."""

    actor: Predictor  # a `Trainer`, with any critic in it, unless the run only evaluates
    reference: Predictor | None  # None at --kl_ctl 0
    teacher: Predictor | None
    reward: Predictor | None
    actor_ema: WeightAverage | None
    sampling: Sampling
    tool_use: ToolUse | None
    inputs: Inputs
    specs: dict[str, ModelSpec]  # by role
    judge: Judge | None = None

    @property
    def trainer(self) -> Trainer:
        assert isinstance(self.actor, Trainer)
        return self.actor

    @property
    def critic(self) -> Trained | None:
        return self.actor.critic

    @property
    def value_head(self) -> ValueHead | None:
        """The critic, where that is a line through the actor's hidden states."""
        return self.critic.module if self.critic and isinstance(self.critic.module, ValueHead) else None

    def datum(self, samples: Sequence[Sample]) -> Datum:
        """Samples that a pass must not split. Their actions carry loss, and they are the datum's `info`."""
        return Datum(
            sequences=[tokens for sample in samples for tokens, _ in sample.sequences],
            positions=[positions for sample in samples for _, positions in sample.sequences],
            temperature=self.sampling.temperature,
            info=samples,
            answers=len(samples),
        )

    def text_datum(self, tokens: Sequence[int]) -> Datum:
        """Unsupervised text, of which every token but the first carries loss."""
        return Datum([tokens], [range(1, len(tokens))], temperature=self.sampling.temperature)

    def with_old_policy(self, samples: Sequence[Experience], wanted: Collection[Experience]) -> list[Experience]:
        """Gives the `wanted` samples the present log-probs and values as their old ones, unless they have some."""
        wanted = set(wanted)
        lacking = [sample for sample in samples if sample in wanted and sample.old_logprobs is None]
        predictions = self.actor.forward([self.datum([sample]) for sample in lacking], "old log-prob pass")
        completed = {}
        for sample, prediction in zip(lacking, predictions, strict=True):
            values = np.concatenate(prediction.values) if prediction.values else None
            completed[sample] = replace(sample, old_logprobs=np.concatenate(prediction.logprobs), old_values=values)
        return [completed.get(sample, sample) for sample in samples]

    @property
    def resumable(self) -> dict[str, Resumable]:
        parts: dict[str, Resumable | None] = {
            "actor": self.trainer.model,
            "critic": self.critic,
            "actor_ema": self.actor_ema,
        }
        return {role: part for role, part in parts.items() if part}

    def save(self, run: Run) -> None:
        tokenizer = self.actor.tokenizer
        run.save_model("actor", self.trainer.model, tokenizer)
        if self.actor_ema:
            run.save_model("actor_ema", self.actor_ema, tokenizer)
        if self.critic and not self.value_head:
            run.save_model("critic", self.critic, tokenizer)
        elif self.critic and ranks.rank() == 0:
            write_one_file(self.critic.weights(), run.folder / "critic" / "value_head.safetensors")


@dataclass(frozen=True)
class ModelLoader:
    """Loads the models that a plan has made room for."""

    config: RLConfig
    inputs: Inputs
    chunks: Chunks
    updates: int  # of the run, for the learning-rate schedule

    def load(self, sampling: Sampling) -> Models:
        config = self.config
        inputs = self.inputs
        workload = inputs.workload(config)
        specs = workload.models
        builder = builder_for(config, self.chunks, self.updates)
        with_dropout = bool(config.actor_dropout)
        trained = None
        reference = None
        if not specs["actor"].tuning:
            actor = Predictor(builder.frozen(specs["actor"], sampling), self.chunks, inputs.tokenizer, inputs.stop_ids)
        elif "reference" in specs:
            trained, reference = builder.trained_with_reference(
                specs["actor"], specs["reference"], with_dropout, sampling
            )
        else:
            trained = builder.trained(specs["actor"], with_dropout, sampling)
            log.say("At --kl_ctl 0 there is no reference model, and the KL is not measured.")
        teacher = self._frozen(builder, specs.get("teacher"))
        reward = self._frozen(builder, specs.get("reward"))
        judge = inputs.judge.build(config, workload.judge) if inputs.judge else None
        if trained:
            critic = self._critic(builder, specs)
            actor = Trainer(trained, self.chunks, inputs.tokenizer, inputs.stop_ids, critic=critic, reference=reference)
            warn_of_idle_rates(actor, config)
        return Models(
            actor=actor,
            reference=actor.reference if isinstance(actor, Trainer) else None,
            teacher=teacher,
            reward=reward,
            actor_ema=WeightAverage(trained, config.offload) if trained and config.enable_ema else None,
            sampling=sampling,
            tool_use=self._tool_use(),
            inputs=inputs,
            specs=specs,
            judge=judge,
        )

    def _frozen(self, builder: Builder, spec: ModelSpec | None) -> Predictor | None:
        return Predictor(builder.frozen(spec), self.chunks, self.inputs.tokenizer) if spec else None

    def _critic(self, builder: Builder, specs: dict[str, ModelSpec]) -> Trained | None:
        config = self.config
        if "critic" in specs:
            critic = builder.trained(specs["critic"], with_dropout=bool(config.critic_dropout))
            kind = "a whole model"
            idle_flags = {"value_head_learning_rate"}
        elif config.has_critic:
            why = (
                "the reward model does not read the actor's tokens" if "reward" in specs else "there is no reward model"
            )
            log.say(f"The critic is a value head on the actor's hidden states, because {why}.")
            critic = builder.value_head(specs["actor"], Tuning("value_head_", config.value_head_learning_rate))
            kind = "a value head"
            idle_flags = CRITIC_FLAGS
        else:
            critic = None
            kind = "not needed"
            idle_flags = CRITIC_FLAGS | {"value_head_learning_rate"}
        for name in sorted(idle_flags & config.given):
            log.warn(f"--{name} governs nothing: the critic is {kind} in this run.")
        return critic

    def _tool_use(self) -> ToolUse | None:
        inputs = self.inputs
        if not inputs.toolbox:
            return None
        return ToolUse(
            toolbox=inputs.toolbox,
            turns=inputs.tool_turns,
            reader=inputs.response_reader,
            format=inputs.format,
            encoder=inputs.encoder(self.config),
            max_turns=self.config.max_turns,
        )
