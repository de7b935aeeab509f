"""Cuts the prefills that are due into passes of a bounded size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from dschat.utils.partitioning import partition
from dschat.utils.rollout.paged_cache import PagedCache, WindowTails
from dschat.utils.rollout.scheduler import Prefill

Pass = Callable[[], None]
LEAST_PIECE_TOKENS = 1024


def piece_tokens(prefill_tokens: int) -> int:
    """A text with more new tokens than this is prefilled in pieces."""
    return max(prefill_tokens, LEAST_PIECE_TOKENS)


def _in_chunks(groups: Sequence[list[Prefill]], prefill_tokens: int) -> Iterator[list[Prefill]]:
    (chunks,) = partition([group[0].row.cached for group in groups], prefill_tokens)
    for chunk in filter(None, chunks):
        yield [prefill for index in chunk for prefill in groups[index]]


def _in_pieces(cache: PagedCache, group: list[Prefill], tokens: int) -> Iterator[Pass]:
    first, *others = group
    # The first row reads its own pages. So it also writes those that it shares with a row whose pass may come later.
    group = [first._replace(writes=first.row.tables), *others]
    tails: WindowTails = {}
    for start in range(first.start, first.row.cached, tokens):
        end = min(start + tokens, first.row.cached)
        yield partial(
            cache.extend, [Prefill(replace(row, cached=end), start, writes) for row, _, writes in group], tails
        )


def prefill_passes(cache: PagedCache, due: Sequence[Prefill], prefill_tokens: int) -> list[Pass]:
    """The passes must run in this order. Rows with the same text stay together, and count once."""
    by_text: dict[tuple[int, ...], list[Prefill]] = {}
    for prefill in due:
        by_text.setdefault((prefill.start, *prefill.row.tokens[:-1]), []).append(prefill)

    can_extend = cache.model.paths.prefix_trees
    fresh = []
    extending = []
    pieces: list[Pass] = []
    for group in by_text.values():
        row, start, _ = group[0]
        if can_extend and row.cached - start > piece_tokens(prefill_tokens):
            pieces += _in_pieces(cache, group, piece_tokens(prefill_tokens))
        elif can_extend and start > 0:
            extending.append(group)
        else:
            fresh.append(group)
    return [
        *(partial(cache.prefill, chunk) for chunk in _in_chunks(fresh, prefill_tokens)),
        *pieces,
        *(partial(cache.extend, chunk) for chunk in _in_chunks(extending, prefill_tokens)),
    ]
