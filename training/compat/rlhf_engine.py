"""DeepSpeed-Chat's name for step 3's models, and what its scripts expect of each."""

from typing import Any

from dschat.compat.critic_model import forward_value
from dschat.step3_rlhf_finetuning.flags import RLHFConfig
from dschat.step3_rlhf_finetuning.models import build_models
from dschat.utils import log
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine import zero
from dschat.utils.engine.ema import WeightAverage
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.trained import Trained
from dschat.utils.errors import UserError
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.rl.inputs import Inputs
from dschat.utils.rl.models import ModelLoader
from dschat.utils.runtime.sizing import place_run, size_run


class ScriptModule:
    """An engine's `.module`: our module, with the `config` and `generate` of the transformers model inside it."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    @property
    def config(self) -> Any:
        return self.wrapped.model.config

    def generate(self, *inputs: Any, **options: Any) -> Any:
        """transformers' own, which is far slower than our sampler. Under ZeRO-3 every rank must call it."""
        with zero.gathered(list(self.wrapped.parameters())), internals.without_hooks(self.wrapped):
            return self.wrapped.model.generate(*inputs, **options)


class ScriptOptimizer:
    """An engine's `.optimizer`, with a method that the original's script calls under --enable_mixed_precision_lora."""

    def __init__(self, wrapped: Any) -> None:
        self.wrapped = wrapped

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def quantize_nontrainable_params(self) -> None:
        log.say("--enable_mixed_precision_lora has no effect: frozen weights keep --dtype; see args.load_in_4bit.")


class ScriptModel:
    """One of the engine's models, with the methods that scripts call on a DeepSpeed engine."""

    def __init__(self, wrapped: Trained | Frozen) -> None:
        self.wrapped = wrapped
        self.module = ScriptModule(wrapped.module)
        if isinstance(wrapped, Trained):
            self.optimizer = ScriptOptimizer(wrapped.optimizer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def forward_value(self, *inputs: Any, **options: Any) -> Any:
        with self.wrapped.ready():
            return forward_value(self.wrapped, *inputs, **options)

    def gradient_checkpointing_enable(self, *_: Any, **__: Any) -> None:
        log.say_once("Layers are recomputed where the memory plan requires it, or as args.recompute_layers says.")

    def gradient_checkpointing_disable(self) -> None:
        """Rollouts never recompute, so there is nothing to switch off for them."""


class DeepSpeedRLHFEngine:
    """`args` is any object with step 3's flags as attributes; `num_total_iters` is the number of updates."""

    def __init__(
        self,
        actor_model_name_or_path: str,
        critic_model_name_or_path: str | None,
        tokenizer: Tokenizer,
        args: Any,
        num_total_iters: int,
    ) -> None:
        self.args = args
        self.num_total_iters = num_total_iters
        self.config = config = RLHFConfig.from_args(
            args,
            actor_model_name_or_path=str(actor_model_name_or_path),
            critic_model_name_or_path=critic_model_name_or_path and str(critic_model_name_or_path),
        )
        if config.round_tokens:
            raise UserError("--round_tokens works in main.py. Here each batch of prompts needs its own answers back.")
        if config.has_episodes:
            raise UserError("--tools and --environment work in main.py. Padded batches cannot mark a tool's results.")
        zero.join_job(config.stall_timeout)
        inputs = Inputs(config, tokenizer)
        place_run(config, inputs.workload)
        chunks = size_run(config, inputs.workload).chunks
        self.models = models = build_models(ModelLoader(config, inputs, chunks, int(num_total_iters)), config)
        self.tokenizer = inputs.tokenizer
        self.actor = ScriptModel(models.trainer.model)
        self.critic = ScriptModel(models.critic) if models.critic else None
        self.ref = ScriptModel(models.reference.model) if models.reference else None
        self.reward = ScriptModel(models.reward.model) if models.reward else None
        self.actor_ema: WeightAverage | None = models.actor_ema
