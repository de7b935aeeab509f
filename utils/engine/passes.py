"""Passes over a list that every rank holds whole: each rank takes a share of nearly equal tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from dschat.utils import log
from dschat.utils.dealing import Texts, deal_trees, fits, flattened
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.trained import Trained
from dschat.utils.errors import RunError
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.packed import PackedModel
from dschat.utils.packing import Chunks, deal
from dschat.utils.prefixes import computed_tokens

Item = TypeVar("Item")
Result = TypeVar("Result")
Runnables = Sequence[Trained | Frozen]


@dataclass(frozen=True)
class MicroBatch(Generic[Item]):
    items: list[Item]
    weight: float  # 0 for filler, which only keeps this rank's collective calls in step with the others'
    last: bool
    tokens_computed: int = 0  # none for filler


def takes_trees(models: Runnables) -> bool:
    """In the present kind of pass: dropout, which flattens a tree, acts only where there are gradients."""
    return all(
        model.module.paths.prefix_trees and not (torch.is_grad_enabled() and isinstance(model, Trained) and model.drops)
        for model in models
        if isinstance(model.module, PackedModel)
    )


def _is_padded(models: Runnables) -> bool:
    return any(isinstance(model.module, PackedModel) and model.module.paths.packing == "plain" for model in models)


def fits_one_micro_batch(texts: Texts, chunks: Chunks, models: Runnables) -> bool:
    if takes_trees(models):
        return fits(texts, chunks.micro_batch_tokens, chunks.keys_per_token)
    return _pack_tokens(texts, models) <= chunks.micro_batch_tokens


def _pack_tokens(texts: Texts, models: Runnables) -> int:
    if takes_trees(models):
        return computed_tokens(texts)
    return len(texts) * max(map(len, texts), default=0) if _is_padded(models) else sum(map(len, texts))


def micro_batches(
    items: Sequence[Item], lengths: list[int], budget: int, models: Runnables, texts: Sequence[Texts] | None = None,
    keys_per_token: int = Chunks.keys_per_token,
) -> list[MicroBatch[Item]]:  # fmt: skip
    """Given each item's `texts`, those with a common start stay together, and it counts once against the budget."""
    shortest = items[lengths.index(min(lengths))]
    if texts and takes_trees(models):
        own = deal_trees(texts, budget, ranks.count(), keys_per_token)[ranks.rank()]
    else:
        if _is_padded(models):  # every row costs as much as the longest
            longest = max(map(len, flattened(texts))) if texts else max(lengths)
            lengths = [longest * len(own) for own in texts] if texts else [longest] * len(lengths)
        own = deal(lengths, budget, ranks.count())[ranks.rank()]
    return [
        MicroBatch(
            items=[items[index] for index in indices] or [shortest],
            weight=float(bool(indices)),
            last=number == len(own) - 1,
            tokens_computed=_pack_tokens(flattened([texts[index] for index in indices]), models) if texts else 0,
        )
        for number, indices in enumerate(own)
    ]


def tokens_computed(batches: Sequence[MicroBatch[Any]]) -> int:
    """Over all ranks."""
    return sum(ranks.gather(sum(batch.tokens_computed for batch in batches)))


@contextmanager
def training(chunks: Chunks) -> Iterator[None]:
    watchdog.enter("training")
    try:
        yield
    except torch.OutOfMemoryError:
        raise RunError(
            "The GPU ran out of memory in training. Its gradients are partial, so the update cannot be repeated. "
            f"Pass --micro_batch_tokens {max(1, chunks.micro_batch_tokens // 2)}, or a higher --recompute_layers."
        ) from None


@torch.no_grad()
def run_without_gradients(
    phase: str, items: Sequence[Item], lengths: list[int], chunks: Chunks, models: Runnables,
    work: Callable[[list[Item]], Sequence[Result]], texts: Sequence[Texts] | None = None,
) -> list[Result]:  # fmt: skip
    """`work` gives one result for each item, on the host. Every rank gets all results, in order."""
    watchdog.enter(phase)
    # A sharded pass cannot be repeated by one rank alone.
    can_retry = ranks.count() == 1 or not any(internals.is_sharded(next(model.module.parameters())) for model in models)

    def attempt(indices: list[int]) -> list[Result]:
        watchdog.beat()
        tokens = sum(lengths[index] for index in indices)
        if texts and takes_trees(models):
            tokens = computed_tokens(flattened([texts[index] for index in indices]))
        if tokens <= chunks.scoring_tokens or len(indices) == 1:
            try:
                return list(work([items[index] for index in indices]))
            except torch.OutOfMemoryError:
                if len(indices) == 1 or not can_retry:
                    raise RunError(
                        f"The GPU ran out of memory in the {phase}, on {tokens} tokens. "
                        f"Pass --micro_batch_tokens {max(1, tokens // 2)}, or shorter lengths."
                    ) from None
            chunks.scoring_tokens = tokens // 2
            log.warn(f"The GPU ran out of memory in the {phase}; going on with {tokens // 2} tokens at a time.")
            torch.cuda.empty_cache()
        return attempt(indices[: len(indices) // 2]) + attempt(indices[len(indices) // 2 :])

    chunks.scoring_tokens = -int(ranks.maximum(-chunks.scoring_tokens))  # all ranks must deal alike
    own: list[tuple[int, Any]] = []
    with ExitStack() as stack:
        for model in models:
            stack.enter_context(model.ready())
        for batch in micro_batches(
            range(len(items)), lengths, chunks.scoring_tokens, models, texts, chunks.keys_per_token
        ):
            results = attempt(batch.items)
            own += zip(batch.items, results, strict=True) if batch.weight else []
    return [result for _, result in sorted(ranks.concatenate(own), key=lambda pair: pair[0])]
