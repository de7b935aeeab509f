"""Long rollouts at Qwen3-8B's shape, counted with the real plan, scheduler and choice of drafts. It needs no card.

In place of the model, each row stops at a given length, and each guess of the drafter is right by a given chance.
Steps, bytes and evictions are counts. Seconds are estimates, from those counts and the listed rates of an H100.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np
import torch

from benchmark.counting import META, actor_on_meta, turn
from benchmark.sharing_workloads import SHARING_WORKLOADS
from benchmark.workloads import cost_of, text_of
from dschat.tools.plan import plan_for
from dschat.utils.chunks import Chunks
from dschat.utils.model import rotary
from dschat.utils.model.cost import Text
from dschat.utils.model.rates import CARDS
from dschat.utils.overriding import overridden
from dschat.utils.rollout.decode_loop import DecodeLoop
from dschat.utils.rollout.draft_policy import DraftPolicy
from dschat.utils.rollout.episodes import Episode
from dschat.utils.rollout.paged_cache import PagedCache, states_of
from dschat.utils.rollout.sampling import Answer, Request, Sampling
from dschat.utils.rollout.scheduler import PAGE_TOKENS, Prefill
from dschat.utils.rollout.slots import Drawn

H100 = CARDS["H100"]
HIT_RATE = 0.342  # with drafts of 3, that is 1.5 tokens a step
ROUND_TOKENS = 2048
UPDATES = 16
STOP = 0
WORD = 1
R = SHARING_WORKLOADS["R"]


@dataclass
class Counts:
    steps: int = 0
    bytes_read: float = 0.0
    evictions: int = 0
    prefilled: int = 0  # tokens
    seconds: float = 0.0  # on the card, estimated
    host_seconds: float = 0.0  # measured
    fullness: list[float] = field(default_factory=list)  # of the cache, at each sync at which rows wait


class CountedRollouts:
    """Decodes rows of known lengths, and adds up their `counts`."""

    def __init__(self, chunks: Chunks, hit_rate: float = 0.0) -> None:
        self.chunks = chunks
        self.hit_rate = hit_rate
        self.counts = Counts()
        self.model = actor_on_meta(R.model, 0)
        with overridden(rotary, _turn=turn):
            self.layers = states_of(self.model, META)
        self.cost = cost_of(R.model, dtype=torch.bfloat16)
        self._draw = np.random.default_rng(0)

    def decode(self, lengths: dict[Episode, int]) -> None:
        cache = PagedCache(self.model, self.layers, PAGE_TOKENS, META)
        sampling = next(iter(lengths)).request.sampling
        drafts = DraftPolicy(self.cost, H100) if self.hit_rate else None
        loop = DecodeLoop(cache, list(lengths), sampling, self.chunks, drafts=drafts)
        widths: list[int] = []  # of the steps since the last sync

        def read(count: int) -> list[Drawn]:
            rows = loop.scheduler.held[:count]
            to_end = np.array([lengths[loop.episodes[row]] - len(loop.episodes[row].drawn) for row in rows])
            rooms = np.minimum(to_end, [row.room for row in rows])
            tokens, steps, hits = self._steps(np.array([row.cached for row in rows]), rooms, widths)
            widths.clear()
            if loop.scheduler.waiting:
                pool = loop.scheduler.pools[0]
                self.counts.fullness.append(1 - pool.free / pool.capacity)
            last_tokens = np.where(tokens == to_end, STOP, WORD).tolist()
            return [
                Drawn([WORD] * (length - 1) + [last], [0.0] * length, row_steps, row_hits)
                for length, last, row_steps, row_hits in zip(tokens.tolist(), last_tokens, steps, hits, strict=True)
            ]

        began = time.process_time()
        with (
            overridden(cache, prefill=self._prefill),
            overridden(loop.slots, step=lambda _, width: widths.append(width), read=read),
        ):
            while loop.has_rows_here():
                loop.run_to_next_sync()
        self.counts.host_seconds += time.process_time() - began
        self.counts.evictions += loop.scheduler.evictions

    def _steps(self, cached: np.ndarray, rooms: np.ndarray, widths: list[int]) -> np.ndarray:
        """Each row's tokens, steps and hits."""
        drawn = np.zeros((3, len(cached)), int)
        tokens, steps, hits = drawn
        for width in widths:
            is_live = tokens < rooms
            live_tokens = int((cached + tokens)[is_live].sum())
            work = self.cost.decode_step(len(cached), live_tokens / len(cached), width)
            self.counts.steps += 1
            self.counts.bytes_read += self.cost.weight_bytes(1) + self.cost.cached_bytes(live_tokens)
            self.counts.seconds += H100.seconds(replace(work, launches=0, replayed=work.launches))
            foreseen = self._draw.geometric(1 - self.hit_rate, len(cached)) - 1
            fed = np.minimum(width, rooms - tokens)
            tokens += np.minimum(foreseen + 1, fed)
            steps += is_live
            hits += np.minimum(foreseen, fed)
        return drawn

    def _prefill(self, prefills: Sequence[Prefill]) -> None:
        """The answers to one prompt compute it once."""
        rows = [prefill.row for prefill in prefills]
        prompts = len({row.group for row in rows})
        tokens = sum(row.cached for row in rows) - (len(rows) - prompts) * (R.prompt_tokens - 1)
        self.counts.prefilled += tokens
        self.counts.seconds += H100.seconds(self.cost.forward(Text(tokens, 0, fmean(row.cached for row in rows) / 2)))


