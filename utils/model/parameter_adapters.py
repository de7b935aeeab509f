"""Adapters on weights that belong to no linear layer: a layer's experts, or its router."""

from typing import Any

from packaging.version import Version
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from dschat.utils.model.experts import Factors, calls_run_experts, fused_experts
from dschat.utils.model.small_sums import add_small
from dschat.utils.overriding import overridden


def _is_swapped(layer: Any) -> bool:
    """Whether the installed peft takes the last dimension of this layer's experts for their input."""
    return getattr(layer, "_did_swap_in_out_features", False)


def parameter_factors(layer: Any, down: Tensor, up: Tensor) -> Factors:
    """Returns each expert's factors, given peft's matrices, which join the experts along the rank."""
    if layer.num_experts == 1:
        return up, down
    down = down.unflatten(0, (layer.num_experts, -1))
    up = up.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
    if _is_swapped(layer):
        return up, down
    return down.mT, up.mT


def _is_swapped_in(peft_version: str | None, layer: Any) -> bool:
    """Whether that release of peft takes the experts' last dimension for their input.

    An adapter names the release that wrote it only from peft 0.18 on.
    """
    release = Version((peft_version or "0").partition("@")[0]).release
    is_transposed = getattr(layer.get_base_layer(), "is_transposed", False)
    if release < (0, 19, 0):
        return False
    if release < (0, 19, 1):
        return is_transposed
    return not is_transposed


def in_installed_peft_layout(layer: Any, down: Tensor, up: Tensor, written_by: str | None) -> Factors:
    """Converts an adapter file's two matrices to the layout of the installed peft.

    Their roles change between releases of peft, while their product stays the same.
    """
    experts = layer.num_experts
    if experts == 1 or _is_swapped_in(written_by, layer) == _is_swapped(layer):
        return down, up
    new_down = up.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1)
    new_up = down.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1)
    return new_down, new_up


class AdaptedParameter(ParamWrapper):
    """An adapter on experts or on a router, which hands its factors to `run_experts` where it can.

    peft's forward makes an adapted copy of all experts, keeps it for backward, and finds its whole
    gradient.
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.disable_adapters or self.merged:
            return self.base_layer(*args, **kwargs)
        (adapter,) = self.active_adapters
        module = self.get_base_layer()
        down = self.lora_A[adapter].weight
        up = self.lora_B[adapter].weight
        left, right = parameter_factors(self, down, up)
        left = left * self.scaling[adapter]
        changes: dict[str, Any]
        if fused_experts(module) and calls_run_experts(module):
            outer_adapters = vars(module).get("adapters", {})
            changes = {"adapters": outer_adapters | {self.parameter_name: (left, right)}}
        else:
            changes = {self.parameter_name: add_small(self.get_param(), left @ right)}
        with overridden(module, **changes):
            return self.base_layer(*args, **kwargs)
