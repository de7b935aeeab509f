"""A mixture of experts: which weights are its experts and routers, and a forward for them that takes adapters.

transformers keeps all of a layer's experts in one tensor, and calls a registered function to run them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.integrations.moe import ExpertsInterface

from dschat.utils.model.families import text_config
from dschat.utils.model.four_bit import FourBitProduct, is_four_bit, quantize
from dschat.utils.overriding import overridden

NAME = "dschat"
ROUTERS = ("gate", "router")  # their names, beside the experts
RANK_MULTIPLE = 8  # grouped products need rows of whole 16 bytes
_is_in_graph = ContextVar("is_in_graph", default=False)

Factors = tuple[Tensor, Tensor]  # their product is what an adapter adds to a weight, expert by expert
Multiply = Callable[[Tensor, Tensor], Tensor]


def has_experts(config: PreTrainedConfig) -> bool:
    return any(value for name, value in text_config(config).to_dict().items() if name.endswith("experts"))


def routed_modules(model: nn.Module) -> set[nn.Module]:
    """The experts and routers, with all that is inside them. A shared expert is an ordinary layer."""
    found: set[nn.Module] = set()
    for block in model.modules():
        children = dict(block.named_children())
        experts = [own for name, own in children.items() if name == "experts" or type(own).__name__.endswith("Experts")]
        routers = [children[name] for name in ROUTERS if name in children]
        found.update(module for part in experts + routers if experts for module in part.modules())
    return found


def fused_experts(model: nn.Module) -> list[Any]:
    """The modules that call a registered function."""
    return [module for module in model.modules() if hasattr(module, "is_transposed") and hasattr(module, "has_gate")]


def expert_matrices(module: Any) -> list[nn.Parameter]:
    return [module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj]


def groups_without_waiting(hidden: Tensor) -> bool:
    """Elsewhere on CUDA, torch's grouped product reads the groups' sizes on the host."""
    return hidden.dtype == torch.bfloat16 and torch.cuda.get_device_capability(hidden.device)[0] in (9, 10)


@contextmanager
def in_graph() -> Iterator[None]:
    """Around a step that must never wait for the host."""
    before = _is_in_graph.set(True)
    try:
        yield
    finally:
        _is_in_graph.reset(before)


def _expert_mlp(module: Any, inputs: Tensor, multiply: Multiply, bias_of: Callable[[Tensor], Tensor]) -> Tensor:
    adapters: Mapping[str, Factors] = vars(module).get("adapters", {})

    def layer(name: str, inputs: Tensor) -> Tensor:
        weight = getattr(module, name)
        if is_four_bit(weight):
            outputs = FourBitProduct.apply(inputs, weight, module.is_transposed, multiply)
        else:
            outputs = multiply(inputs, weight if module.is_transposed else weight.mT)
        if name in adapters:
            left, right = adapters[name]
            down, up = (left.mT, right.mT) if module.is_transposed else (right, left)
            extra = -down.shape[1] % RANK_MULTIPLE
            down, up = F.pad(down, (0, 0, 0, extra)).contiguous(), F.pad(up, (0, extra)).contiguous()
            outputs = outputs + multiply(multiply(inputs, down.mT), up.mT)
        return outputs + bias_of(getattr(module, f"{name}_bias")) if module.has_bias else outputs

    if module.has_gate:
        return layer("down_proj", module._apply_gate(layer("gate_up_proj", inputs)))
    return layer("down_proj", module.act_fn(layer("up_proj", inputs)))


def _by_groups(module: Any, hidden: Tensor, chosen: Tensor) -> Tensor:
    experts, order = chosen.flatten().sort(stable=True)
    numbers = torch.arange(module.num_experts, device=hidden.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)

    def multiply(inputs: Tensor, weight: Tensor) -> Tensor:
        # The plan traces this on the meta device, where the grouped product takes only bf16.
        return inputs @ weight[0] if inputs.is_meta else F.grouped_mm(inputs, weight, offs=ends)

    outputs = _expert_mlp(module, hidden[order // chosen.shape[1]], multiply, lambda bias: bias[experts])
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
    return outputs.index_select(0, places).view(*chosen.shape, -1)


def _by_all(module: Any, hidden: Tensor, chosen: Tensor) -> Tensor:
    """Every expert for every token. A decode step with some dozens of rows must read nearly all of them anyway."""
    outputs = _expert_mlp(module, hidden.expand(module.num_experts, -1, -1), torch.bmm, lambda bias: bias[:, None])
    return outputs[chosen, torch.arange(len(hidden), device=hidden.device)[:, None]]


def run_experts(module: Any, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`chosen` and `weights` are [tokens, experts for each]."""
    is_dense = _is_in_graph.get() and not groups_without_waiting(hidden)
    outputs = (_by_all if is_dense else _by_groups)(module, hidden, chosen)
    return torch.bmm(weights[:, None].to(outputs.dtype), outputs)[:, 0]


ExpertsInterface.register(NAME, run_experts)


def experts_run_by(config: PreTrainedConfig, name: str = NAME) -> AbstractContextManager[None]:
    return overridden(config, _experts_implementation_internal=name)


def uses_own_experts(module: Any) -> bool:
    return is_four_bit(module.down_proj) or module.config._experts_implementation == NAME


def quantize_experts(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Only our forward reads the codes, so it then runs on the plain path too."""
    for module in fused_experts(model):
        module.forward = partial(run_experts, module)
        for matrix in expert_matrices(module):
            quantize(matrix, dtype, device)
