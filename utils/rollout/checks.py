"""Start-up check of the decoder against a model's own plain forward."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch

from dschat.utils import log
from dschat.utils.model.checks import failure_of, probe_texts, require_close
from dschat.utils.model.packed import Decoding, LanguageModel
from dschat.utils.rollout.cache import KVCache
from dschat.utils.rollout.graphs import run_and_capture
from dschat.utils.rollout.joining import joined_projections
from dschat.utils.rollout.sampler import Sampling

STEPS = 3
DESCRIPTIONS: dict[Decoding, str] = {
    "graph": "fast path (Triton kernel, CUDA graphs)",
    "kernel": "fast path (Triton kernel, no CUDA graphs)",
    "cache": "fast path (preallocated cache, torch attention)",
    "plain": "plain path (transformers' generate, in waves)",
}


def _check(model: LanguageModel, sampling: Sampling) -> None:
    texts, device, use_graph = probe_texts(model), model.device, model.paths.decoding == "graph"
    rows = [torch.tensor([text], device=device) for text in texts]
    plain = [model.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits for ids in rows]
    capacity = max(map(len, texts))
    cache = KVCache(model, len(texts), capacity)
    cache.prefill([text[:-STEPS] for text in texts], [[row] for row in range(len(texts))], device)
    position = torch.tensor([len(text) - STEPS for text in texts], device=device)
    token, uniform = torch.zeros_like(position), torch.zeros(len(texts), 1, device=device)
    logits = torch.empty(len(texts), plain[0].shape[-1], dtype=model.model.dtype, device=device)

    def step() -> None:
        logits.copy_(cache.next_logits(token, position, capacity))
        sampling.draw(logits, uniform, model.vocabulary, 1.0)

    with joined_projections(model) if device.type == "cuda" else nullcontext():
        if use_graph:
            _refuse_host_reads(step)
        run = run_and_capture(step) if use_graph else step
        for back in range(STEPS, 0, -1):
            token.copy_(torch.tensor([text[-back] for text in texts]))
            run()
            require_close(logits, torch.stack([row[0, -back] for row in plain]).to(logits.dtype))
            position += 1


def _refuse_host_reads(step: Callable[[], None]) -> None:
    """A read during capture would leave the stream unusable, so look for one beforehand."""
    step()  # compiling may synchronize
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@torch.no_grad()
def check_decoding(short: LanguageModel, sampling: Sampling) -> Decoding:
    """The fastest way to decode that gives the plain forward's logits."""
    if short.paths.packing == "plain":
        return "plain"
    has_kernel = short.device.type == "cuda" and short.model.dtype != torch.float32
    candidates: list[Decoding] = ["graph", "kernel", "cache"] if has_kernel else ["cache"]
    for decoding in candidates:
        short.paths = replace(short.paths, decoding=decoding)
        if not (reason := failure_of(partial(_check, short, sampling))):
            return decoding
        log.warn(f"Decoding on the {DESCRIPTIONS[decoding]} failed its check ({reason}); trying a slower way.")
    return "plain"
