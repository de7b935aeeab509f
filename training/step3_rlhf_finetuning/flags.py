"""Step 3's flags. To add one, add a field."""

import math
from dataclasses import MISSING, dataclass
from typing import ClassVar, Literal

from dschat.utils.config import LARGEST_BATCH, SCOPE_HELP, STOCK_SCOPE, RunConfig, ZeroStage
from dschat.utils.errors import UserError
from dschat.utils.flags import Topic, flag

OWN_DECODER = "dschat's own decoder runs every rollout."
CLIPS = {"ppo": (0.2, None), "gspo": (3e-4, 4e-4), "cispo": (0.2, 4.0)}  # below and above a ratio of 1
TOOL_TIMEOUT_S = 30.0
PLANNED = "layers are recomputed where memory requires it; --recompute_layers forces it."


@dataclass(frozen=True, kw_only=True)
class RLHFConfig(RunConfig):
    """Step 3: trains a language model on rewards for its own answers."""

    command = "rlhf"
    headline = ("reward", "kl", "teacher_kl", "answer_len", "flat_groups", "critic_loss", "grad_norm")
    prefers_chat: ClassVar[bool] = False  # for text rows, where the model has a template and its folder does not say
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
    max_prompt_seq_len: int = flag(256, "Longer prompts lose their start.", at_least=1, fixed=True)
    unsupervised_dataset_name: str | None = flag(None, "Plain text to keep learning from: file, folder or hub set.")
    unsupervised_dataset_config_name: str | None = flag(None, "That hub set's configuration.")

    _rewards = Topic.REWARDS
    reward_label: str | None = flag(None, "Name or index of the classifier's label to score. Default: the last.")
    reward_function: str | tuple[str, ...] | None = flag(
        None, "One or more of file.py:name, in place of the reward model or added to it.", repeats=True
    )
    reward_weights: tuple[float, ...] = flag((), "One for each reward function. Default: 1 for each.")
    reward_timeout: float = flag(600.0, "Seconds that one call of a reward function may take.", above=0)
    reward_retries: int = flag(0, "Times to call it again, after a pause, if it raises or takes too long.", at_least=0)
    reward_workers: int = flag(0, "Processes for each rank that call it; 0 for a thread of the rank.", at_least=0)
    clip_reward_value: float | None = flag(
        None, "Clip scores to this size. Default: 5, on a reward model's part alone.", above=0
    )
    missing_eos_penalty: float | None = flag(None, "Taken from the score of an answer that did not stop.", at_least=0)
    overlong_tokens: int = flag(0, "A penalty grows to 1 over this many last tokens of the length limit.", at_least=0)

    _episodes = Topic.EPISODES
    tools: tuple[str, ...] = flag((), "Typed functions that the actor may call, each as file.py:name.", repeats=True)
    environment: str | None = flag(None, "file.py:Class, with reset(**row), methods as tools, and maybe get_reward().")
    max_turns: int | None = flag(None, "Most turns of the actor. Default: as many as fit the length.", at_least=1)
    tool_timeout: float | None = flag(
        None, f"Seconds for a tool's call. Default: {TOOL_TIMEOUT_S:g}, or --reward_timeout if less.", above=0
    )
    tool_workers: int = flag(8, "Most processes for each rank that run --tools; 0 for threads.", at_least=0)

    _sampling = Topic.SAMPLING
    samples_per_prompt: int = flag(1, "Answers to each prompt.", at_least=1, fixed=True)
    max_answer_seq_len: int = flag(256, "Most tokens in an answer, with its EOS and any tool results.", at_least=1)
    temperature: float = flag(1.0, "Divides the logits, in sampling and in all log-probs.", above=0)
    top_k: int = flag(0, "Sample among this many likeliest tokens; 0 for all.", at_least=0)
    top_p: float = flag(1.0, "Sample among the likeliest tokens with this much probability.", above=0, at_most=1)
    greedy: bool = flag(False, "Take the likeliest token, as DeepSpeed-Chat did.")
    stop_strings: tuple[str, ...] = flag((), "An answer also ends with any of these; \\n is a newline.")

    _loss = Topic.LOSS
    advantage_estimator: Literal["gae", "rloo", "grpo"] = flag("gae", "rloo and grpo need no critic.", fixed=True)
    kl_ctl: float = flag(0.1, "Weight of the KL penalty; 0 needs no reference model.", at_least=0)
    target_kl: float | None = flag(None, "Adapt the weight to hold the KL per sequence near this.", above=0)
    advantage_scale: Literal["group", "none"] = flag("group", "Whether GRPO divides by its group's deviation.")
    policy_loss: Literal["ppo", "gspo", "cispo"] = flag("ppo", "gspo clips an answer's ratio, and cispo a weight.")
    cliprange: float = flag(0.2, "The ratio is clipped this far below 1; under gspo, by default 0.0003.", above=0)
    cliprange_high: float | None = flag(
        None, "And this far above 1. Default: --cliprange; 0.0004 under gspo, and 4 under cispo.", above=0
    )
    sampler_weight_cap: float | None = flag(
        None, "Weigh each token by the trainer's probability over the sampler's, up to this; 2 is usual.", at_least=1
    )
    cliprange_value: float = flag(0.2, "PPO's clip on the change of a value.", above=0)
    gamma: float = flag(1.0, "Discount per token.", at_least=0, at_most=1)
    lam: float | None = flag(None, "GAE's lambda. Default: 0.95, or 1 with a value head.", at_least=0, at_most=1)
    whiten_advantages: bool = flag(False, "Give each update's advantages mean 0 and deviation 1.")
    unsup_coef: float = flag(27.8, "Weight of the loss on that text.", at_least=0)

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
    ppo_epochs: int = flag(1, "Passes over each round's sequences.", at_least=1, fixed=True)
    enable_test_mode: bool = flag(False, "Stop after --test_stop_step rounds.")
    test_stop_step: int = flag(0, "Rounds to run in test mode; 0 for all.", at_least=0)

    _optimizer = Topic.OPTIMIZER
    num_warmup_steps: int = flag(100, "Updates of warm-up.", at_least=0)
    critic_warmup_steps: int = flag(0, "Updates in which only the critic learns.", at_least=0)
    actor_learning_rate: float = flag(9.65e-6, "Peak rate of the actor, apart from adapters.", at_least=0)
    actor_weight_decay: float = flag(0.0, "AdamW's decay, on matrices only.", at_least=0)
    critic_learning_rate: float = flag(5e-6, "Peak rate of the critic, apart from adapters.", at_least=0)
    critic_weight_decay: float = flag(0.0, "AdamW's decay, on matrices only.", at_least=0)
    value_head_learning_rate: float = flag(1e-3, "Peak rate of the value head, where that is the critic.", at_least=0)

    _lora = Topic.LORA
    actor_lora_dim: int = flag(0, "LoRA rank; 0 trains the whole actor.", at_least=0, fixed=True)
    actor_lora_module_name: str = flag(STOCK_SCOPE, SCOPE_HELP, fixed=True)
    actor_lora_learning_rate: float = flag(5e-4, "Peak rate of the actor's adapters.", at_least=0)
    critic_lora_dim: int = flag(0, "LoRA rank; 0 trains the whole critic.", at_least=0, fixed=True)
    critic_lora_module_name: str = flag(STOCK_SCOPE, SCOPE_HELP, fixed=True)
    critic_lora_learning_rate: float = flag(5e-4, "Peak rate of the critic's adapters.", at_least=0)

    _memory = Topic.MEMORY
    rollout_batch_size: int | None = flag(None, "The most rows that decode together. Default: planned.", at_least=1)
    gather_actor: Literal["auto", "yes", "no"] = flag(
        "auto", "Under ZeRO-3, whether each GPU holds the whole actor for a rollout. auto leaves it to the plan."
    )
    actor_zero_stage: ZeroStage = flag(0, "ZeRO stage of the actor; at 3, of the reference too.", fixed=True)
    critic_zero_stage: ZeroStage = flag(0, "ZeRO stage of the critic; at 3, of the reward model too.", fixed=True)
    offload_reference_model: bool = flag(False, "Keep the reference and any teacher in host RAM between passes.")
    offload_reward_model: bool = flag(False, "Keep the reward model in host RAM between passes.")

    _saving = Topic.SAVING
    enable_ema: bool = flag(False, "Also save a moving average of the actor, in actor_ema/.", fixed=True)

    _logs = Topic.LOGS
    eval_prompts: int = flag(128, "Most held-out prompts to use.", at_least=1)
    eval_samples: int = flag(1, "Answers to each held-out prompt, for pass@k.", at_least=1)
    save_rollouts: bool = flag(False, "Write every prompt, answer and score to rollouts.jsonl.")
    print_answers: bool = flag(False, "Print prompts and answers.")
    print_answers_interval: int = flag(1, "Print them every so many generation batches.", at_least=1)
    tensorboard_path: str = flag("step3_tensorboard", "Folder for TensorBoard logs.")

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
        super().__post_init__()
        if isinstance(self.reward_function, tuple):  # one alone stays a string, which is how programs read it
            names = tuple(dict.fromkeys(self.reward_function))
            object.__setattr__(self, "reward_function", names[0] if len(names) == 1 else names or None)
        uses_gae, weights, functions = self.advantage_estimator == "gae", self.reward_weights, self.reward_functions
        problems = {
            "Step 3 needs a reward: give --critic_model_name_or_path, --reward_function, --environment or "
            "--teacher_model_name_or_path.": not self.has_reward and not self.teacher_model_name_or_path,
            f"--reward_weights has {len(weights)} numbers for {len(functions)} different reward functions.": (
                weights and len(weights) != len(functions)
            ),
            "--reward_weights must be finite.": not all(map(math.isfinite, weights)),
            "--overlong_tokens may be at most --max_answer_seq_len.": self.overlong_tokens > self.max_answer_seq_len,
            "--max_turns needs --tools or --environment.": self.max_turns and not self.has_episodes,
            "--advantage_scale is for --advantage_estimator grpo; PPO has --whiten_advantages.": (
                self.advantage_scale == "none" and uses_gae
            ),
            "--greedy would give the same answer --eval_samples times. Leave one out.": (
                self.greedy and self.eval_samples > 1
            ),
            f"--advantage_estimator {self.advantage_estimator} compares answers: add --samples_per_prompt 4.": (
                not uses_gae and self.samples_per_prompt < 2 and self.has_reward
            ),
            "--greedy would give the same answer --samples_per_prompt times. Leave one out.": (
                self.greedy and self.samples_per_prompt > 1
            ),
            f"--critic_warmup_steps needs a critic, and --advantage_estimator {self.advantage_estimator} has none.": (
                self.critic_warmup_steps and not uses_gae
            ),
            "--target_kl scales --kl_ctl, which must therefore start above 0.": self.target_kl and not self.kl_ctl,
            "--keep_best needs evaluations to choose from: add --eval_steps.": self.keep_best and not self.eval_steps,
            f"--samples_per_prompt times --gradient_accumulation_steps may be at most {LARGEST_BATCH:,}.": (
                self.samples_per_prompt * self.gradient_accumulation_steps > LARGEST_BATCH
            ),
            "--gather_actor no needs --actor_zero_stage 3: at any other stage, each GPU has the whole actor.": (
                self.gather_actor == "no" and self.actor_zero_stage < 3
            ),
            "--save_rollouts needs --output_dir.": self.save_rollouts and not self.output_dir,
            "--stop_strings has an empty string.": "" in self.stop_strings,
            "--reward_label needs a classifier in --critic_model_name_or_path.": (
                self.reward_label and not self.critic_model_name_or_path
            ),
            "--unsupervised_dataset_config_name needs --unsupervised_dataset_name.": (
                self.unsupervised_dataset_config_name and not self.unsupervised_dataset_name
            ),
            "--test_stop_step needs --enable_test_mode.": self.test_stop_step and not self.enable_test_mode,
        }
        if problem := next((message for message, applies in problems.items() if applies), None):
            raise UserError(problem)

    @property
    def sequence_tokens(self) -> int:
        return self.max_prompt_seq_len + self.max_answer_seq_len

    @property
    def reward_functions(self) -> tuple[str, ...]:
        return (self.reward_function,) if isinstance(self.reward_function, str) else self.reward_function or ()

    @property
    def has_reward(self) -> bool:
        return bool(self.critic_model_name_or_path or self.reward_function or self.environment)

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def best_by(self) -> tuple[str, int]:  # type: ignore[override]
        return ("eval_reward", 1) if self.has_reward else ("eval_teacher_kl", -1)

    @property
    def clips(self) -> tuple[float, float]:
        """How far the ratio may go below 1, and above."""
        low, high = CLIPS[self.policy_loss]
        if "cliprange" in self.chosen_values():
            low, high = self.cliprange, high if self.policy_loss == "cispo" else None
        return low, self.cliprange_high or high or low
