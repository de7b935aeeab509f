"""Estimates a run's bytes by phase and part, on each GPU and each node. docs/memory.md has the method."""

from collections import Counter
from dataclasses import dataclass

from dschat.utils.chunks import Chunks
from dschat.utils.configs import ComputeConfig
from dschat.utils.engine import zero
from dschat.utils.job.ranks import DTYPES
from dschat.utils.model import merging
from dschat.utils.model.files import weight_files
from dschat.utils.model.host_inputs import PIECE_BYTES
from dschat.utils.model.logprobs import slice_tokens
from dschat.utils.model.lora import is_adapter
from dschat.utils.model.recurrence.segments import WORKING_BYTES
from dschat.utils.model.spec import ModelSpec
from dschat.utils.plan import pinning
from dschat.utils.plan.footprint import Footprint, footprint
from dschat.utils.plan.machine import GIB, Machine
from dschat.utils.plan.workload import JudgeLoad, RolloutLoad, Workload
from dschat.utils.rollout.decode_loop import GROWTH
from dschat.utils.rollout.draft_policy import most_step_tokens
from dschat.utils.rollout.prefill_passes import piece_tokens
from dschat.utils.rollout.scheduler import PAGE_TOKENS, states_for

LOAD = "load"
ROLLOUT = "rollout"
SCORING = "scoring"
TRAINING = "training"
STEP = "optimizer step"
SAVE = "save"
PARTS = (
    "weights",
    "gradients",
    "optimizer",
    "reference",
    "teacher",
    "reward",
    "judge",
    "critic",
    "EMA",
    "samples",
    "towers",
    "KV cache",
    "recurrent states",
    "activations",
    "fuse state",
    "graph pool",
    "communication buffers",
    "conversion",
    "pinning",
    "already in use",
    "overhead",
)
# The host RAM that Python and its libraries take in each rank.
PROCESS_BYTES_ON_CPU = 0.62 * GIB
PROCESS_BYTES_WITH_CUDA = 3.0 * GIB
FP32_BYTES = 4
# A token of a sample takes a place in a list, up to five numbers in fp32, and its text twice over.
SAMPLE_BYTES_PER_TOKEN = 8 + 5 * FP32_BYTES + 2 * 4
SAMPLING_BYTES = 24  # that drawing a token takes, for each entry of the vocabulary
ADAM_MOMENT_BYTES = 2 * FP32_BYTES
PhaseBytes = dict[str, Counter[str]]  # bytes by phase, then part


@dataclass(frozen=True)
class Estimate:
    """The bytes that a run needs on each GPU, and in the host RAM of each node."""

    gpu: PhaseBytes
    host: PhaseBytes

    @staticmethod
    def peak(table: PhaseBytes) -> tuple[str, float]:
        """Returns the phase that needs the most memory, and its bytes."""
        totals = {phase: sum(parts.values()) for phase, parts in table.items()}
        return max(totals.items(), key=lambda item: item[1])


def _phases_of(workload: Workload) -> list[str]:
    phases = [LOAD]
    if workload.decoding:
        phases.append(ROLLOUT)
    if len(workload.models) > 1 or workload.judge:
        phases.append(SCORING)
    if any(spec.tuning for spec in workload.models.values()):
        phases += [TRAINING, STEP, SAVE]
    return phases


