"""The pages of keys and recurrent states: written by prefill, and read through page tables by decoding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dschat.utils.model.attention import Heads, attend_masked
from dschat.utils.model.packed import LanguageModel
from dschat.utils.model.recurrence.hooks import Recur
from dschat.utils.model.recurrence.segments import Segments
from dschat.utils.model.states import RECURRENT, LayerStates, trace_layers
from dschat.utils.packing import Pack, Tree, on_device
from dschat.utils.rollout.recurrent_states import StatesInPrefill, StatesInStep
from dschat.utils.rollout.scheduler import SCRATCH, Prefill, Tables

# By sliding layer, the last keys and values of a text's earlier pieces. Only the window at the text's end has pages.
WindowTails = dict[nn.Module, tuple[Tensor, Tensor]]


def states_of(model: LanguageModel, device: torch.device) -> LayerStates:
    """Traces a pass of one token, to learn what each layer keeps between steps."""
    return model(lambda: trace_layers(model, 1, device))


def _gather_blocks(stored: Tensor, blocks: Tensor, buffer: Tensor | None) -> Tensor:
    """Copies each row's pages into [rows, kv_heads, tokens, dim]. A block is one KV head's part of a page."""
    rows, kv_heads, _ = blocks.shape
    all_blocks = stored.flatten(0, 1)
    indices = blocks.flatten()
    if buffer is not None:
        buffer.resize_(0)
    gathered = torch.index_select(all_blocks, 0, indices, out=buffer)
    return gathered.view(rows, kv_heads, -1, stored.shape[3])


def attend_pages(
    heads: Heads,
    keys: Tensor,
    values: Tensor,
    position: Tensor,
    length: Tensor,
    table: Tensor,
    span: int,
    buffers: Sequence[Tensor | None] = (None, None),
) -> Tensor:
    """The plain torch twin of the decode kernel.

    It stores the first `length` of each row's new keys and values, gathers the first `span` positions of every row,
    and reads them under a mask. What it gives for a row's other new tokens means nothing.
    """
    _, kv_heads, page_tokens, _ = keys.shape
    device = position.device
    rows = len(position)
    width = len(heads.query) // rows
    group = heads.query.shape[1] // kv_heads

    ahead = torch.arange(width, device=device)
    is_stored = ahead < length[:, None]
    positions = position[:, None] + ahead * is_stored
    page = (table.gather(1, positions // page_tokens) * is_stored).flatten()
    offset = positions.flatten() % page_tokens
    keys[page, :, offset] = heads.key
    values[page, :, offset] = heads.value

    pages_read = table[:, None, : math.ceil(span / page_tokens)]
    blocks = pages_read * kv_heads + torch.arange(kv_heads, device=device)[:, None]
    key_buffer, value_buffer = buffers
    row_keys = _gather_blocks(keys, blocks, key_buffer)
    row_values = _gather_blocks(values, blocks, value_buffer)

    age = positions[..., None] - torch.arange(span, device=device)
    visible = (age >= 0) & (age < (heads.window or span))
    # The query heads that share a KV head act as its queries, for one new token after another.
    grouped_query = heads.query.reshape(rows, width, kv_heads, group, -1).transpose(1, 2).flatten(2, 3)
    attended = attend_masked(
        grouped_query,
        row_keys[:, :, :span],
        row_values[:, :, :span],
        visible=(visible.repeat_interleave(group, 1) if width > 1 else visible)[:, None],
        sinks=None if heads.sinks is None else heads.sinks.view(kv_heads, group).repeat(1, width),
        scale=heads.scale,
    )
    return attended.unflatten(2, (width, group)).transpose(1, 2).reshape(rows * width, kv_heads * group, -1)


def _pass_on_window(tails: WindowTails, heads: Heads, earlier_keys: Tensor, earlier_values: Tensor) -> None:
    """Puts the tail of the pieces before at the end of a layer's earlier keys and values, and leaves a new tail."""
    if heads.layer in tails:
        tail_keys, tail_values = tails[heads.layer]
        earlier_keys[-len(tail_keys) :] = tail_keys
        earlier_values[-len(tail_values) :] = tail_values
    last = slice(-heads.window, None)
    tails[heads.layer] = (
        torch.cat([earlier_keys[last], heads.key])[last].clone(),
        torch.cat([earlier_values[last], heads.value])[last].clone(),
    )


