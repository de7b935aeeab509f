"""The flags that the steps share."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from datetime import date
from pathlib import Path
from typing import Any, ClassVar, Literal

from dschat.utils.configs import ADAM_BETAS, EOT_TOKEN, MAX_GRAD_NORM, STOCK_SCOPE, ComputeConfig
from dschat.utils.errors import UserError
from dschat.utils.flags import resumed
from dschat.utils.flags.parser import Flags, Topic, flag

ZeroStage = Literal[0, 1, 2, 3]
Scheduler = Literal["linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"]
SCOPE_HELP = "Adapt linear layers whose name contains one of these comma-separated texts; the default fits any family."
RATE_HELP = "Peak rate. Where adapters alone train, a dschat command gives it to them too."
LORA_RATE_HELP = "Peak rate of the adapters."
DEFAULT_SCORE_CLIP = 5.0  # how far a reward model's score may lie from its usual ones, where it is learned from
MOSTLY_FLAT = 0.9  # the share of flat groups from which a run and its report warn
LARGEST_BATCH = 2**20
ORIGINAL_DATA = "Dahoas/rm-static"
EMPTY_ROWS = "<environment>"  # the --data_path of a run whose environment needs no data
ORIGINAL_SPLIT = "2,4,4"
ORIGINAL_LORA_RATE = 5e-4  # for adapters that start as DeepSpeed-Chat's do
# What a run's lengths are measured from.
SOURCES = ("data_path", "eval_data_path", "sft_only_data_path", "model_name_or_path", "actor_model_name_or_path")
LENGTHS = ("max_seq_len", "max_prompt_seq_len")
RANKS = ("lora_dim", "actor_lora_dim", "critic_lora_dim")
# The defaults in which a step's main.py keeps DeepSpeed-Chat's conventions, on which its launchers rely.
SCRIPT_DEFAULTS = {"only_optimize_lora": False, "lora_alpha": 1.0, "lora_start": "original", "loss_on": "all_text"}
COMMAND_DEFAULTS = {"only_optimize_lora": True, "lora_alpha": 32.0, "lora_start": "peft", "loss_on": "assistant"}


def default_cache_folder() -> str:
    return str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dschat"))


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
        None,
        "chat makes each text row a user's message and its reply; rows of messages are always chats. "
        "Default: chat, if the model has a chat template and was not trained on plain text.",
    )
    prompt_template: str | None = flag(None, "Prompt text with {column} and \\n; '' for none.")
    system_prompt: str | None = flag(None, "The system prompt for rows that have none of their own; '' for none.")
    chat_template: str | None = flag(None, "A file of Jinja that replaces the tokenizer's chat template.")
    chat_template_kwargs: str | None = flag(
        None, """The chat template's arguments as JSON, like '{"enable_thinking": false}'."""
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        with suppress(ValueError, RecursionError):
            if self.chat_template_kwargs is None or isinstance(json.loads(self.chat_template_kwargs), dict):
                return
        raise UserError(
            f"""--chat_template_kwargs takes a JSON object, like '{{"enable_thinking": false}}'; """
            f"not {self.chat_template_kwargs:.200}"
        )


