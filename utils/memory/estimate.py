"""Bytes by phase and part, on each GPU and on each node, for given chunk sizes. docs/memory.md has the method."""

from collections import Counter
from dataclasses import dataclass

from dschat.utils.config import RunConfig
from dschat.utils.engine import zero
from dschat.utils.job.ranks import DTYPES
from dschat.utils.memory import pinning
from dschat.utils.memory.footprint import Footprint, footprint
from dschat.utils.memory.machine import GIB, Machine
from dschat.utils.memory.workload import Workload
from dschat.utils.model import fusing
from dschat.utils.model.files import weight_files
from dschat.utils.model.logprobs import slice_tokens
from dschat.utils.model.lora import is_adapter
from dschat.utils.model.recurrence.strands import WORKING_BYTES
from dschat.utils.model.spec import ModelSpec
from dschat.utils.packing import Chunks
from dschat.utils.rollout.looks import GROWTH
from dschat.utils.rollout.scheduler import PAGE_TOKENS, states_for

LOAD, ROLLOUT, SCORING, TRAINING, STEP, SAVE = PHASES = (
    "load",
    "rollout",
    "scoring",
    "training",
    "optimizer step",
    "save",
)
PARTS = (
    "weights", "gradients", "optimizer", "reference", "teacher", "reward", "critic", "EMA", "towers", "KV cache",
    "recurrent states", "activations", "fuse state", "graph pool", "communication buffers", "conversion", "pinning",
    "already in use", "overhead",
)  # fmt: skip
PROCESS_BYTES = {False: 0.62 * GIB, True: 3.0 * GIB}  # Python and its libraries, by whether CUDA's are among them
PhaseBytes = dict[str, Counter[str]]  # bytes by phase, then part


@dataclass(frozen=True)
class Estimate:
    gpu: PhaseBytes
    host: PhaseBytes

    @staticmethod
    def peak(table: PhaseBytes) -> tuple[str, float]:
        return max(((phase, sum(parts.values())) for phase, parts in table.items()), key=lambda pair: pair[1])


