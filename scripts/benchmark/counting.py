"""What dschat asks of a device, counted on the meta device at the real shapes. It needs no card."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmark.sharing_workloads import SharingWorkload, floor_of
from benchmark.workloads import Workload, least_work
from dschat.tools.plan import plan_for
from dschat.utils.model import packed, rotary, small_sums
from dschat.utils.model.attention import Heads
from dschat.utils.model.families import family_of
from dschat.utils.model.files.loading import build_empty
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.fusing import fused
from dschat.utils.model.lora import remove_adapters
from dschat.utils.model.packed import LanguageModel, Paths
from dschat.utils.model.small_sums import Update
from dschat.utils.model.spec import ModelSpec, Tuning
from dschat.utils.overriding import overridden
from dschat.utils.packing import Pack
from dschat.utils.partitioning import flattened, partition_trees
from dschat.utils.rollout.paged_cache import PagedCache, states_of
from dschat.utils.rollout.projections import joined_projections
from dschat.utils.rollout.sampling import Sampling
from dschat.utils.rollout.scheduler import PAGE_TOKENS
from dschat.utils.rollout.slots import Slots

META = torch.device("meta")
PRODUCTS = ("mm", "addmm", "addmm_")
FREE = ("_unsafe_view", "empty_like", "new_empty")


class Operations(TorchDispatchMode):
    """A meta tensor has no values, so work that read one on the host would raise."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = 0
        self.products = 0
        self.flops = 0
        self.other_bytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.partition(".")[0]
        result = function(*args, **kwargs or {})
        if function.is_view or name in FREE:
            return result
        self.launches += 1
        if name in PRODUCTS:
            self.products += 1
            self.flops += 2 * args[-1].shape[0] * result.numel()
        if name == "addmm_":  # unlike the others, it reads its output too
            self.other_bytes += result.nbytes
        elif name not in PRODUCTS:
            read = () if name in ("embedding", "gather", "index", "zeros_like") else args
            self.other_bytes += sum(leaf.nbytes for leaf in tree_leaves([read, result]) if isinstance(leaf, Tensor))
        return result


class OneKernel(torch.autograd.Function):
    """Stands in for attention, forward and backward."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.shapes = query.shape, key.shape, value.shape
        return query.new_zeros(query.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.new_empty(shape) for shape in ctx.shapes)


def attend(heads: Heads) -> Tensor:
    return OneKernel.apply(heads.query, heads.key, heads.value)


def turn(query: Tensor, key: Tensor, *_: Any) -> tuple[Tensor, ...]:
    """Stands in for the rotary kernel: one launch that reads and writes both."""
    return torch.cat([query, key], 1).split([query.shape[1], key.shape[1]], 1)


def actor_on_meta(shape: str, lora_rank: int, tuned: bool = True) -> LanguageModel:
    tuning = Tuning("", lora_dim=lora_rank, only_lora=bool(lora_rank))
    stage = 0 if tuned else 3
    spec = ModelSpec("actor", ModelSource(shape, "", planning=True), "language", 0, tuning, None, stage)
    model = build_empty(spec, torch.bfloat16)
    model.paths = Paths("each", True, "cache", rotary_kernel=tuned and family_of(model.model).rotary)
    model.attend = lambda pack, heads: attend(heads)
    return model


def _training_pass(model: LanguageModel, workload: Workload) -> Operations:
    sequence = [2] * (workload.prompt_tokens + workload.answer_tokens)
    pack = Pack.predicting([sequence] * workload.sequences, [workload.prompt_tokens] * workload.sequences, META)
    with Operations() as operations:
        model(pack).logprobs.sum().backward()
    return operations


@torch.no_grad()
def _decode_step(model: LanguageModel, workload: Workload) -> Operations:
    cache = PagedCache(model, states_of(model, META), PAGE_TOKENS, META)
    cache.next_logits = lambda token, position, *_: model.head(model.run_backbone(token[:, 0], position, attend))
    slots = Slots(cache, Sampling(2, (0,)), workload.sequences, table_pages=1)
    with Operations() as operations:
        slots.step(slots.count)
    return operations


class AllBytes(Operations):
    """Also those of the products."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(function, types, args, kwargs)
        if function.__name__.partition(".")[0] in PRODUCTS:
            self.other_bytes += sum(tensor.nbytes for tensor in (*args, result))
        return result


