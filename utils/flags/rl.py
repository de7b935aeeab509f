"""The flags that every recipe for reinforcement learning has. A recipe adds those of its algorithm."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, dataclass
from typing import Any, ClassVar, Literal

from dschat.utils.chunks import MAX_DRAFT_TOKENS
from dschat.utils.configs import STOCK_SCOPE
from dschat.utils.errors import UserError
from dschat.utils.flags.parser import Topic, flag
from dschat.utils.flags.shared import (
    EMPTY_ROWS,
    LARGEST_BATCH,
    LORA_RATE_HELP,
    RATE_HELP,
    SCOPE_HELP,
    SOURCES,
    RunConfig,
    ZeroStage,
)
from dschat.utils.job import ranks

OWN_DECODER = "dschat's own decoder runs every rollout."
TOOL_TIMEOUT_S = 30.0
EPISODE_SEQUENCES = 4
PLANNED = "layers are recomputed where memory requires it; --recompute_layers forces it."


@dataclass(frozen=True, kw_only=True)
class RLConfig(RunConfig):
    """The flags for models, rewards, episodes, sampling and the schedule."""

    rates = {"actor_": (9.65e-6, 1e-5), "critic_": (5e-6, 5e-5)}
    answer_tokens: ClassVar[tuple[int, ...]] = (256,)  # by default, an answer may have the first of these that fits
    needs_whole_answers: ClassVar[bool] = False
    needs_reward: ClassVar[bool] = True
    keeps_columns: ClassVar[bool] = False  # whether samples have their rows even where no reward reads those
    batch_flags = (("per_device_generation_batch_size", "generation_batches"), ("per_device_training_batch_size",))

    _models = Topic.MODELS
    actor_model_name_or_path: str = flag(MISSING, "The language model: folder, adapter folder or hub id.")
    critic_model_name_or_path: str | None = flag(None, "The reward model: step 2's folder, or any sequence classifier.")
    critic_tokenizer_name_or_path: str | None = flag(
        None, "Tokenizer of the reward model, for a folder that lacks one."
    )
    teacher_model_name_or_path: str | None = flag(None, "A language model with the actor's vocabulary, to imitate.")
    actor_dropout: float | None = flag(
        None, "Dropout rate; off unless given.", at_least=0, at_most=1, off_switch="disable_actor_dropout"
    )
    critic_dropout: float | None = flag(
        None, "Dropout rate; off unless given.", at_least=0, at_most=1, off_switch="disable_critic_dropout"
    )

    _data = Topic.DATA
    max_prompt_seq_len: int = flag(
        None, "Most tokens in a prompt. Default: as many as the data needs.", at_least=1, fixed=True, follows=SOURCES
    )
    unsupervised_dataset_name: str | None = flag(None, "Plain text to keep learning from: file, folder or hub set.")
    unsupervised_dataset_config_name: str | None = flag(
        None, "Configuration of --unsupervised_dataset_name, if that is a hub set."
    )

    _rewards = Topic.REWARDS
    reward_label: str | None = flag(None, "Name or index of the classifier's label to score. Default: the last.")
    reward_function: tuple[str, ...] = flag(
        (), "One or more of file.py:name or module:name, in place of the reward model or added to it.", repeats=True
    )
    reward_weights: tuple[float, ...] = flag((), "A weight for each reward function. Default: 1 for each.")
    reward_timeout: float = flag(600.0, "Seconds that one call of a reward function may take.", above=0)
    reward_retries: int = flag(
        0, "Times to call a reward function again, after a pause, if it raises or takes too long.", at_least=0
    )
    reward_workers: int = flag(
        None,
        "Processes for each rank that call reward functions; 0 for a thread. Default: 1, or 0 with --environment.",
        at_least=0,
        follows=("environment",),
    )
    judge_model: str | None = flag(
        None, "A chat model that scores answers: its name at --judge_url, or without that a folder or hub id."
    )
    judge_url: str | None = flag(
        None, "An OpenAI-compatible API, such as https://api.openai.com/v1. Its key is read from OPENAI_API_KEY."
    )
    judge_rubric: str | None = flag(
        None, "A file of text that tells the judge what a good answer is. Default: one that is right and helpful."
    )
    judge_timeout: float = flag(120.0, "Seconds that one call of --judge_url may take.", above=0)
    judge_retries: int = flag(10, "Times to call --judge_url again after a rate limit or an outage.", at_least=0)
    judge_concurrency: int = flag(16, "Most calls of --judge_url at once, for each rank.", at_least=1, at_most=1024)
    clip_reward_value: float | None = flag(
        None, "Clip scores to this size. Default: a reward model's part alone, at 5 from its usual scores.", above=0
    )
    missing_eos_penalty: float | None = flag(None, "Taken from the score of an answer that did not stop.", at_least=0)
    overlong_tokens: int = flag(0, "A penalty grows to 1 over this many last tokens of the length limit.", at_least=0)

    _episodes = Topic.EPISODES
    tools: tuple[str, ...] = flag((), "Typed functions that the actor may call, each as file.py:name.", repeats=True)
    environment: str | None = flag(None, "file.py:Class, with reset(**row), methods as tools, and maybe get_reward().")
    agent: str | None = flag(
        None, "file.py:name of a function that talks to the actor over OpenAI's chat API, at base_url with api_key."
    )
    agent_timeout: float = flag(300.0, "Seconds that an agent may go without calling the actor or returning.", above=0)
    max_episode_tokens: int | None = flag(
        None,
        f"Most tokens in all the conversations of an agent's episode. Default: {EPISODE_SEQUENCES} times as many as "
        "one may have.",
        at_least=1,
    )
    max_turns: int | None = flag(
        None, "Most turns of the actor, or calls of it by an agent. Default: as many as fit the length.", at_least=1
    )
    tool_timeout: float | None = flag(
        None, f"Seconds for a tool's call. Default: {TOOL_TIMEOUT_S:g}, or --reward_timeout if less.", above=0
    )
    tool_workers: int = flag(8, "Most processes for each rank that run --tools or --agent; 0 for threads.", at_least=0)
    episode_threads: int = flag(
        None,
        "Most episodes for each rank that reset, call a tool or score at once. Default: 64; 512 for an agent's.",
        at_least=1,
        at_most=4096,
        follows=("agent",),
    )
    response_template: str | None = flag(
        None, "A file of JSON that tells transformers how to read the actor's turns. Default: one that reads them."
    )

    _sampling = Topic.SAMPLING
    samples_per_prompt: int = flag(1, "Answers to each prompt.", at_least=1, fixed=True)
    max_answer_seq_len: int = flag(
        None, "Most tokens in an answer, with its EOS and any tool results.", at_least=1, follows=SOURCES
    )
    temperature: float = flag(1.0, "Divides the logits, in sampling and in all log-probs.", above=0)
    top_k: int = flag(0, "Sample among this many likeliest tokens; 0 for all.", at_least=0)
    top_p: float = flag(1.0, "Sample among the likeliest tokens with this much probability.", above=0, at_most=1)
    greedy: bool = flag(False, "Take the likeliest token, as DeepSpeed-Chat did.")
    stop_strings: tuple[str, ...] = flag((), "An answer also ends with any of these; \\n is a newline.")

    _loss = Topic.LOSS
    kl_ctl: float = flag(0.1, "Weight of the KL penalty; 0 needs no reference model.", at_least=0)
    target_kl: float | None = flag(None, "Adapt --kl_ctl to hold the KL per sequence near this.", above=0)

    _batches = Topic.BATCHES
    per_device_generation_batch_size: int = flag(
        16, "Prompts per rank in one generation batch.", at_least=1, old_name="per_device_train_batch_size", fixed=True
    )
    per_device_training_batch_size: int = flag(
        16,
        "Sequences per rank in one training batch.",
        at_least=1,
        old_name="per_device_mini_train_batch_size",
        fixed=True,
    )
    generation_batches: int = flag(
        1, "Generation batches in one round.", at_least=1, old_name="generation_batch_numbers", fixed=True
    )
    round_tokens: int = flag(
        0, "Most tokens that an answer draws in a round. It goes on in the next; 0 for no limit.", at_least=0
    )
    ppo_epochs: int = flag(1, "Passes over each round's sequences.", at_least=1, fixed=True)
    enable_test_mode: bool = flag(False, "Stop after --test_stop_step rounds.")
    test_stop_step: int = flag(0, "Rounds to run in test mode; 0 for all.", at_least=0)

    _optimizer = Topic.OPTIMIZER
    num_warmup_steps: int = flag(
        None,
        "Updates of warm-up. Default: a tenth of the run, at most 100.",
        at_least=0,
        follows=(*SOURCES, "max_steps", "num_train_epochs"),
    )
    critic_warmup_steps: int = flag(0, "Updates in which only the critic learns.", at_least=0)
    actor_learning_rate: float = flag(None, RATE_HELP, at_least=0)
    actor_weight_decay: float = flag(0.0, "AdamW's decay, on matrices only.", at_least=0)
    critic_learning_rate: float = flag(None, RATE_HELP, at_least=0)
    critic_weight_decay: float = flag(0.0, "AdamW's decay, on matrices only.", at_least=0)
    value_head_learning_rate: float = flag(1e-3, "Peak rate of the value head, where that is the critic.", at_least=0)

    _lora = Topic.LORA
    actor_lora_dim: int = flag(0, "LoRA rank; 0 trains the whole actor.", at_least=0, fixed=True)
    actor_lora_module_name: str = flag(STOCK_SCOPE, SCOPE_HELP, fixed=True)
    actor_lora_learning_rate: float = flag(
        None, LORA_RATE_HELP, at_least=0, follows=("actor_learning_rate", "lora_alpha", "lora_start")
    )
    critic_lora_dim: int = flag(0, "LoRA rank; 0 trains the whole critic.", at_least=0, fixed=True)
    critic_lora_module_name: str = flag(STOCK_SCOPE, SCOPE_HELP, fixed=True)
    critic_lora_learning_rate: float = flag(
        None, LORA_RATE_HELP, at_least=0, follows=("critic_learning_rate", "lora_alpha", "lora_start")
    )

    _memory = Topic.MEMORY
    rollout_batch_size: int | None = flag(None, "The most rows that decode together. Default: planned.", at_least=1)
    draft_tokens: int | None = flag(
        None,
        "Tokens that each row drafts in a decode step; 0 for none. Default: up to 3, while that pays.",
        at_least=0,
        at_most=MAX_DRAFT_TOKENS,
    )
    gather_actor: Literal["auto", "yes", "no"] = flag(
        "auto", "Under ZeRO-3, whether each GPU holds the whole actor for a rollout. auto leaves it to the plan."
    )
    actor_zero_stage: ZeroStage = flag(
        None, "ZeRO stage of the actor; at 3, of the reference too. Default: planned.", fixed=True
    )
    critic_zero_stage: ZeroStage = flag(
        None, "ZeRO stage of the critic; at 3, of the reward model too. Default: planned.", fixed=True
    )
    offload_reference_model: bool = flag(
        None, "Keep the reference and any teacher in host RAM between passes. Default: planned."
    )
    offload_reward_model: bool = flag(
        None, "Keep the reward model and a local judge in host RAM between passes. Default: planned."
    )

    _saving = Topic.SAVING
    enable_ema: bool = flag(False, "Also save a moving average of the actor, in actor_ema/.", fixed=True)

    _logs = Topic.LOGS
    eval_prompts: int = flag(500, "Most held-out prompts to use.", at_least=1)
    eval_samples: int = flag(1, "Answers to each held-out prompt, for pass@k.", at_least=1)
    save_rollouts: bool = flag(
        False, "Write every prompt, answer and score to rollouts.jsonl, and show some in the report."
    )
    print_answers: bool = flag(False, "Print prompts and answers.")
    print_answers_interval: int = flag(1, "With --print_answers, print every so many generation batches.", at_least=1)

    _no_effect = Topic.NO_EFFECT
    num_padding_at_beginning: int = flag(1, "lengths mark the end of each text.", no_effect=True)
    preprocessing_num_workers: int | None = flag(None, "the tokenizer uses all cores itself.", no_effect=True)
    actor_gradient_checkpointing: bool = flag(False, PLANNED, no_effect=True)
    critic_gradient_checkpointing: bool = flag(False, PLANNED, no_effect=True)
    enable_hybrid_engine: bool = flag(False, OWN_DECODER, no_effect=True)
    unpin_actor_parameters: bool = flag(False, "the memory plan decides whether the actor is gathered.", no_effect=True)
    release_inference_cache: bool = flag(False, "the KV cache is always freed for training.", no_effect=True)
    inference_tp_size: int = flag(1, OWN_DECODER, no_effect=True)
    tp_gather_partition_size: int = flag(8, OWN_DECODER, no_effect=True)
    enable_mixed_precision_lora: bool = flag(False, "frozen weights keep --dtype; see --load_in_4bit.", no_effect=True)
    align_overflow: bool = flag(False, "actor and critic always skip an update together.", no_effect=True)

    def __post_init__(self) -> None:
        if self.environment and not self.data_path and not self.eval_data_path:
            self.assume(data_path=(EMPTY_ROWS,))
        super().__post_init__()
        functions = [self.reward_function] if isinstance(self.reward_function, str) else self.reward_function or ()
        object.__setattr__(self, "reward_function", tuple(dict.fromkeys(functions)))
        self._check_judge()
        self._check_rewards()
        self._check_sampling()
        self._check_training()

    def _check_judge(self) -> None:
        for name in ("judge_url", "judge_rubric"):
            if getattr(self, name) and not self.judge_model:
                raise UserError(f"--{name} needs --judge_model.")
        if not self.judge_url:
            return
        if "@" in self.judge_url or "?" in self.judge_url:
            raise UserError(
                "--judge_url is saved with the run, so it may have no password and no query. Put the key in "
                "OPENAI_API_KEY."
            )
        if not re.fullmatch(r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?(/\S*)?", self.judge_url):
            raise UserError(f"--judge_url takes a URL like https://api.openai.com/v1, not {self.judge_url!r:.80}.")

    def _check_rewards(self) -> None:
        if self.needs_reward and not (self.has_reward or self.teacher_model_name_or_path or self.is_planning):
            again = " To resume, name any code again, or pass the run's run.yaml as --config." if self.resume else ""
            raise UserError(
                "Step 3 needs a reward: give --critic_model_name_or_path, --reward_function, --judge_model, "
                f"--environment, --agent or --teacher_model_name_or_path.{again}"
            )
        weights = len(self.reward_weights)
        functions = len(self.reward_function)
        if weights and weights != functions:
            raise UserError(f"--reward_weights has {weights} numbers for {functions} different reward functions.")
        if not all(math.isfinite(weight) for weight in self.reward_weights):
            raise UserError("--reward_weights must be finite.")
        if self.overlong_tokens > self.max_answer_seq_len:
            raise UserError("--overlong_tokens may be at most --max_answer_seq_len.")
        if self.reward_label and not self.critic_model_name_or_path:
            raise UserError("--reward_label needs a classifier in --critic_model_name_or_path.")

    def _check_sampling(self) -> None:
        if self.max_turns and not self.has_episodes:
            raise UserError("--max_turns needs --tools, --environment or --agent.")
        if self.agent and (self.tools or self.environment):
            raise UserError("--agent brings its own tools, so it does not go with --tools or --environment.")
        if self.max_episode_tokens and not self.agent:
            raise UserError("--max_episode_tokens needs --agent.")
        for name in ("eval_samples", "samples_per_prompt"):
            if self.greedy and getattr(self, name) > 1:
                raise UserError(f"--greedy would give the same answer --{name} times. Leave one out.")
        if "" in self.stop_strings:
            raise UserError("--stop_strings has an empty string.")
        if self.gather_actor == "no" and self.actor_zero_stage < 3:
            raise UserError(
                "--gather_actor no needs --actor_zero_stage 3: at any other stage, each GPU has the whole actor."
            )

    def _check_training(self) -> None:
        if self.data_path == (EMPTY_ROWS,) and self.lists("max_steps") and not (self.max_steps or self.is_planning):
            raise UserError("With --environment and no --data_path, nothing says how long to train. Add --max_steps.")
        if self.target_kl and not self.kl_ctl:
            raise UserError("--target_kl scales --kl_ctl, which must therefore start above 0.")
        if self.keep_best and not self.eval_steps:
            raise UserError("--keep_best needs evaluations to choose from: add --eval_steps.")
        if self.samples_per_prompt * self.gradient_accumulation_steps > LARGEST_BATCH:
            raise UserError(
                f"--samples_per_prompt times --gradient_accumulation_steps may be at most {LARGEST_BATCH:,}."
            )
        if self.unsupervised_dataset_config_name and not self.unsupervised_dataset_name:
            raise UserError("--unsupervised_dataset_config_name needs --unsupervised_dataset_name.")
        if self.round_tokens and self.has_episodes:
            raise UserError(
                "--round_tokens cannot be used with --tools, --environment or --agent, whose state no checkpoint "
                "can hold."
            )
        if self.test_stop_step and not self.enable_test_mode:
            raise UserError("--test_stop_step needs --enable_test_mode.")

    def derived_defaults(self) -> Iterator[tuple[str, Any]]:
        yield "hold_out", "twentieth" if self.eval_steps else "none"
        yield from super().derived_defaults()
        yield "max_prompt_seq_len", 256  # for a plan that has no data
        yield "max_answer_seq_len", self.answer_tokens[0]
        yield "num_warmup_steps", 100
        yield "actor_zero_stage", 3 if self.gather_actor == "no" else 0
        yield "critic_zero_stage", 0
        yield "offload_reference_model", False
        yield "offload_reward_model", False
        yield "episode_threads", 512 if self.agent else 64
        yield "reward_workers", 0 if self.environment else 1  # a worker could not see the environments

    @classmethod
    def resumed_values(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """With another --samples_per_prompt, a training batch keeps its number of prompts."""
        kept = super().resumed_values(values)
        # A key is sent there, so a checkpoint may not name the place by itself.
        judge_url = kept.pop("judge_url", None)
        if judge_url and "judge_url" not in values and "judge_model" not in values:
            raise UserError(
                f"That run's judge was at a URL. To send your key there again, pass --judge_url {judge_url}"
            )
        if "per_device_training_batch_size" in kept and values.get("samples_per_prompt", 0) > 0:
            sequences = kept["per_device_training_batch_size"] * values["samples_per_prompt"]
            kept["per_device_training_batch_size"] = max(1, sequences // kept["samples_per_prompt"])
        return kept

    @classmethod
    def default_in_words(cls, name: str) -> str:
        if name == "max_answer_seq_len":
            return f"up to {cls.answer_tokens[0]}"
        return super().default_in_words(name)

    @property
    def has_critic(self) -> bool:
        """Whether the recipe's algorithm trains one."""
        raise NotImplementedError

    @property
    def sequence_tokens(self) -> int:
        return self.max_prompt_seq_len + self.max_answer_seq_len

    @property
    def episode_tokens(self) -> int:
        """The most in all the sequences of one sample."""
        if not self.agent:
            return self.sequence_tokens
        return self.max_episode_tokens or EPISODE_SEQUENCES * self.sequence_tokens

    @property
    def is_in_16_bits(self) -> bool:
        return ranks.resolve_dtype(self.dtype).itemsize == 2

    @property
    def has_reward(self) -> bool:
        models = self.critic_model_name_or_path or self.judge_model
        return bool(models or self.reward_function or self.environment or self.agent)

    @property
    def needs_episode_reward(self) -> bool:
        """Whether only the environment or the agent is left to give the reward."""
        models = (self.critic_model_name_or_path, self.judge_model, self.teacher_model_name_or_path)
        return self.needs_reward and not (self.reward_function or any(models))

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment or self.agent)

    @property
    def best_by(self) -> tuple[str, int]:  # type: ignore[override]
        return ("eval_reward", 1) if self.has_reward else ("eval_teacher_kl", -1)
