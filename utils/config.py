"""The flags that the steps share."""

import json
import math
from contextlib import suppress
from dataclasses import MISSING, dataclass
from typing import ClassVar, Literal

from dschat.utils.errors import UserError
from dschat.utils.flags import Flags, Topic, flag

ZeroStage = Literal[0, 1, 2, 3]
Scheduler = Literal["linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"]
STOCK_SCOPE = "decoder.layers."
SCOPE_HELP = "Adapt linear layers whose name contains one of these comma-separated texts; the default fits any family."
EOT_TOKEN = "<|endoftext|>"
DEFAULT_SCORE_CLIP = 5.0  # on a reward model's scores, where they are learned from
MOSTLY_FLAT = 0.9  # the share of flat groups from which a run and its report warn
MAX_GRAD_NORM = 1.0
LARGEST_BATCH = 2**20
ADAM_BETAS = (0.9, 0.95)


def parse_shares(text: str) -> list[float]:
    try:
        shares = [float(part) for part in text.split(",")]
    except ValueError:
        shares = []
    if len(shares) != 3 or min(shares) < 0 or not 0 < sum(shares) < math.inf:
        raise UserError(f"--data_split takes three shares that are not negative or all zero, like 2,4,4; not {text!r}.")
    return shares


@dataclass(frozen=True, kw_only=True)
class FormatFlags(Flags):
    """How a model reads a row. What is given is saved with the model, and later steps and `chat` follow it."""

    _format = Topic.FORMAT
    prompt_format: Literal["plain", "chat"] | None = flag(
        None, "chat makes each text row a user's message and its reply. Rows of messages are always chats."
    )
    prompt_template: str | None = flag(None, "Prompt text with {column} and \\n; '' for none.")
    system_prompt: str | None = flag(None, "For rows that have none of their own; '' for none.")
    chat_template: str | None = flag(None, "A file of Jinja that replaces the tokenizer's chat template.")
    chat_template_kwargs: str | None = flag(None, """Its arguments as JSON, like '{"enable_thinking": false}'.""")

    def __post_init__(self) -> None:
        super().__post_init__()
        with suppress(ValueError):
            if self.chat_template_kwargs is None or isinstance(json.loads(self.chat_template_kwargs), dict):
                return
        raise UserError(
            f"""--chat_template_kwargs takes a JSON object, like '{{"enable_thinking": false}}'; """
            f"not {self.chat_template_kwargs}"
        )


