"""Start-up check of the decoder against a model's own plain forward."""

import itertools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch.nn.utils.rnn import pad_sequence

from dschat.utils import log
from dschat.utils.chunks import MAX_DRAFT_TOKENS
from dschat.utils.model.attention import Heads
from dschat.utils.model.checks.probes import (
    failure_of,
    long_probe_texts,
    plain_hidden,
    probe_heads,
    probe_texts,
    random_like,
    require_close_logits,
    require_close_rows,
    rounding_noise,
    steady_routing,
)
from dschat.utils.model.experts import in_graph
from dschat.utils.model.families import family_of
from dschat.utils.model.packed import GRAPHED, Decoding, LanguageModel
from dschat.utils.model.recurrence.hooks import Deltas, is_recurrent
from dschat.utils.model.states import trace_layers
from dschat.utils.rollout import scheduler
from dschat.utils.rollout.graphs import run_and_capture
from dschat.utils.rollout.paged_cache import PagedCache, attend_pages, states_of
from dschat.utils.rollout.projections import joined_projections
from dschat.utils.rollout.recurrent_states import step_states
from dschat.utils.rollout.sampling import Sampling
from dschat.utils.rollout.scheduler import PagedRow, PageScheduler, Prefill, pages_for

STEPS = 3
KERNEL_ROWS = 3
DESCRIPTIONS: dict[Decoding, str] = {
    "graph": "fast path (Triton kernel, CUDA graphs)",
    "kernel": "fast path (Triton kernel, no CUDA graphs)",
    "cache_graph": "fast path (torch attention, CUDA graphs)",
    "cache": "fast path (paged cache, torch attention)",
    "plain": "plain path (transformers' generate, in waves)",
}


def _check_variant(heads: Heads, splits: int, width: int) -> None:
    """The longest row gives each split more than two blocks of keys, and passes any window."""
    from dschat.utils.model.kernels import decode_kernel  # CPU builds of torch bring no Triton

    rows = KERNEL_ROWS
    _, kv_heads, dim = heads.key.shape
    heads = replace(heads, **{name: getattr(heads, name)[: rows * width] for name in ("query", "key", "value")})
    block = decode_kernel.constants(heads.query.shape[1], kv_heads, dim, heads.window)["BLOCK_T"]
    pages = pages_for(max(heads.window, 2 * splits * block) + block + width + 7)
    device = heads.key.device
    capacity = pages * scheduler.PAGE_TOKENS
    position = torch.tensor([0, block - 1, capacity - width - 2], device=device)
    length = torch.full_like(position, width)
    table = torch.randperm(rows * pages, generator=torch.Generator().manual_seed(0)).view(rows, pages).int().to(device)
    stored = heads.key.new_empty(2, rows * pages, kv_heads, scheduler.PAGE_TOKENS, dim).normal_()
    plain = stored.float()
    exact = replace(heads, query=heads.query.float(), key=heads.key.float(), value=heads.value.float())
    wanted = attend_pages(exact, plain[0], plain[1], position, length, table, capacity)

    by_row = torch.arange(capacity, device=device) - position[:, None]
    ahead = by_row.view(rows * pages, 1, -1, 1)[table.flatten().argsort()]
    keys, values = stored.masked_fill_(ahead >= 0, torch.nan)  # a real cache holds garbage there
    found = decode_kernel.decode_attention(
        heads.query,
        heads.key,
        heads.value,
        keys,
        values,
        position,
        length,
        heads.scale,
        heads.window,
        splits,
        table,
        heads.sinks,
    )
    require_close_rows(found, wanted)
    if not torch.equal(stored.float().nan_to_num(), plain.masked_fill(ahead >= width, 0)):
        raise ArithmeticError("it does not store the new keys and values, or stores them elsewhere")


def _check_delta_step(deltas: Deltas) -> None:
    """Checks the delta nets' kernel on a row that starts, and two that go on from their states."""
    from dschat.utils.model.kernels.delta_kernel import delta_step

    query, key, value, log_decay, rate = map(random_like, deltas)
    deltas = Deltas(query, key, value, -log_decay.abs(), rate.sigmoid())
    page, position = torch.tensor([[2, 0, 3], [0, 1, 9]], device=key.device)
    states = torch.randn(4, value.shape[1], key.shape[2], value.shape[2], device=key.device)
    plain = states.clone()
    wanted = step_states(deltas, plain, page, position)
    require_close_rows(delta_step(*deltas, states, page, position), wanted.float())
    require_close_rows(states, plain)


