"""The plan: the largest chunks that fit, and what the run then needs."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from dschat.utils.config import RunConfig
from dschat.utils.job import ranks
from dschat.utils.memory.estimate import ROLLOUT, SCORING, TRAINING, Estimate, Estimator
from dschat.utils.memory.machine import GIB, Machine, peak_host_bytes
from dschat.utils.memory.workload import Workload
from dschat.utils.model.fusing import INDEX_BYTES
from dschat.utils.packing import Chunks

USABLE = 0.9  # chunks grow to this share of memory; the rest is for fragmentation and the plan's error
BEST_TOKENS = {True: 16384, False: 2048}  # by whether there is CUDA; larger passes gain nothing
BEST_ROWS = {True: 512, False: 128}
KEPT_SHARE = 0.1  # of the fused elements: enough for adapters a tenth of the weights' size
MOST_FUSE_MEMORY = 0.08  # of the card
# Guesses at how much slower a rollout gets, which only rank the ways. LEANER is for each step down their list.
UNFUSED_SLOWNESS, SHARDS_SLOWNESS, GATHERING_SLOWNESS, LEANER = 1.3, 5, 20, 1.05
ROLLOUT_CHUNKS = (
    "rollout_rows", "cache_tokens", "prefill_tokens", "fuse_bytes", "join_projections", "gather_actor", "on_shards",
)  # fmt: skip


@dataclass(frozen=True)
class Plan:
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
        """What is compared, then the planned and the measured peak in GiB, before anything is saved."""
        tables = self.estimate.gpu if self.machine.has_cuda else self.estimate.host
        # Between replays, the graph pool holds no tensors.
        planned = max(sum(parts.values()) - parts["graph pool"] for phase, parts in tables.items() if phase != "save")
        if self.machine.has_cuda:
            measured = ranks.maximum(torch.cuda.max_memory_allocated())
            return "GPU memory in tensors", (planned - self.machine.untracked_gpu_bytes) / GIB, measured / GIB
        return "host RAM", planned / GIB, sum(ranks.gather(peak_host_bytes())) / self.machine.nodes / GIB

    def as_json(self) -> dict[str, Any]:
        models, checkpoint = self.estimator.disk_bytes()
        tables = {
            f"{where}_gib": {
                phase: {part: size / GIB for part, size in parts.items() if size} for phase, parts in table.items()
            }
            for where, table in (("gpu", self.estimate.gpu), ("host", self.estimate.host))
        }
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
            **tables,
        }


class _Chooser:
    def __init__(self, estimator: Estimator) -> None:
        self.estimator, self.config = estimator, estimator.config
        self.workload, self.machine = estimator.workload, estimator.machine

    def fits(self, chunks: Chunks, *phases: str) -> bool:
        estimate = self.estimator.estimate(chunks)
        limits = [(estimate.gpu, self.machine.gpu_bytes)]
        if not self.machine.has_cuda:
            limits.append((estimate.host, self.machine.host_bytes))
        return all(sum(table[p].values()) <= USABLE * limit for table, limit in limits for p in table.keys() & phases)

    def first_fitting(self, candidates: Sequence[Chunks], phase: str) -> Chunks:
        """Of candidates that need less and less; the last if none fits."""
        at = bisect_left(candidates, True, key=lambda chunks: self.fits(chunks, phase))
        return candidates[min(at, len(candidates) - 1)]

    def token_counts(self) -> list[int]:
        """Falling, in whole items or groups."""
        if self.config.micro_batch_tokens:
            return [self.config.micro_batch_tokens]
        load, best = self.workload, BEST_TOKENS[self.machine.has_cuda]
        whole, group = (self.estimator.computed_tokens(items) for items in (load.items, load.group_size))
        counts = {count for step in (load.item_tokens, group) for count in range(step, min(best, whole) + 1, step)}
        return sorted(counts | {load.item_tokens}, reverse=True)

    def keys_per_token(self) -> int:
        """Enough for a whole group at full length, and for up to 8 answers however short they are."""
        size, tokens = self.workload.group_size, self.workload.item_tokens
        at_full_length = math.ceil(size * tokens / self.workload.tree_tokens(size))
        return max(Chunks.keys_per_token, min(size, 8), at_full_length)

    def training(self, chunks: Chunks) -> Chunks:
        counts, prints = self.token_counts(), self.estimator.prints

        def sized(tokens: int, layers: int) -> Chunks:
            """The main model's layers go first, since they keep the most."""
            recomputed = {}
            for role in self.estimator.trained:
                forced = self.config.recompute_layers
                recomputed[role] = min(prints[role].layers, layers if forced is None else forced)
                layers -= min(layers, recomputed[role])
            return replace(chunks, micro_batch_tokens=tokens, recompute_layers=recomputed)

        # Below this, a GPU waits for the host or for ZeRO-3's gathers, which costs more than recomputing.
        efficient = (4096 if self.workload.main.zero_stage == 3 else 2048) * self.machine.has_cuda
        large = [tokens for tokens in counts if tokens >= efficient] or counts[:1]
        layers = sum(prints[role].layers for role in self.estimator.trained)
        ladder = [sized(tokens, 0) for tokens in large] + [sized(large[-1], count) for count in range(1, layers + 1)]
        return self.first_fitting(ladder + [sized(tokens, layers) for tokens in counts[len(large) :]], TRAINING)

    def _slots_and_pages(self, way: Chunks, most: int) -> list[Chunks]:
        """Falling. Rows are seldom all at their longest at once, so pages go first, down to half of each answer."""
        sizes = [(most, eighths / 8) for eighths in range(8, 4, -1)] + [(slots, 0.5) for slots in range(most, 0, -1)]
        tokens = self.estimator.cache_tokens
        return [replace(way, rollout_rows=n, cache_tokens=tokens(n, way.prefill_tokens, share)) for n, share in sizes]

    def _slowness(self, way: Chunks) -> float:
        """Roughly the time of a rollout of the longest answers, where 1 is that of fused decoding all at once."""
        estimator, rollouts = self.estimator, self.workload.rollouts
        assert rollouts is not None
        turns = max(rollouts.rows / way.rollout_rows, estimator.cache_tokens(rollouts.rows, 0) / way.cache_tokens)
        if not way.gather_actor:
            return turns * (SHARDS_SLOWNESS if way.on_shards else GATHERING_SLOWNESS)
        return turns * (1 if way.fuse_bytes or not estimator.main.adapted else UNFUSED_SLOWNESS)

    def _saves_traffic(self, way: Chunks) -> bool:
        """Very many rows outweigh the weights. With offload and one rank, only ZeRO-3 fetches layers ahead."""
        moved, gathering = (self.estimator.step_bytes(own) for own in (way, replace(way, on_shards=False)))
        return moved < gathering or not (gathering or self.workload.main.offload)

    def rollout(self, chunks: Chunks) -> Chunks:
        rollouts = self.workload.rollouts
        assert rollouts is not None
        most = min(rollouts.rows, rollouts.rows_per_wave or BEST_ROWS[self.machine.has_cuda])
        ways = [self.first_fitting(self._slots_and_pages(way, most), ROLLOUT) for way in self._ways_to_decode(chunks)]
        ways = [way for way in ways if not way.on_shards or self._saves_traffic(way)]
        fitting = [(self._slowness(way) * LEANER**n, n) for n, way in enumerate(ways) if self.fits(way, ROLLOUT)]
        return ways[min(fitting)[1] if fitting else -1]

    def _ways_to_decode(self, chunks: Chunks) -> Iterator[Chunks]:
        """From the one that needs most memory."""
        actor, spec = self.estimator.main, self.workload.main
        kept = actor.adapted * KEPT_SHARE * (INDEX_BYTES + self.estimator.size) * (not spec.four_bit)
        way = replace(
            chunks, fuse_bytes=int(min(max(kept, 2**20 * bool(kept)), MOST_FUSE_MEMORY * self.machine.gpu_bytes))
        )
        way.prefill_tokens = min(BEST_TOKENS[self.machine.has_cuda], 8192)
        rollouts = self.workload.rollouts
        gathers = rollouts.gathers_actor if rollouts and spec.zero_stage == 3 else True
        if gathers is not False:
            if self.machine.has_cuda and actor.joinable and not spec.four_bit:
                yield replace(way, join_projections=True)
            yield way
            yield replace(way, prefill_tokens=way.prefill_tokens // 4, fuse_bytes=way.fuse_bytes // 4)
            yield replace(way, prefill_tokens=1, fuse_bytes=0)
        for on_shards in (True, False)[not actor.packs :] if not gathers else ():
            for tokens in (way.prefill_tokens, way.prefill_tokens // 4, 1):
                yield replace(way, prefill_tokens=tokens, fuse_bytes=0, gather_actor=False, on_shards=on_shards)

    def choose(self, earlier: Chunks | None) -> Chunks:
        chunks = self.training(Chunks(keys_per_token=self.keys_per_token()))
        chunks = self.first_fitting([replace(chunks, scoring_tokens=tokens) for tokens in self.token_counts()], SCORING)
        chunks = self.rollout(chunks) if self.workload.rollouts else chunks
        if earlier is None:
            return chunks
        # In 16 bits, other chunks would round differently from the run that is being continued.
        explicit = {
            "micro_batch_tokens": self.config.micro_batch_tokens,
            "scoring_tokens": self.config.micro_batch_tokens,
            "recompute_layers": self.config.recompute_layers,
        }
        if (rollouts := self.workload.rollouts) and (
            rollouts.gathers_actor not in (None, earlier.gather_actor)
            or (rollouts.rows_per_wave and chunks.rollout_rows != earlier.rollout_rows)
        ):
            explicit |= dict.fromkeys(ROLLOUT_CHUNKS, True)
        kept = replace(
            earlier, **{name: getattr(chunks, name) for name, value in explicit.items() if value is not None}
        )
        return kept if Plan(self.estimator, kept, self.estimator.estimate(kept)).fits else chunks


def make_plan(config: RunConfig, workload: Workload, machine: Machine, earlier: Chunks | None = None) -> Plan:
    estimator = Estimator(config, workload, machine)
    chunks = _Chooser(estimator).choose(earlier)
    return Plan(estimator, chunks, estimator.estimate(chunks))
