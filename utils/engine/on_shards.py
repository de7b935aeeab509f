"""Decoding on ZeRO-3's own shards: the weights stay where they are, and the few activations travel.

A rank's shard of a matrix is a run of its flattened elements, and so a block of its rows. In a step, every rank runs
everybody's tokens, but multiplies only by its own blocks and attends only for its own rows; the ranks then put those
parts together. A pass with many tokens gathers the weights instead.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine import zero
from dschat.utils.job import ranks
from dschat.utils.model.attention import Attend, Heads
from dschat.utils.model.checks.probes import failure_of, require_close_logits, steady_routing
from dschat.utils.model.logprobs import head_logits
from dschat.utils.model.lora import is_adapter
from dschat.utils.model.packed import LanguageModel
from dschat.utils.model.recurrence.hooks import Deltas, Recur
from dschat.utils.overriding import overridden
from dschat.utils.packing import Pack, on_device


def layers_left_on_shards(model: LanguageModel) -> list[Any]:
    """The layers whose weight is never gathered for a step: the head, the token embedding and other plain matrices."""
    embedding = model.model.get_input_embeddings()
    layers: list[nn.Module] = []
    gathered_parameters: set[Tensor] = set()
    for name, module in model.named_modules():
        plain_type = nn.Embedding if module is embedding else nn.Linear
        is_plain = type(module) is plain_type and not is_adapter(name)
        is_linear_head = module is model.head and isinstance(module, nn.Linear)
        if is_plain or is_linear_head:
            layers.append(module)
        else:
            gathered_parameters.update(module.parameters(recurse=False))
    # A head may be tied to an unusual embedding, whose weight is gathered.
    return [layer for layer in layers if layer.weight not in gathered_parameters]


def _all_gather(local: Tensor) -> Tensor:
    """Concatenates every rank's rows, in the order of the ranks."""
    gathered = local.new_empty(ranks.count() * len(local), *local.shape[1:])
    dist.all_gather_into_tensor(gathered, local.contiguous())
    return gathered


def _local_rows(gathered: Tensor) -> Tensor:
    """This rank's part of a tensor that has every rank's rows."""
    return gathered.chunk(ranks.count())[ranks.rank()]


class _LocalRecurrence:
    """Runs a recurrence on this rank's rows, the only ones whose states it holds, and gathers all ranks' outputs."""

    def __init__(self, recur: Recur) -> None:
        self.recur = recur

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return _all_gather(self.recur.convolve(_local_rows(inputs), weight))

    def delta_rule(self, deltas: Deltas) -> Tensor:
        local_deltas = Deltas(*(_local_rows(tensor) for tensor in deltas))
        return _all_gather(self.recur.delta_rule(local_deltas))


