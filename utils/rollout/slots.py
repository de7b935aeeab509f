"""The rows that decode between two syncs of the host, and a step for them that never waits for it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dschat.utils.chunks import MAX_DRAFT_TOKENS
from dschat.utils.model.experts import in_graph
from dschat.utils.packing import on_device, token_list
from dschat.utils.rollout.drafter import HISTORY, Drafter, history_of
from dschat.utils.rollout.graphs import run_and_capture
from dschat.utils.rollout.paged_cache import PagedCache
from dschat.utils.rollout.sampling import Sampling, draw_each
from dschat.utils.rollout.scheduler import SCRATCH, PagedRow

MAX_STEPS_PER_SYNC = 16
# A row that has drawn all that it may still writes a step's worth past its end.
BUFFER_TOKENS = (MAX_STEPS_PER_SYNC + 1) * (1 + MAX_DRAFT_TOKENS)
GRAPH_SIZES = (512, 384, 256, 192, 128, 96, 64, 32, 16, 8, 4)
MIN_STEPS_WORTH_CAPTURE = 64  # of a smaller graph, where a larger one could be replayed


def graph_sizes(slots: int) -> list[int]:
    """The slots of each graph. A rollout's last rows then cost less, and are spread over the whole card."""
    return [slots, *(size for size in GRAPH_SIZES if size < slots)]


class Drawn(NamedTuple):
    """What a row has drawn between two syncs."""

    tokens: list[int]
    logprobs: list[float]
    steps: int  # in which it drew any
    hits: int  # how many of the tokens the drafter had guessed


