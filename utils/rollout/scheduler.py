"""Which rows decode, and which pages of the cache they hold. It is plain Python, with no tensor in it.

A row *waits* with no pages, is *held* once it has them, and is *parked* between the turns of an episode. The oldest
held rows have the slots. When pages run out, parked rows and then the youngest held ones lose theirs, and are prefilled
again later.
"""

import math
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dschat.utils.model.states import RECURRENT

PAGE_TOKENS = 32
SCRATCH = 0  # the page that stands in a table for none: idle slots write to it, and no result depends on it

Tables = dict[int, list[int]]  # a row's pages in order, by the layers' sliding window, which is 0 for none


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_TOKENS)


def states_for(slots: int) -> int:
    """How many rows may have recurrent states at once: those in the slots, and some that are made ready or parked."""
    return slots + slots // 4


@dataclass(eq=False)
class PagedRow:
    tokens: list[int]  # all so far. The next step feeds the last of them, so that one is never cached.
    limit: int  # the most tokens that it can come to
    cached: int = 0
    tables: Tables = field(default_factory=dict)
    prefixes: list[int] = field(default_factory=list)  # for each page that it may share, a name for the text so far

    @property
    def room(self) -> int:
        return self.limit - len(self.tokens)


class Prefill(NamedTuple):
    """A row's tokens from `start` on, but for the last, are to be stored. `writes` has SCRATCH where they need not."""

    row: PagedRow
    start: int
    writes: Tables


class PagePool:
    """The pages of the layers that have one window. They are numbered from 1, and freed ones are used first."""

    def __init__(self, window: int, capacity: int) -> None:
        self.window, self.capacity = window, capacity
        self.size = 0  # the most pages that were ever in use
        self.users: dict[int, int] = {}
        self._freed: list[int] = []
        self._page_of: dict[Hashable, int] = {}
        self._prefix_of: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return self.capacity - len(self.users)

    def first_needed(self, position: int) -> int:
        """The first of a row's pages that its token at `position` attends to."""
        return max(0, position - self.window + 1) // PAGE_TOKENS if self.window > 0 else 0

    def pages_for(self, tokens: int) -> int:
        return 1 if self.window == RECURRENT else pages_for(tokens)

    def has(self, prefix: Hashable) -> bool:
        return prefix in self._page_of

    def take(self, prefix: Hashable = None) -> int:
        if not self.has(prefix):
            self.size += not self._freed
            page = self._freed.pop() if self._freed else self.size
            if prefix is not None:
                self._page_of[prefix], self._prefix_of[page] = page, prefix
        else:
            page = self._page_of[prefix]
        self.users[page] = self.users.get(page, 0) + 1
        return page

    def give_back(self, page: int) -> None:
        if page == SCRATCH:
            return
        self.users[page] -= 1
        if not self.users[page]:
            del self.users[page]
            self._page_of.pop(self._prefix_of.pop(page, None), None)
            self._freed.append(page)