@dataclass(frozen=True, kw_only=True)
class DataFlags(FormatFlags):
    _data = Topic.DATA
    data_path: tuple[str, ...] = flag(("Dahoas/rm-static",), "Files, folders, hub data sets or file.py:Class[:PATH].")
    eval_data_path: tuple[str, ...] = flag((), "Evaluation data, used whole. Without it, a tenth may be held back.")
    data_split: str = flag("2,4,4", "Shares of the rows for steps 1, 2 and 3.", fixed=True)
    data_output_path: str = flag("/tmp/data_files", "Folder of the tokenized-data cache.")
    data_encoding: str = flag("utf-8", "Encoding of text files.")
    prompt_column: str | None = flag(None, "Column of the prompt, if it has an unusual name.")
    chosen_column: str | None = flag(None, "Column of the answer, or the preferred answer.")
    rejected_column: str | None = flag(None, "Column of the rejected answer.")
    long_rows: Literal["cut", "drop"] = flag("cut", "What happens to a row that is too long.", fixed=True)
    split_special_tokens: bool = flag(False, "Tokenize a literal <|endoftext|> or other marker in the data as text.")
    seed: int = flag(
        1234, "Seed of the split, the order, sampling and new weights.", at_least=0, at_most=2**32 - 1, fixed=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_shares(self.data_split)
        if not self.data_path:
            raise UserError("--data_path names no data.")
        for name, paths in vars(self).items():
            if name.endswith("data_path") and not all(str(path).strip() for path in paths):
                raise UserError(f"--{name} has an empty name, perhaps from a shell variable that is not set.")
        try:
            "a".encode(self.data_encoding)
        except (LookupError, UnicodeError):
            raise UserError(
                f"--data_encoding {self.data_encoding} is no known encoding of text. Try utf-8, utf-16 or cp949."
            ) from None


@dataclass(frozen=True, kw_only=True)
class RunConfig(DataFlags):
    headline: ClassVar[tuple[str, ...]] = ("loss", "acc", "grad_norm")  # the metrics that a terminal shows
    best_by: ClassVar[tuple[str, int]] = ("eval_loss", -1)  # for --keep_best: a metric, and 1 if higher is better
    # Each of these products, times the number of ranks, is a global batch. A resumed run may split it another way.
    batch_flags: ClassVar[tuple[tuple[str, ...], ...]] = ()

    _models = Topic.MODELS
    tokenizer_name_or_path: str | None = flag(None, "Tokenizer of the model, for a folder that lacks one.")
    eos_token: str | None = flag(None, "Token that ends an answer, if the tokenizer has none or the wrong one.")
    add_eot_token: bool = flag(False, "Add <|endoftext|> to the tokenizer, and end answers with it.", fixed=True)
    trust_remote_code: bool = flag(False, "Run code that comes with a model.")

    _batches = Topic.BATCHES
    num_train_epochs: int = flag(1, "Passes over the data.", at_least=1)
    max_steps: int | None = flag(None, "Optimizer updates; overrides --num_train_epochs.", at_least=1)
    gradient_accumulation_steps: int = flag(1, "Batches in one update.", at_least=1, fixed=True)

    _optimizer = Topic.OPTIMIZER
    lr_scheduler_type: Scheduler = flag("cosine", "Learning-rate schedule, over updates.")
    num_warmup_steps: int = flag(0, "Updates of warm-up.", at_least=0)
    warmup_ratio: float | None = flag(
        None, "Warm-up as a share of the updates; overrides the count.", at_least=0, at_most=1
    )
    max_grad_norm: float = flag(MAX_GRAD_NORM, "Clip each model's gradient to this norm; 0 for no clip.", at_least=0)
    adam_betas: tuple[float, ...] = flag(ADAM_BETAS, "AdamW's decay rates, for the gradient and for its square.")

    _lora = Topic.LORA
    only_optimize_lora: bool = flag(False, "Freeze embeddings, norms, biases and the language head too.", fixed=True)
    lora_alpha: float = flag(1.0, "Adapters are scaled by this over their rank.", above=0, fixed=True)
    train_experts: bool = flag(False, "Under LoRA, train experts and routers in full. A resumed run keeps its own.")
    load_in_4bit: bool = flag(False, "Hold the frozen layers under LoRA in 4 bits (needs bitsandbytes).", fixed=True)

    _memory = Topic.MEMORY
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag(
        "auto", "auto is bf16 on CUDA, fp16 on older cards, fp32 on CPU."
    )
    grad_accum_dtype: Literal["bf16", "fp32"] | None = flag(
        None, "Type of summed gradients. Default: the weights'.", fixed=True
    )
    offload: bool = flag(False, "Keep optimizer state in host RAM; under ZeRO-3, weights too.", fixed=True)
    micro_batch_tokens: int | None = flag(
        None, "Tokens in one forward pass; a shared one counts once. Default: planned.", at_least=1
    )
    recompute_layers: int | None = flag(None, "Layers to recompute in backward. Default: as few as fit.", at_least=0)
    compile_layers: bool = flag(False, "Run each layer's norms and feed-forward block through torch.compile.")
    gpu_memory_gib: float | None = flag(None, "Use no more of each card than this.", above=0)
    host_memory_gib: float | None = flag(None, "Plan for no more host RAM per node than this.", above=0)
    skip_memory_check: bool = flag(False, "Start even if the plan says that the run does not fit.")

    _saving = Topic.SAVING
    output_dir: str | None = flag(None, "Folder for the model, metrics and checkpoints.")
    save_format: Literal["safetensors", "bin"] = flag("safetensors", "bin writes DeepSpeed-Chat's layout.")
    save_steps: int = flag(0, "Write a resume checkpoint every so many updates.", at_least=0)
    save_total_limit: int = flag(2, "Checkpoints to keep.", at_least=1)
    keep_best: bool = flag(False, "Also keep a checkpoint of the update that evaluated best.")
    resume: bool = flag(False, "Continue from the newest checkpoint in --output_dir, and skip a run that has finished.")
    max_runtime: float | None = flag(None, "Seconds after which the run saves a checkpoint and exits.", above=0)
    stall_timeout: float = flag(1800.0, "Seconds without progress after which a rank ends the job.", above=0)

    _logs = Topic.LOGS
    eval_steps: int = flag(0, "Evaluate on held-out rows every so many updates, and at the start and end.", at_least=0)
    enable_tensorboard: bool = flag(False, "Write TensorBoard logs below --tensorboard_path.")
    tensorboard_path: str = flag("step2_tensorboard", "Folder for TensorBoard logs.")
    enable_wandb: bool = flag(False, "Send the metrics to Weights & Biases (needs wandb).")

    _launching = Topic.LAUNCHING
    status_file: str | None = flag(None, "Write here, as JSON, whether the run finished, stopped or failed, and why.")
    local_rank: int = flag(-1, "Set by the launcher.")
    deepspeed: bool = flag(False, "Accepted; DeepSpeed is always the engine.", old_name="deepscale")
    deepspeed_config: str | None = flag(None, "Refused; the flags make the configuration.", old_name="deepscale_config")

    _no_effect = Topic.NO_EFFECT
    compute_fp32_loss: bool = flag(False, "losses are always computed in fp32.", no_effect=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.deepspeed_config:
            raise UserError(
                "--deepspeed_config is not supported: the ZeRO stage flags, --offload, --dtype and "
                "--grad_accum_dtype make DeepSpeed's configuration."
            )
        for name in ("save_steps", "keep_best", "resume", "max_runtime"):
            if getattr(self, name) and not self.output_dir:
                raise UserError(f"--{name} needs --output_dir, where checkpoints are kept.")
        for names in self.batch_flags:
            if (size := math.prod(getattr(self, name) for name in names)) > LARGEST_BATCH:
                raise UserError(
                    f"{' times '.join(f'--{name}' for name in names)} makes a batch of {size:,} for each rank. "
                    f"The most is {LARGEST_BATCH:,}."
                )
        if len(self.adam_betas) != 2 or not all(0 <= beta < 1 for beta in self.adam_betas):
            given = " ".join(map(str, self.adam_betas)) or "none"
            raise UserError(f"--adam_betas takes two numbers from 0 to below 1, like 0.9 0.999; not {given}.")
        if self.dtype == "fp16" and self.grad_accum_dtype == "bf16":
            raise UserError("--grad_accum_dtype bf16 does not go with --dtype fp16. Use fp32, or leave it out.")

    @property
    def added_token(self) -> str | None:
        return EOT_TOKEN if self.add_eot_token else None

    def warmup_updates(self, updates: int) -> int:
        return self.num_warmup_steps if self.warmup_ratio is None else math.ceil(self.warmup_ratio * updates)


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(RunConfig):
    """The flags of the steps that train one model on fixed text."""

    batch_flags = (("per_device_train_batch_size", "gradient_accumulation_steps"),)

    _models = Topic.MODELS
    model_name_or_path: str = flag(MISSING, "Model folder, adapter folder or hub id.")
    dropout: float | None = flag(
        None, "Replaces the model's dropout rates.", at_least=0, at_most=1, off_switch="disable_dropout"
    )

    _data = Topic.DATA
    max_seq_len: int = flag(512, "Longer texts lose their end.", at_least=2, fixed=True)

    _batches = Topic.BATCHES
    per_device_train_batch_size: int = flag(16, "Rows per rank in one batch.", at_least=1, fixed=True)

    _optimizer = Topic.OPTIMIZER
    learning_rate: float = flag(1e-3, "Peak rate of everything but the adapters.", at_least=0)
    weight_decay: float = flag(0.0, "AdamW's decay, on matrices only.", at_least=0)

    _lora = Topic.LORA
    lora_dim: int = flag(0, "LoRA rank; 0 trains the whole model.", at_least=0, fixed=True)
    lora_module_name: str = flag(STOCK_SCOPE, SCOPE_HELP, fixed=True)
    lora_learning_rate: float = flag(5e-4, "Peak rate of the adapters.", at_least=0)

    _memory = Topic.MEMORY
    zero_stage: ZeroStage = flag(0, "ZeRO stage.", fixed=True)

    _logs = Topic.LOGS
    per_device_eval_batch_size: int = flag(16, "Rows per rank in one batch of evaluation.", at_least=1)
    print_loss: bool = flag(False, "Print the loss of every update.")

    _no_effect = Topic.NO_EFFECT
    gradient_checkpointing: bool = flag(
        False, "layers are recomputed where memory requires it; --recompute_layers forces it.", no_effect=True
    )

    @property
    def sequence_tokens(self) -> int:
        return self.max_seq_len
