"""From a model's spec to a model that runs: load, check the fast paths, place or shard, wrap in an engine."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.configs import ComputeConfig, OptimizerConfig
from dschat.utils.engine import zero
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.trained import Trained
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.checks.training import check_training_paths, short_copy
from dschat.utils.model.compiling import compile_layers
from dschat.utils.model.experts import quantize_experts
from dschat.utils.model.families import family_of, output_width
from dschat.utils.model.files.loading import load_mapped, place, quiet_transformers, reference_of
from dschat.utils.model.lora import adapters_off, lora_layers, routed_weights
from dschat.utils.model.packed import Classifier, LanguageModel, PackedModel, has_dropout
from dschat.utils.model.precision import auto_dtype
from dschat.utils.model.small_sums import kernels_pass
from dschat.utils.model.spec import ModelSpec, Tuning
from dschat.utils.model.value_head import ValueHead
from dschat.utils.rollout.decode_check import DESCRIPTIONS, check_decoding
from dschat.utils.rollout.sampling import Sampling

PACKINGS = {
    "varlen": "fast path (packed, flash attention)",
    "each": "fast path (packed, attention sequence by sequence)",
    "plain": "plain path (padded)",
}


@dataclass(frozen=True)
class Builder:
    """Builds a run's models. Given a `Sampling`, it also checks how the model can decode with that."""

    config: ComputeConfig
    chunks: Chunks
    optimizer: OptimizerConfig = OptimizerConfig()
    sequence_tokens: int = 0  # at the longest

    @property
    def dtype(self) -> torch.dtype:
        """The type that the run's models usually have."""
        return ranks.resolve_dtype(self.config.dtype)

    def _dtype_of(self, spec: ModelSpec) -> torch.dtype:
        """Models from one source, such as an actor and its reference, get the same type."""
        if spec.source.run_dtype is None:
            is_open = self.config.dtype == "auto" and self.config.grad_accum_dtype != "bf16"
            with quiet_transformers():
                spec.source.run_dtype = auto_dtype(spec) if is_open else self.dtype
        return spec.source.run_dtype

    def _load(self, spec: ModelSpec, with_dropout: bool = False, sampling: Sampling | None = None) -> PackedModel:
        watchdog.enter(f"loading the {spec.role}")
        zero.require_support(self.dtype)
        dtype = self._dtype_of(spec)
        torch.manual_seed(self.config.seed)
        model = load_mapped(spec, dtype, ranks.device())
        if lora_layers(model):
            kernels_pass(dtype, ranks.device())
        if not isinstance(model, Classifier):
            with quiet_transformers():
                self._choose_paths(model, spec, with_dropout, sampling)
        if spec.four_bit_experts and model.paths.grouped_experts:
            quantize_experts(model, dtype, ranks.device())
        if spec.four_bit and any(weight.ndim == 3 for weight in routed_weights(model)):
            cause = "dschat does not run them itself" if spec.four_bit_experts else "of --train_experts"
            log.warn(f"--load_in_4bit leaves the {spec.role}'s experts as they are, because {cause}.")
        if spec.only_real_tokens and isinstance(model, LanguageModel):
            model.vocabulary = spec.vocabulary
        if spec.zero_stage == 3:
            zero.shard(model, dtype, spec.offload)
        else:
            place(model, dtype, ranks.device())
        return model

    def _choose_paths(self, model: PackedModel, spec: ModelSpec, with_dropout: bool, sampling: Sampling | None) -> None:
        short = short_copy(model, self._dtype_of(spec), ranks.device())
        short.paths = check_training_paths(short, spec.role, with_dropout)
        if 0 < model.rope_switch < self.sequence_tokens:  # which the plan expects
            log.say(f"Past {model.rope_switch} tokens, the {spec.role}'s rope changes, so sequences share no tokens.")
            short.paths = replace(short.paths, prefix_trees=False)
        line = f"The {spec.role} is {family_of(model.model).name}. Batches: {PACKINGS[short.paths.packing]}."
        if short.paths.fla:
            line += " Delta nets: fast path (fla)."
        if sampling and isinstance(short, LanguageModel):
            decoding = check_decoding(short, sampling, with_graphs=self.chunks.gather_actor)
            short.paths = replace(short.paths, decoding=decoding)
            line += f" Decoding: {DESCRIPTIONS[decoding]}."
        model.paths = short.paths
        log.say(line)

    def _tile(self, model: PackedModel) -> PackedModel:
        for block in model.tile(self.chunks.tile_tokens):
            if model.spec.zero_stage == 3:  # The block is then gathered once, however many tiles a rank has.
                zero.library().utils.set_z3_leaf_module(block, True)
        return model

    def _engine(self, model: PackedModel, spec: ModelSpec, with_dropout: bool) -> Trained:
        model.recompute(self.chunks.recompute_layers.get(spec.role, 0), self.chunks.offload_inputs)
        if self.config.compile_layers:
            compile_layers(model, spec)
        self._tile(model)
        if with_dropout and has_dropout(model):
            log.say(
                f"The {spec.role} trains with dropout, so its result depends on the ranks and the micro-batches, "
                "and training computes shared tokens again for each sequence."
            )
        assert spec.tuning is not None
        return Trained(
            model,
            spec.role,
            spec.tuning,
            self.optimizer,
            stage=spec.zero_stage,
            offload=spec.offload,
            grad_accum_dtype="fp32" if self.chunks.fp32_sums else self.config.grad_accum_dtype,
            with_dropout=with_dropout,
        )

    def value_head(self, actor: ModelSpec, tuning: Tuning) -> Trained:
        """A critic that is a line through the actor's last hidden states."""
        head = ValueHead(output_width(actor.source.config)).to(ranks.device())
        return Trained(head, "value head", tuning, self.optimizer, grad_accum_dtype=self.config.grad_accum_dtype)

    def trained(self, spec: ModelSpec, with_dropout: bool = True, sampling: Sampling | None = None) -> Trained:
        return self._engine(self._load(spec, with_dropout, sampling), spec, with_dropout)

    def frozen(self, spec: ModelSpec, sampling: Sampling | None = None) -> Frozen:
        return Frozen.of(self._tile(self._load(spec, sampling=sampling)), spec, self._dtype_of(spec))

    def trained_with_reference(
        self, spec: ModelSpec, reference: ModelSpec, with_dropout: bool = True, sampling: Sampling | None = None
    ) -> tuple[Trained, Frozen]:
        if spec.zero_stage == 3:  # sharded Parameters cannot belong to two engines
            trained = self.trained(spec, with_dropout, sampling)
            if spec.only_fresh_adapters_train:
                return trained, Frozen(trained.module, trained, partial(adapters_off, trained.module))
            return trained, self.frozen(reference)
        model = self._load(spec, with_dropout, sampling)
        copy = reference_of(model)
        shared = set(model.parameters())
        copied = [parameter for parameter in copy.parameters() if parameter not in shared]
        log.say(f"The reference shares the {spec.role}'s frozen weights, and copies {sum(map(torch.numel, copied)):,}.")
        if self.config.compile_layers:
            compile_layers(copy, reference)
        frozen = Frozen.of(self._tile(copy), reference, self._dtype_of(spec), copied)
        return self._engine(model, spec, with_dropout), frozen
