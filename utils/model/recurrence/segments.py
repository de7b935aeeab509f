"""The convolution and the delta rule over a pack or a prefix tree, with no padding to the longest sequence.

For the rule, tokens are cut into blocks that never pass a branch. The work within all blocks is one batch. The states
are then handed from each block to its children: a generation at a time, or by doubling where there are many.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dschat.utils.model.recurrence import fla_rule
from dschat.utils.model.recurrence.doubling import Doubling, EndStates, order_for, plan_doubling
from dschat.utils.model.recurrence.hooks import Deltas
from dschat.utils.packing import on_device

BLOCK_TOKENS = 64
# The heads are scanned in turns that stay within this memory. The key is whether they are on CUDA.
WORKING_BYTES = {"cuda": 5 * 2**29, "cpu": 2**27}
# Doubling takes fewer launches, but more arithmetic. It is for more generations than these.
MOST_GENERATIONS_IN_TURN = {"cuda": 8, "cpu": 64}


def bytes_per_block(deltas: Deltas) -> int:
    """Returns the memory that backward holds at once, for one block and one key head."""
    _, key_heads, key_dim = deltas.key.shape
    _, heads, value_dim = deltas.value.shape
    elements = BLOCK_TOKENS * (8 * (key_dim + value_dim) + 10 * BLOCK_TOKENS) + 4 * key_dim * (key_dim + value_dim)
    return 4 * elements * heads // key_heads


def unit_length(heads: Tensor) -> Tensor:
    """Scales each head to a length of 1, in fp32."""
    heads = heads.float()
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


class Blocks(NamedTuple):
    """The tokens, cut into blocks. A block's generation is the number of blocks on the path to it."""

    tokens: Tensor  # [blocks x BLOCK_TOKENS] token indices, padded with the index after the last
    places: Tensor  # each token's index in `tokens`
    counts: list[int]  # the number of blocks in each generation
    # For each generation, these are its blocks' parents in the generation before, or None if block n
    # follows block n throughout. For the first generation, they are its blocks' sequences.
    parents: list[Tensor | None]
    last_blocks: Tensor  # each sequence's last block
    doubling: Doubling | None  # With this, the blocks are in its order, and not in that of their generations.


class Writes(NamedTuple):
    """Each block takes a state S to `decay * S + write_keys.mT @ (values - read_keys @ S)`."""

    values: Tensor
    read_keys: Tensor
    write_keys: Tensor
    decay: Tensor


class ConvolutionIndices(NamedTuple):
    """A layout in which each segment comes after the inputs that its convolution looks back on."""

    sources: Tensor  # where each row of the layout comes from, among the tokens and the given inputs
    outputs: Tensor  # where each token's output is in the convolved layout
    last_inputs: Tensor  # [sequences, taps - 1], where each segment's last inputs are in the layout


