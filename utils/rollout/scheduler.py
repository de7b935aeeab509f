"""Which rows decode, and which pages of the cache they hold. It is plain Python, with no tensor in it.

A row *waits* with no pages, is *held* once it has them, and is *parked* between the turns of an episode. The oldest
held rows have the slots. When pages run out, parked rows and then the youngest held ones lose theirs, and are prefilled
again later. In an *open* batch, rows are added at any time, and one that has ended is *kept* with its pages until those
are needed, in case a later request goes on from it.
"""

import math
from array import array
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import xxhash

from dschat.utils.model.states import RECURRENT
from dschat.utils.prefixes import common_prefix

PAGE_TOKENS = 32
# The page that stands in a table for none. Idle slots write to it, and no result depends on it.
SCRATCH = 0

# A row's pages in order, keyed by the layers' sliding window. The window is 0 for full attention.
# They are arrays because each sync copies them whole.
Tables = dict[int, "array[int]"]

# While rows wait, pages are left free for those in the slots to grow into: what so many rows have taken on average,
# but at most this share of the pool.
HEADROOM_ROWS = 4
MOST_HEADROOM = 0.1


def pages_for(tokens: int) -> int:
    return math.ceil(tokens / PAGE_TOKENS)


def states_for(slots: int) -> int:
    """How many rows may have recurrent states at once: those in the slots, and some that are made ready or parked."""
    return slots + slots // 4


@dataclass(eq=False)
class PagedRow:
    """A sequence that is being generated, and the pages that hold its cache."""

    # All tokens so far. The next step feeds the last of them, so that token is never cached.
    tokens: list[int]
    limit: int  # the most tokens that the row can come to
    group: int = 0  # the answers to one prompt share this
    cached: int = 0  # how many of the tokens are in the cache
    tables: Tables = field(default_factory=dict)
    trimmed_at: int = 0  # the pages that a token here no longer attends to have been freed
    # For each page that the row may share, an id of the text up to the end of that page.
    prefixes: list[int] = field(default_factory=list)

    @property
    def room(self) -> int:
        """How many more tokens the row may get."""
        return self.limit - len(self.tokens)


class Prefill(NamedTuple):
    """A request to cache a row's tokens from `start` on, except for the last.

    `writes` is the row's tables, with SCRATCH in place of each page that need not be written.
    """

    row: PagedRow
    start: int
    writes: Tables


class Growth(NamedTuple):
    """What the rows in the slots may yet take."""

    rows: int  # that may need another page
    pages: int  # if all of those reach their limits

    def plus(self, pages: int) -> "Growth":
        return Growth(self.rows + 1, self.pages + pages) if pages else self


class PagePool:
    """The pages of all layers with the same window. They are numbered from 1, and freed pages are used first."""

    def __init__(self, window: int, capacity: int) -> None:
        self.window = window
        self.capacity = capacity
        self.size = 0  # the most pages that were ever in use
        self.users: dict[int, int] = {}  # for each page in use, how many rows hold it
        self._freed: list[int] = []
        self._page_of: dict[Hashable, int] = {}
        self._prefix_of: dict[int, Hashable] = {}

    @property
    def free(self) -> int:
        return self.capacity - len(self.users)

    def first_needed(self, position: int) -> int:
        """The index of the first of a row's pages that its token at `position` attends to."""
        if self.window <= 0:
            return 0
        return max(0, position - self.window + 1) // PAGE_TOKENS

    def pages_for(self, tokens: int) -> int:
        return 1 if self.window == RECURRENT else pages_for(tokens)

    def has(self, prefix: Hashable) -> bool:
        return prefix in self._page_of

    def take(self, prefix: Hashable = None) -> int:
        """Returns the page that already holds `prefix`, or else an unused page, and counts one more user of it."""
        if self.has(prefix):
            page = self._page_of[prefix]
        else:
            page = self._unused_page()
            if prefix is not None:
                self._page_of[prefix] = page
                self._prefix_of[page] = prefix
        self.users[page] = self.users.get(page, 0) + 1
        return page

    def give_back(self, page: int) -> None:
        """Counts one user fewer, and frees the page if that was its last."""
        if page == SCRATCH:
            return
        self.users[page] -= 1
        if self.users[page] == 0:
            del self.users[page]
            if page in self._prefix_of:
                prefix = self._prefix_of.pop(page)
                del self._page_of[prefix]
            self._freed.append(page)

    def _unused_page(self) -> int:
        if self._freed:
            return self._freed.pop()
        self.size += 1
        return self.size


