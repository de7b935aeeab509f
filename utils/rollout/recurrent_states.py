"""The states of recurrent layers while decoding. A row has one page of them, found as its pages of keys are."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dschat.utils.model.recurrence.hooks import Deltas
from dschat.utils.model.recurrence.segments import Segments, unit_length


def step_states(deltas: Deltas, states: Tensor, page: Tensor, position: Tensor) -> Tensor:
    """The plain torch twin of the delta kernel: it moves each row's state on by one token, and returns the outputs.

    A row at position 0 starts from zeros.
    """
    heads_per_key = deltas.value.shape[1] // deltas.key.shape[1]
    query = unit_length(deltas.query).repeat_interleave(heads_per_key, 1)
    key = unit_length(deltas.key).repeat_interleave(heads_per_key, 1)
    # A decay of 0 wipes out whatever the page held before position 0.
    decay = (deltas.log_decay.float().exp() * (position > 0)[:, None])[..., None]
    state = states.index_select(0, page)

    # The query and the key are stacked, so that the state is read only once.
    readings = torch.stack([query, key], 2) @ state * decay[..., None]
    by_query, by_key = readings.unbind(2)
    written = (deltas.value - by_key) * deltas.rate[..., None]
    state.mul_(decay[..., None])
    state.addcmul_(key[..., None], written[:, :, None])
    states.index_copy_(0, page, state)

    outputs = by_query + written * (query * key).sum(2, keepdim=True)
    return (outputs * query.shape[2] ** -0.5).to(deltas.value.dtype)


@dataclass(frozen=True)
class StatesInStep:
    """The recurrence of one decode step. Each layer in turn reads and updates the states in the rows' pages."""

    last_inputs: Iterator[Tensor]  # layer by layer, each [pages, taps - 1, channels]
    matrices: Iterator[Tensor]  # layer by layer, the delta rule's states
    page: Tensor  # [rows]
    position: Tensor  # [rows]
    uses_kernel: bool

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        stored = next(self.last_inputs)
        # The mask makes a row at position 0 start from zeros.
        earlier = stored.index_select(0, self.page) * (self.position > 0)[:, None, None]
        taps = torch.cat([earlier, inputs[:, None]], 1)
        stored.index_copy_(0, self.page, taps[:, 1:])
        return (taps * weight.T.contiguous().float()).sum(1).to(inputs.dtype)

    def delta_rule(self, deltas: Deltas) -> Tensor:
        states = next(self.matrices)
        if not self.uses_kernel:
            return step_states(deltas, states, page=self.page, position=self.position)
        # The import is late because CPU builds of torch bring no Triton.
        from dschat.utils.model.kernels.delta_kernel import delta_step

        return delta_step(*deltas, states, self.page, self.position)


@dataclass(frozen=True)
class StatesInPrefill:
    """The recurrence of a prefill. Each of `pages` gets the states at the end of the sequence that `sources` names."""

    last_inputs: Iterator[Tensor]
    matrices: Iterator[Tensor]
    segments: Segments
    pages: Tensor
    sources: Tensor
    first_pages: Tensor | None  # for each sequence, the page of the states that it starts from; None for zeros

    def _initial_states(self, stored: Tensor) -> Tensor:
        if self.first_pages is not None:
            return stored[self.first_pages]
        return stored.new_zeros(len(self.segments.parents), *stored.shape[1:])

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        stored = next(self.last_inputs)
        outputs, final_states = self.segments.convolve_from(self._initial_states(stored), inputs, weight)
        stored[self.pages] = final_states[self.sources]
        return outputs

    def delta_rule(self, deltas: Deltas) -> Tensor:
        stored = next(self.matrices)
        outputs, final_states = self.segments.delta_rule_from(self._initial_states(stored), deltas)
        assert final_states is not None
        stored[self.pages] = final_states[self.sources]
        return outputs
