"""Faster products for a decode step on CPU, where BLAS handles few columns far better than few rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType

from torch import Tensor, nn

from dschat.utils.overriding import overridden

FEW_ROWS = range(8, 33)  # outside these, the usual order was as fast or faster


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    rows = input.reshape(-1, input.shape[-1])
    if len(rows) not in FEW_ROWS:
        return nn.Linear.forward(layer, input)
    output = (layer.weight @ rows.T).T.contiguous().view(*input.shape[:-1], -1)
    return output if layer.bias is None else output.add_(layer.bias)


@contextmanager
def weights_first(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in model.modules():
            if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.element_size() == 4:
                stack.enter_context(overridden(layer, forward=MethodType(_forward, layer)))
        yield