class Estimator:
    """Estimates the memory that a workload needs on a machine, for any chunk sizes.

    `estimate` starts two empty tables, and each `_add_*` method adds one kind of memory to them.
    """

    def __init__(self, config: ComputeConfig, workload: Workload, machine: Machine) -> None:
        self.config = config
        self.workload = workload
        self.machine = machine
        self.dtype = DTYPES.get(config.dtype, machine.auto_dtype)
        self.itemsize = self.dtype.itemsize
        self.is_16_bit = self.itemsize < FP32_BYTES
        # Gradients are summed over the micro-batches in a type of this many bytes.
        self.sum_itemsize = FP32_BYTES if config.grad_accum_dtype == "fp32" else self.itemsize
        self.trained = {role: spec for role, spec in workload.models.items() if spec.tuning}
        self.footprints = {role: self._measure(spec) for role, spec in workload.models.items() if role != "reference"}
        self.main = self.footprints[workload.main.role]
        self.trains_on_trees = all(self.footprints[role].trains_on_trees for role in self.trained)
        self.phases = _phases_of(workload)
        self._pinning_bytes: dict[bool, int] = {}  # by whether gradients are accumulated

    def _measure(self, spec: ModelSpec) -> Footprint:
        with_dropout = not self.workload.rollouts if spec.dropout is None else bool(spec.dropout)
        return footprint(
            spec,
            self.dtype,
            tokens=self.workload.sequence_tokens,
            with_dropout=with_dropout,
            on_cuda=self.machine.has_cuda,
        )

    def footprint_of(self, role: str) -> Footprint:
        """The reference is a copy of the main model, so it has that model's footprint."""
        return self.footprints.get(role, self.main)

    @property
    def notes(self) -> list[str]:
        """Sentences that tell the user what the plan had to assume."""
        guesses = [
            f"The plan could not trace the {role}, so its activations and cache are high guesses."
            for role, model in self.footprints.items()
            if not model.is_traced
        ]
        return [*self.workload.notes, *guesses]

    def computed_tokens(self, items: int) -> int:
        """Returns the most tokens that training computes for so many items."""
        workload = self.workload
        if not self.trains_on_trees:
            return items * workload.item_tokens
        # A batch may start within a group, unless a single rank takes even parts of each group.
        may_straddle = self.machine.ranks > 1 or workload.group_size % workload.items > 0
        return workload.tree_tokens(items, may_straddle)

    def _accumulates(self, chunks: Chunks) -> bool:
        """Whether an update sums the gradients of several backward passes."""
        workload = self.workload
        micro_batch_tokens = max(chunks.micro_batch_tokens, workload.item_tokens)
        return workload.has_text or self.computed_tokens(workload.items) > micro_batch_tokens

    def estimate(self, chunks: Chunks) -> Estimate:
        self._gpu: PhaseBytes = {phase: Counter() for phase in self.phases}
        self._host: PhaseBytes = {phase: Counter() for phase in self.phases}
        for role, spec in self.workload.models.items():
            if spec.tuning:
                self._add_trained_model(spec, self.footprints[role], chunks)
            else:
                self._add_frozen_model(spec)
        self._add_training_pass(chunks)
        self._add_scoring_pass(chunks)
        if self.workload.decoding:
            self._add_rollout(self.workload.decoding, chunks)
        if self.workload.judge:
            self._add_judging(self.workload.judge, chunks)
        self._add_loading_and_saving()
        if self.machine.has_cuda:
            self._add_pinning(chunks)
        self._add_process()

        # So far both tables count one rank. The host's table is for a whole node.
        for phase in self.phases:
            if not self.machine.has_cuda:
                self._host[phase].update(self._gpu[phase])
            for part in self._host[phase]:
                self._host[phase][part] *= self.machine.ranks_per_node
        if SAVE in self.phases:
            self._host[SAVE]["overhead"] += self._writer_bytes()
        return Estimate(self._gpu, self._host)

    def _add(self, part: str, size: float, *phases: str, on_host: bool = False) -> None:
        """Adds bytes to a part in the named phases, or in every phase if none is named."""
        table = self._host if on_host else self._gpu
        for phase in table.keys() & (phases or self.phases):
            table[phase][part] += int(size)

    # Weights, gradients and optimizer states.

    def _per_rank(self, amount: float, is_sharded: bool) -> float:
        return amount / self.machine.ranks if is_sharded else amount

    def _gathered_bytes(self, model: Footprint) -> float:
        """ZeRO-3 holds the layer in use, the embeddings, and what it prefetches or keeps for reuse."""
        prefetched = 2 * zero.bucket_elements(model.parameters)
        elements = model.layer_parameters + model.largest_tensor + prefetched
        return min(model.parameters, elements) * self.itemsize

    def _add_trained_model(self, spec: ModelSpec, model: Footprint, chunks: Chunks) -> None:
        # The main model is listed part by part, and any other model under its role.
        is_main = spec is self.workload.main
        weights_part = "weights" if is_main else spec.role
        optimizer_part = "optimizer" if is_main else spec.role
        gradients_part = "gradients" if is_main else spec.role
        stage = zero.working_stage(spec.zero_stage, self.dtype, spec.offload, self.config.grad_accum_dtype)

        shards_weights = spec.zero_stage == 3
        weight_bytes = self._per_rank(model.weight_bytes, shards_weights)
        self._add(weights_part, weight_bytes, on_host=spec.offload and shards_weights)
        self._add_optimizer(optimizer_part, model, stage, offload=spec.offload)
        accumulates = self._accumulates(chunks)
        if spec.offload:
            self._add_offloaded_gradients(gradients_part, model, stage, accumulates=accumulates)
        else:
            self._add_gradients(gradients_part, model, stage, accumulates=accumulates)
        self._add_reduction_buffers(model, stage)
        if stage == 3:
            self._add("communication buffers", self._gathered_bytes(model), TRAINING)
        if is_main and self.workload.has_ema:
            ema_bytes = self._per_rank(model.trainable * FP32_BYTES, is_sharded=stage == 3)
            self._add("EMA", ema_bytes, on_host=spec.offload)

    def _master_itemsize(self, stage: int) -> int:
        """Returns the bytes of a master weight, or 0 where the optimizer steps the weights themselves."""
        return FP32_BYTES if stage > 0 or self.is_16_bit else 0

    def _add_optimizer(self, part: str, model: Footprint, stage: int, offload: bool) -> None:
        shard = self._per_rank(model.trainable, is_sharded=stage > 0)
        after_load = [phase for phase in self.phases if phase != LOAD]
        self._add(part, shard * self._master_itemsize(stage), on_host=offload)
        self._add(part, shard * ADAM_MOMENT_BYTES, *after_load, on_host=offload)
        if offload and stage < 3:  # The stepped weights pass through a buffer on their way back.
            self._add(part, shard * self.itemsize, on_host=True)

    def _add_offloaded_gradients(self, part: str, model: Footprint, stage: int, accumulates: bool) -> None:
        shard = self._per_rank(model.trainable, is_sharded=stage > 0)
        bytes_per_element = FP32_BYTES
        if stage == 3 or accumulates:
            bytes_per_element += self.sum_itemsize
        self._add(part, shard * bytes_per_element, on_host=True)
        on_gpu = model.trainable * self.sum_itemsize if stage == 1 else 0
        self._add(part, on_gpu, TRAINING)

    def _add_gradients(self, part: str, model: Footprint, stage: int, accumulates: bool) -> None:
        whole = model.trainable
        shard = self._per_rank(whole, is_sharded=stage > 0)
        summed_shard_bytes = shard * self.sum_itemsize
        # The optimizer steps one group of parameters at a time.
        group = min(shard, zero.GROUP_ELEMENTS + model.largest_trainable / self.machine.ranks)
        if stage == 3:
            self._add(part, summed_shard_bytes)
            self._add(part, group * FP32_BYTES, STEP)
            return
        if stage == 1 and self.sum_itemsize > self.itemsize:
            # DeepSpeed's BF16 optimizer keeps whole fp32 gradients.
            self._add(part, whole * FP32_BYTES)
            self._add(part, whole * self.itemsize, TRAINING)
            return

        if stage == 2:
            copies = 2 if accumulates else 1
            self._add(part, summed_shard_bytes * copies, TRAINING)
        else:
            self._add(part, whole * self.itemsize, TRAINING)
        if stage == 0:
            self._add(part, whole * (self.itemsize + self._master_itemsize(stage)), STEP)
        else:
            fp32_copy = FP32_BYTES if self.is_16_bit else 0
            self._add(part, summed_shard_bytes + group * (self.itemsize + fp32_copy), STEP)

    def _add_reduction_buffers(self, model: Footprint, stage: int) -> None:
        """Adds the buckets in which the ranks sum their gradients."""
        if stage > 0:
            overlaps = zero.overlaps_reduction(stage, self.machine.ranks, self.machine.has_cuda)
            buckets = 3 if overlaps else 2
            elements = max(zero.bucket_elements(model.parameters), model.largest_trainable)
            self._add("communication buffers", buckets * elements * self.itemsize, TRAINING)
        elif self.machine.ranks > 1:
            self._add("communication buffers", min(model.trainable, 5e8) * self.itemsize, TRAINING)

    def frozen_bytes(self, spec: ModelSpec) -> float:
        """Returns the bytes of a frozen model's own weights. The reference shares what it can with the main model."""
        main = self.workload.main
        model = self.footprint_of(spec.role)
        if spec.role != "reference":
            return model.weight_bytes
        if main.zero_stage == 3 and main.only_fresh_adapters_train:
            return 0
        copied = model.parameters if spec.zero_stage == 3 else model.trainable
        if not main.source.adapter:  # The reference leaves out fresh adapters.
            copied -= model.adapters
        return copied * self.itemsize

    def _add_frozen_model(self, spec: ModelSpec) -> None:
        weight_bytes = self.frozen_bytes(spec)
        part = "weights" if spec is self.workload.main else spec.role
        if spec.zero_stage == 3:
            self._add(part, weight_bytes / self.machine.ranks, on_host=spec.offload)
        else:
            self._add(part, weight_bytes, on_host=spec.offload)
            visits_gpu = spec.offload and self.machine.has_cuda
            self._add(part, weight_bytes if visits_gpu else 0, LOAD, SCORING)

    # The training and scoring passes.

    def _head_bytes(self, model: Footprint, tokens: float) -> float:
        """The head holds a slice of logits and two results in fp32, and in a 16-bit run their gradient."""
        if not model.vocabulary:
            return 0
        widens_weight = self.is_16_bit and not self.machine.has_cuda
        fp32_weight = FP32_BYTES * model.largest_tensor if widens_weight else 0
        if model.whole_logits:
            # The prompts get logits too, and forward and backward hold them several times over.
            return fp32_weight + tokens * model.vocabulary * 28
        rows = min(tokens, slice_tokens(model.vocabulary, self.machine.has_cuda))
        gradient = self.itemsize if self.is_16_bit else 0
        return fp32_weight + rows * model.vocabulary * (3 * FP32_BYTES + gradient)

    @staticmethod
    def is_tiled(model: Footprint, tokens: float, chunks: Chunks) -> bool:
        return bool(model.kept_in_blocks) and 0 < chunks.tile_tokens < tokens

    def _working_bytes(self, model: Footprint, tokens: float, chunks: Chunks) -> float:
        """Returns the most that a layer holds while it runs, apart from what it keeps for backward."""
        scan = min(tokens * model.scan_per_token, WORKING_BYTES["cuda" if self.machine.has_cuda else "cpu"])
        if self.is_tiled(model, tokens, chunks):
            one_tile = chunks.tile_tokens * (model.working + model.kept_in_blocks)
            return tokens * model.working_outside_blocks + one_tile + scan
        return tokens * model.working + scan

    def _tree_bytes(self, model: Footprint, tokens: int, chunks: Chunks) -> int:
        """Returns the bytes of the keys that attention gathers for a prefix tree.

        Any rows may turn out to share a system prompt, so every plan leaves room for these keys.
        """
        if not model.packs:
            return 0
        keys = min(chunks.keys_per_token * tokens, self.workload.update_tokens)
        return keys * model.gathered_key

    def _micro_batch_size(self, chunks: Chunks) -> tuple[int, float]:
        """Returns the tokens of the largest micro-batch, and how many of them the head reads."""
        workload = self.workload
        budget = max(chunks.micro_batch_tokens, workload.item_tokens)
        tokens = min(budget, self.computed_tokens(workload.items))
        if self.trains_on_trees and workload.group_size > 1:
            return tokens, tokens
        tokens -= tokens % workload.item_tokens
        if not workload.rollouts:
            return tokens, tokens
        answer_share = workload.rollouts.answer_tokens / workload.sequence_tokens
        return tokens, tokens * answer_share

    def _add_training_pass(self, chunks: Chunks) -> None:
        """Adds what every trained model keeps for backward, and the largest transient of any of them."""
        tokens, read_tokens = self._micro_batch_size(chunks)
        transients = []
        for role, spec in self.trained.items():
            model = self.footprints[role]
            recomputed = min(chunks.recompute_layers.get(role, 0), model.layers)
            per_layer = model.kept_per_layer
            if self.is_tiled(model, tokens, chunks):
                per_layer += model.layer_input - model.kept_in_blocks
            if not self.machine.has_cuda:  # Attention with dropout then keeps its scores.
                per_layer += model.attention_dropout_heads * self.workload.sequence_tokens * 12
            offloaded = recomputed if chunks.offload_inputs else 0
            self._add_offloaded_inputs(offloaded, tokens * model.layer_input)
            per_token = (model.layers - recomputed) * per_layer + (recomputed - offloaded + 3) * model.layer_input
            kept = tokens * per_token
            if not self._accumulates(chunks) and spec.zero_stage < 2 and not spec.offload:
                # In a lone micro-batch, gradients appear only as activations go. At most half of
                # the activations are discounted, in case uneven rows make it two micro-batches.
                kept -= min(kept / 2, model.trainable * self.itemsize)
            self._add("activations", kept, TRAINING)

            gathered_keys = self._tree_bytes(model, tokens, chunks) if model.trains_on_trees else 0
            backward = max(self._working_bytes(model, tokens, chunks), gathered_keys)
            if recomputed == model.layers:
                backward += tokens * per_layer
            head = self._head_bytes(model, tokens if model.whole_logits else read_tokens)
            transients += [head + model.trainable_head * self.itemsize, backward]
        self._add("activations", max(transients, default=0), TRAINING)

    def _add_offloaded_inputs(self, layers: int, input_bytes: int) -> None:
        """torch keeps a pinned block for reuse, and the inputs' last pieces fill blocks of every smaller size."""
        self._add("activations", layers * input_bytes, *self.phases[1:], on_host=True)
        if self.machine.has_cuda:
            self._add("pinning", layers * 2 * min(input_bytes, PIECE_BYTES), *self.phases[1:], on_host=True)

    def _add_scoring_pass(self, chunks: Chunks) -> None:
        """The models score in turn, so only the largest need of any of them counts."""
        workload = self.workload
        tokens = min(max(chunks.scoring_tokens, workload.item_tokens), workload.update_tokens)
        transients = []
        for model in self.footprints.values():
            transients.append(self._working_bytes(model, tokens, chunks))
            transients.append(self._tree_bytes(model, tokens, chunks))
            transients.append(self._head_bytes(model, tokens))
        self._add("activations", max(transients), SCORING)
        gathered = [
            self._gathered_bytes(self.footprint_of(role))
            for role, spec in workload.models.items()
            if spec.zero_stage == 3
        ]
        self._add("communication buffers", max(gathered, default=0), SCORING)

    def _add_judging(self, load: JudgeLoad, chunks: Chunks) -> None:
        """A local judge decodes while the answers are scored."""
        judge = self.footprints["judge"]
        has_kernel = self.machine.has_cuda and self.is_16_bit
        copied_tokens = load.cache_tokens / 2 if has_kernel else load.slots * load.case_tokens
        self._add("KV cache", judge.kv * load.cache_tokens + judge.widest_kv * copied_tokens, SCORING)
        rows = states_for(load.slots)
        self._add("recurrent states", (rows + 1) * judge.row_states + 2 * rows * judge.widest_state, SCORING)
        prefill_tokens = min(load.case_tokens, load.prefill_tokens) if judge.packs else load.cache_tokens
        working = self._working_bytes(judge, prefill_tokens, chunks) + 3 * load.case_tokens * judge.widest_kv
        self._add("activations", max(working, load.slots * judge.vocabulary * SAMPLING_BYTES), SCORING)

    # The rollout.

    def cache_tokens(self, slots: int, prefill_tokens: int, answer_share: float = 1.0) -> int:
        """Returns the KV cache's size for full slots, and for the rows that are prefilled ahead of them."""
        rollouts = self.workload.decoding
        assert rollouts is not None
        if not self.main.packs:
            return slots * self.workload.sequence_tokens
        rows_ahead = min(rollouts.rows - slots, prefill_tokens // rollouts.prompt_tokens)
        needed = rollouts.cache_tokens(slots, answer_share) + rollouts.cache_tokens(rows_ahead, 0)
        return max(needed, rollouts.cache_tokens(1))

    def step_bytes(self, chunks: Chunks) -> float:
        """Returns the most that a rank receives in a decode step, where the actor is not gathered."""
        actor = self.main
        ranks = self.machine.ranks
        moved = actor.weight_bytes
        if chunks.on_shards:
            per_row = actor.exchanged_per_row * self.itemsize + actor.vocabulary * FP32_BYTES
            moved = chunks.rollout_rows * ranks * per_row
        return moved * (ranks - 1) / ranks

    def _add_rollout(self, rollouts: RolloutLoad, chunks: Chunks) -> None:
        slots = min(rollouts.rows, chunks.rollout_rows)
        self._add_cache(rollouts, chunks, slots)
        self._add_decoding_activations(rollouts, chunks, slots)
        all_tokens = rollouts.rows * self.machine.ranks * self.workload.sequence_tokens  # every rank holds them all
        self._add("samples", all_tokens * SAMPLE_BYTES_PER_TOKEN, *self.phases[1:], on_host=True)
        is_sharded = self.workload.main.zero_stage == 3
        if is_sharded:
            self._add_gathered_actor(chunks)
        if not is_sharded or chunks.gather_actor:
            self._add_fuse_state(chunks)

    def _add_cache(self, rollouts: RolloutLoad, chunks: Chunks, slots: int) -> None:
        actor = self.main
        full_slots = slots * self.workload.sequence_tokens
        tokens = chunks.cache_tokens or full_slots
        sliding_tokens = tokens
        if actor.packs:
            in_windows = slots * (actor.window + 3 * PAGE_TOKENS) + chunks.prefill_tokens
            sliding_tokens = min(tokens, int(GROWTH * in_windows))
        full_kv = actor.kv - actor.sliding_kv
        self._add("KV cache", full_kv * tokens + actor.sliding_kv * sliding_tokens, ROLLOUT)

        # torch gathers a layer's pages and states row by row. With the kernels, a tensor is only
        # copied as it grows.
        has_kernel = self.machine.has_cuda and self.is_16_bit
        copied_tokens = tokens / 2 if has_kernel else full_slots
        self._add("KV cache", actor.widest_kv * copied_tokens, ROLLOUT)
        rows = min(states_for(slots), rollouts.rows)
        state_bytes = (rows + 1) * actor.row_states + 2 * rows * actor.widest_state
        self._add("recurrent states", state_bytes, ROLLOUT)

    def _add_decoding_activations(self, rollouts: RolloutLoad, chunks: Chunks, slots: int) -> None:
        actor = self.main
        length = self.workload.sequence_tokens
        prefill_tokens = slots * rollouts.prompt_tokens
        earlier_keys = 0
        if actor.packs:  # An evicted row is prefilled with its answer so far.
            piece = min(length, piece_tokens(chunks.prefill_tokens))
            prefill_tokens = min(rollouts.rows * length, max(chunks.prefill_tokens, piece))
            if piece < length:  # A piece reads the keys before it, joins its own, and attention gathers those.
                earlier_keys = 3 * length * actor.widest_kv
        step_tokens = self._step_tokens(chunks, slots)
        tokens_of_all_ranks = step_tokens * self.machine.ranks if chunks.on_shards else 0
        working = self._working_bytes(actor, max(prefill_tokens, tokens_of_all_ranks), chunks) + earlier_keys
        sampling_per_token = actor.vocabulary * SAMPLING_BYTES
        logits = step_tokens * sampling_per_token + tokens_of_all_ranks * actor.vocabulary * FP32_BYTES
        self._add("activations", max(working, logits), ROLLOUT)
        if self.machine.has_cuda and actor.packs and chunks.gather_actor:
            # The pool is never given back, so it counts in every phase after loading.
            pool = step_tokens * (actor.working + actor.all_experts_row + sampling_per_token)
            self._add("graph pool", pool, *self.phases[1:])

    def _step_tokens(self, chunks: Chunks, slots: int) -> int:
        """Returns the most tokens that a decode step feeds, with their drafts."""
        if self.main.row_states or not self.main.packs:
            return slots
        return most_step_tokens(slots, chunks.draft_tokens, "cuda" if self.machine.has_cuda else "cpu")

    def _add_gathered_actor(self, chunks: Chunks) -> None:
        """Adds the weights that an actor under ZeRO-3 gathers in order to decode."""
        actor = self.main
        gathered: float
        if self.machine.ranks == 1 and not self.workload.main.offload:
            gathered = 0
        elif chunks.on_shards:
            elements = actor.parameters - actor.left_on_shards + 2 * actor.largest_tensor
            gathered = elements * self.itemsize
        elif chunks.gather_actor:
            gathered = actor.weight_bytes
        else:
            gathered = self._gathered_bytes(actor)
        self._add("communication buffers", gathered, ROLLOUT)

    def _add_fuse_state(self, chunks: Chunks) -> None:
        """Adds what it takes to fuse the adapters into the weights, and to join q, k and v."""
        actor = self.main
        if actor.adapted:
            slice_elements = min(merging.SLICE_ELEMENTS, actor.layer_parameters / merging.MIN_SLICES)
            self._add("fuse state", chunks.fuse_bytes + 3 * self.itemsize * slice_elements, ROLLOUT)
        if chunks.join_projections:
            self._add("fuse state", actor.joinable * self.itemsize, ROLLOUT)

    # Loading, saving, and the process itself.

    def _add_loading_and_saving(self) -> None:
        """Mapped weight files are left out: the system drops their pages when RAM is short."""
        main = self.main
        models = self.footprints.values()
        checked_elements = main.checked_layers * main.layer_parameters + 2 * main.largest_tensor
        self._add("overhead", min(checked_elements * self.itemsize, main.weight_bytes), LOAD)
        self._add("overhead", 2 * main.largest_tensor * self.itemsize, SAVE)
        self._add("towers", sum(model.tower_bytes for model in models), on_host=True)
        self._add("conversion", max(model.converted_bytes for model in models), LOAD, on_host=True)
        # peft draws fresh adapters in fp32 on the host, whole on every rank.
        self._add("overhead", main.adapters * FP32_BYTES, LOAD, on_host=True)

    def pinned_blocks(self, chunks: Chunks) -> list[int]:
        """Returns the bytes of each block of host RAM that one rank pins."""
        main = self.workload.main
        blocks = []
        for role, spec in self.workload.models.items():
            if not spec.offload:
                continue
            model = self.footprint_of(role)
            if spec.tuning:
                blocks += pinning.optimizer_blocks(
                    model,
                    ranks=self.machine.ranks,
                    stage=spec.zero_stage,
                    itemsize=self.itemsize,
                    sum_itemsize=self.sum_itemsize,
                    accumulates=self._accumulates(chunks),
                )
            shares_main_weights = role == "reference" and main.only_fresh_adapters_train
            if spec.zero_stage == 3 and not shares_main_weights:
                frozen = dict(model.frozen_shapes)
                if not spec.tuning:
                    frozen.update(model.trainable_shapes)
                shapes = [shape for name, shape in frozen.items() if main.source.adapter or not is_adapter(name)]
                blocks += pinning.shard_blocks(shapes, self.machine.ranks, self.itemsize)
        return blocks

    def _add_pinning(self, chunks: Chunks) -> None:
        """Adds what rounding costs. The blocks' contents are counted under the parts that they hold."""
        accumulates = self._accumulates(chunks)  # Nothing else in the chunks changes the blocks.
        if accumulates not in self._pinning_bytes:
            self._pinning_bytes[accumulates] = pinning.rounding(self.pinned_blocks(chunks))
        self._add("pinning", self._pinning_bytes[accumulates], on_host=True)

    def _add_process(self) -> None:
        """Adds what a rank holds before any model loads."""
        machine = self.machine
        libraries = PROCESS_BYTES_WITH_CUDA if machine.has_cuda else PROCESS_BYTES_ON_CPU
        self._add("overhead", machine.untracked_gpu_bytes)
        self._add("overhead", libraries, on_host=True)
        self._add("already in use", machine.used_gpu_bytes)
        self._add("already in use", max(0, machine.used_host_bytes - libraries), on_host=True)

    def _writer_bytes(self) -> int:
        """Returns the host RAM that the rank which writes the model holds: its largest file."""
        largest_file = self.main.parameters * self.itemsize
        if self.config.save_format != "bin":
            largest_file = min(largest_file, weight_files.SHARD_BYTES)
        adapter_file = self.main.trainable * self.itemsize if self.main.adapters else 0
        return max(largest_file, adapter_file)

    def disk_bytes(self) -> tuple[float, float]:
        """Returns the bytes of the saved models, and those of one checkpoint."""
        saved_models = 0.0
        checkpoint = 0.0
        for role, spec in self.trained.items():
            model = self.footprints[role]
            adapter_elements = model.trainable if model.adapters else 0
            folder_bytes = (model.parameters + adapter_elements) * self.itemsize
            saved_models += folder_bytes
            checkpoint += model.trainable * (FP32_BYTES + ADAM_MOMENT_BYTES)
            if self.workload.has_ema and spec is self.workload.main:
                saved_models += folder_bytes
                checkpoint += model.trainable * FP32_BYTES
        return saved_models, checkpoint
