"""A model that trains on a DeepSpeed engine."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.configs import OptimizerConfig
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine import optimizers, zero
from dschat.utils.engine.gradient_bounds import GradientBounds
from dschat.utils.engine.pieces import Piece, Pieces
from dschat.utils.job import ranks, rescue
from dschat.utils.model.packed import has_dropout
from dschat.utils.model.rounding import dither
from dschat.utils.model.spec import Tuning

Outcome = Literal["applied", "overflow", "non-finite"]
OUTCOMES: tuple[Outcome, ...] = ("applied", "overflow", "non-finite")  # from the best to the worst
LEAST_LOSS_SCALE = 2
MOMENTS = ("exp_avg", "exp_avg_sq")
LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Trained:
    """A module with its DeepSpeed engine and its optimizer, and their state as a checkpoint holds it."""

    def __init__(
        self,
        module: Any,
        role: str,
        tuning: Tuning,
        config: OptimizerConfig,
        *,
        stage: int = 0,
        offload: bool = False,
        grad_accum_dtype: str | None = None,
        with_dropout: bool = False,
    ) -> None:
        self.module = module
        self.role = role
        self.tuning = tuning
        self.with_dropout = with_dropout
        self.drops = with_dropout and has_dropout(module)
        self.parameters: dict[str, nn.Parameter] = {
            name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad
        }
        dtype = next(iter(self.parameters.values())).dtype
        total = zero.count_parameters(module)
        self.stage = zero.working_stage(stage, dtype, offload, grad_accum_dtype)
        if self.stage != stage:
            log.say(f"The {role} uses ZeRO stage 1: stage 0 has no offload, fp32 gradient sums or correct fp16.")

        groups = optimizers.parameter_groups(module, tuning)
        log.say(f"The {role} trains {sum(group['elements'] for group in groups):,} of {total:,} parameters:")
        optimizers.describe_groups(groups, tuning)
        self.optimizer = optimizers.adamw(groups, offload and torch.cuda.is_available(), config.adam_betas)
        self.schedule = config.schedule
        self.updates_applied = 0

        settings = zero.engine_config(
            self.stage,
            dtype,
            offload,
            total,
            trains=True,
            grad_accum_dtype=grad_accum_dtype,
            max_grad_norm=config.max_grad_norm,
        )
        # In 16 bits, stage 0 takes a dummy step here, which would apply weight decay and shrink the first update.
        with internals.without_stepping(self.optimizer):
            self.engine = zero.library().initialize(model=module, optimizer=self.optimizer, config=settings)[0]
        zero.destroy_with(self, self.engine)
        if self.stage == 0 and ranks.count() == 1:
            internals.skip_reduction(self.engine)
        if self.stage == 0:
            internals.skip_overflow_search(self.engine)

        if dtype != torch.float32:
            for name, _, fragment in self._fragments():
                dither(fragment.of(fragment.master), dtype, f"master of {name}", fragment.start)

        self.steps_begun = 0
        self.grad_norm = math.nan  # of the last update, before clipping
        self._loss_sums: list[Tensor] = []
        self._gradients = GradientBounds(self.parameters.values())

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        training = self.with_dropout and torch.is_grad_enabled()
        if self.module.training != training:
            self.module.train(training)
        return self.engine(*inputs, **options)

    def ready(self) -> Any:
        return nullcontext()

    @property
    def learning_rate(self) -> float:
        return max(group["lr"] for group in self.optimizer.param_groups)

    def backward(self, loss: Tensor, last: bool) -> None:
        """`loss` is this micro-batch's part of the update's loss. The parts of all ranks are summed."""
        self._loss_sums.append(loss.detach().float())
        self.engine.set_gradient_accumulation_boundary(last)
        self.engine.backward(loss * ranks.count())
        if not last:
            self.engine.step()

    @property
    def loss_scale(self) -> float:
        return internals.loss_scaler_state(self.engine).get("cur_scale", 1)

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        """Only fp16 has one. It then stays so for a whole window of updates."""
        scaler = internals.loss_scaler_state(self.engine)
        if scaler:
            scaler.update(cur_scale=scale, last_overflow_iter=scaler["cur_iter"] - 1)

    def verdict(self) -> Outcome:
        """What would come of this rank's passes since the last step."""
        if not math.isfinite(torch.stack(self._loss_sums).sum()):
            return "non-finite"
        if self._gradients.stay_finite():
            return "applied"
        return "overflow" if self.loss_scale > LEAST_LOSS_SCALE else "non-finite"

    def step(self, apply: bool, rate: float | None = None) -> None:
        """Unless it is to `apply` them, this only drops the gradients. `rate` replaces the scheduled rates."""
        with rescue.weights_at_rest:
            self.steps_begun += 1
        share_of_peak = self.schedule(self.updates_applied)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * share_of_peak if rate is None else rate
        norm = None
        if self.engine.optimizer is self.optimizer:  # stage 0 in fp32 clips, but does not keep the norm
            norm = nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        with nullcontext() if apply else internals.without_stepping(self.optimizer):
            self.engine.step()
        self.grad_norm = float(self.engine.get_global_grad_norm() if norm is None else norm)
        if apply:
            self.updates_applied += 1
        self._loss_sums.clear()
        self._gradients.clear()

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """What has trained, one whole tensor at a time."""
        for name, parameter in self.parameters.items():
            yield name, zero.whole(parameter)
        yield from self._head_buffers()

    def _head_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """A value head's statistics; the buffers of a transformers model come from its folder."""
        return self.module.named_buffers(recurse=False)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            with torch.no_grad(), zero.gathered([parameter], modify=True):
                parameter.copy_(weights[name])
        for name, buffer in self._head_buffers():
            buffer.copy_(weights[name])

    def _fragments(self) -> Iterator[tuple[str, nn.Parameter, internals.Fragment]]:
        found = internals.fragments(self.engine, self.optimizer, self.parameters.values())
        for name, parameter in self.parameters.items():
            if parameter in found and found[parameter].size:
                yield name, parameter, found[parameter]

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        """The weights are stored as their fp32 masters, from which they follow by rounding."""
        if ranks.rank() == 0:
            yield from ((f"weights/{name}", Piece.whole(buffer)) for name, buffer in self._head_buffers())
        elif self.stage == 0:
            return
        for name, parameter, fragment in self._fragments():
            shape = internals.whole_shape(parameter)
            adam = self.optimizer.state.get(fragment.master, {})
            yield f"weights/{name}", Piece(fragment.of(fragment.master), fragment.start, shape, parameter.dtype)
            for kind in MOMENTS if adam else ():
                yield f"{kind}/{name}", Piece(fragment.of(adam[kind]), fragment.start, shape, torch.float32)
            if adam and fragment.start == 0:
                yield f"step/{name}", Piece.whole(torch.as_tensor(adam["step"]))

    def counters(self) -> dict[str, Any]:
        scaler = internals.loss_scaler_state(self.engine)
        return {
            "loss_scaler": {name: scaler[name] for name in LOSS_SCALER_FIELDS if name in scaler},
            "updates_applied": self.updates_applied,
            "steps_begun": self.steps_begun,
        }

    def load_pieces(self, stored: Pieces, counters: dict[str, Any]) -> None:
        weights = stored.below("weights")
        self.load_weights(weights)
        self.optimizer.state.clear()
        for name, _, fragment in self._fragments():
            stored.read_into(fragment.of(fragment.master), f"weights/{name}", fragment.start)
            if f"step/{name}" in stored:
                adam = self._adam_state(fragment.master, int(stored[f"step/{name}"]))
                for kind in MOMENTS:
                    stored.read_into(fragment.of(adam[kind]), f"{kind}/{name}", fragment.start)
        self._load_counters(counters)

    def _adam_state(self, master: Tensor, step: int) -> dict[str, Any]:
        state = self.optimizer.state[master]
        state |= {kind: torch.zeros_like(master) for kind in MOMENTS if kind not in state}
        is_torch = isinstance(self.optimizer, torch.optim.AdamW)
        state["step"] = torch.tensor(float(step), device=master.device) if is_torch else step
        return state

    def _load_counters(self, counters: dict[str, Any]) -> None:
        internals.loss_scaler_state(self.engine).update(counters["loss_scaler"])
        self.updates_applied = counters["updates_applied"]
        self.steps_begun = counters["steps_begun"]

    def load_partitions(self, state: dict[str, Any]) -> None:
        """From this rank's flat ZeRO partitions, which is how version 1 of the checkpoint format holds the state."""
        masters = internals.master_weights(self.engine, self.optimizer)
        for master, saved, moments in zip(masters, state["masters"], state["moments"], strict=True):
            master.data.copy_(saved)
            for kind in MOMENTS if moments else ():
                self._adam_state(master, int(moments["step"]))[kind].copy_(moments[kind])
        self._load_counters(state)
