"""The states of recurrent layers while decoding. A row has one page of them, found as its pages of keys are."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dschat.utils.model.recurrence.hooks import Deltas
from dschat.utils.model.recurrence.strands import Strands, unit_length


def step_states(deltas: Deltas, states: Tensor, page: Tensor, position: Tensor) -> Tensor:
    """The kernel's twin: one token for each row. A row at position 0 starts from zeros."""
    group = deltas.value.shape[1] // deltas.key.shape[1]
    query, key = (unit_length(own).repeat_interleave(group, 1) for own in (deltas.query, deltas.key))
    decay, state = (deltas.log_decay.float().exp() * (position > 0)[:, None])[..., None], states.index_select(0, page)
    by_query, by_key = (torch.stack([query, key], 2) @ state * decay[..., None]).unbind(2)  # both in one reading
    written = (deltas.value - by_key) * deltas.rate[..., None]
    states.index_copy_(0, page, state.mul_(decay[..., None]).addcmul_(key[..., None], written[:, :, None]))
    outputs = by_query + written * (query * key).sum(2, keepdim=True)
    return (outputs * query.shape[2] ** -0.5).to(deltas.value.dtype)


@dataclass(frozen=True)
class StatesInStep:
    last_inputs: Iterator[Tensor]  # layer by layer, each [pages, taps - 1, channels]
    matrices: Iterator[Tensor]
    page: Tensor
    position: Tensor
    uses_kernel: bool

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        stored = next(self.last_inputs)
        taps = torch.cat([stored.index_select(0, self.page) * (self.position > 0)[:, None, None], inputs[:, None]], 1)
        stored.index_copy_(0, self.page, taps[:, 1:])
        return (taps * weight.T.contiguous().float()).sum(1).to(inputs.dtype)

    def delta_rule(self, deltas: Deltas) -> Tensor:
        if not self.uses_kernel:
            return step_states(deltas, next(self.matrices), self.page, self.position)
        from dschat.utils.model.kernels.delta_kernel import delta_step  # CPU builds of torch bring no Triton

        return delta_step(*deltas, next(self.matrices), self.page, self.position)


@dataclass(frozen=True)
class StatesInPrefill:
    """Each of `pages` gets the states at the end of the sequence that `sources` names."""

    last_inputs: Iterator[Tensor]
    matrices: Iterator[Tensor]
    strands: Strands
    pages: Tensor
    sources: Tensor
    goes_on: bool  # from the states in those pages, which are then one for each sequence

    def _before(self, stored: Tensor) -> Tensor:
        return stored[self.pages] if self.goes_on else stored.new_zeros(len(self.strands.parents), *stored.shape[1:])

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        outputs, after = self.strands.convolve_from(self._before(stored := next(self.last_inputs)), inputs, weight)
        stored[self.pages] = after[self.sources]
        return outputs

    def delta_rule(self, deltas: Deltas) -> Tensor:
        outputs, after = self.strands.delta_rule_from(self._before(stored := next(self.matrices)), deltas)
        assert after is not None
        stored[self.pages] = after[self.sources]
        return outputs