def _check_kernel(model: LanguageModel) -> None:
    """Attention's own outputs, from each kernel that a run can compile: for rows of any length, and drafts."""
    from dschat.utils.model.kernels import decode_kernel

    for deltas in trace_layers(model, 3, model.device).deltas[:1]:
        _check_delta_step(deltas)
    widths = [1] if is_recurrent(model.backbone) else [1, 1 + MAX_DRAFT_TOKENS]
    calls = probe_heads(model, KERNEL_ROWS * widths[-1])
    if family_of(model.model).qkv:
        with joined_projections(model):
            calls += probe_heads(model, KERNEL_ROWS * widths[-1])
    for heads, splits, width in itertools.product(calls, (1, decode_kernel.MAX_SPLITS), widths):
        _check_variant(heads, splits, width)


def _prefilled(
    model: LanguageModel, texts: list[list[int]]
) -> tuple[PagedCache, dict[int, torch.Tensor], list[Prefill]]:
    """A cache with all but the last steps of each text, its page tables, and what filled it."""
    cache = PagedCache(model, states_of(model, model.device), scheduler.PAGE_TOKENS, model.device)
    rows = [PagedRow(text[: 1 - STEPS], limit=len(text) + 1) for text in texts]
    pages = PageScheduler(rows, len(rows), 0, cache.pages)
    due = pages.admit(0)
    tables = {}
    pages.reserve(STEPS)
    for window, pool in pages.pools.items():
        cache.grow(window, pool.size)
        by_row = [torch.tensor(row.tables[window], dtype=torch.int32, device=model.device) for row in rows]
        tables[window] = pad_sequence(by_row, batch_first=True)
    cache.prefill(due)
    return cache, tables, due


def _check(model: LanguageModel, sampling: Sampling) -> None:
    """Prefill and a few steps, one by one and then as drafts, against the logits of the model's own forward."""
    if model.paths.decoding == "kernel":
        _check_kernel(model)
    device = model.device
    use_graph = model.paths.decoding in GRAPHED.values()
    texts = probe_texts(model) + long_probe_texts(model)
    if model.rope_switch:  # rows on its two sides never decode together
        texts = [text[: max(model.rope_switch, STEPS + 1)] for text in texts]
    plain = [model.logits(hidden[-STEPS:]) for hidden in plain_hidden(model, texts)]
    cache, tables, prefills = _prefilled(model, texts)
    noise = rounding_noise(model)
    position = torch.tensor([len(text) - STEPS for text in texts], device=device)
    token = torch.zeros_like(position)
    ones = torch.ones_like(position)
    span = max(map(len, texts))
    uniform = torch.zeros(len(texts), 1, device=device)
    logits = torch.empty(len(texts), plain[0].shape[-1], device=device)

    def step() -> None:
        with in_graph() if use_graph else nullcontext():
            logits.copy_(cache.next_logits(token[:, None], position, ones, tables, span))
        sampling.draw(logits, uniform, model.vocabulary)

    with joined_projections(model) if device.type == "cuda" else nullcontext():
        if use_graph:
            _refuse_host_reads(step)
        run = run_and_capture(step) if use_graph else step
        if use_graph:
            cache.prefill(prefills)  # those steps have moved any recurrent states on
        for back in range(STEPS, 0, -1):
            token.copy_(torch.tensor([text[-back] for text in texts]))
            run()
            require_close_logits(logits, torch.stack([row[-back] for row in plain]), model.model.dtype, noise)
            position += 1
        if not is_recurrent(model.backbone):
            tokens = torch.tensor([text[-STEPS:] for text in texts], device=device)
            together = cache.next_logits(tokens, position - STEPS, STEPS * ones, tables, span)
            require_close_logits(together, torch.cat(plain), model.model.dtype, noise)


def _refuse_host_reads(step: Callable[[], None]) -> None:
    """A read during capture would leave the stream unusable, so look for one beforehand."""
    step()  # compiling may synchronize
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@torch.no_grad()
def check_decoding(short: LanguageModel, sampling: Sampling, with_graphs: bool = True) -> Decoding:
    """The fastest way to decode that passes. The kernel and graphs are tried apart, since neither needs the other."""

    def passes(decoding: Decoding) -> bool:
        short.paths = replace(short.paths, decoding=decoding)
        with steady_routing(short):
            reason = failure_of(partial(_check, short, sampling))
        if reason:
            log.warn(f"Decoding on the {DESCRIPTIONS[decoding]} failed its check ({reason}); trying a slower way.")
        return not reason

    if short.paths.packing == "plain":
        return "plain"
    on_card = short.device.type == "cuda"
    ways: list[Decoding] = ["kernel", "cache"] if on_card and short.model.dtype != torch.float32 else ["cache"]
    eager: Decoding = next(filter(passes, ways), "plain")
    if on_card and with_graphs and eager in GRAPHED and passes(GRAPHED[eager]):
        return GRAPHED[eager]
    return eager