class Slots:
    """The running rows' state on the device. Without a `drafter`, every step has a width of 1.

    A graph replays fixed addresses, so the host and the step change all of these tensors in place.
    """

    def __init__(
        self,
        cache: PagedCache,
        sampling: Sampling,
        count: int,
        table_pages: int,
        drafter: Drafter | None = None,
        is_mixed: bool = False,
    ) -> None:
        self.cache = cache
        self.sampling = sampling
        self.count = count
        self.drafter = drafter
        integers = partial(torch.zeros, dtype=torch.long, device=cache.device)
        self.history = integers(count, HISTORY)  # the last of these is the token to feed
        self.state = integers(3, count)  # that token's position, the tokens that the row may still draw, and its group
        self.counts = integers(3, count)  # since the last load: the tokens drawn, the steps and the hits
        self.tables = {window: integers(count, table_pages, dtype=torch.int32) for window in cache.pages}
        self.tokens = integers(count, BUFFER_TOKENS)
        self.uniforms = torch.zeros(count, BUFFER_TOKENS, device=cache.device)
        self.logprobs = torch.zeros(count, BUFFER_TOKENS, device=cache.device)
        self.row_settings = torch.ones(count, len(sampling.row_settings), device=cache.device) if is_mixed else None
        self.stop_ids = on_device(np.array(sampling.stop_ids, dtype=np.int64), cache.device)
        self.graphs: dict[tuple[int, int], Callable[[], None]] = {}  # by the slots that they run, and their width
        self._graphs_used: set[tuple[int, int]] = set()  # outlives them, so the cache's growth changes no rounding
        self._span = 1  # the most positions that a row attends to before the next load
        self._most_tokens = 0  # that any row may draw before then

    def load(self, rows: Sequence[PagedRow], uniforms: Sequence[np.ndarray]) -> None:
        """Row n takes slot n, and may draw a token for each of its uniforms. The slots after the rows are idle."""
        history = np.zeros(self.history.shape, np.int64)
        state = np.zeros(self.state.shape, np.int64)
        draws = np.zeros(self.uniforms.shape, np.float32)
        tables = {window: np.full(table.shape, SCRATCH, np.int32) for window, table in self.tables.items()}
        for slot, (row, row_uniforms) in enumerate(zip(rows, uniforms, strict=True)):
            history[slot] = history_of(row.tokens)
            state[:, slot] = (row.cached, len(row_uniforms), row.group)
            draws[slot, : len(row_uniforms)] = row_uniforms
            for window, pages in row.tables.items():
                tables[window][slot, : len(pages)] = pages
        self.history.copy_(torch.from_numpy(history), non_blocking=True)
        self.state.copy_(torch.from_numpy(state), non_blocking=True)
        self.uniforms.copy_(torch.from_numpy(draws), non_blocking=True)
        for window, table in tables.items():
            self.tables[window].copy_(torch.from_numpy(table), non_blocking=True)
        self.counts.zero_()
        positions, tokens_left, _ = state
        self._span = max(1, int((positions + tokens_left).max()))
        self._most_tokens = int(tokens_left.max())

    def load_settings(self, samplings: Sequence[Sampling]) -> None:
        """In a mixed batch, slot n draws by sampling n."""
        if self.row_settings is not None and samplings:
            settings = np.array([sampling.row_settings for sampling in samplings], np.float32)
            self.row_settings[: len(settings)].copy_(torch.from_numpy(settings), non_blocking=True)

    def step(self, count: int, width: int = 1, is_replayed: bool = False) -> None:
        """Feeds `width` tokens in each of the first `count` slots: the row's last one, and a draft of the next.

        Every position draws by its own uniform, as it would with no draft. A row keeps its draws for as long as the
        draft has foreseen them, and one more.
        """
        history = self.history[:count]
        position, tokens_left, group = self.state[:, :count]
        tokens_drawn, steps, hits = self.counts[:, :count]
        columns = tokens_drawn[:, None] + torch.arange(width, device=position.device)
        length = tokens_left.clamp(max=width)

        fed = history[:, -1:]
        if self.drafter:
            guesses = self.drafter.guess(group, history, width)  # the last is only counted
            fed = torch.cat([fed, guesses[:, :-1]], 1)
        drawn, logprobs = self._draw(fed, position, length, self.uniforms[:count].gather(1, columns), is_replayed)
        self.tokens[:count].scatter_(1, columns, drawn)
        self.logprobs[:count].scatter_(1, columns, logprobs)

        goes_on = (drawn[..., None] != self.stop_ids).all(2)
        text = torch.cat([history, drawn], 1)
        kept = length
        if self.drafter:
            foreseen = ((guesses == drawn) & goes_on).cumprod(1).sum(1)
            kept = torch.minimum(foreseen + 1, length)
            hits += torch.minimum(foreseen, length)
            self.drafter.learn(group, text, kept)
        last_kept = (kept[:, None] - 1).clamp(min=0)
        history.copy_(text.gather(1, kept[:, None] + torch.arange(HISTORY, device=position.device)))
        position += kept
        tokens_drawn += kept
        steps += kept > 0
        tokens_left.sub_(kept).mul_(goes_on.gather(1, last_kept)[:, 0])

    def _draw(
        self, fed: Tensor, position: Tensor, length: Tensor, uniforms: Tensor, is_replayed: bool
    ) -> tuple[Tensor, Tensor]:
        """The token that follows each of those `fed`, and its log-prob. A row of `length` 0 touches only scratch."""
        live = length > 0
        tables = {window: table[: len(fed)] * live[:, None] for window, table in self.tables.items()}
        span = self._span
        if is_replayed:  # a graph's shapes are fixed, so torch's attention must span the whole table
            span = next(iter(tables.values())).shape[1] * self.cache.page_tokens
        with in_graph() if is_replayed else nullcontext():
            logits = self.cache.next_logits(fed, position * live, length.clamp(min=1), tables, span)
        vocabulary = self.cache.model.vocabulary
        if self.row_settings is None:
            drawn, logprobs = self.sampling.draw(logits, uniforms.view(-1, 1), vocabulary)
        else:
            settings = self.row_settings[: len(fed), None].expand(-1, fed.shape[1], -1).flatten(0, 1)
            drawn, logprobs = draw_each(logits, uniforms.view(-1, 1), vocabulary, settings)
        return drawn.view_as(fed), logprobs.view_as(fed)

    def replay(self, rows: int, width: int, steps_left: int) -> None:
        """A step by the smallest graph that holds the rows, which is captured when it is first needed."""
        shapes = [(size, width) for size in graph_sizes(self.count) if size >= rows]
        used = self._graphs_used.intersection(shapes)
        shape = min(used if used and steps_left < MIN_STEPS_WORTH_CAPTURE else shapes)
        self._graphs_used.add(shape)
        if shape in self.graphs:
            self.graphs[shape]()
        else:
            self.graphs[shape] = run_and_capture(partial(self.step, *shape, is_replayed=True))

    def read(self, rows: int) -> list[Drawn]:
        """What the first rows have drawn since the last load."""
        integers = torch.cat([self.counts.T[:rows], self.tokens[:rows, : self._most_tokens]], 1).cpu().numpy()
        counts = integers[:, : len(self.counts)].tolist()
        tokens = token_list(integers[:, len(self.counts) :])
        logprobs = self.logprobs[:rows, : self._most_tokens].tolist()
        drawn = []
        for (length, steps, hits), row_tokens, row_logprobs in zip(counts, tokens, logprobs, strict=True):
            drawn.append(Drawn(row_tokens[:length], row_logprobs[:length], steps, hits))
        return drawn
