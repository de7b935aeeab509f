"""A model's sizes, counted on its real modules on the meta device."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dschat.utils.engine.on_shards import layers_left_on_shards
from dschat.utils.model.attention import Heads
from dschat.utils.model.checks.head import has_plain_head
from dschat.utils.model.checks.probes import failure_of
from dschat.utils.model.checks.training import layers_of_each_kind
from dschat.utils.model.cost import ModelCost
from dschat.utils.model.experts import expert_matrices, fused_experts
from dschat.utils.model.families import layers_of
from dschat.utils.model.faster_layers import OffsetRMSNorm
from dschat.utils.model.files.loading import build_empty
from dschat.utils.model.files.quantized import DEQUANTIZED
from dschat.utils.model.files.source import NoWeights
from dschat.utils.model.fusing import fusable_layers
from dschat.utils.model.lora import is_adapter, lora_layers
from dschat.utils.model.packed import Classifier, LanguageModel, PackedModel, has_dropout
from dschat.utils.model.recurrence.segments import BLOCK_TOKENS, bytes_per_block
from dschat.utils.model.spec import ModelSpec
from dschat.utils.model.states import RECURRENT, LayerStates
from dschat.utils.model.tiles import feed_forward_blocks
from dschat.utils.plan.tracing import Trace, trace
from dschat.utils.rollout.projections import projection_groups

FOUR_BIT_BYTES = 0.516  # for each weight, with its share of the doubly quantized scales
TRACED_TOKENS = 4096  # A token takes the same in a row of any length, unless the model is `by_length`.
OPERATIONS_PER_ADAPTER = 3

# These stand in for a trace where a model does not run on the meta device.
UNTRACED_MARGIN = 1.75
MOST_ROUTES = 10  # the experts that a token is sent to
OPERATIONS_PER_LAYER = 40
MOVED_PER_KEPT = 3


@dataclass(frozen=True)
class Footprint:
    """The sizes of one model that the plan needs, before any sharding or offload."""

    cost: ModelCost = field(compare=False)
    adapter_operations: int  # of the operations in `cost`, those that fusing saves

    # Counts of elements:
    parameters: int
    trainable: int
    adapters: int
    adapted: int  # in the matrices under adapters
    layer_parameters: int  # in the largest layer
    largest_tensor: int
    largest_trainable: int
    trainable_head: int
    joinable: int  # in the q, k and v projections that are separate
    left_on_shards: int  # in the matrices that are not gathered for decoding on shards
    exchanged_per_row: int  # that the ranks exchange for a row of such a decode step, without logits

    # The model's shape, and the paths that it can take:
    layers: int
    tensors: int  # that ZeRO-3 gathers one by one
    checked_layers: int  # the layers that the start-up check holds
    vocabulary: int  # 0 without a language head
    window: int  # the tokens that a sliding layer attends to
    attention_dropout_heads: int  # On CPU, attention with dropout keeps each head's whole score matrix.
    whole_logits: bool  # whether the head must make all logits at once, and not slice by slice
    packs: bool  # whether the model takes sequences end to end, with no padding
    trains_on_trees: bool
    by_length: bool  # whether these sizes hold only for the length that was traced
    is_traced: bool  # False where the activations and the cache are guesses

    # Bytes in all:
    weight_bytes: float
    tower_bytes: int  # The towers wait in host RAM.
    converted_bytes: int  # Loading rebuilds these in host RAM, and so cannot map them from the files.

    # Bytes per token:
    kv: int
    sliding_kv: int  # the sliding layers' part of `kv`
    widest_kv: int  # the largest part of `kv` that any layer has
    kept_per_layer: float  # what a layer keeps for backward
    kept_in_blocks: float  # its feed-forward block's part of that; 0 if the model cannot run in tiles
    layer_input: int
    working: int  # the most that a layer holds at once, beside what it keeps
    working_outside_blocks: int  # the same, where its feed-forward block runs in tiles
    scan_per_token: float  # what the delta rule holds at once, until its heads take turns
    gathered_key: int  # what a layer's backward holds for each token of a tree's whole sequences

    # Bytes per row of a rollout:
    row_states: int  # the recurrent states of all layers
    widest_state: int  # the largest recurrent state of any layer
    all_experts_row: int  # what a decode step holds when it runs every expert

    # Shapes by name, for what is allocated tensor by tensor or group by group:
    trainable_shapes: Mapping[str, torch.Size] = field(compare=False)
    frozen_shapes: Mapping[str, torch.Size] = field(compare=False)


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _largest(tensors: Iterable[Tensor]) -> int:
    return max((tensor.numel() for tensor in tensors), default=0)


def _layer_matrices(layers: nn.Module) -> list[Tensor]:
    """Returns the weights of the linear layers, without those of adapters."""
    return [
        module.weight
        for name, module in layers.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not is_adapter(name)
    ]


def _weight_bytes(model: PackedModel, matrices: list[Tensor], itemsize: int) -> float:
    """The bytes include room to dequantize one matrix of experts in a pass, and another in a graph's pool."""
    four_bit_experts: list[Tensor] = []
    if model.spec.four_bit_experts:
        for module in fused_experts(model):
            four_bit_experts += expert_matrices(module)
    weight_bytes: float = _count(model.parameters()) * itemsize
    if model.spec.four_bit:
        weight_bytes -= _count(matrices + four_bit_experts) * (itemsize - FOUR_BIT_BYTES)
    return weight_bytes + 2 * itemsize * _largest(four_bit_experts)


