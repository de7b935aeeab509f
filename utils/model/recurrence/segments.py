"""The convolution and the delta rule over a pack or a prefix tree, with no padding to the longest sequence.

For the rule, tokens are cut into blocks that never pass a branch. The work within all blocks is one batch. The states
are then handed from each block to its children, a generation at a time.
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

from dschat.utils.model.recurrence.hooks import Deltas
from dschat.utils.packing import on_device

BLOCK_TOKENS = 64
# The heads are scanned in turns that stay within this memory. The key is whether they are on CUDA.
WORKING_BYTES = {"cuda": 2**31, "cpu": 2**27}


def bytes_per_block(deltas: Deltas) -> int:
    """Returns the memory that backward holds at once, for one block and one key head."""
    _, key_heads, key_dim = deltas.key.shape
    _, heads, value_dim = deltas.value.shape
    elements = BLOCK_TOKENS * (8 * (key_dim + value_dim) + 10 * BLOCK_TOKENS) + 4 * key_dim * value_dim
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

    def __init__(self, lengths: Sequence[int], parents: Sequence[int], device: torch.device) -> None:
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

    def _blocks_by_previous_token(self) -> defaultdict[int, list[range]]:
        """Cuts the tokens into blocks that pass no branch. Blocks that start a sequence are under -1."""
        cuts = np.union1d(self.bounds, self.parents + 1).tolist()
        parent_by_start = dict(zip(self.bounds[:-1].tolist(), self.parents.tolist(), strict=True))
        blocks = defaultdict(list)
        for first, end in pairwise(cuts):
            for start in range(first, end, BLOCK_TOKENS):
                previous_token = parent_by_start.get(start, start - 1)
                blocks[previous_token].append(range(start, min(start + BLOCK_TOKENS, end)))
        return blocks

    def _generations(self) -> tuple[list[list[range]], list[np.ndarray | None]]:
        """Returns the blocks of each generation, and their parents as `Blocks.parents` has them."""
        blocks_after = self._blocks_by_previous_token()
        roots = blocks_after[-1]
        generations = [roots]
        parents: list[np.ndarray | None] = [self.bounds.searchsorted([block.start for block in roots])]
        while True:
            children = []
            parent_indices = []
            for index, block in enumerate(generations[-1]):
                for child in blocks_after[block[-1]]:
                    children.append(child)
                    parent_indices.append(index)
            if not children:
                return generations, parents
            is_one_to_one = parent_indices == list(range(len(generations[-1])))
            parents.append(None if is_one_to_one else np.array(parent_indices))
            generations.append(children)

    @cached_property
    def _blocks(self) -> Blocks:
        generations, parents = self._generations()
        blocks = list(chain.from_iterable(generations))
        token_count = self.bounds[-1]
        tokens = np.full((len(blocks), BLOCK_TOKENS), token_count)
        for row, block in zip(tokens, blocks, strict=True):
            row[: len(block)] = block
        places = tokens.flatten().argsort()[:token_count]
        last_tokens = self.bounds[1:] - 1
        return Blocks(
            tokens=on_device(tokens.flatten(), self.device),
            places=on_device(places, self.device),
            counts=[len(generation) for generation in generations],
            parents=[None if indices is None else on_device(indices, self.device) for indices in parents],
            last_blocks=on_device(places[last_tokens] // BLOCK_TOKENS, self.device),
        )

    def delta_rule_from(self, before: Tensor | None, deltas: Deltas) -> tuple[Tensor, Tensor | None]:
        """Returns the rule's outputs and, if the states `before` are given, the states after.

        The states are [sequences, heads, key_dim, value_dim].
        """
        key_heads = deltas.key.shape[1]
        blocks = self._blocks
        needed_bytes = sum(blocks.counts) * key_heads * bytes_per_block(deltas)
        turns = min(key_heads, math.ceil(needed_bytes / WORKING_BYTES["cuda" if deltas.key.is_cuda else "cpu"]))
        heads_per_turn = [len(heads) for heads in np.array_split(np.arange(key_heads), turns)]

        def split_into_turns(tensor: Tensor | None) -> Sequence[Tensor | None]:
            if tensor is None:
                return [None] * turns
            return tensor.unflatten(1, (key_heads, -1)).split(heads_per_turn, 1)

        # The scan is computed again in backward, since it holds ten times the size of its inputs.
        scan = partial(checkpoint, _scan, blocks, use_reentrant=False, preserve_rng_state=False)
        split_inputs = [split_into_turns(tensor) for tensor in (before, *deltas)]
        outputs_by_turn = []
        states_by_turn = []
        for turn_inputs in zip(*split_inputs, strict=True):
            turn_outputs, turn_states = scan(*turn_inputs)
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

    # The states pass from each generation of blocks to the next.
    state = value.new_zeros(len(blocks.last_blocks), *value.shape[1:3], key.shape[-1], value.shape[-1])
    if before is not None:
        state = before
    start_states = []
    written = []
    end_states = []
    generations = zip(
        blocks.parents,
        mixed_values.split(blocks.counts),
        read_keys.split(blocks.counts),
        write_keys.split(blocks.counts),
        block_decay.split(blocks.counts),
        strict=True,
    )
    for parents, values, keys_to_read, keys_to_write, decay in generations:
        if parents is not None:
            state = state.index_select(0, parents)
        start_states.append(state)
        written.append(values - keys_to_read @ state)
        state = torch.addcmul(keys_to_write.mT @ written[-1], state, decay)
        if before is not None:
            end_states.append(state)

    # A query reads the state at its block's start, and what the block has written up to its token.
    from_state = (query @ torch.cat(start_states)) * decay_from_start[..., None]
    outputs = from_state + (query @ key.mT * decay_between) @ torch.cat(written)
    del from_state
    outputs = outputs.to(output_dtype).movedim(3, 1).flatten(0, 1).index_select(0, blocks.places)
    if not end_states:
        return outputs, None
    return outputs, torch.cat(end_states).index_select(0, blocks.last_blocks)
