"""Adapters on weights that belong to no linear layer: a layer's experts, or its router."""

from typing import Any

from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor

from dschat.utils.model.experts import Factors, fused_experts, uses_own_experts
from dschat.utils.overriding import overridden


def parameter_factors(layer: Any, down: Tensor, up: Tensor) -> Factors:
    """From peft's layout, in which the experts' matrices are joined along the rank."""
    if layer.num_experts == 1:
        return up, down
    down, up = down.unflatten(0, (layer.num_experts, -1)), up.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
    return (up, down) if getattr(layer, "_did_swap_in_out_features", False) else (down.mT, up.mT)


class AdaptedParameter(ParamWrapper):
    """peft's own forward makes an adapted copy of all experts, keeps it for backward, and finds its whole gradient."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.disable_adapters or self.merged:
            return self.base_layer(*args, **kwargs)
        (adapter,), owner = self.active_adapters, self.get_base_layer()
        left, right = parameter_factors(self, self.lora_A[adapter].weight, self.lora_B[adapter].weight)
        left = left * self.scaling[adapter]
        changes: dict[str, Any]
        if fused_experts(owner) and uses_own_experts(owner):
            changes = {"adapters": vars(owner).get("adapters", {}) | {self.parameter_name: (left, right)}}
        else:
            changes = {self.parameter_name: self.get_param() + left @ right}
        with overridden(owner, **changes):
            return self.base_layer(*args, **kwargs)