def _converted_bytes(model: PackedModel, itemsize: int) -> int:
    """Loading dequantizes stored codes, and stacks experts that are stored one by one."""
    source = model.spec.source.base
    if source.quantization in DEQUANTIZED:
        return _count(model.parameters()) * itemsize
    expert_elements = sum(_count(module.parameters()) for module in fused_experts(model))
    if expert_elements and source.is_local:
        with suppress(NoWeights):
            if not any(re.search(r"experts\.\d", name) for name in source.tensors()):
                return 0
    return expert_elements * itemsize


def _as_layer_norm(norm: nn.RMSNorm, hidden: Tensor) -> Tensor:
    if not isinstance(norm, OffsetRMSNorm):
        return F.layer_norm(hidden, norm.normalized_shape, norm.weight)
    return F.layer_norm(hidden, norm.normalized_shape) * norm.weight


def _try_to_trace(model: PackedModel, tokens: int, on_cuda: bool) -> Trace | None:
    """Returns None for a classifier, and for a model that does not run on the meta device."""
    if on_cuda:
        # CUDA alone has a fused RMSNorm, which keeps for backward what LayerNorm keeps.
        for module in model.modules():
            if isinstance(module, nn.RMSNorm):
                vars(module)["forward"] = partial(_as_layer_norm, module)
    traces: list[Trace] = []
    if not isinstance(model, Classifier):
        failure_of(lambda: traces.append(trace(model, tokens, on_cuda)))
    return traces[0] if traces else None


def _guessed_cache(layers: nn.ModuleList, width: int, itemsize: int) -> Counter[int]:
    """Returns the cache's bytes per token by window, as if every layer had full attention."""
    key_widths = [module.out_features for name, module in layers.named_modules() if name.endswith(".k_proj")]
    return Counter({0: len(layers) * itemsize * 2 * max([width, *key_widths])})


def _gathered_key_bytes(heads: Heads, on_cuda: bool) -> int:
    """Backward holds the key and value, their gradients, and copies: one, or in flash attention one a head."""
    queries_per_key = heads.query.shape[1] // heads.key.shape[1]
    copies = queries_per_key if on_cuda else 1
    return heads.pair_bytes * (2 + copies)


