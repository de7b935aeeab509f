"""From the trainer's outputs to the losses: it lays out a `TokenBatch`, and finds the samples that need no pass."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from dschat.api import Batch, Experience, Loss, answer_lengths, joined, on_device

from .advantages import Estimator
from .losses import TokenBatch, compute_losses

PROBED_NATS = (1e-4, 12.0)  # from a token that is certain to one drawn evenly from a large vocabulary


@dataclass(frozen=True)
class Objective:
    """What one update minimises."""

    estimator: Estimator
    whitened: Mapping[Experience, np.ndarray] = field(default_factory=dict)  # advantages, in place of the estimator's

    @staticmethod
    def for_update(estimator: Estimator, batches: Sequence[Sequence[Experience]]) -> "Objective":
        if not estimator.config.whiten_advantages:
            return Objective(estimator)
        return Objective(estimator, estimator.whitened_advantages([sample for batch in batches for sample in batch]))

    def losses(self, batch: Batch) -> dict[str, Loss]:
        """The loss function that the trainer calls on each micro-batch."""
        return compute_losses(self.token_batch(batch), self.estimator.config)

    def token_batch(self, batch: Batch) -> TokenBatch:
        """Lays out all that a loss may need. The pass's own outputs stand in for old ones that a sample lacks."""
        samples = [sample for datum in batch.data for sample in datum.info]
        device = batch.device
        old_logprobs = joined(samples, "old_logprobs", device, otherwise=batch.logprobs)
        old_values = None
        if batch.values is not None:
            old_values = joined(samples, "old_values", device, otherwise=batch.values)

        advantages, returns = self.estimator.token_targets(samples, old_logprobs, old_values)
        if self.whitened:
            advantages = on_device(np.concatenate([self.whitened[sample] for sample in samples]), device)
        teacher_logprobs = None
        if self.estimator.models.teacher:
            teacher_logprobs = joined(samples, "teacher_logprobs", device)
            advantages = advantages + teacher_logprobs - old_logprobs

        return TokenBatch(
            lengths=answer_lengths(samples),
            logprobs=batch.logprobs,
            entropy=batch.entropy,
            values=batch.values,
            old_logprobs=old_logprobs,
            old_values=old_values,
            ref_logprobs=joined(samples, "ref_logprobs", device, otherwise=old_logprobs),
            sampler_logprobs=joined(samples, "sampler_logprobs", device, otherwise=old_logprobs),
            advantages=advantages,
            returns=returns,
            teacher_logprobs=teacher_logprobs,
            samples=samples,
        )

    def split_off_idle(self, samples: Sequence[Experience]) -> tuple[list[Experience], list[Experience]]:
        """The samples that need a pass, and the idle ones, which have an advantage of 0 and teach no loss."""
        models = self.estimator.models
        flat = [sample for sample in samples if sample.advantage == 0]
        measures_kl = models.reference or models.teacher
        if not flat or measures_kl or self._learns_from(flat):
            return list(samples), []
        return [sample for sample in samples if sample.advantage != 0], flat

    @torch.enable_grad()
    def _learns_from(self, samples: Sequence[Experience]) -> bool:
        """Whether a loss would, as an entropy bonus does. Made-up outputs of every size show that."""
        models = self.estimator.models
        lengths = answer_lengths(samples)
        sizes = np.geomspace(*PROBED_NATS, 2 * sum(lengths), dtype=np.float32)
        shuffled = np.random.default_rng(0).permuted(sizes).reshape(2, -1)
        outputs = on_device(shuffled, models.actor.device).requires_grad_()
        batch = Batch([models.datum(samples)], lengths, logprobs=-outputs[0], computed_entropy=outputs[1])
        terms = torch.cat([loss.terms.flatten() for loss in self.losses(batch).values() if loss.trains])
        (slopes,) = torch.autograd.grad(terms.sum(), outputs, allow_unused=True)
        return slopes is None or bool(slopes.any() or terms.any())
