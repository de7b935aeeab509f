"""Models that only run forward: references and reward models."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from dschat.utils.engine import zero
from dschat.utils.job import ranks
from dschat.utils.model.packed import PackedModel
from dschat.utils.model.spec import ModelSpec


@dataclass(frozen=True)
class Frozen:
    """A model that does not train. Call it inside `ready()`, which brings weights in or switches adapters off."""

    module: PackedModel
    forward: Callable[..., Any]
    ready: Callable[[], AbstractContextManager[Any]] = nullcontext
    updates_applied = 0

    def __call__(self, *inputs: Any) -> Any:
        with torch.no_grad():
            return self.forward(*inputs)

    @staticmethod
    def of(
        module: PackedModel, spec: ModelSpec, dtype: torch.dtype, movable: list[nn.Parameter] | None = None
    ) -> "Frozen":
        """Offloading moves the `movable` parameters alone: the others belong to the actor as well."""
        if spec.zero_stage == 3:
            settings = zero.engine_config(3, dtype, spec.offload, zero.count_parameters(module), trains=False)
            frozen = Frozen(module, zero.library().initialize(model=module, config=settings)[0])
            zero.destroy_with(frozen, frozen.forward)
            return frozen
        if not spec.offload:
            return Frozen(module, module)
        movable = list(module.parameters()) if movable is None else movable
        for parameter in movable:
            parameter.data = parameter.data.cpu()
        return Frozen(module, module, partial(_on_device, movable))


@contextmanager
def _on_device(parameters: list[nn.Parameter]) -> Iterator[None]:
    on_host = [parameter.data for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.data = parameter.data.to(ranks.device())
        yield
    finally:
        for parameter, data in zip(parameters, on_host, strict=True):
            parameter.data = data