def _expert_bytes_per_token(model: PackedModel, width: int, itemsize: int) -> int:
    """Returns what one expert holds while it works on one token."""
    down_sizes = [module.down_proj[0].numel() for module in fused_experts(model)]
    return max(((2 * width + 5 * size // width) * itemsize for size in down_sizes), default=0)


def _exchanged_per_row(sharded_layers: Iterable[nn.Module], model: PackedModel, states: LayerStates) -> int:
    """Returns the elements that the ranks exchange to decode one row on shards, apart from its logits."""
    width = model.backbone.config.hidden_size
    head = model.head if isinstance(model, LanguageModel) else None
    outputs = sum(layer.out_features for layer in sharded_layers if isinstance(layer, nn.Linear) and layer is not head)
    mixer_widths = [heads.query[0].numel() for heads in states.attention.values()]
    mixer_widths += [3 * delta.value[0].numel() for delta in states.deltas]
    return outputs + len(layers_of(model.model)) * max(mixer_widths, default=width) + 3 * width


def footprint(spec: ModelSpec, dtype: torch.dtype, *, tokens: int, with_dropout: bool, on_cuda: bool) -> Footprint:
    """Measures a model on sequences that are `tokens` long.

    Sharding and offload do not change the result, so they are left out of the cache's key, and advice
    can try them at no cost.
    """
    unsharded = replace(spec, zero_stage=0, offload=False)
    measure = partial(_measure, unsharded, dtype, with_dropout=with_dropout, on_cuda=on_cuda)
    measured = measure(tokens=TRACED_TOKENS)
    return measure(tokens=tokens) if measured.by_length else measured


@lru_cache(maxsize=32)
def _measure(spec: ModelSpec, dtype: torch.dtype, *, tokens: int, with_dropout: bool, on_cuda: bool) -> Footprint:
    model = build_empty(spec, dtype).train(with_dropout)
    itemsize = dtype.itemsize
    config = model.backbone.config
    width = config.hidden_size
    layers = layers_of(model.model)
    matrices = _layer_matrices(layers)
    parameters = dict(model.named_parameters())
    trainable = {name: tensor for name, tensor in parameters.items() if tensor.requires_grad}

    traced = _try_to_trace(model, tokens, on_cuda)
    head = model.head if isinstance(model, LanguageModel) else None
    whole_logits = isinstance(model, LanguageModel) and not has_plain_head(model)
    packs = traced is not None and traced.packs and not whole_logits
    if traced and packs:
        states = traced.states
        cache = traced.cache
    else:
        states = LayerStates()
        cache = _guessed_cache(layers, width, itemsize)
    attention = list(states.attention.values())
    scans = [delta.key.shape[1] * bytes_per_block(delta) / BLOCK_TOKENS for delta in states.deltas]
    trains_on_trees = packs and not (with_dropout and has_dropout(model)) and not 0 < model.rope_switch < tokens

    # These are bytes per token in one layer.
    score_bytes = 0
    if not packs and config._attn_implementation == "eager":
        score_bytes = getattr(config, "num_attention_heads", 1) * tokens * (4 + 2 * itemsize)
    expert_bytes = _expert_bytes_per_token(model, width, itemsize)
    routed_bytes = expert_bytes * (traced.routes if traced else MOST_ROUTES)
    widest = max((max(matrix.shape) for matrix in matrices), default=4 * width)
    guessed_kept = UNTRACED_MARGIN * (12 * width + 3 * widest) * itemsize + routed_bytes + score_bytes

    in_blocks = {matrix for block in feed_forward_blocks(layers) for matrix in _layer_matrices(block)}
    widest_outside = max((max(matrix.shape) for matrix in matrices if matrix not in in_blocks), default=width)

    if traced and packs:
        cost = ModelCost.of(model, cache, traced.attention_flops)
        cost = replace(cost, other_bytes=traced.other_bytes, operations=traced.operations)
    else:
        cost = ModelCost.of(model, cache, {0: 4 * width * len(layers)})
        other_bytes = MOVED_PER_KEPT * guessed_kept * len(layers)
        cost = replace(cost, other_bytes=other_bytes, operations=OPERATIONS_PER_LAYER * len(layers))

    sharded_layers = layers_left_on_shards(model) if isinstance(model, LanguageModel) else []
    expert_count = max((module.num_experts for module in fused_experts(model)), default=0)
    return Footprint(
        cost=cost,
        adapter_operations=OPERATIONS_PER_ADAPTER * len(lora_layers(model)) if packs else 0,
        parameters=_count(parameters.values()),
        trainable=_count(trainable.values()),
        adapters=_count(tensor for name, tensor in parameters.items() if is_adapter(name)),
        adapted=_count(layer.base_layer.weight for layer in fusable_layers(model).values()),
        layer_parameters=max((_count(layer.parameters()) for layer in layers), default=0),
        largest_tensor=_largest(parameters.values()),
        largest_trainable=_largest(trainable.values()),
        trainable_head=_count(tensor for tensor in head.parameters() if tensor.requires_grad) if head else 0,
        joinable=_count(layer.weight for group in projection_groups(model) for layer in group),
        left_on_shards=_count({layer.weight for layer in sharded_layers}),
        exchanged_per_row=_exchanged_per_row(sharded_layers, model, states),
        layers=len(layers),
        tensors=sum(tensor.ndim > 1 for tensor in parameters.values()),
        checked_layers=layers_of_each_kind(model),
        vocabulary=len(head.weight) if head else 0,
        window=max(cache),
        attention_dropout_heads=max((heads.query.shape[1] for heads in attention if heads.dropout), default=0),
        whole_logits=whole_logits,
        packs=packs,
        trains_on_trees=trains_on_trees,
        by_length=not packs or model.rope_switch > 0,
        is_traced=traced is not None or isinstance(model, Classifier),
        weight_bytes=_weight_bytes(model, matrices, itemsize),
        tower_bytes=sum(tensor.nbytes for tensor in model.unread_weights.values()),
        converted_bytes=_converted_bytes(model, itemsize),
        kv=cache.total() - cache[RECURRENT],
        sliding_kv=sum(size for window, size in cache.items() if window > 0),
        widest_kv=max((heads.pair_bytes for heads in attention), default=0),
        kept_per_layer=traced.kept_per_layer if traced else guessed_kept,
        kept_in_blocks=traced.kept_in_blocks if traced and packs else 0,
        layer_input=width * itemsize,
        working=(5 * width + 2 * widest) * itemsize + routed_bytes + score_bytes,
        working_outside_blocks=(4 * width + 2 * widest_outside) * itemsize,
        scan_per_token=max(scans, default=0),
        gathered_key=max((_gathered_key_bytes(heads, on_cuda) for heads in attention), default=0),
        row_states=cache[RECURRENT],
        widest_state=4 * max(map(math.prod, states.state_shapes), default=0),
        all_experts_row=expert_bytes * expert_count,
        trainable_shapes={name: tensor.shape for name, tensor in trainable.items()},
        frozen_shapes={name: tensor.shape for name, tensor in parameters.items() if name not in trainable},
    )
