"""A model's sizes, counted on its real modules on the meta device."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dschat.utils.engine.on_shards import staying_layers
from dschat.utils.model.attention import Heads
from dschat.utils.model.checks import first_layers
from dschat.utils.model.families import layers_of
from dschat.utils.model.files.loading import build_empty
from dschat.utils.model.lora import is_adapter, lora_layers
from dschat.utils.model.packed import Classifier, LanguageModel, PackedModel, has_dropout
from dschat.utils.model.probes import failure_of
from dschat.utils.model.spec import ModelSpec
from dschat.utils.rollout.joining import projection_groups

FOUR_BIT_BYTES = 0.516  # a weight, with its share of the doubly quantized scales
LOGIT_CHANGERS = ("final_logit_softcapping", "logit_scale", "logits_scaling")  # config keys that rule out slicing


@dataclass(frozen=True)
class Footprint:
    parameters: int
    trainable: int
    adapters: int
    adapted: int  # elements of the matrices under adapters
    weight_bytes: float
    layers: int
    layer_parameters: int  # of one layer
    largest_tensor: int
    largest_trainable: int
    joinable: int  # elements of separate q, k and v
    vocabulary: int  # 0 without a language head
    trainable_head: int
    whole_logits: bool
    # Bytes per token:
    kv: int
    kept_per_layer: float  # for backward
    layer_input: int
    working: int  # the most that one layer holds at once, beside what it keeps
    attention_dropout_heads: int  # on CPU, attention with dropout keeps each head's whole score matrix
    packs: bool
    # Shapes by name, for what is allocated tensor by tensor or group by group:
    trainable_shapes: Mapping[str, torch.Size] = field(default_factory=dict, compare=False)
    frozen_shapes: Mapping[str, torch.Size] = field(default_factory=dict, compare=False)
    trains_on_trees: bool = False
    gathered_key: int = 0  # bytes in one layer's backward, for each token of a tree's whole sequences
    window: int = 0  # of the sliding layers
    sliding_layers: int = 0
    staying: int = 0  # elements of the matrices that stay on their shards for decoding
    travelling: int = 0  # elements that the ranks then put together for each row, apart from its logits


class _AttentionStandIn(torch.autograd.Function):
    """Keeps what a flash kernel keeps."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mixed = query.new_empty(*query.shape[:2], value.shape[2])
        ctx.save_for_backward(query, key, value, mixed)
        return mixed


def _trace(model: PackedModel, layers: int, tokens: int) -> tuple[int, list[Heads]]:
    """The bytes that a forward pass through the first layers keeps, and the attention calls that it makes."""
    kept: dict[int, torch.UntypedStorage] = {}
    calls: list[Heads] = []

    def keep(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[id(storage)] = storage
        return tensor

    def attend(heads: Heads) -> Tensor:
        calls.append(heads)
        return _AttentionStandIn.apply(heads.query, heads.key, heads.value)

    ids = torch.zeros(tokens, dtype=torch.long, device="meta")
    with (
        first_layers(model, layers),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept),
    ):
        model.run_backbone(ids, ids, attend)
    weights = [parameter.untyped_storage() for parameter in model.parameters()]
    return sum(kept[key].nbytes() for key in kept.keys() - set(map(id, weights))), calls


def _gathered_key_bytes(heads: Heads, on_cuda: bool) -> int:
    """The key and value, their gradients, and either a second copy of those or, in flash attention, one a head."""
    pair, group = heads.key[0].nbytes + heads.value[0].nbytes, heads.query.shape[1] // heads.key.shape[1]
    return pair * (2 + (group if on_cuda else 1))


def _count(parameters: Any) -> int:
    return sum(parameter.numel() for parameter in parameters)


def footprint(spec: ModelSpec, dtype: torch.dtype, tokens: int, with_dropout: bool, on_cuda: bool) -> Footprint:
    """Of sequences `tokens` long. Sharding and offload do not change it, so advice can try them at no cost."""
    return _footprint(replace(spec, zero_stage=0, offload=False), dtype, tokens, with_dropout, on_cuda)


