"""A `Trainer` for a loop of your own, from a model's name and a small config."""

import os
import typing
from dataclasses import dataclass, replace

from dschat.utils import log
from dschat.utils.configs import ADAM_BETAS, MAX_GRAD_NORM, ComputeConfig, DtypeName, OptimizerConfig
from dschat.utils.data.format import Format
from dschat.utils.engine import zero
from dschat.utils.engine.building import Builder
from dschat.utils.engine.trainer import Trainer
from dschat.utils.errors import DoesNotFit, UserError
from dschat.utils.model.families import position_limit
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import choose_ending, find_tokenizer, vocabulary_size
from dschat.utils.model.spec import ModelSpec, Tuning, require_four_bit
from dschat.utils.plan.describing import verdict
from dschat.utils.plan.machine import detect
from dschat.utils.plan.planner import make_plan
from dschat.utils.plan.workload import RolloutLoad, Workload
from dschat.utils.rollout.sampling import Sampling

COLLECTIVE_TIMEOUT_S = 1800.0


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(ComputeConfig):
    """What `load_trainer` takes. A field that has the name of a flag means the same as that flag."""

    learning_rate: float = 1e-5  # unless `optim_step` is given another
    weight_decay: float = 0.0
    adam_betas: tuple[float, float] = ADAM_BETAS
    max_grad_norm: float = MAX_GRAD_NORM
    lora_dim: int = 0  # above 0, the adapters alone train
    lora_alpha: float = 32.0
    load_in_4bit: bool = False
    zero_stage: int = 0
    offload: bool = False
    with_reference: bool = False  # keeps the model as it started, in `trainer.reference`
    trust_remote_code: bool = False
    # The plan makes room for these. They limit nothing.
    max_prompt_seq_len: int = 512
    max_answer_seq_len: int = 512
    sequences_per_rank: int = 128  # in one rollout or update
    samples_per_prompt: int = 8

    def __post_init__(self) -> None:
        if self.dtype not in typing.get_args(DtypeName):
            raise UserError(f"dtype takes one of {', '.join(typing.get_args(DtypeName))}, not {self.dtype!r}.")
        if self.zero_stage not in (0, 1, 2, 3):
            raise UserError(f"zero_stage takes 0, 1, 2 or 3, not {self.zero_stage!r}.")
        for name in ("learning_rate", "weight_decay", "max_grad_norm", "lora_dim"):
            if not getattr(self, name) >= 0:
                raise UserError(f"{name} must be at least 0, not {getattr(self, name)}.")
        for name in (
            "lora_alpha",
            "max_prompt_seq_len",
            "max_answer_seq_len",
            "sequences_per_rank",
            "samples_per_prompt",
        ):
            if not getattr(self, name) > 0:
                raise UserError(f"{name} must be above 0, not {getattr(self, name)}.")
        if self.load_in_4bit and not self.lora_dim:
            raise UserError("load_in_4bit needs adapters to train. Add lora_dim, for example 16.")


def load_trainer(model: str | os.PathLike[str], config: TrainerConfig | None = None) -> Trainer:
    """Plans the memory, loads a language model from a folder or the hub, and checks its fast paths.

    Every rank calls it. Dropout is off, so that the trainer's log-probs are the sampler's.
    """
    config = config or TrainerConfig()
    zero.join_job(COLLECTIVE_TIMEOUT_S)
    source = ModelSource(os.fspath(model), "The model", config.trust_remote_code)
    tokenizer = find_tokenizer(source)
    ending = choose_ending(tokenizer, source, None, None)
    stop_ids = replace(Format.saved(source.record, tokenizer), stop_ids=ending.stop_ids).all_stop_ids

    workload = _workload(_spec(source, vocabulary_size(tokenizer), config), config)
    plan = make_plan(config, workload, detect(config))
    if not plan.fits:
        *shortfalls, _ = verdict(plan).splitlines()
        advice = "Try lora_dim, a higher zero_stage, offload or shorter lengths in the TrainerConfig."
        raise DoesNotFit("\n".join([*shortfalls, advice]))
    log.say(verdict(plan))

    optimizer = OptimizerConfig(adam_betas=config.adam_betas, max_grad_norm=config.max_grad_norm)
    builder = Builder(config, plan.chunks, optimizer, workload.sequence_tokens)
    sampling = Sampling(max_tokens=1, stop_ids=stop_ids, top_k=2, top_p=0.5)  # for the check, with each kind of draw
    reference = None
    if config.with_reference:
        trained, reference = builder.trained_with_reference(
            workload.main, workload.models["reference"], False, sampling
        )
    else:
        trained = builder.trained(workload.main, False, sampling)
    return Trainer(trained, plan.chunks, tokenizer, stop_ids, reference=reference)


def _spec(source: ModelSource, vocabulary: int, config: TrainerConfig) -> ModelSpec:
    if config.load_in_4bit:
        require_four_bit(source, config.zero_stage, prefix="")
    tuning = Tuning(
        prefix="",
        learning_rate=config.learning_rate,
        weight_decay=config.weight_decay,
        lora_dim=config.lora_dim,
        lora_alpha=config.lora_alpha,
        lora_learning_rate=config.learning_rate,
        only_lora=config.lora_dim > 0,
        lora_start="peft",
    )
    return ModelSpec(
        "actor",
        source,
        "language",
        vocabulary=vocabulary,
        tuning=tuning,
        zero_stage=config.zero_stage,
        offload=config.offload,
        four_bit=config.load_in_4bit,
        record=dict(source.record),
        only_real_tokens=True,
    )


def _workload(spec: ModelSpec, config: TrainerConfig) -> Workload:
    positions = position_limit(spec.source.config) or config.max_prompt_seq_len + config.max_answer_seq_len
    answer_tokens = min(config.max_answer_seq_len, max(positions // 2, positions - config.max_prompt_seq_len))
    prompt_tokens = min(config.max_prompt_seq_len, positions - answer_tokens)
    models = {"actor": spec}
    if config.with_reference:
        models["reference"] = spec.as_reference(offload=False)
    rollouts = RolloutLoad(
        prompt_tokens,
        answer_tokens,
        rows=config.sequences_per_rank,
        rows_per_update=config.sequences_per_rank,
        most_slots=None,
        group_size=config.samples_per_prompt,
    )
    return Workload(
        models,
        outputs={"actor": ""},
        items=config.sequences_per_rank,
        sequence_tokens=prompt_tokens + answer_tokens,
        rollouts=rollouts,
    )
