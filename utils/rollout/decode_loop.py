"""Decoding on the fast path. At each sync, the host refills the slots, runs some steps, and reads what they drew."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import islice

from dschat.utils.chunks import MAX_DRAFT_TOKENS, Chunks
from dschat.utils.job import watchdog
from dschat.utils.rollout.draft_policy import DraftPolicy
from dschat.utils.rollout.drafter import Drafter
from dschat.utils.rollout.episodes import Episode
from dschat.utils.rollout.paged_cache import PagedCache
from dschat.utils.rollout.prefill_passes import prefill_passes
from dschat.utils.rollout.sampling import Opening, Sampling
from dschat.utils.rollout.scheduler import PagedRow, PageScheduler
from dschat.utils.rollout.slots import MAX_STEPS_PER_SYNC, Drawn, Slots

Agree = Callable[[int], int]  # gives the largest value over the ranks that decode in lockstep
Stepping = Callable[[], AbstractContextManager[None]]  # around steps, in which all those ranks bring equally many rows

GROWTH = 1.5  # of the cache, when its pages run out below their cap
# A sync leaves a card idle, but a finished row keeps its slot until the next sync. On CPU, a sync costs nothing.
STEPS_WHILE_ROWS_WAIT = 8
DEVICES_WITH_FREE_SYNCS = ("cpu",)
STEPS_BETWEEN_STOP_SEARCHES = 16
STEPS_FOR_A_REPLY = 128  # that the other rows take while a tool runs: about a second on a card


@dataclass
class DecodeCounts:
    """The work that a rank has done so far."""

    steps: int = 0
    row_steps: int = 0  # each step counts once for every row that drew in it
    tokens: int = 0
    prefilled: int = 0  # tokens, of which those that rows have in common in one pass count for each

    def add(self, steps: int, drawn: Sequence[Drawn]) -> None:
        self.steps += steps
        self.row_steps += sum(row.steps for row in drawn)
        self.tokens += sum(len(row.tokens) for row in drawn)


class DecodeLoop:
    """Decodes episodes that share one `Sampling`, on one paged cache.

    The cache starts at `usual_pages` by window, if that is given, since each growth costs new graphs. A row that comes
    to `most_tokens` leaves with its episode unfinished. With no `drafts`, a step draws one token a row. With an
    `opening`, episodes are added and dropped between syncs.
    """

    def __init__(
        self,
        cache: PagedCache,
        episodes: Sequence[Episode],
        sampling: Sampling,
        chunks: Chunks,
        *,
        version: int = 0,
        agree: Agree = int,
        use_graph: bool = False,
        stepping: Stepping = nullcontext,
        usual_pages: Mapping[int, int] | None = None,
        most_tokens: int = sys.maxsize,
        drafts: DraftPolicy | None = None,
        counts: DecodeCounts | None = None,
        opening: Opening | None = None,
    ) -> None:
        self.cache = cache
        self.prefill_tokens = chunks.prefill_tokens
        self.version = version
        self.agree = agree
        self.use_graph = use_graph
        self.stepping = stepping
        self.usual_pages = usual_pages or {}
        self.drafts = drafts
        self.counts = counts or DecodeCounts()
        self.most_tokens = most_tokens
        self.is_open = opening is not None
        self.episodes = {self._row_of(episode): episode for episode in episodes}  # of the rows that have not left
        self._rows = {episode: row for row, episode in self.episodes.items()}  # and of those that are kept
        open_tokens = opening.most_tokens if opening else 0
        self.scheduler = PageScheduler(
            list(self.episodes),
            chunks.rollout_rows,
            chunks.cache_tokens,
            cache.pages,
            open_tokens=open_tokens,
            skips_stored=self.is_open and cache.model.paths.prefix_trees,
        )
        all_tokens = open_tokens * self.scheduler.slots or sum(row.limit for row in self.episodes)
        self.slots = Slots(
            cache,
            sampling,
            count=agree(self.scheduler.slots),
            table_pages=max(1, self.scheduler.table_pages),
            drafter=Drafter(all_tokens, cache.device) if drafts else None,
            is_mixed=bool(opening and opening.is_mixed),
        )
        self.steps_done = 0
        self._parked_at: dict[PagedRow, int] = {}  # the step at which its last turn ended
        self._left: list[Episode] = []  # since the last sync

    def _row_of(self, episode: Episode) -> PagedRow:
        text = episode.text
        return PagedRow(text, limit=min(len(text) + episode.room, self.most_tokens), group=episode.request.index)

    def add(self, episode: Episode) -> None:
        """It takes over the row of the episode that it comes after, if that is still kept."""
        row = self._row_of(episode)
        earlier_row = self._rows.pop(episode.after, None) if episode.after and episode.after.is_over else None
        episode.after = None
        if earlier_row and earlier_row in self.scheduler.kept:
            self.scheduler.go_on(earlier_row, row.tokens, row.limit)
            row = earlier_row
        else:
            self.scheduler.add(row)
        self.episodes[row] = episode
        self._rows[episode] = row

    def drop(self, episode: Episode) -> None:
        """Frees the slot and the pages of an episode, whether it runs or is kept."""
        row = self._rows.pop(episode, None)
        if row:
            self.episodes.pop(row, None)
            self.scheduler.remove(row)

    def has_rows_here(self) -> bool:
        return bool(self.episodes)

    def run_to_next_sync(self) -> list[Episode]:
        """Gives the episodes that have left."""
        self._left = []
        self.refill()
        self.decode(self._steps_to_next_sync(), self._width())
        self._take_replies()
        return self._left

    def close(self) -> None:
        """Frees the graphs now, and not when a traceback or the collector lets go of them."""
        self.slots.graphs.clear()

    def _steps_to_next_sync(self) -> int:
        scheduler = self.scheduler
        rows_are_waiting = len(scheduler.held) + len(scheduler.waiting) > scheduler.slots
        if self.cache.device.type in DEVICES_WITH_FREE_SYNCS:
            steps = 1
        elif rows_are_waiting:
            steps = STEPS_WHILE_ROWS_WAIT
        else:
            steps = MAX_STEPS_PER_SYNC
        most_room = max((row.room for row in scheduler.held), default=0)
        return self.agree(min(steps, most_room))

    def _width(self) -> int:
        """The tokens that each row feeds in the next steps. Ranks in lockstep take the least that any would."""
        if not self.drafts:
            return 1
        rows = self.scheduler.held[: self.scheduler.slots]
        mean_length = sum(row.cached for row in rows) / len(rows) if rows else 0
        width = self.drafts.width(len(rows), mean_length) if rows else 1 + MAX_DRAFT_TOKENS
        return -self.agree(-width)

    def _grow_cache(self) -> None:
        """Makes room for all the pages that the scheduler has handed out."""
        for window, pool in self.scheduler.pools.items():
            if pool.size <= self.cache.pages[window]:
                continue
            pages = self.usual_pages.get(window, 0)
            if pages < pool.size:
                pages = int(GROWTH * pool.size)
            self.slots.graphs.clear()
            self.cache.grow(window, min(pool.capacity, pages))

    def refill(self) -> None:
        """Admits waiting rows, and fills their pages. A row that has some already only extends them."""
        if not self.agree(self.scheduler.wants_prefill):
            return
        due = self.scheduler.admit(self.prefill_tokens)
        self.counts.prefilled += sum(prefill.row.cached - prefill.start for prefill in due)
        self._grow_cache()
        if self.slots.drafter:
            texts = [(prefill.row.group, tuple(prefill.row.tokens), prefill.start) for prefill in due]
            for group, text, start in dict.fromkeys(texts):
                self.slots.drafter.learn_text(group, text, start)
        passes = prefill_passes(self.cache, due, self.prefill_tokens)
        empty_passes = self.agree(len(passes)) - len(passes)
        for run_pass in passes:
            run_pass()
        for _ in range(empty_passes):
            self.cache.prefill([])

    def decode(self, steps: int, width: int = 1) -> None:
        scheduler = self.scheduler
        most_tokens = steps * width
        rows = scheduler.reserve(most_tokens)
        slots_in_use = self.agree(len(rows))
        if not slots_in_use:
            return
        self._grow_cache()
        self.slots.load(rows, [self.episodes[row].next_uniforms(min(most_tokens, row.room)) for row in rows])
        self.slots.load_settings([self.episodes[row].request.sampling for row in rows])
        next_rows = [*scheduler.held, *islice(scheduler.waiting, 1)]
        steps_left = max((row.room for row in next_rows), default=0)
        with self.stepping():
            for _ in range(steps):
                if self.use_graph:
                    self.slots.replay(slots_in_use, width, steps_left)
                else:
                    self.slots.step(slots_in_use, width)
        self.steps_done += steps
        self._take_tokens(rows, steps)

    def _take_tokens(self, rows: Sequence[PagedRow], steps: int) -> None:
        """The sync: reads what the steps have drawn, and hands it to the episodes."""
        scheduler = self.scheduler
        reads_text = self.steps_done % STEPS_BETWEEN_STOP_SEARCHES < steps
        all_drawn = self.slots.read(len(rows))
        self.counts.add(steps, all_drawn)
        if self.drafts:
            self.drafts.count(sum(len(drawn.tokens) for drawn in all_drawn), sum(drawn.hits for drawn in all_drawn))
        for row, drawn in zip(rows, all_drawn, strict=True):
            scheduler.advance(row, drawn.tokens)
            ends_turn = self.episodes[row].take(drawn.tokens, drawn.logprobs, self.version, reads_text)
            if ends_turn:
                scheduler.park(row)
                self._parked_at[row] = self.steps_done
            elif not row.room:
                scheduler.park(row)
                self._end(row)

    def _end(self, row: PagedRow) -> None:
        episode = self.episodes.pop(row)
        if self.is_open:
            self.scheduler.keep(row)
        else:
            self.scheduler.end(row)
            del self._rows[episode]
        self._parked_at.pop(row, None)
        self._left.append(episode)

    def _take_replies(self) -> None:
        """A count of steps says when each reply is due, and then it is waited for.

        If the clock did, it would decide which rows decode together, and so in 16 bits what they draw.
        """
        scheduler = self.scheduler
        for row in list(scheduler.parked):
            if self.episodes[row].is_over:
                self._end(row)
        is_idle = not scheduler.held and not scheduler.wants_prefill
        for row in list(scheduler.parked):
            if not is_idle and self.steps_done < self._parked_at[row] + STEPS_FOR_A_REPLY:
                break
            episode = self.episodes[row]
            reply = episode.go_on()
            watchdog.beat()
            if reply is not None and len(episode.request.prompt) < row.limit:
                scheduler.resume(row, len(episode.request.prompt) - len(reply), reply)
            else:
                self._end(row)
