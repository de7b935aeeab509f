"""One forward pass on the meta device, through a layer of each kind, to see what a model keeps, remembers and moves."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dschat.utils.model.attention import suits_flash
from dschat.utils.model.checks.training import first_layers, layers_of_each_kind
from dschat.utils.model.experts import fused_experts
from dschat.utils.model.families import layer_kinds, layers_of
from dschat.utils.model.packed import PackedModel, Paths
from dschat.utils.model.states import LayerStates, trace_layers
from dschat.utils.model.tiles import feed_forward_blocks
from dschat.utils.overriding import overridden

Key = TypeVar("Key")
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "_grouped_mm")


@dataclass(frozen=True)
class Trace:
    """What a forward pass has shown about a model. All but `states` is scaled to all of its layers."""

    states: LayerStates  # what the layers that were run remember
    packs: bool  # whether the model takes sequences end to end, with no padding
    cache: Counter[int]  # `LayerStates.bytes_by_window`
    attention_flops: Counter[int]  # `LayerStates.flops_by_window`
    kept_per_layer: float  # the bytes kept for backward for each token, as a mean over all layers
    kept_in_blocks: float  # the feed-forward blocks' part of that
    other_bytes: float  # that a token moves outside the products
    operations: int
    routes: int  # the experts that a token is sent to


class _Recorder(TorchDispatchMode):
    """Counts what a forward pass has done, has kept for backward and has cached, layer by layer."""

    def __init__(self, model: PackedModel, on_cuda: bool) -> None:
        super().__init__()
        self.on_cuda = on_cuda
        self.states = LayerStates()
        self.routes = 0
        # These running totals are taken before the first layer, and after each layer.
        self.totals: list[Counter[str]] = []
        self.cache_totals: list[Counter[int]] = []
        self.attention_totals: list[Counter[int]] = []
        self._counts: Counter[str] = Counter()
        # Holding a storage keeps its id from being used again.
        storages = [parameter.untyped_storage() for parameter in model.parameters()]
        self._seen = {id(storage): storage for storage in storages}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        name = function.__name__.partition(".")[0]
        if not function.is_view and name != "_unsafe_view":
            self._counts["operations"] += 1
            touched = result if name in PRODUCTS else [args, result]
            self._counts["moved"] += sum(leaf.nbytes for leaf in tree_leaves(touched) if isinstance(leaf, Tensor))
        return result

    def note_saved(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if id(storage) not in self._seen:
            self._seen[id(storage)] = storage
            self._counts["kept"] += storage.nbytes()
        return tensor

    def enter_block(self, *_: Any) -> None:
        self._counts["kept in blocks"] -= self._counts["kept"]

    def leave_block(self, *_: Any) -> None:
        self._counts["kept in blocks"] += self._counts["kept"]

    def note_routes(self, _: object, inputs: tuple[Tensor, ...]) -> None:
        chosen_experts = inputs[1]
        self.routes = max(self.routes, chosen_experts.shape[1])

    def note_totals(self, *_: Any) -> None:
        totals = self._counts.copy()
        if self.on_cuda:
            # Past flash attention's limits, each query head gets a copy of the keys and values.
            for heads in self.states.attention.values():
                if not suits_flash(heads):
                    totals["kept"] += 2 * heads.query.nbytes
        self.totals.append(totals)
        self.cache_totals.append(self.states.bytes_by_window)
        self.attention_totals.append(self.states.flops_by_window)


def _for_all_layers(totals: Sequence[Counter[Key]], kinds: Sequence[Any]) -> Counter[Key]:
    """The last layer of each kind counts: the very first keeps less when the embeddings are frozen."""
    by_layer = [after - before for before, after in pairwise(totals)]
    by_kind = dict(zip(kinds, by_layer, strict=False))
    return sum((by_kind[kind] for kind in kinds), Counter())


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
        for block in feed_forward_blocks(layers):
            stack.enter_context(block.register_forward_pre_hook(recorder.enter_block))
            stack.enter_context(block.register_forward_hook(recorder.leave_block))
        for module in fused_experts(model):
            stack.enter_context(module.register_forward_pre_hook(recorder.note_routes))
        with recorder:
            trace_layers(model, tokens, torch.device("meta"), recorder.states)

    counts = _for_all_layers(recorder.totals, kinds)
    return Trace(
        states=recorder.states,
        packs=recorder.states.covers(len(layers)),
        cache=_for_all_layers(recorder.cache_totals, kinds),
        attention_flops=_for_all_layers(recorder.attention_totals, kinds),
        kept_per_layer=counts["kept"] / len(kinds) / tokens,
        kept_in_blocks=counts["kept in blocks"] / len(kinds) / tokens,
        other_bytes=counts["moved"] / tokens,
        operations=counts["operations"],
        routes=recorder.routes,
    )
