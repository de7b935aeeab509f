"""One rollout on the fast path. At each look, the host refills the slots, runs some steps, and reads what they drew."""

import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

from dschat.utils.packing import Chunks, deal
from dschat.utils.rollout.episodes import Episode
from dschat.utils.rollout.paged_cache import PagedCache
from dschat.utils.rollout.sampler import Sampling
from dschat.utils.rollout.scheduler import PagedRow, PageScheduler, Prefill
from dschat.utils.rollout.slots import MOST_STEPS, Slots

Agree = Callable[[int], int]  # the largest value over the ranks that decode in step
Stepping = Callable[[], AbstractContextManager[None]]  # around steps, in which all those ranks bring equally many rows

GROWTH = 1.5  # of the cache, when its pages run out below their cap
# A look leaves a card idle, but a finished row keeps its slot until the next. The second is for when rows wait.
STEPS_PER_LOOK = {"cuda": (MOST_STEPS, 8), "cpu": (1, 1)}
STEPS_BETWEEN_STOP_SEARCHES = 16
REPLY_WAIT_S = 0.01  # short, since other ranks may need this one for their next step


class Rollout:
    """The cache starts at `usual_pages` by window, if that is given, since each growth costs new graphs.

    A row that comes to `most_tokens` leaves with its episode unfinished.
    """

    def __init__(
        self, cache: PagedCache, episodes: Sequence[Episode], sampling: Sampling, chunks: Chunks, agree: Agree = int,
        use_graph: bool = False, stepping: Stepping = nullcontext, usual_pages: Mapping[int, int] | None = None,
        most_tokens: int = sys.maxsize,
    ) -> None:  # fmt: skip
        self.cache, self.prefill_tokens = cache, chunks.prefill_tokens
        self.episodes = {
            PagedRow(own.request.prompt + own.drawn, min(len(own.request.prompt) + own.turn_room, most_tokens)): own
            for own in episodes
        }
        self.agree, self.use_graph, self.stepping, self.usual_pages = agree, use_graph, stepping, usual_pages or {}
        self.scheduler = PageScheduler(list(self.episodes), chunks.rollout_rows, chunks.cache_tokens, cache.pages)
        self.slots = Slots(cache, sampling, agree(self.scheduler.slots), max(1, self.scheduler.table_pages))
        self.steps_done = 0

    def run(self) -> None:
        scheduler = self.scheduler
        while self.agree(len(scheduler.held) + len(scheduler.waiting) + len(scheduler.parked)):
            self.refill()
            self.decode(self._steps_to_next_look())
            self._take_replies()

    def _steps_to_next_look(self) -> int:
        held, pace = self.scheduler.held, STEPS_PER_LOOK["cpu" if self.cache.device.type == "cpu" else "cuda"]
        most = pace[len(held) + len(self.scheduler.waiting) > self.scheduler.slots]
        return self.agree(min(most, max((row.room for row in held), default=0)))

    def _allocate(self) -> None:
        for window, pool in self.scheduler.pools.items():
            if pool.size > self.cache.pages[window]:
                usual = self.usual_pages.get(window, 0)
                self.slots.graphs.clear()
                self.cache.grow(window, min(pool.capacity, usual if usual >= pool.size else int(GROWTH * pool.size)))

    def refill(self) -> None:
        if not self.agree(self.scheduler.wants_prefill):
            return
        due = self.scheduler.admit(self.prefill_tokens)
        self._allocate()
        extends = [own.start > 0 and self.cache.model.paths.prefix_trees for own in due]
        passes = [
            (run, chunk)
            for run, kind in ((self.cache.prefill, False), (self.cache.extend, True))
            for chunk in self._chunks(
                [own for own, is_extended in zip(due, extends, strict=True) if is_extended == kind]
            )
        ]
        for run, chunk in passes + [(self.cache.prefill, [])] * (self.agree(len(passes)) - len(passes)):
            run(chunk)

    def _chunks(self, due: list[Prefill]) -> list[list[Prefill]]:
        """Rows with the same text stay together, and count once."""
        alike: dict[tuple[int, ...], list[Prefill]] = {}
        for own in due:
            alike.setdefault(tuple(own.row.tokens[:-1]), []).append(own)
        groups, chunks = list(alike.values()), deal(list(map(len, alike)), self.prefill_tokens)[0]
        return [[own for index in chunk for own in groups[index]] for chunk in chunks if chunk]

    def decode(self, steps: int) -> None:
        rows = self.scheduler.reserve(steps)
        if not (count := self.agree(len(rows))):
            return
        self._allocate()
        self.slots.load(rows, [self.episodes[row].next_uniforms(min(steps, row.room)) for row in rows])
        steps_left = max((row.room for row in (*self.scheduler.held, *islice(self.scheduler.waiting, 1))), default=0)
        with self.stepping():
            for _ in range(steps):
                self.slots.replay(count, steps_left) if self.use_graph else self.slots.step(count)
        self.steps_done += steps
        reads_text, stop_ids = self.steps_done % STEPS_BETWEEN_STOP_SEARCHES < steps, self.slots.sampling.stop_ids
        for row, tokens, logprobs in zip(rows, *self.slots.read(len(rows), steps), strict=True):
            length = min(row.room, next((at + 1 for at, token in enumerate(tokens) if token in stop_ids), steps))
            self.scheduler.advance(row, tokens[:length])
            if self.episodes[row].take(tokens[:length], logprobs[:length], reads_text):
                self.scheduler.park(row)
            elif not row.room:
                self.scheduler.park(row)
                self.scheduler.end(row)

    def _take_replies(self) -> None:
        """With nothing else to do, it waits a moment for one."""
        scheduler = self.scheduler
        awaited = [future for row in scheduler.parked if (future := self.episodes[row].awaited)]
        if len(awaited) == len(scheduler.parked) and not scheduler.held and not scheduler.wants_prefill:
            wait(awaited, REPLY_WAIT_S, FIRST_COMPLETED)
        for row in list(scheduler.parked):
            episode = self.episodes[row]
            more = episode.go_on() if episode.awaited and episode.awaited.done() else None
            if more is not None and len(episode.request.prompt) < row.limit:
                scheduler.resume(row, len(episode.request.prompt) - len(more), more)
            elif more is not None or episode.is_over:
                scheduler.end(row)