class PageScheduler:
    """Each pool has `cache_tokens` at most, but always enough for any one row. With 0, it has enough for full slots."""

    def __init__(self, rows: Sequence[PagedRow], slots: int, cache_tokens: int, windows: Iterable[int] = (0,)) -> None:
        self.slots, self.waiting = min(slots, len(rows)), deque(rows)
        self.held: list[PagedRow] = []
        self.parked: list[PagedRow] = []
        self.evictions = 0
        names: dict[Hashable, int] = {}
        for row in rows:
            for end in range(PAGE_TOKENS, len(row.tokens), PAGE_TOKENS):
                text = (*row.prefixes[-1:], *row.tokens[end - PAGE_TOKENS : end])
                row.prefixes.append(names.setdefault(text, len(names)))
        sizes = [pages_for(row.limit - 1) for row in rows]
        self.table_pages = max(sizes, default=0)
        all_at_once = len(names) + sum(sizes) - sum(len(row.prefixes) for row in rows)
        allowed = max(self.table_pages, pages_for(cache_tokens) or self.slots * self.table_pages)
        self.pools = {window: PagePool(window, min(allowed, all_at_once)) for window in windows}
        if RECURRENT in self.pools:
            self.pools[RECURRENT].capacity = min(states_for(self.slots), len(rows))

    @property
    def wants_prefill(self) -> bool:
        can_refill = self.waiting and len(self.held) < self.slots and self._can_admit(self._growing())
        return bool(can_refill) or any(map(self._is_behind, self.held))

    def admit(self, ahead_tokens: int) -> list[Prefill]:
        """Fills the free slots. A prefill is a pass of its own, so rows of `ahead_tokens` more are made ready too."""
        due = []
        for row in filter(self._is_behind, list(self.held)):
            if self._makes_room(row, len(row.tokens)):
                due.append(self._prefill(row))
        ahead_tokens -= sum(len(row.tokens) for row in self.held[self.slots :])
        growing = self._growing()
        while self.waiting and self._can_admit(growing):
            if len(self.held) >= self.slots and (ahead_tokens := ahead_tokens - len(self.waiting[0].tokens)) < 0:
                break
            self.held.append(self.waiting.popleft())
            due.append(self._prefill(self.held[-1]))
            growing += len(self.held) <= self.slots and self._can_grow(self.held[-1])
        return [prefill for prefill in due if prefill.start < prefill.row.cached]

    def reserve(self, steps: int) -> list[PagedRow]:
        """The rows that decode next, slot by slot. Each has pages for so many steps, or for as many as it can take."""
        for row in self.held:
            self._leave_window(row)
        for row in self.held[: self.slots]:
            if self._makes_room(row, end := row.cached + min(steps, row.room)):
                self._grow(row, end)
        return self.held[: self.slots]

    def advance(self, row: PagedRow, drawn: list[int]) -> None:
        row.tokens += drawn
        row.cached += len(drawn)

    def park(self, row: PagedRow) -> None:
        self.held.remove(row)
        self.parked.append(row)

    def resume(self, row: PagedRow, kept: int, more: list[int]) -> None:
        """A parked row goes on from its first `kept` tokens, followed by `more`."""
        self.parked.remove(row)
        cached = min(row.cached, kept, kept + len(more) - 1)
        would_rewind = cached < row.cached and RECURRENT in self.pools  # which a state cannot do
        row.tokens[kept:], row.cached = more, cached
        if would_rewind or not self._can_go_on(row):
            self._drop_pages(row)
            del row.prefixes[min(kept, len(row.tokens) - 1) // PAGE_TOKENS :]
        (self.held if row.tables else self.waiting).insert(0, row)

    def end(self, row: PagedRow) -> None:
        self.parked.remove(row)
        self._drop_pages(row)

    def _can_go_on(self, row: PagedRow) -> bool:
        """A row that was cut back may find a shared page under its end, or miss one that its window had left."""
        firsts = (table[self.pools[window].first_needed(row.cached) :][:1] for window, table in row.tables.items())
        return row.cached >= len(row.prefixes) * PAGE_TOKENS and [SCRATCH] not in firsts

    def _is_behind(self, row: PagedRow) -> bool:
        return row.cached < len(row.tokens) - 1

    def _lacking(self, row: PagedRow, pool: PagePool, end: int) -> list[tuple[int, int | None]]:
        """The places in its table that need a page for it to store `end` tokens, and the prefix of each, if any."""
        first = max(len(row.tables.get(pool.window, ())), pool.first_needed(len(row.tokens) - 1))
        shared = len(row.prefixes) * (pool.window != RECURRENT)
        return [(n, row.prefixes[n] if n < shared else None) for n in range(first, pool.pages_for(end))]

    def _fits(self, row: PagedRow, end: int, spare: int = 0) -> bool:
        return all(
            sum(not pool.has(prefix) for _, prefix in self._lacking(row, pool, end)) + spare * (window != RECURRENT)
            <= pool.free
            for window, pool in self.pools.items()
        )

    def _can_grow(self, row: PagedRow) -> bool:
        return pages_for(row.limit - 1) > max([pages_for(len(row.tokens)), *map(len, row.tables.values())])

    def _growing(self) -> int:
        return sum(map(self._can_grow, self.held[: self.slots]))

    def _can_admit(self, growing: int) -> bool:
        """With a page to spare for each row that is growing, or the newcomer would be evicted at once."""
        row = self.waiting[0]
        return self._fits(row, len(row.tokens), spare=growing + self._can_grow(row) if self.held else 0)

    def _makes_room(self, row: PagedRow, end: int) -> bool:
        """Evicts until the row can store `end` tokens. False if it has been evicted itself."""
        while row.tables and not self._fits(row, end):
            victim = next((own for own in reversed(self.parked) if own.tables), None)
            if victim is None:
                self.waiting.appendleft(victim := self.held.pop())
            self._drop_pages(victim)
            self.evictions += 1
        return bool(row.tables)

    def _grow(self, row: PagedRow, end: int) -> Tables:
        """Gives the row's tables, with SCRATCH for the pages that another row has brought."""
        writes = {}
        for window, pool in self.pools.items():
            lacking, table = self._lacking(row, pool, end), row.tables.setdefault(window, [])
            table += [SCRATCH] * (pool.pages_for(end) - len(table))
            writes[window] = list(table)
            for place, prefix in lacking:
                is_stored, table[place] = pool.has(prefix), pool.take(prefix)
                writes[window][place] = SCRATCH if is_stored else table[place]
        return writes

    def _prefill(self, row: PagedRow) -> Prefill:
        start, row.cached = row.cached, len(row.tokens) - 1
        return Prefill(row, start, self._grow(row, len(row.tokens)))

    def _leave_window(self, row: PagedRow) -> None:
        for window, table in row.tables.items():
            for place in range(self.pools[window].first_needed(row.cached)):
                self.pools[window].give_back(table[place])
                table[place] = SCRATCH

    def _drop_pages(self, row: PagedRow) -> None:
        for window, table in row.tables.items():
            for page in table:
                self.pools[window].give_back(page)
        row.tables, row.cached = {}, 0
