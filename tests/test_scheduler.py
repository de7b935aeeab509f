"""The scheduler alone. A dictionary stands in for the cache: each place holds the text whose last token it stores."""

import random
from collections import Counter

import pytest

from dschat.utils.model.states import RECURRENT
from dschat.utils.plan.workload import RolloutLoad
from dschat.utils.rollout import scheduler
from dschat.utils.rollout.scheduler import SCRATCH, PagedRow, PagePool, PageScheduler


class Memory:
    def __init__(self, pages, size):
        self.pages, self.size, self.places = pages, size, {}

    def audit(self):
        """The pools' counts are those of the rows' tables, and a page that is not in use is forgotten."""
        rows = [*self.pages.held, *self.pages.parked, *self.pages.waiting, *self.pages.kept]
        assert len(set(rows)) == len(rows) and not any(row.tables for row in self.pages.waiting)
        for window, pool in self.pages.pools.items():
            users = Counter(page for row in rows for page in row.tables.get(window, ()) if page != SCRATCH)
            assert users == pool.users and max(users, default=0) <= pool.size <= pool.capacity
            assert sorted([*users, *pool._freed]) == list(range(1, pool.size + 1))
        self.places = {key: text for key, text in self.places.items() if key[1] in self.pages.pools[key[0]].users}

    def read(self, row, text):
        """What the last token of `text` attends to, of the part that is cached."""
        for window, table in row.tables.items():
            if window == RECURRENT:  # it has seen each cached token, once
                assert len(text) == 1 or self.places[window, table[0]] == text[:-1]
                continue
            for at in range(max(0, len(text) - window) if window else 0, len(text) - 1):
                assert self.places[window, table[at // self.size], at % self.size] == text[: at + 1]

    def prefill(self, row, start, writes):
        if start:
            self.read(row, row.tokens[: start + 1])
        for window, table in writes.items():
            if window == RECURRENT:
                self.places[window, table[0]] = row.tokens[: row.cached]
                continue
            for at in range(start, row.cached):
                if (page := table[at // self.size]) != SCRATCH:
                    assert (window, page, at % self.size) not in self.places or self.pages.pools[window].users[
                        page
                    ] == 1
                    self.places[window, page, at % self.size] = row.tokens[: at + 1]

    def step(self, row, text):
        self.read(row, text)
        for window, table in row.tables.items():
            if window == RECURRENT:
                self.places[window, table[0]] = text
                continue
            page = table[(len(text) - 1) // self.size]
            assert self.pages.pools[window].users[page] == 1
            self.places[window, page, (len(text) - 1) % self.size] = text


def play(seed, monkeypatch):
    draw = random.Random(seed)
    monkeypatch.setattr(scheduler, "PAGE_TOKENS", size := draw.choice([1, 2, 4, 8]))
    prompts = [draw.choices([1, 2], [9, 1], k=draw.randint(1, 20)) for _ in range(draw.randint(1, 6))]
    rows = [PagedRow(list(own), len(own) + draw.randint(1, 30)) for own in prompts for _ in range(draw.randint(1, 4))]
    windows = draw.choice([[0], [draw.randint(1, 12)], [0, draw.randint(1, 12)], [0, RECURRENT]])
    pages = PageScheduler(rows, slots := draw.randint(1, 8), cache_tokens := draw.choice([0, 1, 60, 120]), windows)
    evictions, width = 0, 1 if RECURRENT in windows else draw.choice([1, 2, 4])
    memory, ended, ahead = Memory(pages, size), [], draw.choice([0, 30])
    for _ in range(3000):
        if pages.waiting and not pages.parked and draw.random() < 0.02:
            # As under carry-over: all rows pause, and a new round takes them up with what they have drawn.
            unfinished = [*pages.held, *pages.waiting]
            rows = [*ended, *(PagedRow(list(row.tokens), row.limit) for row in unfinished)]
            evictions += pages.evictions
            pages = PageScheduler(rows[len(ended) :], slots, cache_tokens, windows)
            memory = Memory(pages, size)
        if pages.wants_prefill:
            due = pages.admit(ahead)
            for prefill in draw.sample(due, len(due)):
                memory.prefill(*prefill)
        running = pages.reserve(width * (steps := draw.randint(1, 5)))
        memory.audit()
        assert len(running) <= slots and (running or pages.parked or not pages.waiting)
        for row in running:
            drawn, stops = [], draw.random() < 1 / 6
            for _ in range(1 if stops else steps):
                fed = min(width, row.room - len(drawn))
                kept = draw.choices([1, 2], k=draw.randint(min(1, fed), fed))
                drafts = kept[:-1] + [9] * (fed - len(kept))  # the wrong ones are cached too, and must never be read
                for count in range(fed):
                    memory.step(row, row.tokens + drawn + drafts[:count])
                drawn += kept
            pages.advance(row, drawn)
            if stops or not row.room:
                pages.park(row)
        for row in [row for row in pages.parked if draw.random() < 0.5]:
            kept, more = max(1, len(row.tokens) - draw.choice([0, 0, 3, 9])), [3] * draw.randint(0, 9)
            if kept + len(more) < row.limit and draw.random() < 0.6:
                pages.resume(row, kept, more)
            else:
                pages.end(row), ended.append(row)
        memory.audit()
        if len(ended) == len(rows):
            break
    assert set(ended) == set(rows) and not any(pool.users for pool in pages.pools.values())
    return evictions + pages.evictions


def test_no_page_is_lost_or_written_while_shared_or_read_once_freed_and_every_row_ends(monkeypatch):
    assert 100 < sum(play(seed, monkeypatch) > 0 for seed in range(400)) < 350


def test_answers_share_their_prompts_full_pages_and_grow_by_the_page():
    rows = [PagedRow([7] * 100, limit=1000) for _ in range(8)]
    pages = PageScheduler(rows, 8, 0)
    due = pages.admit(0)
    assert pages.pools[0].size == 3 + 8 and sum(page != SCRATCH for own in due for page in own.writes[0]) == 3 + 8
    assert pages.reserve(128 - 99) == rows and pages.pools[0].size == 3 + 8
    assert pages.reserve(128 - 98) == rows and pages.pools[0].size == 3 + 16


def test_a_sliding_window_keeps_a_few_pages_however_long_the_row():
    pages = PageScheduler([row := PagedRow([7] * 500, limit=5000)], 1, 0, windows=(0, 64))
    pages.admit(0)
    while row.room:
        pages.reserve(16), pages.advance(row, [7] * min(16, row.room))
    assert (pages.pools[0].size, pages.pools[64].size) == (157, 4)


@pytest.mark.parametrize(("ahead", "admitted"), [(0, 2), (39, 5), (9999, 10)])
def test_rows_are_prefilled_ahead_of_the_slots_within_a_budget(ahead, admitted):
    pages = PageScheduler([PagedRow([n] * 10, limit=20) for n in range(10)], 2, 9999)
    assert len(pages.admit(ahead)) == admitted and len(pages.reserve(1)) == 2 and not pages.wants_prefill


def test_pages_are_left_free_for_running_rows_by_the_lengths_seen_so_far():
    def admitted_after(drawn_tokens):
        """Of rows that take a page each, into 100 pages."""
        pages = PageScheduler([PagedRow([n] * 32, limit=3000) for n in range(200)], 5, 3200)
        pages.admit(0)
        for row in pages.reserve(drawn_tokens):
            pages.advance(row, [7] * drawn_tokens), pages.park(row), pages.end(row)
        return len(pages.admit(9999))

    assert admitted_after(1) == 100 - 6  # a page for each row that grows, and for the newcomer
    assert admitted_after(64) == 100 - 4 * 2 and admitted_after(500) == 100 - 10


def test_the_plans_full_cache_holds_every_row_whatever_the_prompts_lengths():
    draw = random.Random(0)
    for _ in range(200):
        longest, answer, groups, size = (draw.randint(1, most) for most in (100, 70, 4, 8))
        prompts = [[own] * draw.randint(max(1, longest - 40), longest) for own in range(groups)]
        rows = [PagedRow(list(prompt), len(prompt) + answer) for prompt in prompts for _ in range(size)]
        pages = PageScheduler(
            rows, len(rows), RolloutLoad(longest, answer, len(rows), len(rows), None, size).cache_tokens(len(rows))
        )
        pages.admit(0)
        assert pages.reserve(answer) == rows


@pytest.mark.parametrize("windows", [[0], [0, 5], [0, RECURRENT]])
def test_in_an_open_batch_rows_that_come_go_on_and_leave_read_only_their_own_text(windows, monkeypatch):
    skipped, unused_page = 0, PagePool._unused_page

    def wiped_page(pool):
        page = unused_page(pool)
        memory.places = {key: text for key, text in memory.places.items() if key[:2] != (pool.window, page)}
        return page

    monkeypatch.setattr(PagePool, "_unused_page", wiped_page)
    for seed in range(60):
        draw = random.Random(seed)
        monkeypatch.setattr(scheduler, "PAGE_TOKENS", size := draw.choice([1, 2, 4]))
        slots, cache_tokens = draw.randint(1, 5), draw.choice([0, 1, 90])
        pages = PageScheduler([], slots, cache_tokens, windows, open_tokens=60, skips_stored=True)
        memory = Memory(pages, size)
        for turn in range(400):
            for _ in range(draw.choice([0, 0, 0, 1, 3]) if turn < 60 else 0):
                more, earlier = draw.choices([1, 2], [9, 1], k=draw.randint(1, 12)), draw.choice([None, *pages.kept])
                if earlier and len(earlier.tokens) < 35:
                    tokens = earlier.tokens[: len(earlier.tokens) - draw.choice([0, 0, 1, 6])] + more
                    pages.go_on(earlier, tokens, len(tokens) + draw.randint(1, 9))
                else:
                    pages.add(PagedRow(more, len(more) + draw.randint(1, 9)))
            if rows := [row for row in (*pages.held, *pages.waiting, *pages.kept) if draw.random() < 0.01]:
                pages.remove(rows[0])
            if pages.wants_prefill:
                waiting, due = list(pages.waiting), pages.admit(draw.choice([0, 20]))
                skipped += sum(prefill.start for prefill in due if prefill.row in waiting)
                for prefill in draw.sample(due, len(due)):
                    memory.prefill(*prefill)
            running = pages.reserve(1)
            memory.audit()
            assert running or not pages.waiting  # kept rows never hold up a waiting one
            for row in running:
                memory.step(row, row.tokens[:])
                pages.advance(row, draw.choices([1, 2], [9, 1]))
                if not row.room:
                    pages.park(row)
                    pages.keep(row)
        assert not pages.held and not pages.waiting
        for row in list(pages.kept):
            pages.remove(row)
        assert not any(pool.users for pool in pages.pools.values())
    assert bool(skipped) == (windows == [0])