class _KeyWrites(NamedTuple):
    """Where a pass stores its keys and values. Each tensor has an entry for each token that is stored."""

    source: Tensor  # the token's index in the pass
    page: Tensor
    offset: Tensor  # within the page


class PagedCache:
    """The tensors behind the scheduler's pages, and the three passes that use them: prefill, extend and decode."""

    def __init__(self, model: LanguageModel, layers: LayerStates, page_tokens: int, device: torch.device) -> None:
        self.model = model
        self.page_tokens = page_tokens
        self.device = device
        self.uses_kernel = model.paths.decoding in ("graph", "kernel")
        # The number of pages for each window, not counting the scratch page.
        self.pages = dict.fromkeys(sorted(layers.bytes_by_window, reverse=True), 0)
        self.windows = [window for window in self.pages if window != RECURRENT]

        # Keys and values, each [pages, kv_heads, page_tokens, dim]. Layers that share keys share their pages too.
        pairs = {}
        for layer, heads in layers.attention.items():
            if layers.owners[layer] is layer:
                pairs[layer] = [self._scratch_page(heads.key), self._scratch_page(heads.value)]
        self.stored = {layer: pairs[owner] for layer, owner in layers.owners.items()}

        # The states of recurrent layers: the last inputs of each convolution, and each delta rule's matrices.
        self.last_inputs = [inputs.new_zeros(1, *inputs.shape) for inputs in layers.convolutions]
        self.matrices = [torch.zeros(1, *shape, dtype=torch.float32, device=device) for shape in layers.state_shapes]

        # Each of the lists above, with its window. `grow` replaces the tensors within these lists.
        self._tensor_lists = [(layers.attention[layer].window, pair) for layer, pair in pairs.items()]
        self._tensor_lists += [(RECURRENT, self.last_inputs), (RECURRENT, self.matrices)]

        # `attend_pages` gathers into these. On CPU, fresh memory for each layer would cost several times the
        # attention itself.
        self._buffers: list[Tensor | None] = [None, None]
        if device.type == "cpu":
            self._buffers = [torch.empty(0, dtype=model.model.dtype) for _ in range(2)]

    def _scratch_page(self, like: Tensor) -> Tensor:
        """A cache of one page, for keys or values of the shape [tokens, kv_heads, dim]."""
        _, kv_heads, dim = like.shape
        return like.new_zeros(1, kv_heads, self.page_tokens, dim)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensors in self._tensor_lists for tensor in tensors)

    def grow(self, window: int, pages: int) -> None:
        """Enlarges a window's tensors to so many pages, which changes their addresses.

        It replaces one tensor at a time, so that the old cache and the new are never both whole.
        """
        self.pages[window] = pages
        # The kernels' twins multiply unwritten places by zero, so those must not hold NaN.
        may_be_uninitialized = self.uses_kernel and window != RECURRENT
        allocate = Tensor.new_empty if may_be_uninitialized else Tensor.new_zeros
        for list_window, tensors in self._tensor_lists:
            if list_window != window:
                continue
            for index, old in enumerate(tensors):
                tensors[index] = allocate(old, (1 + pages, *old.shape[1:]))
                tensors[index][: len(old)] = old

    def _addresses(
        self, tables: Sequence[Tables], spans: Sequence[range], window: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The page, and the offset within it, of every position in each row's span."""
        pages = []
        offsets = []
        for row_tables, span in zip(tables, spans, strict=True):
            positions = np.arange(span.start, span.stop)
            pages.append(np.array(row_tables[window])[positions // self.page_tokens])
            offsets.append(positions % self.page_tokens)
        return np.concatenate(pages), np.concatenate(offsets)

    def _writes(self, prefills: Sequence[Prefill], sources: np.ndarray) -> dict[int, _KeyWrites]:
        """For each window, where the rows' new tokens are stored. `sources` has their indices in the pass."""
        tables = [prefill.writes for prefill in prefills]
        spans = [range(prefill.start, prefill.row.cached) for prefill in prefills]
        writes = {}
        for window in self.windows:
            pages, offsets = self._addresses(tables, spans, window)
            is_written = pages != SCRATCH
            writes[window] = _KeyWrites(
                source=on_device(sources[is_written], self.device),
                page=on_device(pages[is_written], self.device),
                offset=on_device(offsets[is_written], self.device),
            )
        return writes

    def _reads(self, prefills: Sequence[Prefill]) -> dict[int, tuple[Tensor, Tensor]]:
        """For each window, the pages and offsets of the tokens that the rows have already cached."""
        tables = [prefill.row.tables for prefill in prefills]
        spans = [range(prefill.start) for prefill in prefills]
        reads = {}
        for window in self.windows:
            pages, offsets = self._addresses(tables, spans, window)
            reads[window] = (on_device(pages, self.device), on_device(offsets, self.device))
        return reads

    def _store(self, heads: Heads, writes: _KeyWrites) -> None:
        keys, values = self.stored[heads.layer]
        keys[writes.page, :, writes.offset] = heads.key[writes.source]
        values[writes.page, :, writes.offset] = heads.value[writes.source]

    def _recurrence(
        self, prefills: Sequence[Prefill], segments: Segments, sources: list[int], *, goes_on: bool
    ) -> Recur:
        """What the recurrent layers call in a pass, so that each row's page gets the states of its sequence."""
        if RECURRENT not in self.pages or not prefills:
            return segments
        pages = [prefill.writes[RECURRENT][0] for prefill in prefills]
        first_pages = [pages[sources.index(sequence)] for sequence in range(len(segments.parents))] if goes_on else None
        return StatesInPrefill(
            last_inputs=iter(self.last_inputs),
            matrices=iter(self.matrices),
            segments=segments,
            pages=on_device(np.array(pages), self.device),
            sources=on_device(np.array(sources), self.device),
            first_pages=on_device(np.array(first_pages), self.device) if first_pages else None,
        )

    def _writes_from_pack(self, prefills: Sequence[Prefill], pack: Pack, sequences: list[int]) -> dict[int, _KeyWrites]:
        """The writes of a pass over `pack`. `sequences` says which of the pack's sequences is each row's text."""
        starts = np.cumsum([0, *pack.lengths])
        sources = []
        for prefill, sequence in zip(prefills, sequences, strict=True):
            sources.append(starts[sequence] + np.arange(prefill.start, pack.lengths[sequence]))
        writes = self._writes(prefills, np.concatenate(sources))
        # The model may lay the pack's tokens out in other places, as when it computes a shared prefix once.
        for window, in_pack in writes.items():
            writes[window] = in_pack._replace(source=self.model.places(pack, in_pack.source))
        return writes

    def prefill(self, prefills: Sequence[Prefill]) -> None:
        """Runs each distinct text from its start, once. With no rows, it only keeps this rank in step."""
        texts = [tuple(prefill.row.tokens[: prefill.row.cached]) for prefill in prefills]
        distinct_texts = list(dict.fromkeys(texts)) or [(0,)]
        sequence_of = {text: index for index, text in enumerate(distinct_texts)}
        sequences = [sequence_of[text] for text in texts]

        pack = Pack.ending(distinct_texts, self.device)
        writes = self._writes_from_pack(prefills, pack, sequences) if prefills else {}
        ids, positions, attend_texts, segments = self.model.layout(pack)
        recur = self._recurrence(prefills, segments, sequences, goes_on=False)

        def attend(heads: Heads) -> Tensor:
            if writes:
                self._store(heads, writes[heads.window])
            return attend_texts(heads)

        self.model(lambda: self.model.run_backbone(ids, positions, attend, recur))

    def _tree_of_new_tokens(self, prefills: Sequence[Prefill], pack: Pack) -> Tree:
        """A tree that computes only the rows' new tokens. The cached tokens have the places after those."""
        lengths = [prefill.row.cached - prefill.start for prefill in prefills]
        is_new = np.concatenate([np.arange(prefill.row.cached) >= prefill.start for prefill in prefills])
        new_first = np.argsort(~is_new, kind="stable")
        new = on_device(new_first[: sum(lengths)], self.device)
        places = on_device(np.argsort(new_first), self.device)
        bounds = on_device(np.cumsum([0, *lengths], dtype=np.int32), self.device)
        return Tree(
            ids=pack.ids[new],
            positions=pack.positions[new],
            lengths=lengths,
            bounds=bounds,
            places=places,
            distinct_outputs=new[:0],
            output_places=new[:0],
            parents=[-1] * len(prefills),
        )

    def extend(self, prefills: Sequence[Prefill], tails: WindowTails | None = None) -> None:
        """Runs only the rows' new tokens, as the ends of a tree whose earlier keys come from the cache.

        Rows with the same text run once. All the pieces of a long text are given the same `tails`.
        """
        texts = [(prefill.start, *prefill.row.tokens[: prefill.row.cached]) for prefill in prefills]
        sequence_of = {text: index for index, text in enumerate(dict.fromkeys(texts))}
        sequences = [sequence_of[text] for text in texts]
        distinct = [prefills[sequences.index(sequence)] for sequence in sequence_of.values()]

        pack = Pack.ending([text[1:] for text in sequence_of], self.device)
        tree = self._tree_of_new_tokens(distinct, pack)
        segments = Segments(tree.lengths, tree.parents, self.device, self.model.paths.fla)
        recur = self._recurrence(prefills, segments, sequences, goes_on=prefills[0].start > 0)
        bounds = np.cumsum([0, *tree.lengths])
        sources = [np.arange(bounds[sequence], bounds[sequence + 1]) for sequence in sequences]
        writes = self._writes(prefills, np.concatenate(sources))
        reads = self._reads(distinct)

        def attend(heads: Heads) -> Tensor:
            self._store(heads, writes[heads.window])
            page, offset = reads[heads.window]
            keys, values = (stored[page, :, offset] for stored in self.stored[heads.layer])
            if heads.window and tails is not None:
                _pass_on_window(tails, heads, keys, values)
            key = torch.cat([heads.key, keys])
            value = torch.cat([heads.value, values])
            return self.model.attend_tree(pack, tree, replace(heads, key=key, value=value))

        self.model(lambda: self.model.run_backbone(tree.ids, tree.positions, attend, recur))

    def next_logits(
        self, tokens: Tensor, position: Tensor, length: Tensor, tables: Mapping[int, Tensor], span: int
    ) -> Tensor:
        """Runs [rows, width] tokens from each row's `position` on, and gives their logits in that order.

        Only the first `length` of a row count, and are cached. None of those may reach `span`. A model with recurrent
        layers takes one token a row.
        """
        ahead = torch.arange(tokens.shape[1], device=self.device)
        positions = (position[:, None] + ahead * (ahead < length[:, None])).flatten()

        def attend(heads: Heads) -> Tensor:
            keys, values = self.stored[heads.layer]
            table = tables[heads.window]
            if not self.uses_kernel:
                return attend_pages(heads, keys, values, position, length, table, span, buffers=self._buffers)
            # The import is late because CPU builds of torch bring no Triton.
            from dschat.utils.model.kernels.decode_kernel import decode_attention

            return decode_attention(
                heads.query,
                heads.key,
                heads.value,
                keys=keys,
                values=values,
                position=position,
                length=length,
                scale=heads.scale,
                window=heads.window,
                splits=None,
                table=table,
                sinks=heads.sinks,
            )

        recur = None
        if RECURRENT in tables:
            recur = StatesInStep(
                last_inputs=iter(self.last_inputs),
                matrices=iter(self.matrices),
                page=tables[RECURRENT][:, 0].long(),
                position=position,
                uses_kernel=self.uses_kernel,
            )

        def logits() -> Tensor:
            hidden = self.model.run_backbone(tokens.flatten(), positions, attend, recur)
            return self.model.logits(hidden)

        return self.model(logits)
