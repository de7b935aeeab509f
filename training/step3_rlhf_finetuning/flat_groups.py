"""Groups whose rewards are all equal. With no KL they teach nothing, and so they get no pass."""

from collections.abc import Sequence

import numpy as np
import torch

from dschat.utils.job import ranks
from dschat.utils.model.packed import TokenScores
from dschat.utils.overriding import overridden
from dschat.utils.packing import on_device

from .flags import RLHFConfig
from .models import Models
from .samples import Experience, answer_lengths, in_groups
from .schedule import Round
from .update import LossesOf

PROBED_NATS = (1e-4, 12.0)  # from a token that is certain to one drawn evenly from a large vocabulary


def flat_share(rounds: Sequence[Round], config: RLHFConfig) -> float | None:
    """Of the groups in these rounds; None where no rewards are compared."""
    if config.advantage_estimator == "gae" or not config.has_reward:
        return None
    samples, size = [sample for round in rounds for sample in round.samples], config.samples_per_prompt
    groups = in_groups(samples, [size] * (len(samples) // size))
    return sum(len({s.reward for s in group.samples if s.is_scored}) < 2 for group in groups) / len(groups)


@torch.enable_grad()
def idle_samples(models: Models, losses_of: LossesOf, samples: Sequence[Experience]) -> set[Experience]:
    """Those with an advantage of 0, unless a loss would still learn from them, as an entropy bonus does.

    To find that out, the losses are given made-up outputs of every size in place of the actor's.
    """
    candidates = [sample for sample in samples if sample.advantage == 0]
    if not candidates or models.reference or models.teacher:  # with either, every answer's KL is measured
        return set()
    tokens = sum(answer_lengths(candidates))
    sizes = np.random.default_rng(0).permuted(np.geomspace(*PROBED_NATS, 2 * tokens, dtype=np.float32))
    outputs = on_device(sizes.reshape(2, tokens), ranks.device()).requires_grad_()
    scores = TokenScores(-outputs[0], outputs[1], outputs.detach().T)
    with overridden(models, forward=lambda *_, **__: (scores, None)):
        terms = torch.cat([loss.terms.flatten() for loss in losses_of(candidates).values() if loss.trains])
    slopes = torch.autograd.grad(terms.sum(), outputs, allow_unused=True)[0]
    return set() if slopes is None or slopes.any() or terms.any() else set(candidates)
