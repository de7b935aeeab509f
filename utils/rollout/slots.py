"""The rows that decode between two looks of the host, and a step for them that never waits for it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from dschat.utils.model.experts import in_graph
from dschat.utils.packing import on_device
from dschat.utils.rollout.graphs import run_and_capture
from dschat.utils.rollout.paged_cache import PagedCache
from dschat.utils.rollout.sampler import Sampling
from dschat.utils.rollout.scheduler import SCRATCH, PagedRow

MOST_STEPS = 16  # between two looks
FEWEST_GRAPH_SLOTS = 16
MIN_STEPS_WORTH_CAPTURE = 64  # of a smaller graph, where a larger one could be replayed


def graph_sizes(slots: int) -> list[int]:
    """Falling by halves. The last rows of a rollout then cost less, and the kernel spreads them over the card."""
    return [slots, *(slots >> halvings for halvings in (1, 2, 3) if slots >> halvings >= FEWEST_GRAPH_SLOTS)]


class Slots:
    """A graph replays fixed addresses, so the host and the step change all of these tensors in place."""

    def __init__(self, cache: PagedCache, sampling: Sampling, count: int, table_pages: int) -> None:
        self.cache, self.sampling, self.count = cache, sampling, count
        integers = partial(torch.zeros, dtype=torch.long, device=cache.device)
        self.state = integers(3, count)  # the token to feed, its position, and the steps that the row may still take
        self.tables = {window: integers(count, table_pages, dtype=torch.int32) for window in cache.pages}
        self.tokens, self.column = integers(count, MOST_STEPS), integers(1)
        self.uniforms, self.logprobs = (torch.zeros(count, MOST_STEPS, device=cache.device) for _ in range(2))
        self.stop_ids = on_device(np.array(sampling.stop_ids, dtype=np.int64), cache.device)
        self.graphs: dict[int, Callable[[], None]] = {}  # by the slots that they run
        self._sizes_used: set[int] = set()  # outlives dropped graphs, so the cache's growth changes no rounding
        self._span = 1

    def load(self, rows: Sequence[PagedRow], uniforms: Sequence[np.ndarray]) -> None:
        """Row n takes slot n, for one step to each of its uniforms. The slots after the rows are idle."""
        state, draws = np.zeros(self.state.shape, np.int64), np.zeros(self.uniforms.shape, np.float32)
        tables = {window: np.full(table.shape, SCRATCH, np.int32) for window, table in self.tables.items()}
        for slot, (row, own) in enumerate(zip(rows, uniforms, strict=True)):
            state[:, slot], draws[slot, : len(own)] = (row.tokens[-1], row.cached, len(own)), own
            for window, pages in row.tables.items():
                tables[window][slot, : len(pages)] = pages
        targets = self.state, self.uniforms, *self.tables.values()
        for target, array in zip(targets, (state, draws, *tables.values()), strict=True):
            target.copy_(torch.from_numpy(array), non_blocking=True)
        self.column.zero_()
        self._span = max(1, int((state[1] + state[2]).max()))

    def step(self, count: int, is_replayed: bool = False) -> None:
        """Of the first `count` slots. One that is idle or has finished reads and writes only the scratch page."""
        (token, position, left), model = self.state[:, :count], self.cache.model
        live = left > 0
        tables = {window: table[:count] * live[:, None] for window, table in self.tables.items()}
        # A graph's shapes are fixed, so there torch's attention must span the whole table.
        whole = next(iter(tables.values())).shape[1] * self.cache.page_tokens
        with in_graph() if is_replayed else nullcontext():
            logits = self.cache.next_logits(token, position * live, tables, whole if is_replayed else self._span)
        uniform = self.uniforms[:count].index_select(1, self.column)
        drawn, logprob = self.sampling.draw(logits, uniform, model.vocabulary, model.temperature)
        self.tokens[:count].index_copy_(1, self.column, drawn)
        self.logprobs[:count].index_copy_(1, self.column, logprob)
        token.copy_(drawn[:, 0])
        position += 1
        left.sub_(1).mul_((drawn != self.stop_ids).all(1))
        self.column += 1

    def replay(self, rows: int, steps_left: int) -> None:
        """A step by the smallest graph that holds the rows, which is captured when it is first needed."""
        sizes = [size for size in graph_sizes(self.count) if size >= rows]
        used = self._sizes_used.intersection(sizes)
        size = min(used if used and steps_left < MIN_STEPS_WORTH_CAPTURE else sizes)
        self._sizes_used.add(size)
        if size in self.graphs:
            self.graphs[size]()
        else:
            self.graphs[size] = run_and_capture(partial(self.step, size, is_replayed=True))

    def read(self, rows: int, steps: int) -> tuple[list[list[int]], list[list[float]]]:
        """The tokens and log-probs since the last load. What follows a row's end means nothing."""
        return self.tokens[:rows, :steps].tolist(), self.logprobs[:rows, :steps].tolist()