def _assign_prefixes(row: PagedRow) -> None:
    """Fills in the row's `prefixes`. Each is a hash of all the text through its page."""
    digest = xxhash.xxh3_128()
    for end in range(PAGE_TOKENS, len(row.tokens), PAGE_TOKENS):
        digest.update(array("i", row.tokens[end - PAGE_TOKENS : end]).tobytes())
        row.prefixes.append(digest.intdigest())


class PageScheduler:
    """Decides which rows are prefilled and which decode, and hands out their pages.

    Each pool has `cache_tokens` at most, but always enough for any single row. With `cache_tokens` 0, it has enough for
    a row of full length in every slot. With `open_tokens`, the batch is open to rows of up to that length. With
    `skips_stored`, a new row is not prefilled through the pages that it finds in the pool.
    """

    def __init__(
        self,
        rows: Sequence[PagedRow],
        slots: int,
        cache_tokens: int,
        windows: Iterable[int] = (0,),
        *,
        open_tokens: int = 0,
        skips_stored: bool = False,
    ) -> None:
        self.slots = slots if open_tokens else min(slots, len(rows))
        self.waiting = deque[PagedRow]()
        self.held: list[PagedRow] = []
        self.parked: list[PagedRow] = []
        self.kept: dict[PagedRow, None] = {}  # the oldest first
        self.evictions = 0
        self._tokens_drawn = 0
        self._rows_ended = 0
        self._unwritten: set[int] = set()  # the prefixes of the pages whose prefill has yet to run
        for row in rows:
            self.add(row)

        pages_by_row = [pages_for(row.limit - 1) for row in rows]
        self.table_pages = max([pages_for(open_tokens), *pages_by_row])
        budget = pages_for(cache_tokens) or self.slots * self.table_pages
        self._capacity = max(budget, self.table_pages)
        most_states = states_for(self.slots)
        if not open_tokens:  # All rows are known, and may need less.
            shared_pages = len({prefix for row in rows for prefix in row.prefixes})
            private_pages = sum(pages_by_row) - sum(len(row.prefixes) for row in rows)
            self._capacity = min(self._capacity, shared_pages + private_pages)
            most_states = min(most_states, len(rows))
        self.pools = {window: PagePool(window, self._capacity) for window in windows}
        if RECURRENT in self.pools:
            self.pools[RECURRENT].capacity = most_states
        # A stored page does not hold the states, nor a sliding layer's keys, that the next token would need.
        self._skips_stored = skips_stored and list(self.pools) == [0]

    def add(self, row: PagedRow) -> None:
        _assign_prefixes(row)
        self.waiting.append(row)

    @property
    def wants_prefill(self) -> bool:
        """Whether a waiting row could take a free slot, or a held row has tokens that are not cached yet."""
        has_free_slot = len(self.held) < self.slots
        if self.waiting and has_free_slot and (self.kept or self._can_admit(self._growth())):
            return True
        return any(self._is_behind(row) for row in self.held)

    def admit(self, ahead_tokens: int) -> list[Prefill]:
        """Fills the free slots, and returns the prefills that are due.

        A prefill is a separate pass, so further rows, of `ahead_tokens` in all, are made ready before they have a slot.
        """
        due = []
        self._unwritten = set()
        for row in list(self.held):
            if self._is_behind(row) and self._make_room(row, len(row.tokens)):
                due.append(self._prefill(row))

        ahead_tokens -= sum(len(row.tokens) for row in self.held[self.slots :])
        growth = self._growth()
        while self.waiting and self._clear_way(growth):
            gets_slot = len(self.held) < self.slots
            if not gets_slot:
                ahead_tokens -= len(self.waiting[0].tokens)
                if ahead_tokens < 0:
                    break
            row = self.waiting.popleft()
            self.held.append(row)
            due.append(self._prefill(row))
            if gets_slot:
                growth = growth.plus(self._pages_to_come(row))
        return [prefill for prefill in due if prefill.start < prefill.row.cached]

    def reserve(self, tokens: int) -> list[PagedRow]:
        """The rows that decode next, slot by slot. Each has pages for so many more tokens, or for all its room."""
        for row in self.held:
            self._free_pages_before_window(row)
        for row in self.held[: self.slots]:
            end = row.cached + min(tokens, row.room)
            has_pages = all(self.pools[window].pages_for(end) <= len(table) for window, table in row.tables.items())
            if not has_pages and self._make_room(row, end):
                self._grow(row, end)
        return self.held[: self.slots]

    def advance(self, row: PagedRow, drawn: list[int]) -> None:
        """Appends the tokens that decode steps have drawn. The steps have cached as many, and maybe wrong drafts."""
        row.tokens += drawn
        row.cached += len(drawn)
        self._tokens_drawn += len(drawn)

    def park(self, row: PagedRow) -> None:
        """Takes a row out of its slot at the end of a turn. It keeps its pages."""
        self.held.remove(row)
        self.parked.append(row)

    def resume(self, row: PagedRow, kept: int, more: list[int]) -> None:
        """Lets a parked row go on from its first `kept` tokens, followed by `more`."""
        self.parked.remove(row)
        cached = min(row.cached, kept, kept + len(more) - 1)
        # A recurrent state cannot be taken back to an earlier token.
        would_rewind_state = cached < row.cached and RECURRENT in self.pools
        row.tokens[kept:] = more
        row.cached = cached
        if would_rewind_state or not self._can_keep_pages(row):
            self._drop_pages(row)
            unchanged_pages = min(kept, len(row.tokens) - 1) // PAGE_TOKENS
            del row.prefixes[unchanged_pages:]
        if row.tables:
            self.held.insert(0, row)
        else:
            self.waiting.appendleft(row)

    def end(self, row: PagedRow) -> None:
        """Forgets a parked row, and frees its pages."""
        self.parked.remove(row)
        self._drop_pages(row)
        self._rows_ended += 1

    def keep(self, row: PagedRow) -> None:
        """As `end`, but the row holds its pages until others need them."""
        self.parked.remove(row)
        self.kept[row] = None
        self._rows_ended += 1

    def go_on(self, row: PagedRow, tokens: list[int], limit: int) -> None:
        """Gives a kept row another text. What that starts with of the old one is not prefilled again."""
        del self.kept[row]
        self.parked.append(row)
        row.limit = limit
        shared = common_prefix(row.tokens, tokens)
        self.resume(row, shared, tokens[shared:])

    def remove(self, row: PagedRow) -> None:
        """Forgets a row wherever it is, and frees its pages."""
        self.kept.pop(row, None)
        for rows in (self.waiting, self.held, self.parked):
            if row in rows:
                rows.remove(row)
        self._drop_pages(row)

    def _clear_way(self, growth: Growth) -> bool:
        """Whether the next waiting row can be admitted. For a free slot, kept rows give up their pages."""
        while not self._can_admit(growth):
            if not self.kept or len(self.held) >= self.slots:
                return False
            self.remove(next(iter(self.kept)))
        return True

    def _can_keep_pages(self, row: PagedRow) -> bool:
        """A row that was cut back may find a shared page under its end, or miss a page that its window had left."""
        if row.cached < len(row.prefixes) * PAGE_TOKENS:
            return False
        for window, table in row.tables.items():
            first = self.pools[window].first_needed(row.cached)
            if first < len(table) and table[first] == SCRATCH:
                return False
        return True

    def _is_behind(self, row: PagedRow) -> bool:
        """Whether the row needs a prefill before it can decode."""
        return row.cached < len(row.tokens) - 1

    def _missing_pages(self, row: PagedRow, pool: PagePool, end: int) -> list[tuple[int, int | None]]:
        """The indices in the row's table that need a page for it to cache `end` tokens, each with its prefix if any."""
        table = row.tables.get(pool.window, ())
        first = max(len(table), pool.first_needed(len(row.tokens) - 1))
        shareable = 0 if pool.window == RECURRENT else len(row.prefixes)
        missing = []
        for index in range(first, pool.pages_for(end)):
            prefix = row.prefixes[index] if index < shareable else None
            missing.append((index, prefix))
        return missing

    def _fits(self, row: PagedRow, end: int, spare: int = 0) -> bool:
        """Whether the row can cache `end` tokens, and leave `spare` pages free in each pool of keys."""
        for window, pool in self.pools.items():
            needed = 0 if window == RECURRENT else spare
            for _, prefix in self._missing_pages(row, pool, end):
                if not pool.has(prefix):
                    needed += 1
            if needed > pool.free:
                return False
        return True

    def _pages_to_come(self, row: PagedRow) -> int:
        """The most pages that the row may yet need."""
        table_lengths = [len(table) for table in row.tables.values()]
        pages_now = max([pages_for(len(row.tokens)), *table_lengths])
        return max(0, pages_for(row.limit - 1) - pages_now)

    def _growth(self) -> Growth:
        to_come = [self._pages_to_come(row) for row in self.held[: self.slots]]
        return Growth(rows=sum(pages > 0 for pages in to_come), pages=sum(to_come))

    def _headroom(self) -> int:
        """The pages to leave free. Without them, each newcomer would soon be evicted, and prefilled again."""
        most = MOST_HEADROOM * self._capacity
        if not self._rows_ended:
            return int(most)
        mean_pages = self._tokens_drawn / self._rows_ended / PAGE_TOKENS
        return int(min(most, HEADROOM_ROWS * mean_pages))

    def _can_admit(self, growth: Growth) -> bool:
        """Whether the next waiting row fits, with the headroom left free, and at least a page for each growing row."""
        row = self.waiting[0]
        if not self.held:
            return self._fits(row, len(row.tokens))
        growth = growth.plus(self._pages_to_come(row))
        spare = min(growth.pages, max(growth.rows, self._headroom()))
        return self._fits(row, len(row.tokens), spare)

    def _make_room(self, row: PagedRow, end: int) -> bool:
        """Evicts until the row can cache `end` tokens. Returns False if the row itself has been evicted."""
        while row.tables and not self._fits(row, end):
            self._evict()
        return bool(row.tables)

    def _evict(self) -> None:
        """Frees the pages of the oldest kept row, or of the last parked row that has any, or of the youngest held."""
        if self.kept:
            self.remove(next(iter(self.kept)))
            return
        victim = next((row for row in reversed(self.parked) if row.tables), None)
        if victim is None:
            victim = self.held.pop()
            self.waiting.appendleft(victim)
        self._drop_pages(victim)
        self.evictions += 1

    def _grow(self, row: PagedRow, end: int) -> Tables:
        """Gives the row pages for `end` tokens.

        Returns a copy of its tables, with SCRATCH in place of each new page that another row has brought.
        """
        writes = {}
        for window, pool in self.pools.items():
            missing = self._missing_pages(row, pool, end)
            table = row.tables.setdefault(window, array("i"))
            table.extend([SCRATCH] * (pool.pages_for(end) - len(table)))
            writes[window] = table[:]
            for index, prefix in missing:
                is_stored = pool.has(prefix)
                table[index] = pool.take(prefix)
                writes[window][index] = SCRATCH if is_stored else table[index]
        return writes

    def _prefill(self, row: PagedRow) -> Prefill:
        """Gives the row pages for all its tokens, and counts them as cached. The caller must run the result."""
        start = row.cached
        if self._skips_stored and not start:
            stored = takewhile(lambda page: self.pools[0].has(page) and page not in self._unwritten, row.prefixes)
            start = len(list(stored)) * PAGE_TOKENS
            self._unwritten.update(row.prefixes[start // PAGE_TOKENS :])
        row.cached = len(row.tokens) - 1
        writes = self._grow(row, len(row.tokens))
        return Prefill(row, start, writes)

    def _free_pages_before_window(self, row: PagedRow) -> None:
        for window, table in row.tables.items():
            pool = self.pools[window]
            for index in range(pool.first_needed(row.trimmed_at), pool.first_needed(row.cached)):
                pool.give_back(table[index])
                table[index] = SCRATCH
        row.trimmed_at = row.cached

    def _drop_pages(self, row: PagedRow) -> None:
        for window, table in row.tables.items():
            for page in table:
                self.pools[window].give_back(page)
        row.tables = {}
        row.trimmed_at = 0
        row.cached = 0