@lru_cache(maxsize=32)
def _footprint(spec: ModelSpec, dtype: torch.dtype, tokens: int, with_dropout: bool, on_cuda: bool) -> Footprint:
    model, size = build_empty(spec, dtype).train(with_dropout), dtype.itemsize
    config, layers = model.model.config, layers_of(model.model)
    named = dict(model.named_parameters())
    trainable = [parameter for parameter in named.values() if parameter.requires_grad]
    matrices = [
        m.weight for name, m in layers.named_modules() if isinstance(m, nn.Linear | Conv1D) and not is_adapter(name)
    ]
    width = config.hidden_size
    widest = max((max(matrix.shape) for matrix in matrices), default=4 * width)
    for norm in model.modules():
        if on_cuda and isinstance(norm, nn.RMSNorm):  # CUDA alone has a fused one, which keeps what LayerNorm keeps
            vars(norm)["forward"] = partial(F.layer_norm, normalized_shape=norm.normalized_shape, weight=norm.weight)

    # The second layer is the typical one: the first keeps less when the embeddings are frozen.
    traces: list[tuple[int, list[Heads]]] = []
    if not isinstance(model, Classifier):
        failure_of(lambda: traces.extend([_trace(model, count, tokens) for count in (min(len(layers), 2) - 1, 2)]))
    calls = traces[1][1] if traces else []
    head = model.head if isinstance(model, LanguageModel) else None
    whole_logits = head is not None and any(getattr(config, key, None) not in (None, 1) for key in LOGIT_CHANGERS)
    staying = staying_layers(model) if isinstance(model, LanguageModel) else []
    outputs = [layer.out_features for layer in staying if isinstance(layer, nn.Linear) and layer is not head]
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers) * bool(
        calls and calls[0].window
    )
    return Footprint(
        parameters=_count(named.values()),
        trainable=_count(trainable),
        adapters=_count(parameter for name, parameter in named.items() if is_adapter(name)),
        adapted=_count(layer.base_layer.weight for layer in lora_layers(model).values()),
        weight_bytes=_count(named.values()) * size - _count(matrices) * (size - FOUR_BIT_BYTES) * spec.four_bit,
        layers=len(layers),
        layer_parameters=_count(layers[-1:].parameters()),
        largest_tensor=max(map(Tensor.numel, named.values())),
        largest_trainable=max(map(Tensor.numel, trainable), default=0),
        joinable=_count(layer.weight for group in projection_groups(model) for layer in group),
        vocabulary=len(head.weight) if head else 0,
        trainable_head=_count(p for p in head.parameters() if p.requires_grad) if head else 0,
        whole_logits=whole_logits,
        kv=len(layers) * size * (calls[0].key[0].numel() + calls[0].value[0].numel() if calls else 2 * width),
        kept_per_layer=(traces[1][0] - traces[0][0]) / tokens if traces else (12 * width + 3 * widest) * size,
        layer_input=width * size,
        working=(5 * width + 2 * widest) * size,
        attention_dropout_heads=calls[0].query.shape[1] if calls and calls[0].dropout else 0,
        packs=bool(calls) and not whole_logits,
        trainable_shapes={name: parameter.shape for name, parameter in named.items() if parameter.requires_grad},
        frozen_shapes={name: parameter.shape for name, parameter in named.items() if not parameter.requires_grad},
        trains_on_trees=bool(calls) and not whole_logits and not (with_dropout and has_dropout(model)),
        gathered_key=_gathered_key_bytes(calls[0], on_cuda) if calls else 0,
        window=getattr(config, "sliding_window", None) or 0,
        sliding_layers=kinds.count("sliding_attention"),
        staying=_count({layer.weight for layer in staying}),
        travelling=sum(outputs) + len(layers) * (calls[0].query[0].numel() if calls else width) + 3 * width,
    )
