"""The KV cache of one wave of rows: allocated once, written by prefill, read by decoding."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dschat.utils.model.attention import Heads
from dschat.utils.model.logprobs import head_logits
from dschat.utils.model.packed import LanguageModel
from dschat.utils.packing import Pack, Tokens, on_device


def plain_decode_attention(heads: Heads, keys: Tensor, values: Tensor, position: Tensor, span: int) -> Tensor:
    """The kernel's twin. It reads the first `span` positions of every row, under a mask."""
    rows = torch.arange(len(position), device=position.device)
    keys[rows, :, position], values[rows, :, position] = heads.key, heads.value
    age = position[:, None] - torch.arange(span, device=position.device)
    visible = (age >= 0) & (age < (heads.window or span))
    grouped = heads.query.unflatten(1, (keys.shape[1], -1))  # heads that share a KV head act as its queries
    keys, values, visible = keys[:, :, :span], values[:, :, :span], visible[:, None, None]
    return F.scaled_dot_product_attention(grouped, keys, values, visible, scale=heads.scale).flatten(1, 2)


class KVCache:
    def __init__(self, model: LanguageModel, rows: int, capacity: int) -> None:
        self.model, self.rows, self.capacity = model, rows, capacity
        self.uses_kernel = model.paths.decoding in ("graph", "kernel")
        self.layers: dict[nn.Module, list[Tensor]] = {}  # keys and values, each [rows, kv_heads, capacity, dim]

    def _storage(self, heads: Heads) -> list[Tensor]:
        if heads.layer not in self.layers:
            # The plain path multiplies unwritten slots by zero, so they must not hold NaN.
            allocate = Tensor.new_empty if self.uses_kernel else Tensor.new_zeros
            self.layers[heads.layer] = [
                allocate(new, (self.rows, new.shape[1], self.capacity, new.shape[2]))
                for new in (heads.key, heads.value)
            ]
        return self.layers[heads.layer]

    def prefill(self, prompts: Sequence[Tokens], rows_of: Sequence[Sequence[int]], device: torch.device) -> None:
        """Runs each prompt once, and stores its keys and values in every row that answers it."""
        pack = Pack.ending(prompts, device)
        starts = np.cumsum([0, *pack.lengths])
        copies = [(np.arange(starts[i], starts[i + 1]), row) for i, rows in enumerate(rows_of) for row in rows]
        source = on_device(np.concatenate([tokens for tokens, _ in copies]), device)
        row = on_device(np.concatenate([np.full(len(tokens), row) for tokens, row in copies]), device)
        position, place = pack.positions[source], self.model.places(pack, source)
        ids, positions, attend_prompts = self.model.layout(pack)

        def attend(heads: Heads) -> Tensor:
            for stored, new in zip(self._storage(heads), (heads.key, heads.value), strict=True):
                stored[row, :, position] = new if len(place) == len(new) else new[place]
            return attend_prompts(heads)

        self.model(lambda: self.model.run_backbone(ids, positions, attend))

    def next_logits(self, token: Tensor, position: Tensor, span: int) -> Tensor:
        """One token for each row, run as a pack of one-token sequences. No position may reach `span`."""

        def attend(heads: Heads) -> Tensor:
            keys, values = self.layers[heads.layer]
            if not self.uses_kernel:
                return plain_decode_attention(heads, keys, values, position, min(span, self.capacity))
            from dschat.utils.model.kernels.decode_kernel import decode_attention  # CPU builds of torch bring no Triton

            return decode_attention(
                heads.query, heads.key, heads.value, keys, values, position, heads.scale, heads.window
            )

        head = self.model.head
        return self.model(lambda: head_logits(self.model.run_backbone(token, position, attend), head.weight, head.bias))

    def keep(self, count: int, moved_from: Tensor, moved_to: Tensor) -> None:
        """Moves some rows, then drops all but the first `count`."""
        self.rows = count
        for stored in self.layers.values():
            for index, tensor in enumerate(stored):
                tensor[moved_to] = tensor[moved_from]
                stored[index] = tensor[:count]
