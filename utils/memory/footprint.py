"""A model's sizes, counted on its real modules on the meta device."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dschat.utils.engine.on_shards import staying_layers
from dschat.utils.memory.tracing import Trace, trace
from dschat.utils.model.attention import Heads
from dschat.utils.model.checks import layers_of_each_kind
from dschat.utils.model.experts import expert_matrices, fused_experts
from dschat.utils.model.families import layers_of
from dschat.utils.model.faster_layers import OffsetRMSNorm
from dschat.utils.model.files.loading import build_empty
from dschat.utils.model.files.quantized import DEQUANTIZED
from dschat.utils.model.files.source import NoWeights
from dschat.utils.model.fusing import fusable_layers
from dschat.utils.model.head_check import has_plain_head
from dschat.utils.model.lora import is_adapter
from dschat.utils.model.packed import Classifier, LanguageModel, PackedModel, has_dropout
from dschat.utils.model.probes import failure_of
from dschat.utils.model.recurrence.strands import BLOCK_TOKENS, bytes_per_block
from dschat.utils.model.spec import ModelSpec
from dschat.utils.model.states import RECURRENT, LayerStates
from dschat.utils.rollout.joining import projection_groups

FOUR_BIT_BYTES = 0.516  # a weight, with its share of the doubly quantized scales
LOGIT_CHANGERS = ()  # a released name; no config key rules out slicing, since the start-up check measures the head
UNTRACED_MARGIN = 1.75
MOST_ROUTES = 10  # for each token, where that cannot be traced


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
    sliding_kv: int = 0  # their part of `kv`
    widest_kv: int = 0  # of one layer
    row_states: int = 0  # bytes of one row's recurrent states
    widest_state: int = 0  # of one layer
    scan_per_token: float = 0  # bytes that the delta rule holds at once, until its heads take turns
    staying: int = 0  # elements of the matrices that stay on their shards for decoding
    travelling: int = 0  # elements that the ranks then put together for each row, apart from its logits
    checked_layers: int = 2  # that the start-up check holds
    aside_bytes: int = 0  # of towers, in host RAM
    converted_bytes: int = 0  # that loading rebuilds in host RAM, and so cannot map from the files
    all_experts_row: int = 0  # bytes for each row of a decode step that runs every expert
    is_traced: bool = True


def _gathered_key_bytes(heads: Heads, on_cuda: bool) -> int:
    """The key and value, their gradients, and either a second copy of those or, in flash attention, one a head."""
    pair, group = heads.pair_bytes, heads.query.shape[1] // heads.key.shape[1]
    return pair * (2 + (group if on_cuda else 1))


def _as_layer_norm(norm: nn.RMSNorm, hidden: Tensor) -> Tensor:
    if not isinstance(norm, OffsetRMSNorm):
        return F.layer_norm(hidden, norm.normalized_shape, norm.weight)
    return F.layer_norm(hidden, norm.normalized_shape) * norm.weight


def _count(parameters: Any) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _converted_bytes(model: PackedModel, size: int) -> int:
    """Codes are dequantized, and experts that are stored one by one are stacked."""
    source = model.spec.source.base
    if source.quantization in DEQUANTIZED:
        return _count(model.parameters()) * size
    experts = _count(parameter for module in fused_experts(model) for parameter in module.parameters())
    with suppress(NoWeights):
        if experts and source.is_local and not any(re.search(r"experts\.\d", name) for name in source.tensors()):
            return 0
    return experts * size


def _weight_bytes(model: PackedModel, matrices: list[Tensor], size: int) -> float:
    """With room to dequantize one matrix of experts in a pass, and another in a graph's pool."""
    spec, whole = model.spec, _count(model.parameters()) * size
    experts = [own for module in fused_experts(model) for own in expert_matrices(module) if spec.four_bit_experts]
    saved = _count(matrices + experts) * (size - FOUR_BIT_BYTES) * spec.four_bit
    return whole - saved + 2 * size * max(map(Tensor.numel, experts), default=0)


def footprint(spec: ModelSpec, dtype: torch.dtype, tokens: int, with_dropout: bool, on_cuda: bool) -> Footprint:
    """Of sequences `tokens` long. Sharding and offload do not change it, so advice can try them at no cost."""
    return _footprint(replace(spec, zero_stage=0, offload=False), dtype, tokens, with_dropout, on_cuda)