def planned_chunks(prompts: int, *flags: str) -> Chunks:
    """For one card of 79 GiB."""
    own_flags = replace(R, prompts=prompts).flags(R.model).split()
    return plan_for(["rlhf", *own_flags, *flags, "--card", "H100"]).chunks


def _episode(index: int, number: int, begun: Answer | None = None, budget: int | None = None) -> Episode:
    request = Request([2 + index] * R.prompt_tokens, Sampling(R.answer_tokens, (STOP,)), index, number)
    if begun:  # rows with one prompt would otherwise have the same text, and share it all
        begun = replace(begun, tokens=[2 + number, *begun.tokens[1:]])
    return Episode(request, begun=begun, budget=budget)


def _rollout(rollouts: CountedRollouts, lengths: np.ndarray) -> Counts:
    """`lengths` is [prompts, answers]."""
    rollouts.decode({_episode(*place): int(length) for place, length in np.ndenumerate(lengths)})
    return rollouts.counts


def _lengths_of_r(prompts: int) -> np.ndarray:
    draw = np.random.default_rng(0)
    exponents = draw.normal(0, 0.7, (prompts, 1)) + draw.normal(0, 0.45, (prompts, R.answers))
    return np.minimum(R.median_answer * np.exp(exponents), R.answer_tokens).round()


def updates_of_r(chunks: Chunks, hit_rate: float, budget: int | None) -> tuple[Counts, float]:
    """The counts of so many updates' rollouts, and the seconds of their training. It follows `CarryOver.take`."""
    rollouts = CountedRollouts(chunks, hit_rate)
    lengths = _lengths_of_r(2 * UPDATES * R.prompts)
    groups: dict[int, list[Answer | None]] = {}
    begun = 0
    trained = []

    def is_running(answer: Answer | None) -> bool:
        return answer is None or answer.finish_reason == "paused"

    for _ in range(UPDATES):
        while len(ended := [index for index, group in groups.items() if not any(map(is_running, group))]) < R.prompts:
            groups |= {index: [None] * R.answers for index in range(begun, begun + R.prompts)}
            begun += R.prompts
            episodes = {
                (index, number): _episode(index, number, answer, budget)
                for index, group in groups.items()
                for number, answer in enumerate(group)
                if is_running(answer)
            }
            rollouts.decode({episode: int(lengths[place]) for place, episode in episodes.items()})
            for (index, number), episode in episodes.items():
                groups[index][number] = episode.turns[0]
        for index in ended[: R.prompts]:
            del groups[index]
            trained.append((R.prompt_tokens, lengths[index]))
    cost = cost_of(R.model, R.lora_rank, torch.bfloat16)
    text = text_of(trained)
    return rollouts.counts, (1 - R.flat_share) * H100.seconds(cost.training(text))


def _cells(counts: Counts, updates: int = 1) -> str:
    totals = (counts.steps, counts.bytes_read / 1e12, counts.evictions, counts.prefilled, counts.seconds)
    fullness = f"{fmean(counts.fullness):.0%}" if counts.fullness else ""
    return " | ".join([fullness, *(f"{total / updates:,.0f}" for total in totals)])


def _host_seconds(rows: int, length: int) -> float:
    rollouts = CountedRollouts(Chunks(rollout_rows=64), HIT_RATE)
    return _rollout(rollouts, np.full((rows // R.answers, R.answers), length)).host_seconds


def count_long_rollouts() -> Iterator[str]:
    """The lines of a table in Markdown, and a sentence on the host's time."""
    yield "| | Cache in use while rows wait | Steps | TB read | Evictions | Tokens prefilled | Rollout, s | Update, s |"
    yield "|---|---|---|---|---|---|---|---|"
    lengths = R.answer_tokens / 5 * np.exp(np.random.default_rng(0).normal(0, 0.8, (64, R.answers)))
    for name, hit_rate in (("", 0.0), (", with drafts", HIT_RATE)):
        counts = _rollout(CountedRollouts(planned_chunks(64), hit_rate), lengths.clip(1, R.answer_tokens).round())
        yield f"| 512 rows{name} | {_cells(counts)} | |"
    ways = {
        "R": (0.0, None),
        "R, with drafts": (HIT_RATE, None),
        f"R, with `--round_tokens {ROUND_TOKENS}`": (0.0, ROUND_TOKENS),
        "R, with both": (HIT_RATE, ROUND_TOKENS),
    }
    for name, (hit_rate, budget) in ways.items():
        chunks = planned_chunks(R.prompts, "--round_tokens", str(budget or 0))
        counts, training = updates_of_r(chunks, hit_rate, budget)
        yield f"| {name} | {_cells(counts, UPDATES)} | {(counts.seconds + training) / UPDATES:,.0f} |"
    base = min(_host_seconds(128, 1600) for _ in range(3))
    longer = _host_seconds(128, 16000) / base
    wider = _host_seconds(1280, 1600) / base
    yield (
        f"\nThe host took {base:.2f} s for 128 rows of 1,600 tokens. Ten times the length took {longer:.1f} times "
        f"that, and ten times the rows {wider:.1f} times."
    )
