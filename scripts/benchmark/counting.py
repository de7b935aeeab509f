"""What dschat asks of a device, counted on the meta device at the real shapes. It needs no card."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from benchmark.workloads import Workload, least_work
from dschat.utils.data.packing import Pack
from dschat.utils.model.loading import build_empty
from dschat.utils.model.lora import remove_adapters
from dschat.utils.model.packed import Paths
from dschat.utils.model.source import ModelSource
from dschat.utils.model.spec import ModelSpec, Tuning
from dschat.utils.rollout.joining import joined_projections
from dschat.utils.rollout.sampler import Request, Sampling
from dschat.utils.rollout.wave import Wave

META = torch.device("meta")


class Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__.partition(".")[0]
        self.counts[name] += not function.is_view and name != "_unsafe_view"
        return function(*args, **kwargs or {})


def count(workload: Workload) -> dict[str, str]:
    """A meta tensor has no values, so a step that read one on the host would raise."""
    tuning = Tuning("", lora_dim=workload.lora_rank, only_lora=bool(workload.lora_rank))
    model = build_empty(
        ModelSpec("actor", ModelSource(workload.actor, "", planning=True), "language", tuning=tuning), torch.bfloat16
    )
    model.paths = Paths("each", True, "cache")
    model.attend = lambda pack, heads: (
        heads.query + heads.key + heads.value
    )  # one kernel on a card; its FLOPs are not counted
    lengths = [(workload.prompt_tokens, workload.answer_tokens)] * workload.sequences
    flops, read = least_work(workload, lengths, element_bytes=2)
    pack = Pack.predicting([[2] * sum(lengths[0])], [workload.prompt_tokens], META)
    with FlopCounterMode(display=False) as training:
        model(pack).logprobs.sum().backward()

    remove_adapters(model, merge=False)  # as when they are fused
    wave = Wave(model, [Request([2], row) for row in range(workload.sequences)], Sampling(2, (0,)), META)
    wave.cache.next_logits = lambda token, position, span: model.head(
        model.run_backbone(token, position, lambda heads: heads.query.clone())
    )
    steps = []
    with torch.no_grad(), ExitStack() as stack:
        for _ in ("apart", "joined"):
            with Operations() as operations:
                wave.step()
            steps.append(operations.counts)
            stack.enter_context(joined_projections(model))
    return {
        "Operations in a decode step (matrix products), q, k and v apart": (
            f"{steps[0].total()} ({steps[0]['addmm'] + steps[0]['mm']})"
        ),
        "The same, joined": f"{steps[1].total()} ({steps[1]['addmm'] + steps[1]['mm']})",
        "Host reads in a decode step": str(steps[1]["_local_scalar_dense"]),
        "TFLOP of the actor's products in training, counted": (
            f"{training.get_total_flops() * workload.sequences / 1e12:.0f}"
        ),
        "TFLOP of the floor: prefill, reference, reward, actor, critic": ", ".join(
            f"{f / 1e12:.0f}" for f in flops.values()
        ),
        "GB that a mean decode step must read": f"{read / workload.answer_tokens / 1e9:.1f}",
    }