@lru_cache(maxsize=32)
def _footprint(spec: ModelSpec, dtype: torch.dtype, tokens: int, with_dropout: bool, on_cuda: bool) -> Footprint:
    model, size = build_empty(spec, dtype).train(with_dropout), dtype.itemsize
    config, layers = model.backbone.config, layers_of(model.model)
    named = dict(model.named_parameters())
    trainable = [parameter for parameter in named.values() if parameter.requires_grad]
    matrices = [
        m.weight for name, m in layers.named_modules() if isinstance(m, nn.Linear | Conv1D) and not is_adapter(name)
    ]
    width = config.hidden_size
    widest = max((max(matrix.shape) for matrix in matrices), default=4 * width)
    for norm in model.modules():
        if on_cuda and isinstance(norm, nn.RMSNorm):  # CUDA alone has a fused one, which keeps what LayerNorm keeps
            vars(norm)["forward"] = partial(_as_layer_norm, norm)

    traces: list[Trace] = []
    if not isinstance(model, Classifier):
        failure_of(lambda: traces.append(trace(model, tokens, on_cuda)))
    head = model.head if isinstance(model, LanguageModel) else None
    whole_logits = isinstance(model, LanguageModel) and not has_plain_head(model)
    packs = bool(traces) and traces[0].packs and not whole_logits
    states = traces[0].states if packs else LayerStates()
    calls, query_heads = list(states.attention.values()), getattr(config, "num_attention_heads", 1)
    head_width = max([width, *(m.out_features for name, m in layers.named_modules() if name.endswith(".k_proj"))])
    cache = traces[0].cache if packs else Counter({0: len(layers) * size * 2 * head_width})
    scores = query_heads * tokens * (4 + 2 * size) * (not packs and config._attn_implementation == "eager")
    experts = fused_experts(model)
    expert_row = max(((2 * width + 5 * own.down_proj[0].numel() // width) * size for own in experts), default=0)
    routed = expert_row * (traces[0].routes if traces else MOST_ROUTES)
    guess = UNTRACED_MARGIN * (12 * width + 3 * widest) * size + routed + scores
    staying = staying_layers(model) if isinstance(model, LanguageModel) else []
    outputs = [layer.out_features for layer in staying if isinstance(layer, nn.Linear) and layer is not head]
    mixed = [heads.query[0].numel() for heads in calls] + [3 * own.value[0].numel() for own in states.deltas]
    scans = [own.key.shape[1] * bytes_per_block(own) / BLOCK_TOKENS for own in states.deltas]
    return Footprint(
        parameters=_count(named.values()),
        trainable=_count(trainable),
        adapters=_count(parameter for name, parameter in named.items() if is_adapter(name)),
        adapted=_count(layer.base_layer.weight for layer in fusable_layers(model)),
        weight_bytes=_weight_bytes(model, matrices, size),
        layers=len(layers),
        layer_parameters=max((_count(layer.parameters()) for layer in layers), default=0),
        largest_tensor=max(map(Tensor.numel, named.values())),
        largest_trainable=max(map(Tensor.numel, trainable), default=0),
        joinable=_count(layer.weight for group in projection_groups(model) for layer in group),
        vocabulary=len(head.weight) if head else 0,
        trainable_head=_count(p for p in head.parameters() if p.requires_grad) if head else 0,
        whole_logits=whole_logits,
        kv=cache.total() - cache[RECURRENT],
        kept_per_layer=traces[0].kept_per_layer if traces else guess,
        layer_input=width * size,
        working=(5 * width + 2 * widest) * size + routed + scores,
        attention_dropout_heads=max((heads.query.shape[1] for heads in calls if heads.dropout), default=0),
        packs=packs,
        trainable_shapes={name: parameter.shape for name, parameter in named.items() if parameter.requires_grad},
        frozen_shapes={name: parameter.shape for name, parameter in named.items() if not parameter.requires_grad},
        trains_on_trees=packs and not (with_dropout and has_dropout(model)) and not 0 < model.rope_switch < tokens,
        gathered_key=max((_gathered_key_bytes(heads, on_cuda) for heads in calls), default=0),
        window=max(cache),
        sliding_kv=sum(own for window, own in cache.items() if window > 0),
        widest_kv=max((heads.pair_bytes for heads in calls), default=0),
        row_states=cache[RECURRENT],
        widest_state=4 * max(map(math.prod, states.state_shapes), default=0),
        scan_per_token=max(scans, default=0),
        staying=_count({layer.weight for layer in staying}),
        travelling=sum(outputs) + len(layers) * max(mixed, default=width) + 3 * width,
        checked_layers=layers_of_each_kind(model),
        aside_bytes=sum(tensor.nbytes for tensor in model.aside.values()),
        converted_bytes=_converted_bytes(model, size),
        all_experts_row=expert_row * max((module.num_experts for module in experts), default=0),
        is_traced=bool(traces) or isinstance(model, Classifier),
    )
