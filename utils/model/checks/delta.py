"""Start-up check of fla's delta rule against ours in plain torch, on a small prefix tree and with gradients."""

import torch
from torch import Tensor

from dschat.utils.model.checks.probes import random_like, require_close
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.recurrence.hooks import Deltas
from dschat.utils.model.recurrence.segments import Segments
from dschat.utils.model.states import trace_layers

# Two sequences branch off the first, one of them inside a block, and the last stands alone.
LENGTHS = [150, 70, 5, 31]
PARENTS = [-1, 99, 170, -1]


@torch.enable_grad()
def check_fla(model: PackedModel) -> None:
    with torch.no_grad():
        layer = trace_layers(model, sum(LENGTHS), model.device).deltas[0]
    query, key, value, log_decay, rate = map(random_like, layer)
    # The decay is slow, or a state that is handed to the wrong branch would soon be forgotten.
    deltas = Deltas(
        *(tensor.requires_grad_() for tensor in (query, key, value, -log_decay.abs() / 100, rate.sigmoid()))
    )
    direction = random_like(value)

    def outputs_and_gradients(by_fla: bool) -> list[Tensor]:
        outputs = Segments(LENGTHS, PARENTS, model.device, by_fla).delta_rule(deltas)
        return [outputs.detach(), *torch.autograd.grad(outputs, deltas, direction)]

    for found, wanted in zip(outputs_and_gradients(True), outputs_and_gradients(False), strict=True):
        require_close(found, wanted)
