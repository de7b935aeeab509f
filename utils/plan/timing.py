"""Counts the work of one update on one rank, phase by phase. docs/memory.md has the method."""

import math
from dataclasses import replace

from dschat.utils.chunks import Chunks
from dschat.utils.engine import zero
from dschat.utils.model.cost import Text
from dschat.utils.model.rates import Rates, Work
from dschat.utils.model.spec import ModelSpec
from dschat.utils.plan.estimate import FP32_BYTES, ROLLOUT, SCORING, STEP, TRAINING, Estimator
from dschat.utils.plan.footprint import Footprint
from dschat.utils.plan.workload import Lengths, RolloutLoad

# These are bytes for each element.
STEP_BYTES = 100  # Adam, the gradient's norm and clip, and the casts around them
OFFLOADED_STEP_BYTES = 36
FUSE_BYTES = 48  # to fuse an adapter, and to unfuse it

LAUNCHES_PER_GATHER = 25  # the host's time in ZeRO-3's hooks
CALLS_PER_LAYER_ON_SHARDS = 5
BLOCK_SHARE = 2 / 3  # of a layer's products, that are in its feed-forward block
TWIN_READS = 3  # without the kernel, attention reads a row's pages, writes a copy, and reads that


class UpdateWork:
    """The work of an update whose rows have these `lengths`."""

    def __init__(self, estimator: Estimator, chunks: Chunks, lengths: Lengths) -> None:
        self.estimator = estimator
        self.workload = estimator.workload
        self.ranks = estimator.machine.ranks
        self.chunks = chunks
        self.lengths = lengths
        self.others_share = (self.ranks - 1) / self.ranks  # of a sharded tensor, that other ranks hold

    def seconds(self, rates: Rates) -> dict[str, float]:
        if self.estimator.machine.nodes > 1:
            rates = replace(rates, link=min(rates.link, rates.network))
        workload = self.workload
        by_phase = {
            ROLLOUT: self._rollout(workload.rollouts) if workload.rollouts else [],
            SCORING: [self._scoring(spec) for spec in self._scoring_models()] + self._old_passes() + self._judging(),
            TRAINING: [self._training(spec) for spec in self.estimator.trained.values()],
            STEP: [self._step(spec) for spec in self.estimator.trained.values()],
        }
        return {phase: sum(map(rates.seconds, parts)) for phase, parts in by_phase.items() if parts}

    def _scoring_models(self) -> list[ModelSpec]:
        return [spec for spec in self.workload.models.values() if not spec.tuning and spec is not self.workload.main]

    def _old_passes(self) -> list[Work]:
        share = self.workload.rollouts.stale_share if self.workload.rollouts else self.workload.extra_passes
        return [self._scoring(spec) * share for spec in self.estimator.trained.values() if share]

    def _judging(self) -> list[Work]:
        """Beside the pass that every scoring model makes, a local judge writes its reasons."""
        load = self.workload.judge
        rollouts = self.workload.rollouts
        if not (load and rollouts):
            return []
        prompt, answer = self.lengths
        rows = min(load.slots, rollouts.rows / rollouts.group_size)
        step = self.estimator.footprints["judge"].cost.decode_step(rows, prompt + rollouts.group_size * answer)
        steps = load.reason_tokens * rollouts.rows_per_update / rows
        return [step * steps]

    def _text(self, items: float, shares_prompts: bool, pass_tokens: int) -> Text:
        workload = self.workload
        prompt, answer = self.lengths
        sequences = items if workload.rollouts else items * workload.sequences_per_item  # Few episodes branch.
        prompts = items / workload.group_size if shares_prompts else sequences
        tokens = prompts * prompt + sequences * answer
        pairs = prompts * prompt**2 / 2 + sequences * answer * (prompt + answer / 2)
        passes = min(math.ceil(items), math.ceil(tokens / pass_tokens))
        return Text(tokens, sequences * answer, pairs / tokens, passes)

    def _gather(self, spec: ModelSpec, model: Footprint) -> Work:
        """What it takes to bring in the weights for one pass."""
        if spec.zero_stage < 3:
            return Work()
        return Work(
            launches=LAUNCHES_PER_GATHER * model.tensors,
            bytes=8 * model.weight_bytes * self.others_share,
            link_bytes=model.weight_bytes * self.others_share,
            calls=model.tensors if self.ranks > 1 else 0,
            transferred_bytes=model.weight_bytes / self.ranks if spec.offload else 0,
        )

    def _scoring(self, spec: ModelSpec) -> Work:
        model = self.estimator.footprint_of(spec.role)
        rollouts = self.workload.rollouts
        items = rollouts.rows_per_update if rollouts else self.workload.items
        text = self._text(items, model.packs, self.chunks.scoring_tokens)
        work = model.cost.forward(text, with_adapters=False) + self._gather(spec, model) * text.passes
        if spec.offload and spec.zero_stage < 3 and not spec.tuning:
            work += Work(transferred_bytes=self.estimator.frozen_bytes(spec))
        return work

    def _stage(self, spec: ModelSpec) -> int:
        estimator = self.estimator
        return zero.working_stage(spec.zero_stage, estimator.dtype, spec.offload, estimator.config.grad_accum_dtype)

    def _training(self, spec: ModelSpec) -> Work:
        chunks = self.chunks
        model = self.estimator.footprints[spec.role]
        text = self._text(self.workload.items, model.trains_on_trees, chunks.micro_batch_tokens)
        if self.workload.has_text and spec is self.workload.main:
            text = text._replace(tokens=2 * text.tokens, read=text.read + text.tokens, passes=2 * text.passes)
        work = model.cost.training(text)

        layers = model.cost.forward(text._replace(read=0))
        recomputed = min(chunks.recompute_layers.get(spec.role, 0), model.layers)
        work += layers * (recomputed / model.layers)
        if self.estimator.is_tiled(model, text.tokens / text.passes, chunks):
            work += replace(layers, attention_flops=0) * BLOCK_SHARE
        if chunks.offload_inputs:
            work += Work(transferred_bytes=2 * text.tokens * recomputed * model.layer_input)
        return work + self._gather(spec, model) * 2 * text.passes + self._gradient_sums(spec, model, text.passes)

    def _gradient_sums(self, spec: ModelSpec, model: Footprint, passes: float) -> Work:
        """From stage 2 on, the ranks sum their gradients after each micro-batch. Below that, they do so once."""
        stage = self._stage(spec)
        gradient_bytes = model.trainable * self.estimator.itemsize
        reduction = Work(
            bytes=8 * gradient_bytes if stage or self.ranks > 1 else 0,
            launches=4 * len(model.trainable_shapes) if stage else 0,
            link_bytes=(1 if stage == 3 else 2) * gradient_bytes * self.others_share,
            calls=model.trainable / zero.bucket_elements(model.parameters) if self.ranks > 1 else 0,
            transferred_bytes=model.trainable * FP32_BYTES / self.ranks if spec.offload else 0,
        )
        return Work(bytes=3 * gradient_bytes) * (passes - 1) + reduction * (passes if stage >= 2 else 1)

    def _step(self, spec: ModelSpec) -> Work:
        model = self.estimator.footprints[spec.role]
        stage = self._stage(spec)
        itemsize = self.estimator.itemsize
        shard = model.trainable / self.ranks if stage else model.trainable
        work = Work(bytes=shard * STEP_BYTES)
        if spec.offload:
            work = Work(host_bytes=shard * OFFLOADED_STEP_BYTES, transferred_bytes=shard * itemsize)
        if stage in (1, 2):
            work += Work(link_bytes=model.trainable * itemsize * self.others_share)
        return work

    def _rollout(self, rollouts: RolloutLoad) -> list[Work]:
        """Every answer is taken to be equally long, and none is drafted."""
        chunks = self.chunks
        spec = self.workload.main
        actor = self.estimator.main
        prompt, answer = self.lengths
        is_fused = bool(chunks.fuse_bytes) or not actor.cost.adapters

        prompts = rollouts.rows / rollouts.group_size if actor.packs else rollouts.rows
        passes = min(prompts, math.ceil(prompts * prompt / chunks.prefill_tokens))
        prefill = actor.cost.forward(Text(prompts * prompt, 0, prompt / 2, passes), with_adapters=not is_fused)
        prefill += self._gather(spec, actor) * (1 if chunks.gather_actor else passes)
        if chunks.fuse_bytes:
            prefill += Work(bytes=actor.adapted * FUSE_BYTES)

        running: float = min(rollouts.rows, chunks.rollout_rows)
        if chunks.cache_tokens:  # Rows are evicted as they grow, so the cache is full for much of their time.
            running = min(running, max(1, chunks.cache_tokens / (prompt / rollouts.group_size + 0.75 * answer)))
        steps = answer * rollouts.rows / running
        decoding = self._decode_step(running, prompt + answer / 2, is_fused) * steps
        return [work * (rollouts.rows_per_update / rollouts.rows) for work in (prefill, decoding)]

    def _decode_step(self, rows: float, mean_length: float, is_fused: bool) -> Work:
        chunks = self.chunks
        spec = self.workload.main
        actor = self.estimator.main
        has_cuda = self.estimator.machine.has_cuda
        step = actor.cost.decode_step(rows, mean_length)
        if is_fused:
            step = replace(step, launches=step.launches - actor.adapter_operations)
        else:
            step += Work(flops=2 * actor.cost.adapters * rows, bytes=actor.cost.adapters * actor.cost.itemsize)
        if not (has_cuda and actor.packs and self.estimator.is_16_bit):
            step += Work(bytes=(TWIN_READS - 1) * rows * actor.cost.cached_bytes(mean_length))

        if chunks.on_shards:
            return step + Work(
                bytes=-actor.cost.weight_bytes(rows) * self.others_share,
                link_bytes=self.estimator.step_bytes(chunks),
                calls=CALLS_PER_LAYER_ON_SHARDS * actor.layers,
                transferred_bytes=actor.weight_bytes / self.ranks if spec.offload else 0,
            )
        if not chunks.gather_actor:
            return step + self._gather(spec, actor)
        return replace(step, launches=0, replayed=step.launches) if has_cuda and actor.packs else step
