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
from dschat.utils.model.small_sums import add_small
from dschat.utils.overriding import overridden

NAME = "dschat"
ROUTERS = ("gate", "router")  # what a router is called in the block that holds the experts
RANK_MULTIPLE = 8  # grouped products need rows of whole 16 bytes
_is_in_graph = ContextVar("is_in_graph", default=False)

Factors = tuple[Tensor, Tensor]  # their product is what an adapter adds to a weight, expert by expert
Multiply = Callable[[Tensor, Tensor], Tensor]  # multiplies each input by its expert's matrix


def has_experts(config: PreTrainedConfig) -> bool:
    settings = text_config(config).to_dict()
    return any(value for name, value in settings.items() if name.endswith("experts"))


def _is_experts(name: str, module: nn.Module) -> bool:
    return name == "experts" or type(module).__name__.endswith("Experts")


def routed_modules(model: nn.Module) -> set[nn.Module]:
    """Returns the experts and routers, with all inside them. A shared expert is an ordinary layer."""
    found: set[nn.Module] = set()
    for block in model.modules():
        children = dict(block.named_children())
        experts = [child for name, child in children.items() if _is_experts(name, child)]
        if not experts:
            continue
        routers = [children[name] for name in ROUTERS if name in children]
        for part in experts + routers:
            found.update(part.modules())
    return found


def fused_experts(model: nn.Module) -> list[Any]:
    """Returns the modules that hold all of a layer's experts and call a registered function."""
    found = []
    for module in model.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "has_gate"):
            found.append(module)
    return found


def expert_matrices(module: Any) -> list[nn.Parameter]:
    up_proj = module.gate_up_proj if module.has_gate else module.up_proj
    return [up_proj, module.down_proj]


def _grouped_mm_needs_no_sync(hidden: Tensor) -> bool:
    """In other types and on other cards, torch's grouped product reads group sizes on the host."""
    if hidden.dtype != torch.bfloat16:
        return False
    major, _ = torch.cuda.get_device_capability(hidden.device)
    return major in (9, 10)


@contextmanager
def in_graph() -> Iterator[None]:
    """Marks a step that a CUDA graph may capture, in which the experts must not sync with the host."""
    token = _is_in_graph.set(True)
    try:
        yield
    finally:
        _is_in_graph.reset(token)


def _padded_factors(factors: Factors, is_transposed: bool) -> Factors:
    """Returns an adapter's down and up projections, with the rank padded for the grouped product."""
    left, right = factors
    if is_transposed:
        down = left.mT
        up = right.mT
    else:
        down = right
        up = left
    padding = -down.shape[1] % RANK_MULTIPLE
    return F.pad(down, (0, 0, 0, padding)).contiguous(), F.pad(up, (0, padding)).contiguous()


def _expert_mlp(module: Any, inputs: Tensor, multiply: Multiply, bias_of: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs the experts' MLP. `multiply` and `bias_of` know which expert each input goes to."""
    adapters: Mapping[str, Factors] = vars(module).get("adapters", {})

    def project(name: str, inputs: Tensor) -> Tensor:
        weight = getattr(module, name)
        if is_four_bit(weight):
            outputs = FourBitProduct.apply(inputs, weight, module.is_transposed, multiply)
        else:
            outputs = multiply(inputs, weight if module.is_transposed else weight.mT)
        if name in adapters:
            down, up = _padded_factors(adapters[name], module.is_transposed)
            outputs = add_small(outputs, multiply(multiply(inputs, down.mT), up.mT))
        if module.has_bias:
            return outputs + bias_of(getattr(module, f"{name}_bias"))
        return outputs

    if module.has_gate:
        return project("down_proj", module._apply_gate(project("gate_up_proj", inputs)))
    return project("down_proj", module.act_fn(project("up_proj", inputs)))


def _zero_for_idle_experts(ends: Tensor, gradient: Tensor) -> Tensor:
    """On Blackwell, the grouped product does not write the gradient of an expert with no token."""
    is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0
    return gradient.masked_fill_(is_idle[:, None, None], 0)


def _run_grouped(module: Any, hidden: Tensor, expert_ids: Tensor) -> Tensor:
    """Sorts the tokens by expert, and runs each expert on its group."""
    sorted_ids, order = expert_ids.flatten().sort(stable=True)
    all_ids = torch.arange(module.num_experts, device=hidden.device)
    group_ends = torch.searchsorted(sorted_ids, all_ids, right=True, out_int32=True)

    def multiply(inputs: Tensor, weight: Tensor) -> Tensor:
        if inputs.is_meta:
            # The planner traces on the meta device, where the grouped product takes only bf16.
            return inputs @ weight[0]
        if weight.requires_grad and torch.is_grad_enabled():
            weight = weight.view_as(weight)  # a hook on a view ends with this pass
            weight.register_hook(partial(_zero_for_idle_experts, group_ends))
        return F.grouped_mm(inputs, weight, offs=group_ends)

    top_k = expert_ids.shape[1]
    outputs = _expert_mlp(module, hidden[order // top_k], multiply=multiply, bias_of=lambda bias: bias[sorted_ids])
    inverse_order = torch.empty_like(order)
    inverse_order.scatter_(0, order, torch.arange(len(order), device=order.device))
    return outputs.index_select(0, inverse_order).view(*expert_ids.shape, -1)


def _run_dense(module: Any, hidden: Tensor, expert_ids: Tensor) -> Tensor:
    """Runs every expert on every token, and keeps the outputs that the router chose.

    A decode step with some dozens of rows must read nearly all experts anyway.
    """
    inputs = hidden.expand(module.num_experts, -1, -1)
    outputs = _expert_mlp(module, inputs, multiply=torch.bmm, bias_of=lambda bias: bias[:, None])
    tokens = torch.arange(len(hidden), device=hidden.device)
    return outputs[expert_ids, tokens[:, None]]


def run_experts(module: Any, hidden: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """Mixes the outputs of each token's experts. `expert_ids` and `weights` are [tokens, top_k]."""
    if _is_in_graph.get() and not _grouped_mm_needs_no_sync(hidden):
        outputs = _run_dense(module, hidden, expert_ids)
    else:
        outputs = _run_grouped(module, hidden, expert_ids)
    return torch.bmm(weights[:, None].to(outputs.dtype), outputs)[:, 0]


ExpertsInterface.register(NAME, run_experts)


def experts_run_by(config: PreTrainedConfig, name: str = NAME) -> AbstractContextManager[None]:
    """Inside this block the model runs its experts by the function registered under `name`."""
    return overridden(config, _experts_implementation_internal=name)


def calls_run_experts(module: Any) -> bool:
    """Whether `run_experts` is this module's forward at present, rather than transformers'."""
    return is_four_bit(module.down_proj) or module.config._experts_implementation == NAME


def quantize_experts(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Only `run_experts` reads 4-bit experts, so it becomes their forward on the plain path too."""
    for module in fused_experts(model):
        module.forward = partial(run_experts, module)
        for matrix in expert_matrices(module):
            quantize(matrix, dtype, device)
