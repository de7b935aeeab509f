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
from dschat.utils.model.checks import first_layers, layers_of_each_kind
from dschat.utils.model.experts import fused_experts
from dschat.utils.model.families import layer_kinds, layers_of
from dschat.utils.model.packed import PackedModel, Paths
from dschat.utils.model.states import LayerStates, trace_layers
from dschat.utils.overriding import overridden


@dataclass(frozen=True)
class Trace:
    states: LayerStates  # of the layers that were run
    packs: bool
    cache: Counter[int]  # as `LayerStates.bytes_by_window`, for all layers
    kept_per_layer: float  # bytes for backward, for each token; the mean over all layers
    routes: int  # experts that a token is sent to


def trace(model: PackedModel, tokens: int, on_cuda: bool) -> Trace:
    """It raises for a model whose forward needs real values."""
    weights = {id(storage): storage for storage in (parameter.untyped_storage() for parameter in model.parameters())}
    kept: dict[int, torch.UntypedStorage] = {}
    states, kinds, routes = LayerStates(), layer_kinds(model.model), [0]
    totals: list[tuple[int, Counter[int]]] = []  # before the first layer, and after each

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[id(storage)] = storage
        return tensor

    def add_up(*_: Any) -> None:
        # Past flash attention's limits, each query head gets its own copy of the keys and values.
        copies = sum(2 * heads.query.nbytes for heads in states.attention.values() if not suits_flash(heads))
        own = sum(kept[key].nbytes() for key in kept.keys() - weights.keys())
        totals.append((own + copies * on_cuda, states.bytes_by_window))

    with ExitStack() as stack, torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda own: own):
        stack.enter_context(first_layers(model, layers_of_each_kind(model)))
        stack.enter_context(overridden(model, paths=Paths(own_experts=True)))
        layers = layers_of(model.model)
        stack.enter_context(layers[0].register_forward_pre_hook(add_up))
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(add_up))
        for module in fused_experts(model):
            stack.enter_context(module.register_forward_pre_hook(lambda _, inputs: routes.append(inputs[1].shape[1])))
        trace_layers(model, tokens, torch.device("meta"), states)

    # The last of each kind counts: the very first layer keeps less when the embeddings are frozen.
    steps = ((after[0] - before[0], after[1] - before[1]) for before, after in pairwise(totals))
    by_kind = dict(zip(kinds, steps, strict=False))
    cache = sum((by_kind[kind][1] for kind in kinds), Counter[int]())
    mean = fmean(by_kind[kind][0] for kind in kinds) / tokens
    return Trace(states, states.covers(len(layers)), cache, mean, max(routes))
