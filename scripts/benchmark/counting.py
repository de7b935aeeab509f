"""What dschat asks of a device, counted on the meta device at the real shapes. It needs no card."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmark.workloads import Workload, least_work
from dschat.utils.model import rotary
from dschat.utils.model.attention import Heads
from dschat.utils.model.families import family_of
from dschat.utils.model.files.loading import build_empty
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.lora import remove_adapters
from dschat.utils.model.packed import LanguageModel, Paths
from dschat.utils.model.spec import ModelSpec, Tuning
from dschat.utils.overriding import overridden
from dschat.utils.packing import Pack
from dschat.utils.rollout.joining import joined_projections
from dschat.utils.rollout.sampler import Request, Sampling
from dschat.utils.rollout.wave import Wave

META = torch.device("meta")
PRODUCTS = ("mm", "addmm", "addmm_")
FREE = ("_unsafe_view", "empty_like", "new_empty")


class Operations(TorchDispatchMode):
    """A meta tensor has no values, so work that read one on the host would raise."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.products = self.flops = self.other_bytes = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = function.__name__.partition(".")[0], function(*args, **kwargs or {})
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


def _actor(workload: Workload, tuned: bool) -> LanguageModel:
    tuning = Tuning("", lora_dim=workload.lora_rank, only_lora=bool(workload.lora_rank))
    stage = 0 if tuned else 3  # which keeps peft's own forward
    spec = ModelSpec("actor", ModelSource(workload.actor, "", planning=True), "language", 0, tuning, None, stage)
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
    wave = Wave(model, [Request([2], row) for row in range(workload.sequences)], Sampling(2, (0,)), META)
    wave.cache.next_logits = lambda token, position, span: model.head(model.run_backbone(token, position, attend))
    with Operations() as operations:
        wave.step()
    return operations


def count(workload: Workload) -> dict[str, str]:
    """Untuned is with the family's own rotary, peft's own forward, and q, k and v apart."""
    tuned, untuned = _actor(workload, tuned=True), _actor(workload, tuned=False)
    with overridden(rotary, _turn=turn):
        passes = [_training_pass(model, workload) for model in (tuned, untuned)]
        for model in (tuned, untuned):
            remove_adapters(model, merge=False)  # as when they are fused
        with joined_projections(tuned):
            steps = [_decode_step(model, workload) for model in (tuned, untuned)]
    lengths = [(workload.prompt_tokens, workload.answer_tokens)] * workload.sequences
    flops, read = least_work(workload, lengths, element_bytes=2)
    pairs = {
        "Operations in a decode step": [step.launches for step in steps],
        "Of those, matrix products": [step.products for step in steps],
        "GB that the actor's training pass moves beside its products": [one.other_bytes / 1e9 for one in passes],
    }
    return {what: f"{ours:.0f} (untuned {theirs:.0f})" for what, (ours, theirs) in pairs.items()} | {
        "TFLOP of the actor's products in training": f"{passes[0].flops / 1e12:.0f}",
        "TFLOP of the floor": ", ".join(f"{name} {work / 1e12:.0f}" for name, work in flops.items()),
        "GB that a mean decode step must read": f"{read / workload.answer_tokens / 1e9:.1f}",
    }