def _fuse_bytes(model: LanguageModel, has_kernel: bool) -> int:
    """To fuse and unfuse, with nothing kept aside. The kernel reads and writes what one `addmm` does."""

    def one_launch(update: Update, weight: Tensor, sign: int = 1) -> Tensor:
        return torch.addmm(weight, update.left, update.right)

    with ExitStack() as stack:
        stack.enter_context(patch.object(Tensor, "tolist", lambda counts: [0] * len(counts)))
        if has_kernel:
            stack.enter_context(patch.object(small_sums, "has_kernels", lambda _: True))
            stack.enter_context(patch.object(Update, "added_to", one_launch))
        with AllBytes() as operations, fused(model, 0):
            pass
    return operations.other_bytes


def count(workload: Workload) -> dict[str, str]:
    """Untuned has the family's own rotary, ZeRO-3's adapter layers, no merge kernel, and q, k and v apart."""
    tuned, untuned = (actor_on_meta(workload.actor, workload.lora_rank, tuned) for tuned in (True, False))
    fuse_bytes = [_fuse_bytes(tuned, has_kernel) for has_kernel in (True, False)]
    with overridden(rotary, _turn=turn):
        passes = [_training_pass(model, workload) for model in (tuned, untuned)]
        for model in (tuned, untuned):
            remove_adapters(model)  # as when they are fused
        with joined_projections(tuned):
            steps = [_decode_step(model, workload) for model in (tuned, untuned)]
    lengths = [(workload.prompt_tokens, workload.answer_tokens)] * workload.sequences
    floor = least_work(workload, lengths, torch.bfloat16)
    pairs = {
        "Operations in a decode step": [step.launches for step in steps],
        "Of those, matrix products": [step.products for step in steps],
        "GB that the actor's training pass moves beside its products": [work.other_bytes / 1e9 for work in passes],
        "GB that fusing and unfusing move": [size / 1e9 for size in fuse_bytes],
    }
    return {what: f"{ours:.0f} (untuned {theirs:.0f})" for what, (ours, theirs) in pairs.items()} | {
        "TFLOP of the actor's products in training": f"{passes[0].flops / 1e12:.0f}",
        "TFLOP of the floor": ", ".join(f"{name} {floor.flops(name) / 1e12:.0f}" for name in floor.passes),
        "GB that a mean decode step must read": f"{floor.decoding_bytes / workload.answer_tokens / 1e9:.1f}",
    }


def count_sharing(workload: SharingWorkload) -> dict[str, str]:
    """One update on a card of 79 GiB, in the plan's own micro-batches. Answers that stop have lengths drawn here."""
    command = "dpo" if workload.method == "dpo" else "rlhf"
    draw = np.random.default_rng(0)
    chunks = plan_for([command, *workload.flags(workload.model).split(), "--output_dir", "unused"]).chunks
    shape = workload.prompts, workload.answers
    lengths = draw.geometric(workload.stop_chance or 1e-12, shape).clip(max=workload.answer_tokens).tolist()
    trained = [group for number, group in enumerate(lengths) if not workload.is_flat(number)]
    floor = floor_of(workload, trained, lengths[: -len(trained)])
    items = []
    for group in trained:
        prompt = draw.integers(2**16, size=workload.prompt_tokens).tolist()
        texts = [prompt + draw.integers(2**16, size=length).tolist() for length in group]
        items += [texts] if workload.method == "dpo" else [[text] for text in texts]

    model = actor_on_meta(workload.model, workload.lora_rank)
    counts = {}
    model.paths = replace(model.paths, prefix_trees=True, rotary_kernel=False)
    model.recompute(max(chunks.recompute_layers.values()))
    passes = ["training", "reference"] if workload.method == "dpo" else ["training"]
    for name in passes:
        if not (is_training := name == "training"):
            remove_adapters(model)
        budget = chunks.micro_batch_tokens if is_training else chunks.scoring_tokens
        (batches,) = partition_trees(items, budget, 1, chunks.keys_per_token)
        with overridden(packed, attend_tree_each=lambda *given: attend(given[2])), Operations() as operations:
            for batch in batches:
                texts = flattened([items[index] for index in batch])
                with torch.set_grad_enabled(is_training):
                    logprobs = model(Pack.predicting(texts, [workload.prompt_tokens] * len(texts), META)).logprobs
                if is_training:
                    logprobs.sum().backward()
        least = floor.passes[name].flops
        counts[f"TFLOP of the {name} pass's products"] = (
            f"{operations.flops / 1e12:.0f} in {len(batches)} micro-batches, against the floor's {least / 1e12:.0f} "
            f"({operations.flops / least - 1:+.1%}); its attention adds {floor.passes[name].attention_flops / 1e12:.0f}"
        )
    return counts
