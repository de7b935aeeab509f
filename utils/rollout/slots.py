"""The rows that decode between two syncs of the host, and a step for them that never waits for it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch

from dschat.utils.model.experts import in_graph
from dschat.utils.packing import on_device
from dschat.utils.rollout.graphs import run_and_capture
from dschat.utils.rollout.paged_cache import PagedCache
from dschat.utils.rollout.sampling import Sampling
from dschat.utils.rollout.scheduler import SCRATCH, PagedRow

MAX_STEPS_PER_SYNC = 16
FEWEST_GRAPH_SLOTS = 16
MIN_STEPS_WORTH_CAPTURE = 64  # of a smaller graph, where a larger one could be replayed


def graph_sizes(slots: int) -> list[int]:
    """The slots of each graph, by halves. A rollout's last rows then cost less, and are spread over the whole card."""
    halved = [slots // 2, slots // 4, slots // 8]
    return [slots, *(size for size in halved if size >= FEWEST_GRAPH_SLOTS)]


class Slots:
    """The running rows' state on the device.

    A graph replays fixed addresses, so the host and the step change all of these tensors in place.
    """

    def __init__(self, cache: PagedCache, sampling: Sampling, count: int, table_pages: int) -> None:
        self.cache = cache
        self.sampling = sampling
        self.count = count
        integers = partial(torch.zeros, dtype=torch.long, device=cache.device)
        self.state = integers(3, count)  # the token to feed, its position, and the steps that the row may still take
        self.tables = {window: integers(count, table_pages, dtype=torch.int32) for window in cache.pages}
        self.tokens = integers(count, MAX_STEPS_PER_SYNC)
        self.column = integers(1)  # the steps since the last load
        self.uniforms = torch.zeros(count, MAX_STEPS_PER_SYNC, device=cache.device)
        self.logprobs = torch.zeros(count, MAX_STEPS_PER_SYNC, device=cache.device)
        self.stop_ids = on_device(np.array(sampling.stop_ids, dtype=np.int64), cache.device)
        self.graphs: dict[int, Callable[[], None]] = {}  # by the slots that they run
        self._sizes_used: set[int] = set()  # outlives dropped graphs, so the cache's growth changes no rounding
        self._span = 1  # the most positions that a row attends to before the next load

    def load(self, rows: Sequence[PagedRow], uniforms: Sequence[np.ndarray]) -> None:
        """Row n takes slot n, for one step to each of its uniforms. The slots after the rows are idle."""
        state = np.zeros(self.state.shape, np.int64)
        draws = np.zeros(self.uniforms.shape, np.float32)
        tables = {window: np.full(table.shape, SCRATCH, np.int32) for window, table in self.tables.items()}
        for slot, (row, row_uniforms) in enumerate(zip(rows, uniforms, strict=True)):
            state[:, slot] = (row.tokens[-1], row.cached, len(row_uniforms))
            draws[slot, : len(row_uniforms)] = row_uniforms
            for window, pages in row.tables.items():
                tables[window][slot, : len(pages)] = pages
        self.state.copy_(torch.from_numpy(state), non_blocking=True)
        self.uniforms.copy_(torch.from_numpy(draws), non_blocking=True)
        for window, table in tables.items():
            self.tables[window].copy_(torch.from_numpy(table), non_blocking=True)
        self.column.zero_()
        _, positions, steps = state
        self._span = max(1, int((positions + steps).max()))

    def step(self, count: int, is_replayed: bool = False) -> None:
        """Decodes a token in the first `count` slots. An idle or finished slot touches only the scratch page."""
        token, position, steps_left = self.state[:, :count]
        live = steps_left > 0
        tables = {window: table[:count] * live[:, None] for window, table in self.tables.items()}
        span = self._span
        if is_replayed:  # a graph's shapes are fixed, so torch's attention must span the whole table
            span = next(iter(tables.values())).shape[1] * self.cache.page_tokens
        with in_graph() if is_replayed else nullcontext():
            logits = self.cache.next_logits(token, position * live, tables, span)
        uniform = self.uniforms[:count].index_select(1, self.column)
        drawn, logprob = self.sampling.draw(logits, uniform, self.cache.model.vocabulary)
        self.tokens[:count].index_copy_(1, self.column, drawn)
        self.logprobs[:count].index_copy_(1, self.column, logprob)
        token.copy_(drawn[:, 0])
        position += 1
        steps_left.sub_(1).mul_((drawn != self.stop_ids).all(1))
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
