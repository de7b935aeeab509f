"""The convolution and the delta rule over a pack or a prefix tree, with no padding to the longest sequence.

For the rule, tokens are cut into blocks that never pass a branch. The work within all blocks is one batch. The states
are then handed from each block to its children, a generation at a time.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dschat.utils.model.recurrence.hooks import Deltas
from dschat.utils.packing import on_device

BLOCK_TOKENS = 64
WORKING_BYTES = {True: 2**31, False: 2**27}  # by whether there is CUDA; heads take turns to stay within it


def bytes_per_block(deltas: Deltas) -> int:
    """What backward holds at once, for one key head."""
    (_, key_heads, key_dim), (_, heads, value_dim) = deltas.key.shape, deltas.value.shape
    elements = BLOCK_TOKENS * (8 * (key_dim + value_dim) + 10 * BLOCK_TOKENS) + 4 * key_dim * value_dim
    return 4 * elements * heads // key_heads


def unit_length(heads: Tensor) -> Tensor:
    heads = heads.float()
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


class Blocks(NamedTuple):
    tokens: Tensor  # [blocks x BLOCK_TOKENS], filled up with the place after the last token
    places: Tensor  # of each token among those
    counts: list[int]  # of the blocks in each generation
    parents: list[Tensor | None]  # of each, in the generation before, or None if alike; for the first, their sequences
    lasts: Tensor  # each sequence's last block


class Strands:
    """Sequences' own ends, laid end to end. One goes on from the token at its place in `parents`, or starts at -1."""

    def __init__(self, lengths: Sequence[int], parents: Sequence[int], device: torch.device) -> None:
        self.bounds, self.parents, self.device = np.cumsum([0, *lengths]), np.array(parents), device
        self._with_context: dict[int, list[Tensor]] = {}

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return self.convolve_from(None, inputs, weight)[0]

    def delta_rule(self, deltas: Deltas) -> Tensor:
        return self.delta_rule_from(None, deltas)[0]

    def _context(self, back: int) -> list[Tensor]:
        """Each end with `back` inputs before it: where those come from, and where its outputs and last inputs are."""
        tokens, sequences = self.bounds[-1], np.arange(len(self.parents))
        previous = np.arange(tokens + len(sequences) * back) - 1  # given inputs follow the tokens
        previous[self.bounds[:-1]] = np.where(self.parents < 0, tokens + (sequences + 1) * back - 1, self.parents)
        context = [self.bounds[:-1]]
        for _ in range(back):
            context.insert(0, previous[context[0]])
        sources = np.insert(np.arange(tokens), self.bounds[:-1].repeat(back), np.stack(context[:-1], 1).flatten())
        outputs = np.arange(tokens) + back * sequences.repeat(np.diff(self.bounds))
        lasts = (self.bounds[1:] + back * sequences)[:, None] + np.arange(back)
        return [on_device(indices, self.device) for indices in (sources, outputs, lasts)]

    def convolve_from(self, before: Tensor | None, inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and each sequence's last inputs. Those and `before` are [sequences, taps - 1, channels]."""
        channels, back = len(weight), weight.shape[1] - 1
        if back not in self._with_context:
            self._with_context[back] = self._context(back)
        sources, outputs, lasts = self._with_context[back]
        before = inputs.new_zeros(*lasts.shape, channels) if before is None else before
        laid_out = torch.cat([inputs, before.flatten(0, 1)]).index_select(0, sources)
        convolved = F.conv1d(laid_out.T[None].contiguous(), weight[:, None], groups=channels)
        return convolved.squeeze(0).T.contiguous().index_select(0, outputs), laid_out.detach()[lasts]

    @cached_property
    def _blocks(self) -> Blocks:
        cuts = np.union1d(self.bounds, self.parents + 1).tolist()
        before = dict(zip(self.bounds[:-1].tolist(), self.parents.tolist(), strict=True))
        children = defaultdict(list)  # by the token that they follow
        for first, end in pairwise(cuts):
            for start in range(first, end, BLOCK_TOKENS):
                children[before.get(start, start - 1)].append(range(start, min(start + BLOCK_TOKENS, end)))
        generations = [children[-1]]
        parents: list[np.ndarray | None] = [self.bounds.searchsorted([block.start for block in children[-1]])]
        while born := [(n, child) for n, block in enumerate(generations[-1]) for child in children[block[-1]]]:
            own, blocks = map(list, zip(*born, strict=True))
            parents.append(None if own == list(range(len(generations[-1]))) else np.array(own))
            generations.append(blocks)
        blocks = [block for generation in generations for block in generation]
        tokens = np.full((len(blocks), BLOCK_TOKENS), self.bounds[-1])
        for row, block in zip(tokens, blocks, strict=True):
            row[: len(block)] = block
        places = tokens.flatten().argsort()[: self.bounds[-1]]
        return Blocks(
            on_device(tokens.flatten(), self.device),
            on_device(places, self.device),
            list(map(len, generations)),
            [None if own is None else on_device(own, self.device) for own in parents],
            on_device(places[self.bounds[1:] - 1] // BLOCK_TOKENS, self.device),
        )

    def delta_rule_from(self, before: Tensor | None, deltas: Deltas) -> tuple[Tensor, Tensor | None]:
        """The outputs and, given the states `before`, those after: each [sequences, heads, key_dim, value_dim]."""
        key_heads, blocks = deltas.key.shape[1], self._blocks
        needed = sum(blocks.counts) * key_heads * bytes_per_block(deltas)
        turns = min(key_heads, -(-needed // WORKING_BYTES[deltas.key.is_cuda]))
        sizes = [len(own) for own in np.array_split(np.arange(key_heads), turns)]

        def in_turns(heads: Tensor | None) -> Sequence[Tensor | None]:
            return [None] * turns if heads is None else heads.unflatten(1, (key_heads, -1)).split(sizes, 1)

        # It is computed again in backward, since it holds ten times the size of its inputs.
        scan = partial(checkpoint, _scan, blocks, use_reentrant=False, preserve_rng_state=False)
        turn_inputs = zip(*map(in_turns, (before, *deltas)), strict=True)
        outputs, states = zip(*(scan(*own) for own in turn_inputs), strict=True)
        return torch.cat(outputs, 1).flatten(1, 2), None if before is None else torch.cat(states, 1).flatten(1, 2)


def _scan(blocks: Blocks, before: Tensor | None, *inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    """In fp32. The heads have two dimensions: that of the key heads, and that of the heads which each one serves."""

    def by_block(tokens: Tensor) -> Tensor:
        filled = torch.cat([tokens, tokens.new_zeros(1, *tokens.shape[1:])]).index_select(0, blocks.tokens)
        heads_first = filled.unflatten(0, (-1, BLOCK_TOKENS)).movedim(1, 3)
        return heads_first.to(torch.float32, memory_format=torch.contiguous_format, copy=True)

    query, key, value, log_decay, rate = map(by_block, inputs)
    query, key, so_far = unit_length(query) * query.shape[-1] ** -0.5, unit_length(key), log_decay.cumsum(-1)
    between, from_start = (so_far[..., None] - so_far[..., None, :]).tril().exp().tril(), so_far.exp()
    # A token writes its value less what its key reads, which includes what earlier tokens of its block have written.
    reads = (key @ key.mT) * between * rate[..., None]
    identity = torch.eye(BLOCK_TOKENS, device=key.device)
    mixing = torch.linalg.solve_triangular(reads, identity, upper=False, unitriangular=True) * rate[..., None, :]
    parts = (
        mixing @ value,
        (mixing * from_start[..., None, :]) @ key,
        key * (so_far[..., -1:] - so_far).exp()[..., None],
        from_start[..., -1:, None],
    )
    state = value.new_zeros(len(blocks.lasts), *value.shape[1:3], key.shape[-1], value.shape[-1])
    state, starts, written, ends = state if before is None else before, [], [], []
    generations = zip(blocks.parents, *(part.split(blocks.counts) for part in parts), strict=True)
    for parents, values, read_keys, written_keys, decay in generations:
        starts.append(state := state if parents is None else state.index_select(0, parents))
        written.append(values - read_keys @ state)
        state = torch.addcmul(written_keys.mT @ written[-1], state, decay)
        ends += [state] * (before is not None)
    outputs = (query @ torch.cat(starts)) * from_start[..., None] + (query @ key.mT * between) @ torch.cat(written)
    outputs = outputs.to(inputs[2].dtype).movedim(3, 1).flatten(0, 1).index_select(0, blocks.places)
    return outputs, torch.cat(ends).index_select(0, blocks.lasts) if ends else None
