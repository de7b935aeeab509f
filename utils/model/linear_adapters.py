"""The forward of an adapter on a linear layer.

peft adds the adapter's output to the layer's, which is in 16 bits already, and so rounds a young adapter away.
"""

from typing import Any

from peft.tuners import lora
from torch import Tensor

from dschat.utils.model.small_sums import add_small


class AdaptedLinear(lora.Linear):
    """A LoRA layer that adds the adapter's output with stochastic rounding.

    It calls its parts as modules, so they may have a bias, be sharded, be in 4 bits, or be stored
    transposed.
    """

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged:
            return self.base_layer(input, *args, **kwargs)
        return add_small(self.base_layer(input, *args, **kwargs), self.adapter_output(input))

    def adapter_output(self, input: Tensor) -> Tensor:
        (adapter,) = self.active_adapters
        low_rank = self.lora_A[adapter](self.lora_dropout[adapter](input))
        return self.lora_B[adapter](low_rank * self.scaling[adapter])
