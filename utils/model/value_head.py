"""The critic for an actor whose tokens the reward model does not share: a line through its hidden states."""

import torch
from torch import Tensor, nn


class ValueHead(nn.Module):
    """A linear critic over the actor's hidden states.

    It standardises each feature, because raw hidden states can be large enough to make it diverge.
    """

    mean: Tensor
    deviation: Tensor
    is_calibrated: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(1))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("deviation", torch.ones(width))
        self.register_buffer("is_calibrated", torch.tensor(False))

    @torch.no_grad()
    def calibrate(self, mean: Tensor, deviation: Tensor, mean_return: float) -> None:
        """Fixes the features' statistics, and starts the bias at the mean return."""
        self.mean.copy_(mean)
        self.deviation.copy_(torch.where(deviation > 1e-6, deviation, 1))
        self.bias.fill_(mean_return)
        self.is_calibrated.fill_(True)

    def forward(self, hidden: Tensor) -> Tensor:
        return ((hidden.float() - self.mean) / self.deviation) @ self.weight + self.bias