class Estimator:
    def __init__(self, config: RunConfig, workload: Workload, machine: Machine) -> None:
        self.config, self.workload, self.machine = config, workload, machine
        self.dtype = DTYPES.get(config.dtype, machine.auto_dtype)
        self.size = self.dtype.itemsize
        self.summed = 4 if config.grad_accum_dtype == "fp32" else self.size  # bytes of a summed gradient
        self.trained = {role: spec for role, spec in workload.models.items() if spec.tuning}
        self.prints = {role: self._footprint(spec) for role, spec in workload.models.items() if role != "reference"}
        self.main = self.prints[workload.main.role]
        self.trains_on_trees = all(self.prints[role].trains_on_trees for role in self.trained)
        self._pinning: dict[bool, int] = {}
        self.phases = [
            phase for phase in PHASES
            if (phase != ROLLOUT or workload.rollouts) and (phase != SCORING or len(workload.models) > 1)
            and (phase not in (TRAINING, STEP, SAVE) or self.trained)
        ]  # fmt: skip

    def _footprint(self, spec: ModelSpec) -> Footprint:
        with_dropout = bool(spec.dropout) or (spec.dropout is None and not self.workload.rollouts)
        return footprint(spec, self.dtype, self.workload.sequence_tokens, with_dropout, self.machine.has_cuda)

    @property
    def notes(self) -> list[str]:
        """What had to be assumed."""
        untraced = [role for role, model in self.prints.items() if not model.is_traced]
        guesses = [
            f"The plan could not trace the {role}, so its activations and cache are high guesses." for role in untraced
        ]
        return [*self.workload.notes, *guesses]

    def computed_tokens(self, items: int) -> int:
        """In training, at the longest. A batch may start within a group, unless one rank takes even parts of each."""
        load = self.workload
        may_straddle = self.machine.ranks > 1 or load.group_size % load.items > 0
        return load.tree_tokens(items, may_straddle) if self.trains_on_trees else items * load.item_tokens

    def estimate(self, chunks: Chunks) -> Estimate:
        self._gpu: PhaseBytes = {phase: Counter() for phase in self.phases}
        self._host: PhaseBytes = {phase: Counter() for phase in self.phases}
        for role, spec in self.workload.models.items():
            if spec.tuning:
                self._trained_state(spec, self.prints[role], chunks)
            else:
                self._frozen_state(spec)
        self._passes(chunks)
        if self.workload.rollouts:
            self._rollout(chunks)
        self._loading_and_saving()
        if self.machine.has_cuda:
            if (accumulates := self._accumulates(chunks)) not in self._pinning:  # nothing else in the chunks matters
                self._pinning[accumulates] = pinning.rounding(self.pinned_blocks(chunks))
            self._add("pinning", self._pinning[accumulates], on_host=True)
        self._add("overhead", self.machine.untracked_gpu_bytes)
        self._add("overhead", PROCESS_BYTES[self.machine.has_cuda], on_host=True)
        self._add("already in use", self.machine.used_gpu_bytes)
        beyond_libraries = self.machine.used_host_bytes - PROCESS_BYTES[self.machine.has_cuda]
        self._add("already in use", max(0, beyond_libraries), on_host=True)
        for phase in self.phases:
            if not self.machine.has_cuda:
                self._host[phase].update(self._gpu[phase])
            for part in self._host[phase]:
                self._host[phase][part] *= self.machine.ranks_per_node
        if SAVE in self.phases:
            self._host[SAVE]["overhead"] += self._held_by_writer()
        return Estimate(self._gpu, self._host)

    def _add(self, part: str, size: float, *phases: str, on_host: bool = False) -> None:
        """To every phase, unless some are named."""
        table = self._host if on_host else self._gpu
        for phase in table.keys() & (phases or self.phases):
            table[phase][part] += int(size)

    def pinned_blocks(self, chunks: Chunks) -> list[int]:
        """Of one rank. Their own bytes are counted under the parts that they hold."""
        blocks, ranks, main = [], self.machine.ranks, self.workload.main
        for role, spec in self.workload.models.items():
            model = self.prints.get(role, self.main)
            if spec.offload and spec.tuning:
                sums = self.summed, self._accumulates(chunks)
                blocks += pinning.optimizer_blocks(model, ranks, spec.zero_stage, self.size, *sums)
            if spec.offload and spec.zero_stage == 3 and not (role == "reference" and main.only_fresh_adapters_train):
                frozen = {**model.frozen_shapes, **({} if spec.tuning else model.trainable_shapes)}
                shapes = [shape for name, shape in frozen.items() if main.source.adapter or not is_adapter(name)]
                blocks += pinning.shard_blocks(shapes, ranks, self.size)
        return blocks

    def _weights(self, part: str, spec: ModelSpec, model: Footprint) -> None:
        is_sharded = spec.zero_stage == 3
        self._add(part, model.weight_bytes / self.machine.ranks**is_sharded, on_host=spec.offload and is_sharded)

    def _gathered_bytes(self, model: Footprint) -> float:
        """Under ZeRO-3: the layer in use, the embeddings, and what is prefetched or kept for reuse."""
        ahead = 2 * zero.bucket_elements(model.parameters)
        return min(model.parameters, model.layer_parameters + model.largest_tensor + ahead) * self.size

    def _trained_state(self, spec: ModelSpec, model: Footprint, chunks: Chunks) -> None:
        names = ("weights", "gradients", "optimizer")
        weights, gradients, optimizer = names if spec is self.workload.main else (spec.role,) * 3
        stage = zero.working_stage(spec.zero_stage, self.dtype, spec.offload, self.config.grad_accum_dtype)
        whole, size, summed = model.trainable, self.size, self.summed
        own = whole / self.machine.ranks ** (stage > 0)
        group = min(own, zero.GROUP_ELEMENTS + model.largest_trainable / self.machine.ranks)
        bucket = max(zero.bucket_elements(model.parameters), model.largest_trainable) * size
        has_masters = stage > 0 or size < 4
        after_load = [phase for phase in self.phases if phase != LOAD]
        self._weights(weights, spec, model)
        self._add(optimizer, own * 4 * has_masters, on_host=spec.offload)
        self._add(optimizer, own * 8, *after_load, on_host=spec.offload)

        if spec.offload:
            self._add(gradients, own * (4 + summed * (stage == 3 or self._accumulates(chunks))), on_host=True)
            self._add(optimizer, own * size * (stage < 3), on_host=True)  # the stepped weights, on their way back
            self._add(gradients, whole * summed * (stage == 1), TRAINING)
        elif stage == 3:
            self._add(gradients, own * summed)
            self._add(gradients, group * 4, STEP)
        elif stage == 1 and summed > size:  # DeepSpeed's BF16 optimizer keeps whole fp32 gradients
            self._add(gradients, whole * 4)
            self._add(gradients, whole * size, TRAINING)
        else:
            held = own * summed if stage == 2 else whole * size
            self._add(gradients, held * (2 if stage == 2 and self._accumulates(chunks) else 1), TRAINING)
            in_step = whole * (size + 4 * has_masters) if stage == 0 else own * summed + group * (size + 4 * (size < 4))
            self._add(gradients, in_step, STEP)
        if stage > 0 or self.machine.ranks > 1:
            buckets = 2 + zero.overlaps_reduction(stage, self.machine.ranks, self.machine.has_cuda)
            self._add("communication buffers", buckets * bucket if stage else min(whole, 5e8) * size, TRAINING)
        if stage == 3:
            self._add("communication buffers", self._gathered_bytes(model), TRAINING)
        if spec is self.workload.main and self.workload.has_ema:
            self._add("EMA", whole * 4 / self.machine.ranks ** (stage == 3), on_host=spec.offload)

    def _accumulates(self, chunks: Chunks) -> bool:
        has_text = bool(getattr(self.config, "unsupervised_dataset_name", None))
        load = self.workload
        return has_text or self.computed_tokens(load.items) > max(chunks.micro_batch_tokens, load.item_tokens)

    def _frozen_state(self, spec: ModelSpec) -> None:
        main = self.workload.main
        model = self.prints.get(spec.role, self.main)
        if spec.role == "reference" and main.zero_stage == 3 and main.only_fresh_adapters_train:
            return
        own = model.weight_bytes
        if spec.role == "reference":
            not_copied = model.adapters * (not main.source.adapter)
            own = ((model.parameters if spec.zero_stage == 3 else model.trainable) - not_copied) * self.size
        part = "weights" if spec is main else spec.role
        if spec.zero_stage == 3:
            self._add(part, own / self.machine.ranks, on_host=spec.offload)
        else:
            self._add(part, own, on_host=spec.offload)
            self._add(part, own * (spec.offload and self.machine.has_cuda), LOAD, SCORING)

    def _head_bytes(self, model: Footprint, tokens: float) -> float:
        """One slice of logits and two results in fp32, and in 16 bits their gradient."""
        if not model.vocabulary:
            return 0
        widened = 4 * model.largest_tensor * (self.size < 4 and not self.machine.has_cuda)  # the head's weight
        if model.whole_logits:  # of the prompts too, and several times over in forward and backward
            return widened + tokens * model.vocabulary * 28
        rows = min(tokens, slice_tokens(model.vocabulary, self.machine.has_cuda))
        return widened + rows * model.vocabulary * (12 + self.size * (self.size < 4))

    def _working_bytes(self, model: Footprint, tokens: float) -> float:
        return tokens * model.working + min(tokens * model.scan_per_token, WORKING_BYTES[self.machine.has_cuda])

    def _tree_bytes(self, model: Footprint, tokens: int, chunks: Chunks) -> int:
        """Its gathered keys. Any rows may turn out to share a system prompt, so every plan leaves room for this."""
        return min(chunks.keys_per_token * tokens, self.workload.update_tokens) * model.gathered_key * model.packs

    def _passes(self, chunks: Chunks) -> None:
        load = self.workload
        tokens = min(max(chunks.micro_batch_tokens, load.item_tokens), self.computed_tokens(load.items))
        has_groups = self.trains_on_trees and load.group_size > 1
        tokens -= 0 if has_groups else tokens % load.item_tokens
        read = tokens * (load.rollouts.answer_tokens / load.sequence_tokens if load.rollouts and not has_groups else 1)
        transients = []
        for role in self.trained:
            model = self.prints[role]
            recomputed = min(chunks.recompute_layers.get(role, 0), model.layers)
            scores = 0 if self.machine.has_cuda else model.attention_dropout_heads * load.sequence_tokens * 12
            layer = model.kept_per_layer + scores
            kept = (model.layers - recomputed) * layer + (recomputed + 3) * model.layer_input
            # In a lone micro-batch, gradients appear only as activations go. Half, in case uneven rows make it two.
            spec, is_lone = load.models[role], not self._accumulates(chunks)
            overlaps = is_lone and spec.zero_stage < 2 and not spec.offload
            self._add(
                "activations", tokens * kept - overlaps * min(tokens * kept / 2, model.trainable * self.size), TRAINING
            )
            gathered = self._tree_bytes(model, tokens, chunks) * model.trains_on_trees
            backward = max(self._working_bytes(model, tokens), gathered) + tokens * layer * (recomputed == model.layers)
            head = self._head_bytes(model, tokens if model.whole_logits else read)
            transients += [head + model.trainable_head * self.size, backward]
        self._add("activations", max(transients, default=0), TRAINING)

        scored = min(max(chunks.scoring_tokens, load.item_tokens), load.update_tokens)
        forward = max(
            max(
                self._working_bytes(model, scored),
                self._tree_bytes(model, scored, chunks),
                self._head_bytes(model, scored),
            )
            for model in self.prints.values()
        )
        self._add("activations", forward, SCORING)
        sharded = [self.prints.get(role, self.main) for role, spec in load.models.items() if spec.zero_stage == 3]
        self._add("communication buffers", max(map(self._gathered_bytes, sharded), default=0), SCORING)

    def cache_tokens(self, slots: int, prefill_tokens: int, answer_share: float = 1.0) -> int:
        """For full slots, and for the rows that are prefilled ahead of them."""
        rollouts = self.workload.rollouts
        assert rollouts is not None
        if not self.main.packs:
            return slots * self.workload.sequence_tokens
        ahead = min(rollouts.rows - slots, prefill_tokens // rollouts.prompt_tokens)
        needed = rollouts.cache_tokens(slots, answer_share) + rollouts.cache_tokens(ahead, 0)
        return max(needed, rollouts.cache_tokens(1))

    def step_bytes(self, chunks: Chunks) -> float:
        """The most that a rank receives from the others in a decode step, where the actor is not gathered."""
        actor, ranks = self.main, self.machine.ranks
        activations = chunks.rollout_rows * (ranks * actor.travelling * self.size + actor.vocabulary * 4)
        return (activations if chunks.on_shards else actor.weight_bytes) * (ranks - 1) / ranks

    def _cache(self, chunks: Chunks, slots: int) -> None:
        actor, length = self.main, self.workload.sequence_tokens
        tokens = in_window = chunks.cache_tokens or slots * length
        if actor.packs:
            in_window = min(tokens, int(GROWTH * (slots * (actor.window + 3 * PAGE_TOKENS) + chunks.prefill_tokens)))
        self._add("KV cache", (actor.kv - actor.sliding_kv) * tokens + actor.sliding_kv * in_window, ROLLOUT)
        # torch gathers a layer's pages and states row by row; with the kernels, a tensor is only copied as it grows.
        has_kernel = self.machine.has_cuda and self.size < 4
        self._add("KV cache", actor.widest_kv * (tokens / 2 if has_kernel else slots * length), ROLLOUT)
        assert self.workload.rollouts is not None
        rows = min(states_for(slots), self.workload.rollouts.rows)
        self._add("recurrent states", (rows + 1) * actor.row_states + 2 * rows * actor.widest_state, ROLLOUT)

    def _rollout(self, chunks: Chunks) -> None:
        load, actor, spec = self.workload, self.main, self.workload.main
        assert load.rollouts is not None
        rows = min(load.rollouts.rows, chunks.rollout_rows)
        prefill = rows * load.rollouts.prompt_tokens
        if actor.packs:  # an evicted row is prefilled with its answer so far
            prefill = min(load.rollouts.rows * load.sequence_tokens, max(chunks.prefill_tokens, load.sequence_tokens))
        self._cache(chunks, rows)
        everyones = rows * self.machine.ranks * chunks.on_shards
        working = self._working_bytes(actor, max(prefill, everyones))
        self._add("activations", max(working, rows * actor.vocabulary * 24), ROLLOUT)
        if self.machine.has_cuda and actor.packs and chunks.gather_actor:  # it is never given back
            self._add(
                "graph pool", rows * (actor.working + actor.all_experts_row + actor.vocabulary * 24), *self.phases[1:]
            )
        if spec.zero_stage == 3:
            gathered = actor.weight_bytes if chunks.gather_actor else self._gathered_bytes(actor)
            if chunks.on_shards:
                gathered = (actor.parameters - actor.staying + 2 * actor.largest_tensor) * self.size
            self._add("communication buffers", gathered * (self.machine.ranks > 1 or spec.offload), ROLLOUT)
        if spec.zero_stage < 3 or chunks.gather_actor:
            slices = 3 * self.size * min(fusing.SLICE_ELEMENTS, actor.layer_parameters / fusing.MIN_SLICES)
            self._add("fuse state", (chunks.fuse_bytes + slices) * bool(actor.adapted), ROLLOUT)
            self._add("fuse state", actor.joinable * self.size * chunks.join_projections, ROLLOUT)

    def _loading_and_saving(self) -> None:
        """Mapped weight files are left out: the system drops their pages when RAM is short."""
        check = (self.main.checked_layers * self.main.layer_parameters + 2 * self.main.largest_tensor) * self.size
        self._add("overhead", min(check, self.main.weight_bytes), LOAD)
        self._add("overhead", 2 * self.main.largest_tensor * self.size, SAVE)
        self._add("towers", sum(model.aside_bytes for model in self.prints.values()), on_host=True)
        self._add("conversion", max(model.converted_bytes for model in self.prints.values()), LOAD, on_host=True)
        # peft draws fresh adapters in fp32 on the host, whole on every rank.
        self._add("overhead", self.main.adapters * 4, LOAD, on_host=True)

    def _held_by_writer(self) -> int:
        whole = self.main.parameters * self.size
        merged = whole if self.config.save_format == "bin" else min(whole, weight_files.SHARD_BYTES)
        return max(merged, self.main.trainable * self.size * bool(self.main.adapters)) * bool(self.config.output_dir)

    def disk_bytes(self) -> tuple[float, float]:
        """Of the saved models, and of one checkpoint."""
        models = checkpoint = 0.0
        for role, spec in self.trained.items():
            model, has_ema = self.prints[role], self.workload.has_ema and spec is self.workload.main
            models += (model.parameters + model.trainable * bool(model.adapters)) * self.size * (1 + has_ema)
            checkpoint += model.trainable * (12 + 4 * has_ema)
        return models, checkpoint
