"""The plan: the largest chunks that fit, and what the run then needs."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count, takewhile
from typing import Any

import torch

from dschat.utils.chunks import Chunks
from dschat.utils.configs import ComputeConfig
from dschat.utils.job import ranks
from dschat.utils.model.fusing import INDEX_BYTES
from dschat.utils.plan.estimate import ROLLOUT, SAVE, SCORING, TRAINING, Estimate, Estimator, PhaseBytes
from dschat.utils.plan.machine import GIB, Machine, peak_host_bytes
from dschat.utils.plan.workload import RolloutLoad, Workload

USABLE = 0.9  # Chunks grow to this share of memory. The rest is for fragmentation and the plan's error.

# Passes with more tokens than these, and decode steps with more rows, gain nothing.
BEST_TOKENS_ON_CUDA = 16384
BEST_TOKENS_ON_CPU = 2048
BEST_ROWS_ON_CUDA = 512
BEST_ROWS_ON_CPU = 128
MOST_PREFILL_TOKENS = 8192
LEAST_ANSWER_TOKENS_A_SLOT = 1024
SHARE_STEP = 0.98  # between the sizes of the cache that are tried

# Unfusing needs some elements kept. This share of them is enough for adapters a tenth of the weights' size.
KEPT_SHARE = 0.1
LEAST_FUSE_BYTES = 2**20
MOST_FUSE_MEMORY = 0.08  # as a share of the card

# These guess at how much slower a rollout gets. They serve only to rank the ways to decode.
UNFUSED_SLOWNESS = 1.3
SHARDS_SLOWNESS = 5
GATHERING_SLOWNESS = 20
LEANER_SLOWNESS = 1.05  # for each step down the list of those ways

ROLLOUT_CHUNKS = (
    "rollout_rows",
    "cache_tokens",
    "prefill_tokens",
    "fuse_bytes",
    "join_projections",
    "gather_actor",
    "on_shards",
)


def _in_gib(table: PhaseBytes) -> dict[str, dict[str, float]]:
    """Converts a table to GiB, and leaves out its empty parts."""
    in_gib = {}
    for phase, parts in table.items():
        in_gib[phase] = {part: size / GIB for part, size in parts.items() if size}
    return in_gib


@dataclass(frozen=True)
class Plan:
    """The chunk sizes of a run, the memory that it then needs, and advice if that does not fit."""

    estimator: Estimator
    chunks: Chunks
    estimate: Estimate
    advice: tuple[str, ...] = ()

    @property
    def machine(self) -> Machine:
        return self.estimator.machine

    @property
    def gpu_peak(self) -> float:
        return Estimate.peak(self.estimate.gpu)[1]

    @property
    def host_peak(self) -> float:
        return Estimate.peak(self.estimate.host)[1]

    @property
    def fits(self) -> bool:
        return self.gpu_peak <= self.machine.gpu_bytes and self.host_peak <= self.machine.host_bytes

    def against_measured(self) -> tuple[str, float, float]:
        """Returns a memory's name, and its planned and measured peaks in GiB before anything is saved."""
        table = self.estimate.gpu if self.machine.has_cuda else self.estimate.host
        # Between replays, the graph pool holds no tensors.
        planned = max(sum(parts.values()) - parts["graph pool"] for phase, parts in table.items() if phase != SAVE)
        if self.machine.has_cuda:
            in_tensors = planned - self.machine.untracked_gpu_bytes
            measured = ranks.maximum(torch.cuda.max_memory_allocated())
            return "GPU memory in tensors", in_tensors / GIB, measured / GIB
        measured = sum(ranks.gather(peak_host_bytes())) / self.machine.nodes
        return "host RAM", planned / GIB, measured / GIB

    def as_json(self) -> dict[str, Any]:
        models, checkpoint = self.estimator.disk_bytes()
        return {
            "fits": self.fits,
            "gpu_peak_gib": self.gpu_peak / GIB,
            "host_peak_gib": self.host_peak / GIB,
            "trainable_parameters": self.estimator.main.trainable,
            "parameters": self.estimator.main.parameters,
            "effective_batch": self.estimator.workload.items * self.machine.ranks,
            "advice": list(self.advice),
            "notes": self.estimator.notes,
            "chunks": asdict(self.chunks),
            "disk_gib": {"models": models / GIB, "checkpoint": checkpoint / GIB},
            "gpu_gib": _in_gib(self.estimate.gpu),
            "host_gib": _in_gib(self.estimate.host),
        }


