"""The plan: the largest chunks that fit, and what the run then needs."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from itertools import count, takewhile
from typing import Any, TypeVar

import torch

from dschat.utils.chunks import Chunks
from dschat.utils.configs import ComputeConfig
from dschat.utils.job import ranks
from dschat.utils.model.fusing import INDEX_BYTES
from dschat.utils.model.rates import Rates
from dschat.utils.plan.estimate import ROLLOUT, SAVE, SCORING, TRAINING, Estimate, Estimator, PhaseBytes
from dschat.utils.plan.machine import GIB, Machine, peak_host_bytes
from dschat.utils.plan.timing import UpdateWork
from dschat.utils.plan.workload import Lengths, RolloutLoad, Workload

Size = TypeVar("Size")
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

# Each way to decode must gain this much on the one before it, since the counts miss some of what a leaner way loses.
LEANER_SLOWNESS = 1.02

TILE_TOKENS_ON_CUDA = 4096
TILE_TOKENS_ON_CPU = 512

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


def _seconds(estimator: Estimator, chunks: Chunks) -> dict[str, float]:
    return UpdateWork(estimator, chunks, estimator.workload.full_lengths).seconds(estimator.machine.rates)


@dataclass(frozen=True)
class Plan:
    """The chunk sizes of a run, and the memory and time that it then needs."""

    estimator: Estimator
    chunks: Chunks
    estimate: Estimate
    advice: tuple[str, ...] = ()  # changes with which it would fit, or else be much faster
    slowdown: float = 1.0  # where it crawls: its time, over that with all the memory that it could use
    measured_rates: Rates | None = None  # these only tell the time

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

    @property
    def fullness(self) -> float:
        """The largest share that the run takes of either memory."""
        return max(self.gpu_peak / self.machine.gpu_bytes, self.host_peak / self.machine.host_bytes)

    @cached_property
    def listed_seconds(self) -> float:
        """Those of an update at the table's rates, by which plans are compared."""
        return sum(_seconds(self.estimator, self.chunks).values())

    @property
    def rates(self) -> Rates:
        return self.measured_rates or self.machine.rates

    def seconds_by_phase(self, lengths: Lengths | None = None) -> dict[str, float]:
        """Those of an update whose rows have these lengths, or else the longest allowed."""
        lengths = lengths or self.estimator.workload.full_lengths
        return UpdateWork(self.estimator, self.chunks, lengths).seconds(self.rates)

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
        seconds = self.seconds_by_phase()
        specs = self.estimator.workload.models
        return {
            "fits": self.fits,
            "gpu_peak_gib": self.gpu_peak / GIB,
            "host_peak_gib": self.host_peak / GIB,
            "trainable_parameters": self.estimator.main.trainable,
            "parameters": self.estimator.main.parameters,
            "effective_batch": self.estimator.workload.items * self.machine.ranks,
            "placement": {
                role: {"zero_stage": spec.zero_stage, "offload": spec.offload} for role, spec in specs.items()
            },
            "seconds_per_update": sum(seconds.values()),
            "seconds_by_phase": seconds,
            "rates": asdict(self.rates),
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
        self.tile_tokens = TILE_TOKENS_ON_CUDA if self.machine.has_cuda else TILE_TOKENS_ON_CPU

    def choose(self, earlier: Chunks | None) -> Chunks:
        """A run that is resumed keeps its `earlier` chunks where they still fit."""
        chunks = Chunks(
            keys_per_token=self._keys_per_token(),
            offload_inputs=bool(self.config.offload_inputs),
            tile_tokens=self.config.tile_tokens or 0,
        )
        chunks = self._size_training(chunks)
        chunks = self._size_scoring(chunks)
        if self.workload.decoding:
            chunks = self._size_rollout(chunks, self.workload.decoding)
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
        if self.config.recompute_layers is not None or self.config.offload_inputs:
            names.append("recompute_layers")
        names += [name for name in ("offload_inputs", "tile_tokens") if getattr(self.config, name) is not None]
        if self.workload.side_rollouts:  # which change nothing that is learned
            names.extend(ROLLOUT_CHUNKS)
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

    def _first_fitting(self, sizes: Sequence[Size], sized: Callable[[Size], Chunks], phase: str) -> Chunks:
        """Each size must need less memory than the one before. If none fits, the last is taken."""
        if self._fits(sized(sizes[0]), phase):
            return sized(sizes[0])
        if not self._fits(sized(sizes[-1]), phase):
            return sized(sizes[-1])
        return sized(
            sizes[bisect_left(sizes, True, 1, len(sizes) - 1, key=lambda size: self._fits(sized(size), phase))]
        )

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
            own_layers = self.estimator.footprints[role].layers
            wanted = self.config.recompute_layers
            if wanted is None:
                wanted = own_layers if self.config.offload_inputs else layers
            recomputed[role] = min(own_layers, wanted)
            layers = max(0, layers - recomputed[role])
        return recomputed

    def _least_efficient_tokens(self) -> int:
        """In a smaller pass a GPU waits for the host or for ZeRO-3's gathers, which costs more than recomputing."""
        if not self.machine.has_cuda:
            return 0
        return 4096 if self.workload.main.zero_stage == 3 else 2048

    def _size_training(self, chunks: Chunks) -> Chunks:
        """Shrinks the micro-batch while it stays efficient, then recomputes layers, then shrinks it further.

        A long row that still does not fit runs in tiles, and last has its layers' inputs offloaded.
        """
        counts = self._token_counts()
        least_efficient = self._least_efficient_tokens()
        large = [tokens for tokens in counts if tokens >= least_efficient] or counts[:1]
        small = counts[len(large) :]
        all_layers = sum(self.estimator.footprints[role].layers for role in self.estimator.trained)

        sizes = [(tokens, 0) for tokens in large]
        sizes += [(large[-1], layers) for layers in range(1, all_layers + 1)]
        sizes += [(tokens, all_layers) for tokens in small]

        def sized(size: tuple[int, int]) -> Chunks:
            tokens, layers = size
            return replace(chunks, micro_batch_tokens=tokens, recompute_layers=self._recomputed_by_role(layers))

        chunks = self._tiled_if_needed(self._first_fitting(sizes, sized, TRAINING), TRAINING)
        may_offload = self.config.offload_inputs is None and self.machine.has_cuda and self._has_long_rows
        return replace(chunks, offload_inputs=True) if may_offload and not self._fits(chunks, TRAINING) else chunks

    @property
    def _has_long_rows(self) -> bool:
        return self.workload.item_tokens > self.tile_tokens

    def _tiled_if_needed(self, chunks: Chunks, phase: str) -> Chunks:
        may_tile = self.config.tile_tokens is None and self._has_long_rows
        return replace(chunks, tile_tokens=self.tile_tokens) if may_tile and not self._fits(chunks, phase) else chunks

    def _size_scoring(self, chunks: Chunks) -> Chunks:
        sized = self._first_fitting(
            self._token_counts(), lambda tokens: replace(chunks, scoring_tokens=tokens), SCORING
        )
        return self._tiled_if_needed(sized, SCORING)

    def _size_rollout(self, chunks: Chunks, rollouts: RolloutLoad) -> Chunks:
        """Gives each way to decode as many slots as fit, and takes the fastest. If none fits, it takes the leanest."""
        most_slots = min(rollouts.rows, rollouts.most_slots or self.best_rows)
        sizes = self._slots_and_pages(most_slots, rollouts)
        ways = []
        for unsized in self._ways_to_decode(replace(chunks, draft_tokens=rollouts.draft_tokens), rollouts):
            way = self._first_fitting(sizes, partial(self._with_cache, unsized), ROLLOUT)
            ways.append(way)
            if way == self._with_cache(unsized, sizes[0]) and way.gather_actor and self._fits(way, ROLLOUT):
                break  # The ways after it save memory, of which it has enough.
        fitting = [
            (_seconds(self.estimator, way).get(ROLLOUT, 1) * LEANER_SLOWNESS**index, index)
            for index, way in enumerate(ways)
            if self._fits(way, ROLLOUT)
        ]
        if not fitting:
            return min(reversed(ways), key=lambda way: self.estimator.estimate(way).gpu[ROLLOUT].total())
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

    @staticmethod
    def _slots_and_pages(most_slots: int, rollouts: RolloutLoad) -> list[tuple[int, float]]:
        """Returns the sizes of the cache to try, largest first: its slots, and the share of an answer that each gets.

        Few rows come near the longest answer allowed, and the scheduler admits rows by the pages that are free. So
        pages go before slots, down to a short answer for each.
        """
        least_share = min(0.5, LEAST_ANSWER_TOKENS_A_SLOT / rollouts.answer_tokens)
        shares = takewhile(lambda share: share > least_share, (SHARE_STEP**steps for steps in count()))
        sizes = [(most_slots, answer_share) for answer_share in shares]
        return sizes + [(slots, least_share) for slots in range(most_slots, 0, -1)]

    def _with_cache(self, way: Chunks, size: tuple[int, float]) -> Chunks:
        slots, answer_share = size
        cache_tokens = self.estimator.cache_tokens(slots, way.prefill_tokens, answer_share)
        return replace(way, rollout_rows=slots, cache_tokens=cache_tokens)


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
