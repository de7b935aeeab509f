"""Step 3's models: actor, reference, reward model and critic."""

from functools import partial
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.engine import zero
from dschat.utils.engine.building import Builder
from dschat.utils.engine.ema import WeightAverage
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.trained import Trained
from dschat.utils.job import ranks
from dschat.utils.memory.sizing import size_run
from dschat.utils.model.families import output_width
from dschat.utils.model.files.tokenizer import Tokenizer, vocabulary_size
from dschat.utils.model.files.weight_files import write_one_file
from dschat.utils.model.spec import Tuning
from dschat.utils.model.value_head import ValueHead
from dschat.utils.packing import Chunks
from dschat.utils.rollout.sampler import Sampling, tokens_through_stop
from dschat.utils.runtime.checkpoints import Resumable
from dschat.utils.runtime.run import Run

from .flags import RLHFConfig
from .inputs import Inputs

CRITIC_FLAGS = {"critic_learning_rate", "critic_lora_dim", "critic_lora_learning_rate", "critic_weight_decay"}


class DeepSpeedRLHFEngine:
    """`args` is any object with step 3's flags as attributes; `num_total_iters` is the number of updates."""

    def __init__(
        self, actor_model_name_or_path: str, critic_model_name_or_path: str | None, tokenizer: Tokenizer, args: Any,
        num_total_iters: int, *, inputs: Inputs | None = None, chunks: Chunks | None = None,
    ) -> None:  # fmt: skip
        paths = {
            "actor_model_name_or_path": actor_model_name_or_path,
            "critic_model_name_or_path": critic_model_name_or_path,
        }
        self.config = config = RLHFConfig.from_args(args, **{name: path and str(path) for name, path in paths.items()})
        self.args, self.tokenizer, self.num_total_iters = args, tokenizer, num_total_iters
        zero.join_job(config.stall_timeout)
        self.inputs = inputs or Inputs(config, tokenizer)
        workload = self.inputs.workload(config)
        self.specs = workload.models
        self.chunks = chunks or size_run(config, workload, self.inputs.workload).chunks
        stops = [text.replace("\\n", "\n") for text in config.stop_strings]
        find_stop = partial(tokens_through_stop, tokenizer, stops) if stops else None
        self.sampling = Sampling(
            config.max_answer_seq_len,
            self.inputs.stop_ids,
            config.seed,
            config.top_k,
            config.top_p,
            config.greedy,
            find_stop,
        )

        build = Builder(config, self.chunks, int(num_total_iters))
        self.actor, self.ref = self._actor_and_reference(build)
        self.reward = build.frozen(self.specs["reward"]) if "reward" in self.specs else None
        self.has_value_head = config.advantage_estimator == "gae" and "critic" not in self.specs
        self.critic = self._critic(build)
        self.actor_ema = WeightAverage(self.actor, config.offload) if config.enable_ema else None

    def _actor_and_reference(self, build: Builder) -> tuple[Trained, Frozen | None]:
        spec, with_dropout = self.specs["actor"], bool(self.config.actor_dropout)
        reference = None
        if "reference" in self.specs:
            actor, reference = build.trained_with_reference(spec, self.specs["reference"], with_dropout, self.sampling)
        else:
            actor = build.trained(spec, with_dropout, self.sampling)
            log.say("At --kl_ctl 0 there is no reference model, and the KL is not measured.")
        for module in [actor.module, reference.module] if reference else [actor.module]:
            module.vocabulary, module.temperature = vocabulary_size(self.tokenizer), self.config.temperature
        return actor, reference

    def _critic(self, build: Builder) -> Trained | None:
        config = self.config
        idle = config.given & ({"value_head_learning_rate"} if not self.has_value_head else set())
        idle |= config.given & (CRITIC_FLAGS if "critic" not in self.specs else set())
        critic = None
        if "critic" in self.specs:
            critic = build.trained(self.specs["critic"], with_dropout=bool(config.critic_dropout))
        elif self.has_value_head:
            why = "the reward model does not read the actor's tokens" if self.reward else "there is no reward model"
            log.say(f"The critic is a value head on the actor's hidden states, because {why}.")
            head = ValueHead(output_width(self.inputs.actor.config)).to(ranks.device())
            critic = Trained(
                head, "value head", Tuning("value_head_", config.value_head_learning_rate), config, build.updates
            )
        for name in sorted(idle):
            what = "a value head" if self.has_value_head else "a whole model" if critic else "not needed"
            log.warn(f"--{name} governs nothing: the critic is {what} in this run.")
        return critic

    @property
    def resumable(self) -> dict[str, Resumable]:
        parts = {"actor": self.actor, "critic": self.critic, "actor_ema": self.actor_ema}
        return {role: part for role, part in parts.items() if part}

    def save(self, run: Run) -> None:
        run.save_model("actor", self.actor, self.tokenizer)
        if self.actor_ema:
            run.save_model("actor_ema", self.actor_ema, self.tokenizer)
        if self.critic and not self.has_value_head:
            run.save_model("critic", self.critic, self.tokenizer)
        elif self.critic and run.folder and ranks.rank() == 0:
            write_one_file(self.critic.weights(), Path(run.folder, "critic", "value_head.safetensors"))
