"""Step 3's flags. To add one, add a field."""

from dataclasses import MISSING, dataclass
from typing import Literal

from dschat.utils.config import LARGEST_BATCH, SCOPE_HELP, STOCK_SCOPE, RunConfig, ZeroStage
from dschat.utils.errors import UserError
from dschat.utils.flags import Topic, flag

OWN_DECODER = "dschat's own decoder runs every rollout."
PLANNED = "layers are recomputed where memory requires it; --recompute_layers forces it."


@dataclass(frozen=True, kw_only=True)
class RLHFConfig(RunConfig):
    """Step 3: trains a language model on rewards for its own answers."""

    command = "rlhf"
    headline = ("reward", "kl", "answer_len", "critic_loss", "grad_norm")
    best_by = ("eval_reward", 1)
    batch_flags = (("per_device_generation_batch_size", "generation_batches"), ("per_device_training_batch_size",))

    _models = Topic.MODELS
    actor_model_name_or_path: str = flag(MISSING, "The language model: folder, adapter folder or hub id.")
    critic_model_name_or_path: str | None = flag(None, "The reward model: step 2's folder, or any sequence classifier.")
    critic_tokenizer_name_or_path: str | None = flag(
        None, "Tokenizer of the reward model, for a folder that lacks one."
    )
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
    reward_function: str | None = flag(None, "file.py:name, in place of the reward model or added to it.")
    reward_timeout: float = flag(600.0, "Seconds that one call of the reward function may take.", above=0)
    reward_retries: int = flag(0, "Times to call it again, after a pause, if it raises or takes too long.", at_least=0)
    reward_workers: int = flag(0, "Processes for each rank that call it; 0 for a thread of the rank.", at_least=0)
    clip_reward_value: float | None = flag(
        None, "Clip scores to this size. Default: 5, on a reward model's part alone.", above=0
    )
    missing_eos_penalty: float | None = flag(None, "Taken from the score of an answer that did not stop.", at_least=0)

    _sampling = Topic.SAMPLING
    samples_per_prompt: int = flag(1, "Answers to each prompt.", at_least=1, fixed=True)
    max_answer_seq_len: int = flag(256, "Most tokens in an answer, EOS included.", at_least=1)
    temperature: float = flag(1.0, "Divides the logits, in sampling and in all log-probs.", above=0)
    top_k: int = flag(0, "Sample among this many likeliest tokens; 0 for all.", at_least=0)
    top_p: float = flag(1.0, "Sample among the likeliest tokens with this much probability.", above=0, at_most=1)
    greedy: bool = flag(False, "Take the likeliest token, as DeepSpeed-Chat did.")
    stop_strings: tuple[str, ...] = flag((), "An answer also ends with any of these; \\n is a newline.")

    _loss = Topic.LOSS
    advantage_estimator: Literal["gae", "rloo", "grpo"] = flag("gae", "rloo and grpo need no critic.", fixed=True)
    kl_ctl: float = flag(0.1, "Weight of the KL penalty; 0 needs no reference model.", at_least=0)
    target_kl: float | None = flag(None, "Adapt the weight to hold the KL per sequence near this.", above=0)
    cliprange: float = flag(0.2, "PPO's clip on the probability ratio.", above=0)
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
    offload_reference_model: bool = flag(False, "Keep the reference's own weights in host RAM between passes.")
    offload_reward_model: bool = flag(False, "Keep the reward model in host RAM between passes.")

    _saving = Topic.SAVING
    enable_ema: bool = flag(False, "Also save a moving average of the actor, in actor_ema/.", fixed=True)

    _logs = Topic.LOGS
    eval_prompts: int = flag(128, "Most held-out prompts to use.", at_least=1)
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
        uses_gae = self.advantage_estimator == "gae"
        problems = {
            "Step 3 needs a reward: give --critic_model_name_or_path, --reward_function, or both.": (
                not self.critic_model_name_or_path and not self.reward_function
            ),
            f"--advantage_estimator {self.advantage_estimator} compares answers: add --samples_per_prompt 4.": (
                not uses_gae and self.samples_per_prompt < 2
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