class ShardedMatrix:
    """A weight matrix that is used in its shards. A rank's *block* is the rows that lie wholly within its shard.

    Where a shard ends within a row, every rank keeps that *cut* row whole. There are fewer cut rows than ranks.
    """

    def __init__(self, weight: Tensor) -> None:
        rows, self.width = internals.whole_shape(weight)
        self.shard = internals.local_part(weight)

        # Where each rank's shard begins and ends among the elements, and which rows make up its block.
        edges = np.minimum(np.arange(ranks.count() + 1) * len(self.shard), rows * self.width)
        first_rows = (edges[:-1] + self.width - 1) // self.width
        row_counts = np.maximum(0, edges[1:] // self.width - first_rows)
        self.most_rows = max(1, int(row_counts.max()))

        self.start = int(edges[ranks.rank()])
        first_row = int(first_rows[ranks.rank()])
        row_count = int(row_counts[ranks.rank()])
        block_offset = max(0, first_row * self.width - self.start)
        self.block = self.shard[block_offset:][: row_count * self.width].view(row_count, self.width)

        # Each row's place among all blocks, each padded to `most_rows`, which the cut rows follow. It is None if the
        # matrix divides into equal blocks.
        self.order: Tensor | None = None
        if ranks.count() * row_counts.min() != rows:
            order = np.full(rows, -1)
            for rank, (first, count) in enumerate(zip(first_rows, row_counts, strict=True)):
                order[first : first + count] = rank * self.most_rows + np.arange(count)
            cut = np.flatnonzero(order < 0)
            order[cut] = ranks.count() * self.most_rows + np.arange(len(cut))
            self.order = on_device(order, ranks.device())
            self.cut_rows = ranks.total(self._local_elements(on_device(cut, ranks.device())))

    def _local_elements(self, rows: Tensor) -> Tensor:
        """The matrix's rows with these indices, with zeros wherever another rank has the element."""
        places = rows[:, None] * self.width + torch.arange(self.width, device=rows.device) - self.start
        inside = places.clamp(0, len(self.shard) - 1)
        elements = self.shard.to(rows.device, non_blocking=True)[inside]
        return elements.masked_fill_(places != inside, 0)

    def look_up(self, ids: Tensor) -> Tensor:
        """The embeddings of `ids`, which must be the same on all ranks."""
        embeddings = ranks.total(self._local_elements(ids.flatten()))
        return embeddings.view(*ids.shape, self.width)

    def part(self, inputs: Tensor, multiply: Callable[[Tensor, Tensor, None], Tensor] = F.linear) -> Tensor:
        """The products of `inputs` with this rank's block, padded to be as wide as any rank's."""
        products = multiply(inputs, self.block.to(inputs.device, non_blocking=True), None)
        if self.order is None:
            return products
        return F.pad(products, (0, self.most_rows - len(self.block)))

    def joined(self, parts: Tensor, inputs: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's output for `inputs`. `parts` holds every rank's `part` of it, in the order of the ranks."""
        columns = list(parts.chunk(ranks.count()))
        if self.order is None:
            output = torch.cat(columns, 1)
        else:
            columns.append(F.linear(inputs.to(parts.dtype), self.cut_rows.to(parts.dtype)))
            output = torch.cat(columns, 1).index_select(1, self.order)
        return output if bias is None else output.add_(bias)


class OnShards:
    """Runs a ZeRO-3 model on its shards within `ready()`, and decode steps within `stepping()` as well.

    Every rank must make the same calls, and in a step bring the same number of rows.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        self.layers = layers_left_on_shards(model)
        self.holds_head = model.head in self.layers
        self._is_stepping = False
        self._matrices: dict[Tensor, ShardedMatrix] = {}
        # Layers that turn out to have the same input, as q, k and v do, share a collective call from then on. Each such
        # group is found under the layer that is called first.
        self._groups: dict[nn.Linear, list[nn.Linear]] = {}
        # The latest input, the group of layers that take it, and the outputs that they have yet to collect.
        self._input: Tensor | None = None
        self._group: list[nn.Linear] = []
        self._outputs: dict[nn.Linear, Tensor] = {}

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Marks the passes within the block as decode steps. Any other pass gathers the weights."""
        self._is_stepping = True
        try:
            yield
        finally:
            self._is_stepping = False
            self._input = None

    def run_backbone(self, ids: Tensor, positions: Tensor, attend: Attend, recur: Recur | None) -> Tensor:
        """In a step, runs all ranks' tokens, and returns the hidden states of this rank's rows."""
        if not self._is_stepping:
            return self.model.run_layers(ids, positions, attend, recur)

        def attend_locally(heads: Heads) -> Tensor:
            local_heads = replace(
                heads,
                query=_local_rows(heads.query),
                key=_local_rows(heads.key),
                value=_local_rows(heads.value),
            )
            return _all_gather(attend(local_heads))

        all_ids = _all_gather(ids)
        all_positions = _all_gather(positions)
        recur_locally = _LocalRecurrence(recur) if recur else None
        hidden = self.model.run_layers(all_ids, all_positions, attend_locally, recur_locally)
        return _local_rows(hidden)

    def _multiply(self, layers: list[nn.Linear], input: Tensor) -> dict[nn.Linear, Tensor]:
        """Each layer's output for the same input, with a single collective call."""
        rows = input.reshape(-1, input.shape[-1])
        matrices = [self._matrices[layer.weight] for layer in layers]
        gathered = _all_gather(torch.cat([matrix.part(rows) for matrix in matrices], 1))
        parts_by_layer = gathered.split([matrix.most_rows for matrix in matrices], 1)
        outputs = {}
        for layer, matrix, parts in zip(layers, matrices, parts_by_layer, strict=True):
            outputs[layer] = matrix.joined(parts, rows, layer.bias).view(*input.shape[:-1], -1)
        return outputs

    def _linear(self, layer: nn.Linear, input: Tensor) -> Tensor:
        """Stands in for a linear layer's forward."""
        if not self._is_stepping:
            return F.linear(input, zero.whole(layer.weight), layer.bias)
        if input is not self._input:
            self._input = input
            self._group = self._groups.setdefault(layer, [layer])
            self._outputs = self._multiply(self._group, input)
        elif layer not in self._outputs:
            self._group.append(layer)
            self._outputs |= self._multiply([layer], input)
        return self._outputs.pop(layer)

    def _embed(self, layer: nn.Embedding, ids: Tensor) -> Tensor:
        """Stands in for the token embedding's forward."""
        if self._is_stepping:
            return self._matrices[layer.weight].look_up(ids)
        return F.embedding(ids, zero.whole(layer.weight))

    def head_logits(self, hidden: Tensor) -> Tensor:
        """The logits of this rank's rows.

        Each rank receives all rows' logits. Sending it no others would save bytes, but for that NCCL connects every
        pair of ranks, with gigabytes of buffers.
        """
        matrix = self._matrices[self.model.head.weight]
        gathered = _all_gather(matrix.part(_all_gather(hidden), head_logits))
        parts = torch.cat([_local_rows(part) for part in gathered.chunk(ranks.count())])
        return matrix.joined(parts, hidden, self.model.head.bias)

    @contextmanager
    def ready(self) -> Iterator[None]:
        """Makes the staying layers work on their shards for the length of the block.

        All other parameters, adapters among them, are gathered for that time.
        """
        model = self.model
        distinct_weights = dict.fromkeys(layer.weight for layer in self.layers)
        self._matrices = {weight: ShardedMatrix(weight) for weight in distinct_weights}
        other_parameters = [parameter for parameter in model.parameters() if parameter not in self._matrices]
        model.shards = self
        try:
            with zero.gathered(other_parameters), internals.without_hooks(model), ExitStack() as stack:
                for layer in self.layers:
                    if isinstance(layer, nn.Embedding):
                        stack.enter_context(overridden(layer, forward=partial(self._embed, layer)))
                    elif layer is not model.head:
                        stack.enter_context(overridden(layer, forward=partial(self._linear, layer)))
                yield
        finally:
            model.shards = None
            self._matrices = {}

    @torch.no_grad()
    def passes_check(self) -> bool:
        """Compares the logits on shards with those of ZeRO-3's gathering, on tokens that differ from rank to rank."""
        model = self.model.eval()
        generator = torch.Generator().manual_seed(ranks.rank())
        tokens = torch.randint(model.vocabulary, (3,), generator=generator).tolist()
        pack = Pack.ending([tokens], ranks.device())

        def logits() -> Tensor:
            return model(lambda: model.logits(model.run_backbone(*model.layout(pack))))

        def check() -> None:
            with self.ready(), self.stepping():
                found = [logits(), logits()]  # The first pass finds the groups, and the second uses them.
            require_close_logits(torch.stack(found), torch.stack([wanted, wanted]), model.model.dtype)

        with steady_routing(model):
            wanted = logits()
            failures = [reason for reason in ranks.gather(failure_of(check)) if reason]
        if failures:
            log.warn(f"Decoding on the shards failed its check ({failures[0]}); each token gathers the layers instead.")
        return not failures