@dataclass(frozen=True, kw_only=True)
class DataFlags(FormatFlags):
    """Which rows a step reads, and how."""

    needs_data: ClassVar[bool] = True

    _data = Topic.DATA
    data_path: tuple[str, ...] = flag(
        None, f"Files, folders, hub data sets or file.py:Class[:PATH]. Default, with no data flag: {ORIGINAL_DATA}."
    )
    eval_data_path: tuple[str, ...] = flag((), "Evaluation data, used whole. Without it, see --hold_out.")
    data_split: str | None = flag(
        None,
        f"Shares of the rows for steps 1, 2 and 3. Default: all rows; {ORIGINAL_SPLIT} of DeepSpeed-Chat's named sets.",
        fixed=True,
    )
    hold_out: Literal["twentieth", "none", "original"] = flag(
        None,
        "Rows that are kept for evaluation, where the data has none for it. original chooses all rows as "
        "DeepSpeed-Chat does, as it is for its named sets. Default: a twentieth, at most 500, if the run evaluates.",
        fixed=True,
        follows=("eval_steps",),
    )
    data_output_path: str | None = flag(None, "Folder of the tokenized-data cache. Default: ~/.cache/dschat.")
    data_encoding: str = flag("utf-8", "Encoding of text files.")
    prompt_column: str | None = flag(None, "Column of the prompt, if it has an unusual name.")
    chosen_column: str | None = flag(None, "Column of the answer, or the preferred answer.")
    rejected_column: str | None = flag(None, "Column of the rejected answer.")
    label_column: str | None = flag(None, "Column that marks an answer as good or bad; '' for none.")
    long_rows: Literal["cut", "drop", "drop_few"] = flag(
        None,
        "What happens to a row that is too long; drop_few refuses to drop more than a twentieth. "
        "Default: cut if you give the length, and otherwise drop_few.",
        fixed=True,
        follows=LENGTHS,
    )
    template_date: str = flag(None, "The date for a chat template that prints one. Default: the run's first day.")
    split_special_tokens: bool = flag(False, "Tokenize a literal <|endoftext|> or other marker in the data as text.")
    seed: int = flag(
        1234, "Seed of the split, the order, sampling and new weights.", at_least=0, at_most=2**32 - 1, fixed=True
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data_split is not None:
            parse_shares(self.data_split)
        has_data = self.data_path or getattr(self, "sft_only_data_path", ())
        if self.needs_data and not has_data and not self.is_planning:
            raise UserError("There is no data to train on. Name some with --data_path.")
        try:
            date.fromisoformat(self.template_date)
        except ValueError:
            raise UserError(f"--template_date takes a date like 2026-01-31, not {self.template_date!r:.40}.") from None
        for name, paths in vars(self).items():
            if name.endswith("data_path") and not all(str(path).strip() for path in paths):
                raise UserError(f"--{name} has an empty name, perhaps from a shell variable that is not set.")
        try:
            "a".encode(self.data_encoding)
        except (LookupError, UnicodeError):
            raise UserError(
                f"--data_encoding {self.data_encoding} is no known encoding of text. Try utf-8, utf-16 or cp949."
            ) from None

    def derived_defaults(self) -> Iterator[tuple[str, Any]]:
        has_other_data = self.eval_data_path or getattr(self, "sft_only_data_path", ())
        yield "data_path", () if has_other_data else (ORIGINAL_DATA,)
        yield "hold_out", "twentieth"
        has_open_length = any(hasattr(self, name) and self.is_open(name) for name in LENGTHS)
        yield "long_rows", "drop_few" if has_open_length else "cut"
        yield "template_date", date.today().isoformat()

    @property
    def cache_folder(self) -> str:
        return self.data_output_path or default_cache_folder()


@dataclass(frozen=True, kw_only=True)
class RunConfig(DataFlags):
    """The flags that every training step has."""

    headline: ClassVar[tuple[str, ...]] = ("loss", "acc", "grad_norm")  # the metrics that a terminal shows
    best_by: ClassVar[tuple[str, int]] = ("eval_loss", -1)  # for --keep_best: a metric, and 1 if higher is better
    # Each of these products, times the number of ranks, is a global batch. A resumed run may split it another way.
    batch_flags: ClassVar[tuple[tuple[str, ...], ...]] = ()
    # By the prefix of a model's flags: its default rate, and that of adapters with peft's start.
    rates: ClassVar[dict[str, tuple[float, float]]] = {}
    has_original: ClassVar[bool] = True  # whether DeepSpeed-Chat has this script, whose conventions then hold in it

    _models = Topic.MODELS
    tokenizer_name_or_path: str | None = flag(None, "Tokenizer of the model, for a folder that lacks one.")
    eos_token: str | None = flag(None, "Token that ends an answer, if the tokenizer has none or the wrong one.")
    rope_scaling: str | None = flag(
        None, """Extends the model's positions. It takes JSON, like '{"factor": 4}'.""", fixed=True
    )
    add_eot_token: bool = flag(False, "Add <|endoftext|> to the tokenizer, and end answers with it.", fixed=True)
    trust_remote_code: bool = flag(False, "Run code that comes with a model.")

    _batches = Topic.BATCHES
    num_train_epochs: int = flag(1, "Passes over the data.", at_least=1)
    max_steps: int | None = flag(
        None, "Optimizer updates; overrides --num_train_epochs.", at_least=1, follows=("num_train_epochs",)
    )
    gradient_accumulation_steps: int = flag(1, "Batches in one update.", at_least=1, fixed=True)

    _optimizer = Topic.OPTIMIZER
    lr_scheduler_type: Scheduler = flag("cosine", "Learning-rate schedule, over updates.")
    num_warmup_steps: int = flag(0, "Updates of warm-up.", at_least=0)
    warmup_ratio: float | None = flag(
        None,
        "Warm-up as a share of the updates; overrides the count.",
        at_least=0,
        at_most=1,
        follows=("num_warmup_steps",),
    )
    max_grad_norm: float = flag(MAX_GRAD_NORM, "Clip each model's gradient to this norm; 0 for no clip.", at_least=0)
    adam_betas: tuple[float, ...] = flag(ADAM_BETAS, "AdamW's decay rates, for the gradient and for its square.")

    _lora = Topic.LORA
    only_optimize_lora: bool = flag(
        None,
        "Train the adapters alone; with --no_only_optimize_lora, embeddings, norms, biases and the head train too. "
        "Default: on with a LoRA rank, but off with --train_experts or under a step's main.py.",
        fixed=True,
        follows=(*RANKS, "train_experts"),
    )
    lora_alpha: float = flag(
        None, "Adapters are scaled by this over their rank. Default: 32, or 1 under a main.py.", above=0, fixed=True
    )
    lora_start: Literal["peft", "original"] = flag(
        None,
        "How an adapter's first matrix is drawn. Default: as in peft; as in DeepSpeed-Chat under a main.py that is "
        "given no --lora_alpha.",
        follows=("lora_alpha",),
    )
    train_experts: bool = flag(False, "Under LoRA, train experts and routers in full. A resumed run keeps its own.")
    load_in_4bit: bool = flag(False, "Hold the frozen layers under LoRA in 4 bits (needs bitsandbytes).", fixed=True)

    _memory = Topic.MEMORY
    gpus: int | None = flag(
        None,
        "Ranks to start on this node, one for each GPU. Default: 1, or what a launcher starts.",
        at_least=1,
        at_most=64,
    )
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag(
        "auto",
        "Type of the weights. auto is fp32 on CPU, and bf16 on CUDA; "
        "fp16 on older cards, and for an fp16 model that bf16 harms.",
    )
    grad_accum_dtype: Literal["bf16", "fp32"] | None = flag(
        None, "Type of summed gradients. Default: the weights', or fp32 past 256 micro-batches in bf16.", fixed=True
    )
    offload: bool = flag(
        None, "Keep optimizer state in host RAM; under ZeRO-3, weights too. Default: planned.", fixed=True
    )
    micro_batch_tokens: int | None = flag(
        None, "Tokens in one forward pass; a shared one counts once. Default: planned.", at_least=1
    )
    recompute_layers: int | None = flag(None, "Layers to recompute in backward. Default: as few as fit.", at_least=0)
    offload_inputs: bool | None = flag(
        None, "Keep the inputs of recomputed layers in host RAM. Default: where a row does not fit otherwise."
    )
    tile_tokens: int | None = flag(
        None, "Tokens that a feed-forward block takes at a time; 0 for all. Default: planned.", at_least=0
    )
    compile_layers: bool = flag(False, "Run each layer's norms and feed-forward block through torch.compile.")
    gpu_memory_gib: float | None = flag(None, "Use no more of each card than this.", above=0)
    host_memory_gib: float | None = flag(None, "Plan for no more host RAM per node than this.", above=0)
    skip_memory_check: bool = flag(False, "Start even if the plan says that the run does not fit.")

    _saving = Topic.SAVING
    output_dir: str | None = flag(None, "Folder for the model, metrics and checkpoints. Default: a new one in output/.")
    save_format: Literal["safetensors", "bin"] = flag(
        "safetensors", "Format of the saved model; bin is DeepSpeed-Chat's layout."
    )
    save_steps: int = flag(0, "Write a resume checkpoint every so many updates.", at_least=0)
    save_minutes: float = flag(
        30.0, "Also write a checkpoint this often, and at the end, if the disk has room; 0 for neither.", at_least=0
    )
    save_total_limit: int = flag(
        None, "Checkpoints to keep. Default: 1, or 2 with --save_steps.", at_least=1, follows=("save_steps",)
    )
    keep_best: bool = flag(False, "Also keep a checkpoint of the update that evaluated best.")
    resume: bool = flag(
        False,
        "Continue the run in --output_dir, with its own value for any flag that is not given; skip it if it is done.",
    )
    max_runtime: float | None = flag(None, "Seconds after which the run saves a checkpoint and exits.", above=0)
    stall_timeout: float = flag(1800.0, "Seconds without progress after which a rank ends the job.", above=0)

    _logs = Topic.LOGS
    eval_steps: int = flag(0, "Evaluate on held-out rows every so many updates, and at the start and end.", at_least=0)
    enable_tensorboard: bool = flag(False, "Write TensorBoard logs below --tensorboard_path.")
    tensorboard_path: str | None = flag(None, "Folder for TensorBoard logs. Default: --output_dir.")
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
        if self.resume and not self.output_dir:
            raise UserError("--resume needs --output_dir, where checkpoints are kept.")
        for names in self.batch_flags:
            size = math.prod(getattr(self, name) for name in names)
            if size > LARGEST_BATCH:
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
    def has_adapters(self) -> bool:
        return any(getattr(self, name, 0) for name in RANKS)

    @property
    def sequence_tokens(self) -> int:
        """The most tokens that a sequence may have."""
        raise NotImplementedError

    @property
    def compute(self) -> ComputeConfig:
        """The flags that the engine and the plan need, which have the same names there."""
        return ComputeConfig(**{field.name: getattr(self, field.name) for field in fields(ComputeConfig)})

    @property
    def conventions(self) -> Mapping[str, Any]:
        return SCRIPT_DEFAULTS if self.is_script and self.has_original else COMMAND_DEFAULTS

    def derived_defaults(self) -> Iterator[tuple[str, Any]]:
        yield from super().derived_defaults()
        yield "offload", False
        yield "save_total_limit", 2 if self.save_steps else 1
        can_train_adapters_alone = self.has_adapters and not self.train_experts
        yield "only_optimize_lora", can_train_adapters_alone and self.conventions["only_optimize_lora"]
        yield "lora_start", self.conventions["lora_start"] if self.is_open("lora_alpha") else "peft"
        yield "lora_alpha", self.conventions["lora_alpha"]
        for prefix, (rate, lora_rate) in self.rates.items():
            is_for_adapters = self.only_optimize_lora and self.conventions is COMMAND_DEFAULTS
            if is_for_adapters and not self.is_open(f"{prefix}learning_rate"):
                lora_rate = getattr(self, f"{prefix}learning_rate")
            elif self.lora_start == "original":
                lora_rate = ORIGINAL_LORA_RATE
            yield f"{prefix}lora_learning_rate", lora_rate
            yield f"{prefix}learning_rate", rate

    @classmethod
    def default_in_words(cls, name: str) -> str:
        for prefix, (rate, lora_rate) in cls.rates.items():
            if name == f"{prefix}learning_rate":
                return f"{rate:g}"
            if name == f"{prefix}lora_learning_rate":
                return f"{lora_rate:g}, or {ORIGINAL_LORA_RATE:g} with --lora_start original"
        return super().default_in_words(name)

    @classmethod
    def resumed_values(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        if not (values.get("resume") and values.get("output_dir")):
            return {}
        stored = resumed.kept_flags(Path(values["output_dir"]), cls.command)
        outdated = cls.outdated(stored, values)
        kept = {}
        for declared in fields(cls):
            if declared.name in stored and declared.metadata:
                is_for_good = declared.metadata["fixed"] or "data_path" in declared.metadata["follows"]
                if is_for_good or declared.name not in outdated:
                    kept[declared.name] = stored[declared.name]
        return kept

    def used_values(self) -> dict[str, Any]:
        """With no adapters, their flags are left out. So is a folder that the run has named itself."""
        unused = {name for name, topic in self._topics.items() if topic is Topic.LORA and not self.has_adapters}
        unused = (unused | {"output_dir"}) - self.given
        return {name: value for name, value in super().used_values().items() if name not in unused}

    @property
    def added_token(self) -> str | None:
        return EOT_TOKEN if self.add_eot_token else None

    def warmup_updates(self, updates: int) -> int:
        if self.warmup_ratio is not None:
            return math.ceil(self.warmup_ratio * updates)
        return min(self.num_warmup_steps, updates // 10) if self.is_open("num_warmup_steps") else self.num_warmup_steps


@dataclass(frozen=True, kw_only=True)
class SupervisedConfig(RunConfig):
    """The flags of the steps that train one model on fixed text."""

    batch_flags = (("per_device_train_batch_size", "gradient_accumulation_steps"),)
    rates = {"": (2e-5, 2e-4)}

    _models = Topic.MODELS
    model_name_or_path: str = flag(MISSING, "Model folder, adapter folder or hub id.")
    dropout: float | None = flag(
        None, "Replaces the model's dropout rates.", at_least=0, at_most=1, off_switch="disable_dropout"
    )

    _data = Topic.DATA
    max_seq_len: int = flag(
        None, "Most tokens in a row. Default: as many as the data needs.", at_least=2, fixed=True, follows=SOURCES
    )

    _batches = Topic.BATCHES
    per_device_train_batch_size: int = flag(16, "Rows per rank in one batch.", at_least=1, fixed=True)

    _optimizer = Topic.OPTIMIZER
    learning_rate: float = flag(None, RATE_HELP, at_least=0)
    weight_decay: float = flag(0.0, "AdamW's decay, on matrices only.", at_least=0)

    _lora = Topic.LORA
    lora_dim: int = flag(0, "LoRA rank; 0 trains the whole model.", at_least=0, fixed=True)
    lora_module_name: str = flag(STOCK_SCOPE, SCOPE_HELP, fixed=True)
    lora_learning_rate: float = flag(
        None, LORA_RATE_HELP, at_least=0, follows=("learning_rate", "lora_alpha", "lora_start")
    )

    _memory = Topic.MEMORY
    zero_stage: ZeroStage = flag(None, "ZeRO stage. Default: planned.", fixed=True)

    _logs = Topic.LOGS
    per_device_eval_batch_size: int = flag(16, "Rows per rank in one batch of evaluation.", at_least=1)
    print_loss: bool = flag(False, "Print the loss of every update.")

    _no_effect = Topic.NO_EFFECT
    gradient_checkpointing: bool = flag(
        False, "layers are recomputed where memory requires it; --recompute_layers forces it.", no_effect=True
    )

    def derived_defaults(self) -> Iterator[tuple[str, Any]]:
        yield from super().derived_defaults()
        yield "max_seq_len", 512  # for a plan that has no data
        yield "zero_stage", 0
        if hasattr(self, "offload_reference_model"):
            yield "offload_reference_model", False

    @property
    def sequence_tokens(self) -> int:
        return self.max_seq_len