class Segments:
    """Runs recurrent layers over segments of tokens that are laid end to end.

    Each sequence has one segment: the tokens that it shares with no earlier sequence. `parents` has
    the index of the token that each segment goes on from, or -1 if the segment starts its sequence.
    """

    def __init__(
        self, lengths: Sequence[int], parents: Sequence[int], device: torch.device, by_fla: bool = False
    ) -> None:
        self.by_fla = by_fla
        self.bounds = np.cumsum([0, *lengths])
        self.parents = np.array(parents)
        self.device = device
        self._indices_by_lookback: dict[int, ConvolutionIndices] = {}

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        return self.convolve_from(None, inputs, weight)[0]

    def delta_rule(self, deltas: Deltas) -> Tensor:
        return self.delta_rule_from(None, deltas)[0]

    def _convolution_indices(self, lookback: int) -> ConvolutionIndices:
        """Lays each segment out after the `lookback` inputs that precede it in its sequence."""
        token_count = self.bounds[-1]
        starts = self.bounds[:-1]
        ends = self.bounds[1:]
        sequences = np.arange(len(self.parents))

        # The tokens are followed by `lookback` given inputs for each sequence. `previous` leads from
        # any of these rows to the row before it in its sequence.
        previous = np.arange(token_count + len(sequences) * lookback) - 1
        last_given = token_count + (sequences + 1) * lookback - 1
        previous[starts] = np.where(self.parents < 0, last_given, self.parents)
        steps_back = [starts]
        for _ in range(lookback):
            steps_back.insert(0, previous[steps_back[0]])
        context = np.stack(steps_back[:-1], 1)  # [sequences, lookback]

        sources = np.insert(np.arange(token_count), starts.repeat(lookback), context.flatten())
        outputs = np.arange(token_count) + lookback * sequences.repeat(np.diff(self.bounds))
        last_inputs = (ends + lookback * sequences)[:, None] + np.arange(lookback)
        return ConvolutionIndices(
            sources=on_device(sources, self.device),
            outputs=on_device(outputs, self.device),
            last_inputs=on_device(last_inputs, self.device),
        )

    def convolve_from(self, before: Tensor | None, inputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Convolves, given the inputs `before` each sequence, which are zeros by default.

        Returns the outputs, and each sequence's last inputs. Those last inputs and `before` are
        [sequences, taps - 1, channels].
        """
        channels = len(weight)
        lookback = weight.shape[1] - 1
        if lookback not in self._indices_by_lookback:
            self._indices_by_lookback[lookback] = self._convolution_indices(lookback)
        indices = self._indices_by_lookback[lookback]
        if before is None:
            before = inputs.new_zeros(*indices.last_inputs.shape, channels)
        laid_out = torch.cat([inputs, before.flatten(0, 1)]).index_select(0, indices.sources)
        convolved = F.conv1d(laid_out.T[None].contiguous(), weight[:, None], groups=channels)
        outputs = convolved.squeeze(0).T.contiguous().index_select(0, indices.outputs)
        return outputs, laid_out.detach()[indices.last_inputs]

    def _blocks_by_previous_token(self, block_tokens: int) -> defaultdict[int, list[range]]:
        """Cuts the tokens into blocks that pass no branch. Blocks that start a sequence are under -1."""
        cuts = np.union1d(self.bounds, self.parents + 1).tolist()
        parent_by_start = dict(zip(self.bounds[:-1].tolist(), self.parents.tolist(), strict=True))
        blocks = defaultdict(list)
        for first, end in pairwise(cuts):
            for start in range(first, end, block_tokens):
                previous_token = parent_by_start.get(start, start - 1)
                blocks[previous_token].append(range(start, min(start + block_tokens, end)))
        return blocks

    def _generations(self, block_tokens: int) -> tuple[list[list[range]], list[np.ndarray]]:
        """Returns the blocks of each generation, and their parents in the one before, or at first their sequences."""
        blocks_after = self._blocks_by_previous_token(block_tokens)
        roots = blocks_after[-1]
        generations = [roots]
        parents = [self.bounds.searchsorted([block.start for block in roots])]
        while True:
            children = []
            parent_indices = []
            for index, block in enumerate(generations[-1]):
                for child in blocks_after[block[-1]]:
                    children.append(child)
                    parent_indices.append(index)
            if not children:
                return generations, parents
            parents.append(np.array(parent_indices))
            generations.append(children)

    def _doubling(self, counts: list[int], parents: list[np.ndarray]) -> tuple[np.ndarray, Doubling]:
        """An order of the blocks, and the steps for that order."""
        firsts = np.cumsum([0, *counts])
        all_parents = [np.zeros(counts[0], int)] + [
            first + indices for first, indices in zip(firsts, parents[1:], strict=False)
        ]
        depths = np.repeat(np.arange(1, len(counts) + 1), counts)
        order = order_for(depths)
        return order, plan_doubling(depths[order], order.argsort()[np.concatenate(all_parents)[order]], self.device)

    @cached_property
    def _blocks(self) -> Blocks:
        generations, parents = self._generations(BLOCK_TOKENS)
        counts = [len(generation) for generation in generations]
        blocks = list(chain.from_iterable(generations))
        doubling = None
        if len(counts) > MOST_GENERATIONS_IN_TURN["cpu" if self.device.type == "cpu" else "cuda"]:
            order, doubling = self._doubling(counts, parents)
            blocks = [blocks[index] for index in order]
            parents = parents[:1]
        parents_on_device: list[Tensor | None] = [on_device(parents[0], self.device)]
        for indices, count_before in zip(parents[1:], counts, strict=False):
            is_one_to_one = np.array_equal(indices, np.arange(count_before))
            parents_on_device.append(None if is_one_to_one else on_device(indices, self.device))

        token_count = self.bounds[-1]
        tokens = np.full((len(blocks), BLOCK_TOKENS), token_count)
        for row, block in zip(tokens, blocks, strict=True):
            row[: len(block)] = block
        places = tokens.flatten().argsort()[:token_count]
        last_tokens = self.bounds[1:] - 1
        return Blocks(
            tokens=on_device(tokens.flatten(), self.device),
            places=on_device(places, self.device),
            counts=counts,
            parents=parents_on_device,
            last_blocks=on_device(places[last_tokens] // BLOCK_TOKENS, self.device),
            doubling=doubling,
        )

    @cached_property
    def _levels(self) -> fla_rule.Levels:
        return fla_rule.Levels.of(*self._generations(int(self.bounds[-1])), self.bounds[1:] - 1, self.device)

    def delta_rule_from(self, before: Tensor | None, deltas: Deltas) -> tuple[Tensor, Tensor | None]:
        """Returns the rule's outputs and, if the states `before` are given, the states after.

        The states are [sequences, heads, key_dim, value_dim].
        """
        # The rule is computed again in backward, since it holds ten times the size of its inputs.
        recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
        if self.by_fla:
            return recomputed(fla_rule.delta_rule, self._levels, before, *deltas)
        key_heads = deltas.key.shape[1]
        blocks = self._blocks
        bytes_per_head = sum(blocks.counts) * bytes_per_block(deltas)
        heads_that_fit = WORKING_BYTES["cuda" if deltas.key.is_cuda else "cpu"] // bytes_per_head
        turns = math.ceil(key_heads / max(1, heads_that_fit))
        heads_per_turn = [len(heads) for heads in np.array_split(np.arange(key_heads), turns)]

        def split_into_turns(tensor: Tensor | None) -> Sequence[Tensor | None]:
            if tensor is None:
                return [None] * turns
            return tensor.unflatten(1, (key_heads, -1)).split(heads_per_turn, 1)

        split_inputs = [split_into_turns(tensor) for tensor in (before, *deltas)]
        outputs_by_turn = []
        states_by_turn = []
        for turn_inputs in zip(*split_inputs, strict=True):
            turn_outputs, turn_states = recomputed(_scan, blocks, *turn_inputs)
            outputs_by_turn.append(turn_outputs)
            states_by_turn.append(turn_states)
        outputs = torch.cat(outputs_by_turn, 1).flatten(1, 2)
        if before is None:
            return outputs, None
        return outputs, torch.cat(states_by_turn, 1).flatten(1, 2)


def _by_block(tensor: Tensor, blocks: Blocks) -> Tensor:
    """Turns [tokens, key_heads, group, ...] into fp32 [blocks, key_heads, group, BLOCK_TOKENS, ...]."""
    padded = torch.cat([tensor, tensor.new_zeros(1, *tensor.shape[1:])]).index_select(0, blocks.tokens)
    heads_first = padded.unflatten(0, (-1, BLOCK_TOKENS)).movedim(1, 3)
    return heads_first.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _scan(blocks: Blocks, before: Tensor | None, *deltas: Tensor) -> tuple[Tensor, Tensor | None]:
    """Runs the delta rule in fp32 for some of the heads, given the fields of `Deltas`.

    The heads have two dimensions: the key heads, and the group of value heads that each one serves.
    """
    output_dtype = Deltas(*deltas).value.dtype
    query, key, value, log_decay, rate = (_by_block(tensor, blocks) for tensor in deltas)
    query = unit_length(query) * query.shape[-1] ** -0.5
    key = unit_length(key)

    # The work within blocks needs no state, so it is one batch.
    summed_log_decay = log_decay.cumsum(-1)
    decay_between = (summed_log_decay[..., None] - summed_log_decay[..., None, :]).tril().exp().tril()
    decay_from_start = summed_log_decay.exp()
    # A token writes its value less what its key reads, which includes what earlier tokens of its
    # block have written. `mixing` solves that triangular system.
    reads = (key @ key.mT) * decay_between * rate[..., None]
    identity = torch.eye(BLOCK_TOKENS, device=key.device)
    mixing = torch.linalg.solve_triangular(reads, identity, upper=False, unitriangular=True) * rate[..., None, :]
    mixed_values = mixing @ value
    read_keys = (mixing * decay_from_start[..., None, :]) @ key
    write_keys = key * (summed_log_decay[..., -1:] - summed_log_decay).exp()[..., None]
    block_decay = decay_from_start[..., -1:, None]

    state = value.new_zeros(len(blocks.last_blocks), *value.shape[1:3], key.shape[-1], value.shape[-1])
    if before is not None:
        state = before
    hand_over = _hand_over_by_doubling if blocks.doubling else _hand_over_in_turn
    start_states, written, end_states = hand_over(
        blocks, state, Writes(mixed_values, read_keys, write_keys, block_decay)
    )

    # A query reads the state at its block's start, and what the block has written up to its token.
    from_state = (query @ start_states) * decay_from_start[..., None]
    outputs = from_state + (query @ key.mT * decay_between) @ written
    del from_state
    outputs = outputs.to(output_dtype).movedim(3, 1).flatten(0, 1).index_select(0, blocks.places)
    if before is None:
        return outputs, None
    return outputs, torch.cat(end_states).index_select(0, blocks.last_blocks)


def _hand_over_in_turn(blocks: Blocks, state: Tensor, writes: Writes) -> tuple[Tensor, Tensor, list[Tensor]]:
    """From the sequences' first states: each block's first state, what its tokens write, and its last state."""
    start_states = []
    written = []
    end_states = []
    by_generation = [part.split(blocks.counts) for part in writes]
    for parents, values, read_keys, write_keys, decay in zip(blocks.parents, *by_generation, strict=True):
        if parents is not None:
            state = state.index_select(0, parents)
        start_states.append(state)
        written.append(values - read_keys @ state)
        state = torch.addcmul(write_keys.mT @ written[-1], state, decay)
        end_states.append(state)
    return torch.cat(start_states), torch.cat(written), end_states


def _hand_over_by_doubling(blocks: Blocks, state: Tensor, writes: Writes) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The same as `_hand_over_in_turn`."""
    sequences = blocks.parents[0]
    assert blocks.doubling and sequences is not None
    first_states = state.index_select(0, sequences)
    roots = len(first_states)
    identity = torch.eye(state.shape[-2], device=state.device)
    transitions = writes.decay * identity - writes.write_keys.mT @ writes.read_keys
    updates = writes.write_keys.mT @ writes.values
    updates = torch.cat([updates[:roots] + transitions[:roots] @ first_states, updates[roots:]])
    end_states = EndStates.apply(transitions, updates, blocks.doubling)
    start_states = torch.cat([first_states, end_states.index_select(0, blocks.doubling.parents)])
    return start_states, writes.values - writes.read_keys @ start_states, [end_states]
