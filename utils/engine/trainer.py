"""The `Trainer`, which turns data and a loss function into an update."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path

import torch

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.configs import SaveFormat
from dschat.utils.engine import zero
from dschat.utils.engine.batches import Datum, Loss, LossFunction, Sums, Unit, count_units, means_of, named_losses
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.passes import MicroBatch, TokenCost
from dschat.utils.engine.predictor import Predictor
from dschat.utils.engine.trained import OUTCOMES, Outcome, Trained
from dschat.utils.errors import RunError, UserError
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.files.source import WEIGHT_FILES
from dschat.utils.model.files.tokenizer import Tokenizer


@dataclass(frozen=True)
class StepResult:
    """What an optimizer step has done to the trainer's model."""

    outcome: Outcome  # "applied", or "non-finite" if all ranks have skipped it
    grad_norm: float  # before clipping
    learning_rate: float


class Trainer(Predictor):
    """Trains a model, and any critic with it. An update is `forward_backward`, and then `optim_step`.

    Every rank passes all the data. The trainer partitions and packs them, and divides each loss by its count over all
    of them, so the gradient depends neither on the micro-batches nor on the ranks.
    """

    model: Trained

    def __init__(
        self,
        model: Trained,
        chunks: Chunks,
        tokenizer: Tokenizer,
        stop_ids: tuple[int, ...] = (),
        *,
        critic: Trained | None = None,
        reference: Frozen | None = None,
    ) -> None:
        super().__init__(model, chunks, tokenizer, stop_ids)
        self.critic = critic
        self.reference: Predictor | None = None  # the model as it started
        if reference:
            self.reference = Predictor(reference, chunks, tokenizer, stop_ids)
            self.reference._samplers_on_weights = self._samplers_on_weights
        self._passes: list[Callable[[], object]] = []  # since the last step, in case they must run again
        self._has_last_pass = False
        self._has_partial_gradients = False  # from a pass that is under way, or that has failed half-way
        self._saved_folders: set[Path] = set()

    @property
    def models(self) -> list[Trained]:
        return [self.model, self.critic] if self.critic else [self.model]

    def fits_one_micro_batch(self, datum: Datum) -> bool:
        return TokenCost.of(self.models, self.chunks.keys_per_token).fits(datum, self.chunks.micro_batch_tokens)

    def forward_backward(
        self,
        data: Sequence[Datum],
        loss_fn: LossFunction,
        *,
        idle: Sequence[Datum] = (),
        with_entropy: bool = False,
        accumulate: bool = False,
    ) -> dict[str, float]:
        """Adds the losses' gradients. Gives the mean of each loss and metric, and `tokens` and `tokens_computed`.

        `idle` data, whose terms are known to be 0, get no pass but count in the denominators. With `accumulate`,
        another call follows before the step, and has denominators of its own. A critic takes part in the first alone.
        """
        if self._has_partial_gradients:
            raise RunError(
                "An earlier forward_backward failed half-way, and its gradients would join this update. The weights "
                "are sound: save them, and load a new trainer from there."
            )
        if self._has_last_pass:
            raise UserError("forward_backward was called twice before optim_step. Give the first accumulate=True.")
        self._check([*data, *idle])
        if not data and not idle:
            raise UserError("forward_backward needs one Datum or more.")
        if not data:  # one still runs, so that the optimizer steps as it would have
            shortest = min(range(len(idle)), key=lambda index: idle[index].tokens)
            data = [idle[shortest]]
            idle = [*idle[:shortest], *idle[shortest + 1 :]]
        self.pause_sampling()
        models = [self.model] if self._passes else self.models
        run_pass = partial(self._run_pass, list(data), list(idle), loss_fn, models, with_entropy, not accumulate)
        metrics = run_pass()
        self._passes.append(run_pass)
        self._has_last_pass = not accumulate
        return metrics

    @torch.enable_grad()
    def _run_pass(
        self,
        data: list[Datum],
        idle: list[Datum],
        loss_fn: LossFunction,
        models: list[Trained],
        with_entropy: bool,
        is_last_pass: bool,
    ) -> dict[str, float]:
        denominators = count_units(data + idle)
        cost = TokenCost.of(models, self.chunks.keys_per_token)
        sums = Sums()
        tokens_computed = 0
        with self._training():
            for micro in cost.micro_batches(data, self.chunks.micro_batch_tokens):
                watchdog.beat()
                part = [data[index] for index in micro.indices]
                losses = named_losses(loss_fn, self._run(part, with_entropy, with_critic=len(models) > 1))
                shares = [self._share_of_loss(model, losses, denominators, micro) for model in models]
                self._has_partial_gradients = True
                for model, share in zip(models, shares, strict=True):
                    ends_update = micro.is_last and (is_last_pass or model is self.critic)
                    model.backward(share, ends_update)
                if not micro.is_filler:
                    sums.add(losses, count_units(part))
                    tokens_computed += cost.tokens(part)
        self._has_partial_gradients = False
        if ranks.rank() == 0:
            sums.add_idle(losses, count_units(idle))
        totals, computed = zip(*ranks.gather((sums.totals(), tokens_computed)), strict=True)
        means = means_of(total for share in totals for total in share)
        return means | {"tokens": sum(datum.tokens for datum in data + idle), "tokens_computed": sum(computed)}

    def _share_of_loss(
        self, model: Trained, losses: Mapping[str, Loss], denominators: Mapping[Unit, int], micro: MicroBatch
    ) -> torch.Tensor:
        """A micro-batch's part of the loss that trains this model."""
        role = "critic" if model is self.critic else "actor"
        weight = 0.0 if micro.is_filler else 1.0
        parts = [loss.terms.sum() * weight / denominators[loss.per] for loss in losses.values() if loss.trains == role]
        if not any(part.requires_grad for part in parts):
            raise UserError(f"No loss trains the {model.role}: none has trains={role!r} and depends on its outputs.")
        return torch.stack(parts).sum()

    @contextmanager
    def _training(self) -> Iterator[None]:
        watchdog.enter("training")
        try:
            yield
        except torch.OutOfMemoryError:
            raise RunError(
                "The GPU ran out of memory in training. Its gradients are partial, so the update cannot be repeated. "
                f"Pass --micro_batch_tokens {max(1, self.chunks.micro_batch_tokens // 2)}, or a higher "
                "--recompute_layers."
            ) from None

    def optim_step(self, rate: float | None = None, *, only_critic: bool = False) -> StepResult:
        """Clips the gradients, and takes a step of AdamW. All models on all ranks take it, or none does.

        `rate` is the model's learning rate for this step, in place of the one that it was made with. If fp16 has
        overflowed, the passes first run again at half the loss scale.
        """
        if not self._has_last_pass:
            raise UserError("optim_step must follow a forward_backward that has no accumulate=True.")
        if rate is not None and not 0 <= rate < math.inf:
            raise UserError(f"optim_step takes a learning rate of 0 or more, not {rate}.")
        self.pause_sampling()
        passes = self._passes
        self._passes = []
        self._has_last_pass = False
        first_scales = [model.loss_scale for model in self.models]
        outcome = self._step_together(rate, only_critic)
        while outcome == "overflow":
            for run_pass in passes:
                run_pass()
            outcome = self._step_together(rate, only_critic)
        if outcome == "non-finite":  # no scale was to blame, and a tiny one would round later gradients to 0
            log.say_once("An update is skipped if its loss or its gradient is not finite, as has now happened.")
            for model, scale in zip(self.models, first_scales, strict=True):
                model.loss_scale = scale
        return StepResult(outcome, self.model.grad_norm, self.model.learning_rate)

    def _step_together(self, rate: float | None, only_critic: bool) -> Outcome:
        with self._training():
            watchdog.enter("optimizer step")
            verdicts = [OUTCOMES[int(ranks.maximum(OUTCOMES.index(model.verdict())))] for model in self.models]
            outcome = max(verdicts, key=OUTCOMES.index)
            for model, verdict in zip(self.models, verdicts, strict=True):
                is_critic = model is self.critic
                scale = model.loss_scale
                model.step(outcome == "applied" and (is_critic or not only_critic), None if is_critic else rate)
                if outcome != "applied":
                    model.grad_norm = math.nan  # DeepSpeed leaves -1, infinity or the norm before
                    model.loss_scale = scale / 2 if verdict == "overflow" else scale
        return outcome

    def save(self, folder: str | PathLike[str], save_format: SaveFormat = "safetensors") -> None:
        """Writes the model as a transformers folder, with any adapter merged, and also apart in `adapter/`.

        It replaces a model only where this trainer has saved it.
        """
        path = Path(folder).expanduser().resolve()
        holds_a_model = ranks.maximum(any((path / name).exists() for name in WEIGHT_FILES))
        if holds_a_model and path not in self._saved_folders:
            raise UserError(f"{folder} already holds a model. Save to another folder, or remove that one.")
        self.pause_sampling()
        zero.save_on_all_ranks(self.model.module, {}, self.tokenizer, path, save_format)
        self._saved_folders.add(path)
        ranks.barrier()
