"""Decoding on ZeRO-3's own shards: the weights stay where they are, and the few activations travel.

A rank's shard of a matrix is a run of its flattened elements, and so a block of its rows. In a step, every rank runs
everybody's tokens, but multiplies only by its own blocks and attends only for its own rows; the ranks then put those
parts together. A pass with many tokens gathers the weights instead.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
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
from dschat.utils.model.logprobs import head_logits
from dschat.utils.model.lora import is_adapter
from dschat.utils.model.packed import LanguageModel
from dschat.utils.model.probes import failure_of, require_close_logits, steady_routing
from dschat.utils.model.recurrence.hooks import Deltas, Recur
from dschat.utils.overriding import overridden
from dschat.utils.packing import Pack, on_device


def staying_layers(model: LanguageModel) -> list[Any]:
    """Those whose weight is never gathered for a step: the head, the token embedding and other plain matrices."""
    embedding, layers, others = model.model.get_input_embeddings(), list[nn.Module](), set[Tensor]()
    for name, module in model.named_modules():
        is_plain = type(module) is (nn.Embedding if module is embedding else nn.Linear)
        if (is_plain and not is_adapter(name)) or (module is model.head and isinstance(module, nn.Linear)):
            layers.append(module)
        else:
            others.update(module.parameters(recurse=False))
    return [layer for layer in layers if layer.weight not in others]  # a head may be tied to an unusual embedding


def _from_all(own: Tensor) -> Tensor:
    everyone = own.new_empty(ranks.count() * len(own), *own.shape[1:])
    dist.all_gather_into_tensor(everyone, own.contiguous())
    return everyone


def _exchanged(for_each: Tensor) -> Tensor:
    """A run of rows for each rank becomes one from each."""
    from_each = torch.empty_like(for_each)
    dist.all_to_all_single(from_each, for_each)
    return from_each


def _own(everyone: Tensor) -> Tensor:
    return everyone.chunk(ranks.count())[ranks.rank()]


class _OwnRows:
    """A rank holds the recurrent states of its own rows alone."""

    def __init__(self, recur: Recur) -> None:
        self.recur = recur

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return _from_all(self.recur.convolve(_own(inputs), weight))

    def delta_rule(self, deltas: Deltas) -> Tensor:
        return _from_all(self.recur.delta_rule(Deltas(*map(_own, deltas))))


class ShardedMatrix:
    """Where a shard ends within a row, every rank keeps that *cut* row whole. There are fewer of those than ranks."""

    def __init__(self, weight: Tensor) -> None:
        (rows, self.width), self.shard = internals.whole_shape(weight), internals.local_part(weight)
        edges = np.minimum(np.arange(ranks.count() + 1) * len(self.shard), rows * self.width)
        firsts = -(-edges[:-1] // self.width)
        counts = np.maximum(0, edges[1:] // self.width - firsts)
        self.start, self.most_rows = int(edges[ranks.rank()]), max(1, int(counts.max()))
        first, count = int(firsts[ranks.rank()]), int(counts[ranks.rank()])
        self.block = self.shard[max(0, first * self.width - self.start) :][: count * self.width].view(count, self.width)
        self.order: Tensor | None = None  # each row's place among the blocks, padded alike, and then the cut rows
        if ranks.count() * counts.min() != rows:
            order = np.full(rows, -1)
            for rank, (first, count) in enumerate(zip(firsts, counts, strict=True)):
                order[first : first + count] = rank * self.most_rows + np.arange(count)
            cut = np.flatnonzero(order < 0)
            order[cut] = ranks.count() * self.most_rows + np.arange(len(cut))
            self.order = on_device(order, ranks.device())
            self.cut_rows = ranks.total(self._own_elements(on_device(cut, ranks.device())))

    def _own_elements(self, rows: Tensor) -> Tensor:
        """These rows, with zeros wherever another rank has the element."""
        places = rows[:, None] * self.width + torch.arange(self.width, device=rows.device) - self.start
        inside = places.clamp(0, len(self.shard) - 1)
        return self.shard.to(rows.device, non_blocking=True)[inside].masked_fill_(places != inside, 0)

    def look_up(self, ids: Tensor) -> Tensor:
        return ranks.total(self._own_elements(ids.flatten())).view(*ids.shape, self.width)

    def part(self, inputs: Tensor, multiply: Callable[[Tensor, Tensor, None], Tensor] = F.linear) -> Tensor:
        """The products with this rank's block, as wide as any rank's."""
        products = multiply(inputs, self.block.to(inputs.device, non_blocking=True), None)
        return products if self.order is None else F.pad(products, (0, self.most_rows - len(self.block)))

    def joined(self, parts: Tensor, inputs: Tensor, bias: Tensor | None) -> Tensor:
        """The layer's output for `inputs`, from every rank's part of it in turn."""
        columns = list(parts.chunk(ranks.count()))
        if self.order is not None:
            columns.append(F.linear(inputs.to(parts.dtype), self.cut_rows.to(parts.dtype)))
        output = torch.cat(columns, 1) if self.order is None else torch.cat(columns, 1).index_select(1, self.order)
        return output if bias is None else output.add_(bias)


class OnShards:
    """Every rank must make the same calls, and in a step bring the same number of rows."""

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.layers, self._is_stepping = model, staying_layers(model), False
        self._matrices: dict[Tensor, ShardedMatrix] = {}
        # Layers that turn out to have one input, as q, k and v do, share a collective call from then on.
        self._groups: dict[nn.Linear, list[nn.Linear]] = {}
        self._input: Tensor | None = None
        self._group: list[nn.Linear] = []
        self._outputs: dict[nn.Linear, Tensor] = {}

    def stepping(self) -> AbstractContextManager[None]:
        return overridden(self, _is_stepping=True, _input=None)

    def _run_backbone(self, ids: Tensor, positions: Tensor, attend: Attend, recur: Recur | None = None) -> Tensor:
        if not self._is_stepping:
            return LanguageModel.run_backbone(self.model, ids, positions, attend, recur)

        def attend_own(heads: Heads) -> Tensor:
            return _from_all(
                attend(replace(heads, query=_own(heads.query), key=_own(heads.key), value=_own(heads.value)))
            )

        everyone = _from_all(ids), _from_all(positions)
        return _own(LanguageModel.run_backbone(self.model, *everyone, attend_own, recur and _OwnRows(recur)))

    def _multiply(self, layers: list[nn.Linear], input: Tensor) -> dict[nn.Linear, Tensor]:
        rows, matrices = input.reshape(-1, input.shape[-1]), [self._matrices[layer.weight] for layer in layers]
        together = _from_all(torch.cat([matrix.part(rows) for matrix in matrices], 1))
        parts = together.split([matrix.most_rows for matrix in matrices], 1)
        return {
            layer: matrix.joined(own, rows, layer.bias).view(*input.shape[:-1], -1)
            for layer, matrix, own in zip(layers, matrices, parts, strict=True)
        }

    def _linear(self, layer: nn.Linear, input: Tensor) -> Tensor:
        if not self._is_stepping:
            return F.linear(input, zero.whole(layer.weight), layer.bias)
        if input is not self._input:
            self._input, self._group = input, self._groups.setdefault(layer, [layer])
            self._outputs = self._multiply(self._group, input)
        elif layer not in self._outputs:
            self._group.append(layer)
            self._outputs |= self._multiply([layer], input)
        return self._outputs.pop(layer)

    def _embed(self, layer: nn.Embedding, ids: Tensor) -> Tensor:
        if self._is_stepping:
            return self._matrices[layer.weight].look_up(ids)
        return F.embedding(ids, zero.whole(layer.weight))

    def _logits(self, hidden: Tensor) -> Tensor:
        """Logits are wide, so each rank gets only those of its own rows."""
        matrix = self._matrices[self.model.head.weight]
        parts = _exchanged(matrix.part(_from_all(hidden), head_logits))
        return self.model.scaled_and_capped(matrix.joined(parts, hidden, self.model.head.bias))

    @contextmanager
    def ready(self) -> Iterator[None]:
        """All other parameters, adapters among them, are gathered for the length of the block."""
        model = self.model
        matrices = {weight: ShardedMatrix(weight) for weight in dict.fromkeys(layer.weight for layer in self.layers)}
        with ExitStack() as stack:
            stack.enter_context(overridden(self, _matrices=matrices))
            stack.enter_context(zero.gathered([one for one in model.parameters() if one not in matrices]))
            stack.enter_context(internals.without_hooks(model))
            stack.enter_context(overridden(model, run_backbone=self._run_backbone))
            for layer in self.layers:
                if layer is model.head:
                    stack.enter_context(overridden(model, logits=self._logits))
                else:
                    forward = self._embed if isinstance(layer, nn.Embedding) else self._linear
                    stack.enter_context(overridden(layer, forward=partial(forward, layer)))  # type: ignore[arg-type]
            yield

    @torch.no_grad()
    def passes_check(self) -> bool:
        """Its logits against those of ZeRO-3's own gathering, on tokens that differ from rank to rank."""
        model, generator = self.model.eval(), torch.Generator().manual_seed(ranks.rank())
        pack = Pack.ending([torch.randint(model.vocabulary, (3,), generator=generator).tolist()], ranks.device())

        def logits() -> Tensor:
            return model(lambda: model.logits(model.run_backbone(*model.layout(pack))))

        def check() -> None:
            with self.ready(), self.stepping():
                found = [logits(), logits()]  # the first time finds the groups
            require_close_logits(torch.stack(found), torch.stack([wanted, wanted]), model.model.dtype)

        with steady_routing(model):
            wanted = logits()
            reason = next(filter(None, ranks.gather(failure_of(check))), None)
        if reason:
            log.warn(f"Decoding on the shards failed its check ({reason}); each token gathers the layers instead.")
        return not reason
