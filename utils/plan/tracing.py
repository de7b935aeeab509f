"""One forward pass on the meta device, through a layer of each kind, to see what a model keeps and remembers."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from dschat.utils.model.attention import suits_flash
from dschat.utils.model.checks.training import first_layers, layers_of_each_kind
from dschat.utils.model.experts import fused_experts
from dschat.utils.model.families import layer_kinds, layers_of
from dschat.utils.model.packed import PackedModel, Paths
from dschat.utils.model.states import LayerStates, trace_layers
from dschat.utils.overriding import overridden


@dataclass(frozen=True)
class Trace:
    """What a forward pass has shown about a model."""

    states: LayerStates  # what the layers that were run remember
    packs: bool  # whether the model takes sequences end to end, with no padding
    cache: Counter[int]  # `LayerStates.bytes_by_window`, for all of the model's layers
    kept_per_layer: float  # the bytes kept for backward for each token, as a mean over all layers
    routes: int  # the experts that a token is sent to


class _Recorder:
    """Hooks that count what a forward pass has kept for backward and has cached, layer by layer."""

    def __init__(self, model: PackedModel, on_cuda: bool) -> None:
        self.on_cuda = on_cuda
        self.states = LayerStates()
        self.routes = 0
        # These running totals are taken before the first layer, and after each layer.
        self.kept_totals: list[int] = []
        self.cache_totals: list[Counter[int]] = []
        # Holding a storage keeps its id from being used again.
        storages = [parameter.untyped_storage() for parameter in model.parameters()]
        self._weights = {id(storage): storage for storage in storages}
        self._saved: dict[int, torch.UntypedStorage] = {}

    def note_saved(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        self._saved[id(storage)] = storage
        return tensor

    def note_routes(self, _: object, inputs: tuple[Tensor, ...]) -> None:
        chosen_experts = inputs[1]
        self.routes = max(self.routes, chosen_experts.shape[1])

    def note_totals(self, *_: Any) -> None:
        kept = sum(storage.nbytes() for key, storage in self._saved.items() if key not in self._weights)
        if self.on_cuda:
            # Past flash attention's limits, each query head gets a copy of the keys and values.
            for heads in self.states.attention.values():
                if not suits_flash(heads):
                    kept += 2 * heads.query.nbytes
        self.kept_totals.append(kept)
        self.cache_totals.append(self.states.bytes_by_window)


def trace(model: PackedModel, tokens: int, on_cuda: bool) -> Trace:
    """Runs the model on the meta device. It raises for a model whose forward needs real values."""
    recorder = _Recorder(model, on_cuda)
    kinds = layer_kinds(model.model)
    saved_tensors = torch.autograd.graph.saved_tensors_hooks(recorder.note_saved, lambda tensor: tensor)
    with ExitStack() as stack, torch.enable_grad(), saved_tensors:
        stack.enter_context(first_layers(model, layers_of_each_kind(model)))
        stack.enter_context(overridden(model, paths=Paths(grouped_experts=True)))
        layers = layers_of(model.model)
        stack.enter_context(layers[0].register_forward_pre_hook(recorder.note_totals))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(recorder.note_totals))
        for module in fused_experts(model):
            stack.enter_context(module.register_forward_pre_hook(recorder.note_routes))
        trace_layers(model, tokens, torch.device("meta"), recorder.states)

    # The last layer of each kind counts: the very first keeps less when the embeddings are frozen.
    kept_by_layer = [after - before for before, after in pairwise(recorder.kept_totals)]
    cache_by_layer = [after - before for before, after in pairwise(recorder.cache_totals)]
    kept_by_kind = dict(zip(kinds, kept_by_layer, strict=False))
    cache_by_kind = dict(zip(kinds, cache_by_layer, strict=False))
    return Trace(
        states=recorder.states,
        packs=recorder.states.covers(len(layers)),
        cache=sum((cache_by_kind[kind] for kind in kinds), Counter[int]()),
        kept_per_layer=fmean(kept_by_kind[kind] for kind in kinds) / tokens,
        routes=recorder.routes,
    )
