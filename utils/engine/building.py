"""From a model's spec to a model that runs: load, check the fast paths, place or shard, wrap in an engine."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from dschat.utils import log
from dschat.utils.config import RunConfig
from dschat.utils.engine import zero
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.trained import Trained
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.checks import check_training_paths, short_copy
from dschat.utils.model.compiling import compile_layers
from dschat.utils.model.experts import quantize_experts
from dschat.utils.model.families import family_of
from dschat.utils.model.files.loading import load_mapped, place, quiet_transformers, reference_of
from dschat.utils.model.lora import adapters_off, routed_weights
from dschat.utils.model.packed import Classifier, LanguageModel, PackedModel, has_dropout
from dschat.utils.model.spec import ModelSpec
from dschat.utils.packing import Chunks
from dschat.utils.rollout.decode_check import DESCRIPTIONS, check_decoding
from dschat.utils.rollout.sampler import Sampling

PACKINGS = {
    "varlen": "fast path (packed, flash attention)",
    "each": "fast path (packed, attention sequence by sequence)",
    "plain": "plain path (padded)",
}


@dataclass(frozen=True)
class Builder:
    config: RunConfig
    chunks: Chunks
    updates: int

    @property
    def dtype(self) -> torch.dtype:
        return ranks.resolve_dtype(self.config.dtype)

    def _load(self, spec: ModelSpec, with_dropout: bool = False, sampling: Sampling | None = None) -> PackedModel:
        watchdog.enter(f"loading the {spec.role}")
        zero.require_support(self.dtype)
        torch.manual_seed(self.config.seed)
        model = load_mapped(spec, self.dtype, ranks.device())
        if not isinstance(model, Classifier):
            with quiet_transformers():
                self._choose_paths(model, spec, with_dropout, sampling)
        if spec.four_bit_experts and model.paths.own_experts:
            quantize_experts(model, self.dtype, ranks.device())
        if spec.four_bit and any(own.ndim == 3 for own in routed_weights(model)):
            cause = "dschat does not run them itself" if spec.four_bit_experts else "of --train_experts"
            log.warn(f"--load_in_4bit leaves the {spec.role}'s experts as they are, because {cause}.")
        if spec.zero_stage == 3:
            zero.shard(model, self.dtype, spec.offload)
        else:
            place(model, self.dtype, ranks.device())
        return model

    def _choose_paths(self, model: PackedModel, spec: ModelSpec, with_dropout: bool, sampling: Sampling | None) -> None:
        short = short_copy(model, self.dtype, ranks.device())
        short.paths = check_training_paths(short, spec.role, with_dropout)
        if 0 < model.rope_switch < getattr(self.config, "sequence_tokens", 0):  # which the plan expects
            log.say(f"Past {model.rope_switch} tokens, the {spec.role}'s rope changes, so sequences share no tokens.")
            short.paths = replace(short.paths, prefix_trees=False)
        line = f"The {spec.role} is {family_of(model.model).name}. Batches: {PACKINGS[short.paths.packing]}."
        if sampling and isinstance(short, LanguageModel):
            decoding = check_decoding(short, sampling, with_graphs=self.chunks.gather_actor)
            short.paths = replace(short.paths, decoding=decoding)
            line += f" Decoding: {DESCRIPTIONS[decoding]}."
        model.paths = short.paths
        log.say(line)

    def _engine(self, model: PackedModel, spec: ModelSpec, with_dropout: bool) -> Trained:
        model.recompute(self.chunks.recompute_layers.get(spec.role, 0))
        if self.config.compile_layers:
            compile_layers(model, spec)
        if with_dropout and has_dropout(model):
            log.say(
                f"The {spec.role} trains with dropout, so its result depends on the ranks and the micro-batches, "
                "and training computes shared tokens again for each sequence."
            )
        return Trained.of(model, spec, self.config, self.updates, with_dropout)

    def trained(self, spec: ModelSpec, with_dropout: bool = True, sampling: Sampling | None = None) -> Trained:
        return self._engine(self._load(spec, with_dropout, sampling), spec, with_dropout)

    def frozen(self, spec: ModelSpec, sampling: Sampling | None = None) -> Frozen:
        return Frozen.of(self._load(spec, sampling=sampling), spec, self.dtype)

    def trained_with_reference(
        self, spec: ModelSpec, reference: ModelSpec, with_dropout: bool = True, sampling: Sampling | None = None
    ) -> tuple[Trained, Frozen]:
        if spec.zero_stage == 3:  # sharded Parameters cannot belong to two engines
            trained = self.trained(spec, with_dropout, sampling)
            if spec.only_fresh_adapters_train:
                return trained, Frozen(trained.module, trained, partial(adapters_off, trained.module))
            return trained, self.frozen(reference)
        model = self._load(spec, with_dropout, sampling)
        copy, shared = reference_of(model), set(model.parameters())
        own = [parameter for parameter in copy.parameters() if parameter not in shared]
        log.say(f"The reference shares the {spec.role}'s frozen weights, and copies {sum(map(torch.numel, own)):,}.")
        if self.config.compile_layers:
            compile_layers(copy, reference)
        frozen = Frozen.of(copy, reference, self.dtype, own)
        return self._engine(model, spec, with_dropout), frozen