class ChunkChooser:
    """Chooses the largest chunks that fit: first for training, then for scoring, then for the rollout."""

    def __init__(self, estimator: Estimator) -> None:
        self.estimator = estimator
        self.config = estimator.config
        self.workload = estimator.workload
        self.machine = estimator.machine
        self.best_tokens = BEST_TOKENS_ON_CUDA if self.machine.has_cuda else BEST_TOKENS_ON_CPU
        self.best_rows = BEST_ROWS_ON_CUDA if self.machine.has_cuda else BEST_ROWS_ON_CPU

    def choose(self, earlier: Chunks | None) -> Chunks:
        """A run that is resumed keeps its `earlier` chunks where they still fit."""
        chunks = Chunks(keys_per_token=self._keys_per_token())
        chunks = self._size_training(chunks)
        chunks = self._size_scoring(chunks)
        if self.workload.rollouts:
            chunks = self._size_rollout(chunks, self.workload.rollouts)
        if earlier is None:
            return chunks
        # In 16 bits, other chunks would round differently from the run that is being continued.
        overrides = {name: getattr(chunks, name) for name in self._set_by_flags(chunks, earlier)}
        kept = replace(earlier, **overrides)
        plan = Plan(self.estimator, kept, self.estimator.estimate(kept))
        return kept if plan.fits else chunks

    def _set_by_flags(self, chunks: Chunks, earlier: Chunks) -> list[str]:
        """Returns the fields of `Chunks` in which the user's flags overrule the earlier run."""
        names = []
        if self.config.micro_batch_tokens is not None:
            names += ["micro_batch_tokens", "scoring_tokens"]
        if self.config.recompute_layers is not None:
            names.append("recompute_layers")
        if rollouts := self.workload.rollouts:
            names.append("draft_tokens")
            changes_gathering = rollouts.gathers_actor not in (None, earlier.gather_actor)
            changes_slots = rollouts.most_slots and chunks.rollout_rows != earlier.rollout_rows
            if changes_gathering or changes_slots:
                names.extend(ROLLOUT_CHUNKS)
        return names

    def _fits(self, chunks: Chunks, phase: str) -> bool:
        """Whether the phase stays within the usable share of memory."""
        estimate = self.estimator.estimate(chunks)
        if phase not in self.estimator.phases:
            return True
        fits_gpu = estimate.gpu[phase].total() <= USABLE * self.machine.gpu_bytes
        fits_host = estimate.host[phase].total() <= USABLE * self.machine.host_bytes
        return fits_gpu and (self.machine.has_cuda or fits_host)

    def _first_fitting(self, candidates: Sequence[Chunks], phase: str) -> Chunks:
        """Each candidate must need less memory than the one before. If none fits, the last is returned."""
        index = bisect_left(candidates, True, key=lambda chunks: self._fits(chunks, phase))
        return candidates[min(index, len(candidates) - 1)]

    def _token_counts(self) -> list[int]:
        """Returns the sizes to try for a pass, largest first. Each holds whole items or whole groups."""
        if self.config.micro_batch_tokens:
            return [self.config.micro_batch_tokens]
        workload = self.workload
        most = min(self.best_tokens, self.estimator.computed_tokens(workload.items))
        group_tokens = self.estimator.computed_tokens(workload.group_size)
        counts = {workload.item_tokens}
        for step in (workload.item_tokens, group_tokens):
            counts.update(range(step, most + 1, step))
        return sorted(counts, reverse=True)

    def _keys_per_token(self) -> int:
        """Allows keys for a whole group at full length, and for up to 8 answers however short they are."""
        group_size = self.workload.group_size
        keys = group_size * self.workload.item_tokens
        at_full_length = math.ceil(keys / self.workload.tree_tokens(group_size))
        return max(Chunks.keys_per_token, min(group_size, 8), at_full_length)

    def _recomputed_by_role(self, layers: int) -> dict[str, int]:
        """Spreads so many layers over the trained models. The main model's go first, since they keep the most."""
        recomputed = {}
        for role in self.estimator.trained:
            wanted = layers if self.config.recompute_layers is None else self.config.recompute_layers
            recomputed[role] = min(self.estimator.footprints[role].layers, wanted)
            layers = max(0, layers - recomputed[role])
        return recomputed

    def _least_efficient_tokens(self) -> int:
        """In a smaller pass a GPU waits for the host or for ZeRO-3's gathers, which costs more than recomputing."""
        if not self.machine.has_cuda:
            return 0
        return 4096 if self.workload.main.zero_stage == 3 else 2048

    def _size_training(self, chunks: Chunks) -> Chunks:
        """Shrinks the micro-batch while it stays efficient, then recomputes layers, then shrinks it further."""
        counts = self._token_counts()
        least_efficient = self._least_efficient_tokens()
        large = [tokens for tokens in counts if tokens >= least_efficient] or counts[:1]
        small = counts[len(large) :]
        all_layers = sum(self.estimator.footprints[role].layers for role in self.estimator.trained)

        sizes = [(tokens, 0) for tokens in large]
        sizes += [(large[-1], layers) for layers in range(1, all_layers + 1)]
        sizes += [(tokens, all_layers) for tokens in small]
        candidates = [
            replace(chunks, micro_batch_tokens=tokens, recompute_layers=self._recomputed_by_role(layers))
            for tokens, layers in sizes
        ]
        return self._first_fitting(candidates, TRAINING)

    def _size_scoring(self, chunks: Chunks) -> Chunks:
        candidates = [replace(chunks, scoring_tokens=tokens) for tokens in self._token_counts()]
        return self._first_fitting(candidates, SCORING)

    def _size_rollout(self, chunks: Chunks, rollouts: RolloutLoad) -> Chunks:
        """Gives each way to decode as many slots as fit, and takes the fastest. If none fits, it takes the leanest."""
        most_slots = min(rollouts.rows, rollouts.most_slots or self.best_rows)
        chunks = replace(chunks, draft_tokens=rollouts.draft_tokens)
        ways = []
        for unsized in self._ways_to_decode(chunks, rollouts):
            way = self._first_fitting(self._slots_and_pages(unsized, most_slots, rollouts), ROLLOUT)
            if not way.on_shards or self._saves_traffic(way):
                ways.append(way)
        fitting = [
            (self._slowness(way, rollouts) * LEANER_SLOWNESS**index, index)
            for index, way in enumerate(ways)
            if self._fits(way, ROLLOUT)
        ]
        if not fitting:
            return ways[-1]
        _, fastest = min(fitting)
        return ways[fastest]

    def _fuse_bytes(self) -> int:
        """Returns the room for the elements that unfusing the adapters could not otherwise restore."""
        adapted = self.estimator.main.adapted
        if not adapted or self.workload.main.four_bit:
            return 0
        kept_bytes = adapted * KEPT_SHARE * (INDEX_BYTES + self.estimator.itemsize)
        return int(min(max(kept_bytes, LEAST_FUSE_BYTES), MOST_FUSE_MEMORY * self.machine.gpu_bytes))

    def _ways_to_decode(self, chunks: Chunks, rollouts: RolloutLoad) -> Iterator[Chunks]:
        """Yields the ways that the flags allow, starting with the one that needs the most memory."""
        actor = self.estimator.main
        spec = self.workload.main
        prefill_tokens = min(self.best_tokens, MOST_PREFILL_TOKENS)
        roomy = replace(chunks, fuse_bytes=self._fuse_bytes(), prefill_tokens=prefill_tokens)
        gathers = rollouts.gathers_actor if spec.zero_stage == 3 else True  # None allows both.

        if gathers is not False:
            if self.machine.has_cuda and actor.joinable and not spec.four_bit:
                yield replace(roomy, join_projections=True)
            yield roomy
            yield replace(roomy, prefill_tokens=prefill_tokens // 4, fuse_bytes=roomy.fuse_bytes // 4)
            yield replace(roomy, prefill_tokens=1, fuse_bytes=0)
        if gathers is not True:
            ungathered = replace(roomy, fuse_bytes=0, gather_actor=False)
            shard_choices = [True, False] if actor.packs else [False]
            for on_shards in shard_choices:
                for tokens in (prefill_tokens, prefill_tokens // 4, 1):
                    yield replace(ungathered, prefill_tokens=tokens, on_shards=on_shards)

    def _slots_and_pages(self, way: Chunks, most_slots: int, rollouts: RolloutLoad) -> list[Chunks]:
        """Returns the sizes of the cache to try, largest first.

        Few rows come near the longest answer allowed, and the scheduler admits rows by the pages that are free. So
        pages go before slots, down to a short answer for each.
        """
        least_share = min(0.5, LEAST_ANSWER_TOKENS_A_SLOT / rollouts.answer_tokens)
        shares = takewhile(lambda share: share > least_share, (SHARE_STEP**steps for steps in count()))
        sizes = [(most_slots, answer_share) for answer_share in shares]
        sizes += [(slots, least_share) for slots in range(most_slots, 0, -1)]
        candidates = []
        for slots, answer_share in sizes:
            cache_tokens = self.estimator.cache_tokens(slots, way.prefill_tokens, answer_share)
            candidates.append(replace(way, rollout_rows=slots, cache_tokens=cache_tokens))
        return candidates

    def _slowness(self, way: Chunks, rollouts: RolloutLoad) -> float:
        """Guesses the time of a rollout of the longest answers, where fused decoding of all rows at once takes 1."""
        turns_for_slots = rollouts.rows / way.rollout_rows
        turns_for_pages = self.estimator.cache_tokens(rollouts.rows, prefill_tokens=0) / way.cache_tokens
        turns = max(turns_for_slots, turns_for_pages)
        if not way.gather_actor:
            return turns * (SHARDS_SLOWNESS if way.on_shards else GATHERING_SLOWNESS)
        if self.estimator.main.adapted and not way.fuse_bytes:
            return turns * UNFUSED_SLOWNESS
        return turns

    def _saves_traffic(self, way: Chunks) -> bool:
        """Whether decoding on shards beats gathering each layer. Very many rows outweigh the weights."""
        on_shards = self.estimator.step_bytes(way)
        gathering = self.estimator.step_bytes(replace(way, on_shards=False))
        if not gathering:
            # A single rank receives nothing. With offload, only ZeRO-3 fetches layers ahead.
            return not self.workload.main.offload
        return on_shards < gathering


def _needs_fp32_sums(estimator: Estimator, chunks: Chunks) -> bool:
    """Whether an update has too many micro-batches to sum their gradients in the run's type."""
    workload = estimator.workload
    micro_batch_tokens = max(chunks.micro_batch_tokens, workload.item_tokens)
    micro_batches = estimator.computed_tokens(workload.items) / micro_batch_tokens
    # A sum of more parts than this has steps so large that it begins to round a whole part away.
    most_parts = 2 / torch.finfo(estimator.dtype).eps
    return bool(estimator.trained) and micro_batches > most_parts


def make_plan(config: ComputeConfig, workload: Workload, machine: Machine, earlier: Chunks | None = None) -> Plan:
    """Plans a run. One that goes on from `earlier` chunks sums its gradients as it did before."""
    estimator = Estimator(config, workload, machine)
    chunks = ChunkChooser(estimator).choose(earlier)
    sums_in_fp32 = earlier.fp32_sums if earlier else _needs_fp32_sums(estimator, chunks)
    if config.grad_accum_dtype is None and sums_in_fp32:
        estimator = Estimator(replace(config, grad_accum_dtype="fp32"), workload, machine)
        chunks = replace(ChunkChooser(estimator).choose(earlier), fp32_sums=True)
    return Plan(estimator, chunks, estimator.estimate(chunks))
