"""The pages of keys and recurrent states: written by prefill, and read through page tables by decoding."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from dschat.utils.model.attention import Heads, attend_masked
from dschat.utils.model.packed import LanguageModel
from dschat.utils.model.recurrence.hooks import Recur
from dschat.utils.model.recurrence.strands import Strands
from dschat.utils.model.states import RECURRENT, LayerStates, trace_layers
from dschat.utils.packing import Pack, Tree, on_device
from dschat.utils.rollout.recurrent_states import StatesInPrefill, StatesInStep
from dschat.utils.rollout.scheduler import SCRATCH, Prefill, Tables


def states_of(model: LanguageModel, device: torch.device) -> LayerStates:
    return model(lambda: trace_layers(model, 1, device))


def attend_pages(
    heads: Heads, keys: Tensor, values: Tensor, position: Tensor, table: Tensor, span: int,
    buffers: Sequence[Tensor | None] = (None, None),
) -> Tensor:  # fmt: skip
    """The kernel's twin. It gathers the first `span` positions of every row, and reads them under a mask."""
    (_, kv_heads, page_tokens, _), device = keys.shape, position.device
    page, offset = table.gather(1, position[:, None] // page_tokens)[:, 0], position % page_tokens
    keys[page, :, offset], values[page, :, offset] = heads.key, heads.value
    blocks = table[:, None, : -(-span // page_tokens)] * kv_heads + torch.arange(kv_heads, device=device)[:, None]
    keys, values = (
        torch.index_select(stored.flatten(0, 1), 0, blocks.flatten(), out=None if own is None else own.resize_(0)).view(
            len(table), kv_heads, -1, stored.shape[3]
        )
        for stored, own in zip((keys, values), buffers, strict=True)
    )
    age = position[:, None] - torch.arange(span, device=device)
    visible = (age >= 0) & (age < (heads.window or span))
    grouped = heads.query.unflatten(1, (kv_heads, -1))  # heads that share a KV head act as its queries
    keys, values, visible = keys[:, :, :span], values[:, :, :span], visible[:, None, None]
    sinks = None if heads.sinks is None else heads.sinks.view(kv_heads, -1)
    return attend_masked(grouped, keys, values, visible, sinks, heads.scale).flatten(1, 2)


class PagedCache:
    def __init__(self, model: LanguageModel, layers: LayerStates, page_tokens: int, device: torch.device) -> None:
        self.model, self.page_tokens, self.device = model, page_tokens, device
        self.uses_kernel = model.paths.decoding in ("graph", "kernel")
        self.pages = dict.fromkeys(sorted(layers.bytes_by_window, reverse=True), 0)  # beside the scratch page
        self.windows = [window for window in self.pages if window != RECURRENT]
        # Keys and values, each [pages, kv_heads, page_tokens, dim]. Layers that share keys share their pages too.
        pairs = {
            layer: [new.new_zeros(1, new.shape[1], page_tokens, new.shape[2]) for new in (heads.key, heads.value)]
            for layer, heads in layers.attention.items()
            if layers.owners[layer] is layer
        }
        self.stored = {layer: pairs[owner] for layer, owner in layers.owners.items()}
        self.last_inputs = [own.new_zeros(1, *own.shape) for own in layers.convolutions]
        self.matrices = [torch.zeros(1, *shape, dtype=torch.float32, device=device) for shape in layers.state_shapes]
        self._all = [(layers.attention[layer].window, pair) for layer, pair in pairs.items()]
        self._all += [(RECURRENT, self.last_inputs), (RECURRENT, self.matrices)]
        # For the twin's gathers. On CPU, fresh memory for each layer would cost several times the attention itself.
        self._buffers = [torch.empty(0, dtype=model.model.dtype) if device.type == "cpu" else None for _ in range(2)]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensors in self._all for tensor in tensors)

    def grow(self, window: int, pages: int) -> None:
        """One tensor at a time, so the old cache and the new are never both whole. Their addresses change."""
        self.pages[window] = pages
        # The twin multiplies unwritten places by zero, so they must not hold NaN.
        allocate = Tensor.new_empty if self.uses_kernel and window != RECURRENT else Tensor.new_zeros
        for tensors in (tensors for own, tensors in self._all if own == window):
            for index, old in enumerate(tensors):
                tensors[index] = allocate(old, (1 + pages, *old.shape[1:]))
                tensors[index][: len(old)] = old

    def _addresses(self, tables: Sequence[Tables], spans: Sequence[range], window: int) -> tuple[np.ndarray, ...]:
        """The page and the place in it, for some positions of each row."""
        positions = [np.arange(span.start, span.stop) for span in spans]
        pages = [np.array(own[window])[at // self.page_tokens] for own, at in zip(tables, positions, strict=True)]
        return np.concatenate(pages), np.concatenate(positions) % self.page_tokens

    def _writes(self, prefills: Sequence[Prefill], sources: np.ndarray) -> dict[int, list[Tensor]]:
        """By window: which of the pass's tokens are stored, in which pages, and where in them."""
        tables, spans = [own.writes for own in prefills], [range(own.start, own.row.cached) for own in prefills]
        addresses = {window: self._addresses(tables, spans, window) for window in self.windows}
        return {
            window: [on_device(column[page != SCRATCH], self.device) for column in (sources, page, offset)]
            for window, (page, offset) in addresses.items()
        }

    def _store(self, heads: Heads, source: Tensor, page: Tensor, offset: Tensor) -> None:
        for stored, new in zip(self.stored[heads.layer], (heads.key, heads.value), strict=True):
            stored[page, :, offset] = new[source]

    def _states(self, prefills: Sequence[Prefill], strands: Strands, sources: list[int], goes_on: bool) -> Recur:
        if RECURRENT not in self.pages or not prefills:
            return strands
        pages = [own.writes[RECURRENT][0] for own in prefills]
        targets, ends = (on_device(np.array(own), self.device) for own in (pages, sources))
        return StatesInPrefill(iter(self.last_inputs), iter(self.matrices), strands, targets, ends, goes_on)

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        """Runs each distinct text from its start, once. With no rows, it only keeps this rank in step."""
        texts = [tuple(own.row.tokens[: own.row.cached]) for own in prefills]
        distinct = list(dict.fromkeys(texts)) or [(0,)]
        pack, writes = Pack.ending(distinct, self.device), {}
        if prefills:
            first = dict(zip(distinct, accumulate(pack.lengths, initial=0), strict=False))
            ends = [first[text] + np.arange(own.start, len(text)) for text, own in zip(texts, prefills, strict=True)]
            for window, (source, *address) in self._writes(prefills, np.concatenate(ends)).items():
                writes[window] = [self.model.places(pack, source), *address]
        ids, positions, attend_texts, strands = self.model.layout(pack)
        numbers = {text: number for number, text in enumerate(distinct)}
        recur = self._states(prefills, strands, [numbers[text] for text in texts], goes_on=False)

        def attend(heads: Heads) -> Tensor:
            if writes:
                self._store(heads, *writes[heads.window])
            return attend_texts(heads)

        self.model(lambda: self.model.run_backbone(ids, positions, attend, recur))

    def extend(self, prefills: Sequence[Prefill]) -> None:
        """Runs only the rows' new tokens, as the ends of a tree whose earlier keys come from the cache."""
        rows, earlier = [own.row for own in prefills], [range(own.start) for own in prefills]
        pack = Pack.ending([row.tokens[: row.cached] for row in rows], self.device)
        is_new = np.concatenate([np.arange(own.row.cached) >= own.start for own in prefills])
        lengths, order = [own.row.cached - own.start for own in prefills], np.argsort(~is_new, kind="stable")
        new, places = (on_device(indices, self.device) for indices in (order[: sum(lengths)], np.argsort(order)))
        bounds = on_device(np.cumsum([0, *lengths], dtype=np.int32), self.device)
        tree = Tree(pack.ids[new], pack.positions[new], lengths, bounds, places, new[:0], new[:0], [-1] * len(rows))
        recur = self._states(prefills, Strands(lengths, tree.parents, self.device), [*range(len(rows))], goes_on=True)
        writes, tables = self._writes(prefills, np.arange(len(new))), [row.tables for row in rows]
        reads = {
            w: [on_device(part, self.device) for part in self._addresses(tables, earlier, w)] for w in self.windows
        }

        def attend(heads: Heads) -> Tensor:
            self._store(heads, *writes[heads.window])
            (page, offset), pairs = (
                reads[heads.window],
                zip(self.stored[heads.layer], (heads.key, heads.value), strict=True),
            )
            key, value = (torch.cat([own, stored[page, :, offset]]) for stored, own in pairs)
            return self.model.attend_tree(pack, tree, replace(heads, key=key, value=value))

        self.model(lambda: self.model.run_backbone(tree.ids, tree.positions, attend, recur))

    def next_logits(self, token: Tensor, position: Tensor, tables: Mapping[int, Tensor], span: int) -> Tensor:
        """One token for each row, run as a pack of one-token sequences. No position may reach `span`."""

        def attend(heads: Heads) -> Tensor:
            (keys, values), table = self.stored[heads.layer], tables[heads.window]
            if not self.uses_kernel:
                return attend_pages(heads, keys, values, position, table, span, self._buffers)
            from dschat.utils.model.kernels.decode_kernel import decode_attention  # CPU builds of torch bring no Triton

            new = heads.query, heads.key, heads.value
            return decode_attention(*new, keys, values, position, heads.scale, heads.window, None, table, heads.sinks)

        recur = None
        if RECURRENT in tables:
            page = tables[RECURRENT][:, 0].long()
            recur = StatesInStep(iter(self.last_inputs), iter(self.matrices), page, position, self.uses_kernel)
        return self.model(lambda: self.model.logits(self.model.run_backbone(token, position, attend, recur)))
