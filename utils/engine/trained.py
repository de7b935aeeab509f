"""A model that trains on a DeepSpeed engine."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.config import RunConfig
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine import optimizers, zero
from dschat.utils.engine.pieces import Piece, Pieces, stored_name
from dschat.utils.job import ranks, rescue, watchdog
from dschat.utils.model.packed import has_dropout
from dschat.utils.model.spec import ModelSpec, Tuning

Outcome = Literal["applied", "overflow", "non-finite"]
MOMENTS = ("exp_avg", "exp_avg_sq")
LOSS_SCALER_FIELDS = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Trained:
    def __init__(
        self, module: Any, role: str, tuning: Tuning, config: RunConfig, updates: int,
        stage: int = 0, offload: bool = False, with_dropout: bool = False,
    ) -> None:  # fmt: skip
        self.module, self.role, self.with_dropout = module, role, with_dropout
        self.drops = with_dropout and has_dropout(module)
        self.parameters: dict[str, nn.Parameter] = {n: p for n, p in module.named_parameters() if p.requires_grad}
        dtype, total = next(iter(self.parameters.values())).dtype, zero.count_parameters(module)
        self.stage = zero.working_stage(stage, dtype, offload, config.grad_accum_dtype)
        if self.stage != stage:
            log.say(f"The {role} uses ZeRO stage 1: stage 0 has no offload, fp32 gradient sums or correct fp16.")

        groups = optimizers.parameter_groups(module, tuning)
        log.say(f"The {role} trains {sum(group['elements'] for group in groups):,} of {total:,} parameters:")
        optimizers.describe_groups(role, groups, tuning, config.given)
        self.optimizer = optimizers.adamw(groups, offload and torch.cuda.is_available(), config.adam_betas)
        self.schedule, self.updates_applied = optimizers.rate_schedule(config, updates), 0

        settings = zero.engine_config(
            self.stage, dtype, offload, total, True, config.grad_accum_dtype, config.max_grad_norm
        )
        # In 16 bits, stage 0 takes a dummy step here, which would apply weight decay and shrink the first update.
        with internals.without_stepping(self.optimizer):
            self.engine = zero.library().initialize(model=module, optimizer=self.optimizer, config=settings)[0]
        zero.destroy_with(self, self.engine)
        if self.stage == 0 and ranks.count() == 1:
            internals.skip_reduction(self.engine)
        if self.stage == 0:
            internals.skip_overflow_search(self.engine)

        self.steps_begun = 0
        self.grad_norm = math.nan  # of the last update, before clipping
        self._loss_sums: list[Tensor] = []
        self._gradient_sums: list[Tensor] = []
        sums = self._gradient_sums
        for parameter in self.parameters.values():
            parameter.register_hook(lambda gradient: sums.append(gradient.sum(dtype=torch.float32)))

    @staticmethod
    def of(module: nn.Module, spec: ModelSpec, config: RunConfig, updates: int, with_dropout: bool) -> "Trained":
        assert spec.tuning is not None
        return Trained(module, spec.role, spec.tuning, config, updates, spec.zero_stage, spec.offload, with_dropout)

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if self.module.training != (training := self.with_dropout and torch.is_grad_enabled()):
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

    def verdict(self) -> Outcome:
        """Of this rank's passes since the last step."""
        sums = [torch.stack(parts).sum() for parts in (self._loss_sums, self._gradient_sums)]
        loss, gradient = torch.stack(sums).tolist()
        if math.isfinite(loss) and math.isfinite(gradient):
            return "applied"
        can_rescale = internals.loss_scaler_state(self.engine).get("cur_scale", 1) > 2
        return "overflow" if math.isfinite(loss) and can_rescale else "non-finite"

    def step(self, apply: bool) -> None:
        with rescue.weights_at_rest:
            self.steps_begun += 1
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self.schedule(self.updates_applied)
        norm = None
        if self.engine.optimizer is self.optimizer:  # stage 0 in fp32 clips, but does not keep the norm
            norm = nn.utils.get_total_norm([p.grad for p in self.parameters.values() if p.grad is not None])
        with nullcontext() if apply else internals.without_stepping(self.optimizer):
            self.engine.step()
        self.grad_norm = float(self.engine.get_global_grad_norm() if norm is None else norm)
        self.updates_applied += apply
        self._loss_sums.clear()
        self._gradient_sums.clear()

    def whole(self) -> AbstractContextManager[None]:
        return zero.as_plain_torch(self.module)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """What has trained, one whole tensor at a time."""
        for name, parameter in self.parameters.items():
            yield name, zero.whole(parameter)
        yield from self._own_buffers()

    def _own_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """A value head's statistics; the buffers of a transformers model come from its folder."""
        return self.module.named_buffers(recurse=False)

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            with torch.no_grad(), zero.gathered([parameter], modify=True):
                parameter.copy_(weights[stored_name(name, weights)])
        for name, buffer in self._own_buffers():
            buffer.copy_(weights[name])

    def _fragments(self) -> Iterator[tuple[str, nn.Parameter, internals.Fragment]]:
        found = internals.fragments(self.engine, self.optimizer, self.parameters.values())
        return ((name, one, found[one]) for name, one in self.parameters.items() if one in found and found[one].size)

    def pieces(self) -> Iterator[tuple[str, Piece]]:
        """The weights are stored as their fp32 masters, from which they follow by rounding."""
        if ranks.rank() == 0:
            yield from ((f"weights/{name}", Piece.whole(buffer)) for name, buffer in self._own_buffers())
        elif self.stage == 0:
            return
        for name, parameter, own in self._fragments():
            shape, adam = internals.whole_shape(parameter), self.optimizer.state.get(own.master, {})
            yield f"weights/{name}", Piece(own.of(own.master), own.start, shape, parameter.dtype)
            for kind in MOMENTS if adam else ():
                yield f"{kind}/{name}", Piece(own.of(adam[kind]), own.start, shape, torch.float32)
            if adam and own.start == 0:
                yield f"step/{name}", Piece.whole(torch.as_tensor(adam["step"]))

    def counters(self) -> dict[str, Any]:
        scaler = internals.loss_scaler_state(self.engine)
        return {
            "loss_scaler": {name: scaler[name] for name in LOSS_SCALER_FIELDS if name in scaler},
            "updates_applied": self.updates_applied,
            "steps_begun": self.steps_begun,
        }

    def load_pieces(self, stored: Pieces, counters: dict[str, Any]) -> None:
        self.load_weights(weights := stored.below("weights"))
        self.optimizer.state.clear()
        for name, _, own in self._fragments():
            name = stored_name(name, weights)
            stored.read_into(own.of(own.master), f"weights/{name}", own.start)
            if f"step/{name}" in stored:
                adam = self._adam_state(own.master, int(stored[f"step/{name}"]))
                for kind in MOMENTS:
                    stored.read_into(own.of(adam[kind]), f"{kind}/{name}", own.start)
        self._load_counters(counters)

    def _adam_state(self, master: Tensor, step: int) -> dict[str, Any]:
        state = self.optimizer.state[master]
        state |= {kind: torch.zeros_like(master) for kind in MOMENTS if kind not in state}
        is_torch = isinstance(self.optimizer, torch.optim.AdamW)
        state["step"] = torch.tensor(float(step), device=master.device) if is_torch else step
        return state

    def _load_counters(self, counters: dict[str, Any]) -> None:
        internals.loss_scaler_state(self.engine).update(counters["loss_scaler"])
        self.updates_applied, self.steps_begun = counters["updates_applied"], counters.get("steps_begun", 0)

    def rank_state(self) -> dict[str, Any]:
        """In ZeRO's own flat partitions, as version 1 of the checkpoint format holds it."""
        masters = internals.master_weights(self.engine, self.optimizer)
        moments = [dict(self.optimizer.state.get(master, {})) for master in masters]
        return {"masters": [master.detach() for master in masters], "moments": moments} | self.counters()

    def load_rank_state(self, state: dict[str, Any]) -> None:
        masters = internals.master_weights(self.engine, self.optimizer)
        for master, saved, moments in zip(masters, state["masters"], state["moments"], strict=True):
            master.data.copy_(saved)
            for kind in MOMENTS if moments else ():
                self._adam_state(master, int(moments["step"]))[kind].copy_(moments[kind])
        self._load_counters(state)


def step_together(models: Sequence[Trained], held: Sequence[Trained] = ()) -> Outcome:
    """All models on all ranks take the update, or none does. Those that are `held` drop their gradients."""
    watchdog.enter("optimizer step")
    outcomes: list[Outcome] = ["applied", "overflow", "non-finite"]
    outcome = outcomes[int(ranks.maximum(max(outcomes.index(model.verdict()) for model in models)))]
    for model in models:
        model.step(apply=outcome == "applied" and model not in held)
        if outcome != "applied":
            model.grad_norm = math.nan  # DeepSpeed leaves -1, infinity or the norm before
    return outcome
