"""CUDA graphs: a capture runs nothing, and a replay does the same work again on the same addresses."""

import weakref
from collections import Counter

import torch

from pretend_card.kernels import PRODUCTS, compute
from pretend_card.state import SEQUENCES, card, side_of, storage_of, tensors_in, unseen

graphs_by_pool = Counter()


def _end_graph(pool):
    graphs_by_pool[pool] -= 1
    card.workspaces_freed += 1  # as in torch 2.13, whichever other graphs use it


class Address:
    """Weak, since a graph does not keep its inputs alive."""

    def __init__(self, tensor):
        self.storage, self.dtype = weakref.ref(storage_of(tensor)), tensor.dtype
        self.view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        if (storage := self.storage()) is None:
            raise RuntimeError("A graph replays on memory that was freed after its capture.")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.view)


def map_only(kind, function, tree):
    """As torch's `tree_map_only`, which would take most of a replay's time."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, dict):
        return {name: map_only(kind, function, part) for name, part in tree.items()}
    if type(tree) in SEQUENCES:
        return type(tree)([map_only(kind, function, part) for part in tree])
    return tree


def addresses(tree):
    """A number on the host is baked into the graph."""
    return map_only(torch.Tensor, lambda t: Address(t) if side_of(t) == "cuda" else t.clone(), tree)


class Graph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        if pool is None:
            card.counts["graph pools"] += 1
            pool = (0, card.counts["graph pools"])
        elif not graphs_by_pool[pool]:
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED: a pool ends with the last of its graphs.")
        graphs_by_pool[pool] += 1
        weakref.finalize(self, _end_graph, pool)
        self._workspace = None
        self._pool, self._calls, self._overwritten, self._own_memory = pool, [], [], []
        card.capturing = self
        card.counts["captures"] += 1

    def pool(self):
        return self._pool

    def keep_for_undoing(self, operation, args, kwargs):
        declared = operation._schema.arguments
        written = [arg for arg, own in zip(args, declared, strict=False) if own.alias_info and own.alias_info.is_write]
        self._overwritten += [(t.detach(), t.clone()) for t in tensors_in((written, kwargs.get("out")))]

    def record(self, launch, *arguments):
        self._calls.append((launch, addresses(arguments)))

    def record_operation(self, operation, args, kwargs, result):
        def launch(args, kwargs, outputs):
            for output, new in zip(outputs, tensors_in(compute(operation, args, kwargs)), strict=True):
                output.copy_(new)

        if operation._overloadpacket.__name__ in PRODUCTS and self._workspace is None:
            self._workspace = card.workspaces_freed
        if not operation._schema.is_mutable:
            self._own_memory += map(storage_of, tensors_in(result))
        self.record(launch, args, kwargs, tensors_in(result))

    def capture_end(self):
        card.capturing = None
        with unseen():
            while self._overwritten:
                torch.Tensor.copy_(*self._overwritten.pop())

    def replay(self):
        card.counts["replays"] += 1
        if self._workspace not in (None, card.workspaces_freed):
            raise RuntimeError("A graph replays with a cuBLAS workspace that the end of another graph has freed.")
        with unseen(), torch.no_grad():
            for launch, arguments in self._calls:
                launch(*map_only(Address, Address.tensor, arguments))
