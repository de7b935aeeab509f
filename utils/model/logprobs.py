"""Log-probs of given tokens from hidden states, without ever holding the logits of all of them."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dschat.utils import log
from dschat.utils.errors import brief

CUDA_SLICE_LOGITS = 2**26
CPU_SLICE_LOGITS = 7 * 2**20  # under the 32 MiB above which glibc maps each allocation afresh
CPU_FEW_ROWS = 100


def slice_tokens(vocabulary: int, on_cuda: bool) -> int:
    return max(1, (CUDA_SLICE_LOGITS if on_cuda else CPU_SLICE_LOGITS) // vocabulary)


@cache
def _has_float32_results(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the card can multiply 16-bit matrices and keep the fp32 sums."""
    rows = torch.arange(256, device=device).view(16, 16).to(dtype)
    try:
        torch.testing.assert_close(torch.mm(rows, rows.T, out_dtype=torch.float32), rows.float() @ rows.float().T)
    except (RuntimeError, AssertionError) as error:
        log.warn(f"16-bit products with fp32 results failed their check ({brief(error)}); the head runs in fp32.")
        return False
    return True


def head_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With no gradients, and always in fp32: Pythia's logits pass 1,000, where bf16 moves in steps of 8."""
    if hidden.is_cuda and hidden.dtype != torch.float32 and _has_float32_results(hidden.dtype, hidden.device):
        logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        return logits if bias is None else logits.add_(bias)
    hidden, weight, bias = hidden.float(), weight.float(), None if bias is None else bias.float()
    # On CPU, oneDNN takes few rows by a wide matrix up to twice as fast as the default BLAS.
    if hidden.is_cpu and len(hidden) < CPU_FEW_ROWS and torch.backends.mkldnn.is_available():
        return torch.ops.aten.linear(hidden.to_mkldnn(), weight, bias).to_dense()  # ZeRO-3 replaces F.linear
    return F.linear(hidden, weight, bias)


class _WholeLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight  # the Parameter itself, as in `SlicedLogprobs`
        ctx.save_for_backward(hidden)
        return head_logits(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,), (_, weight_trains, bias_trains) = ctx.saved_tensors, ctx.needs_input_grad
        by_logits = gradients[0].to(hidden.dtype)
        by_weight = by_logits.T @ hidden if weight_trains else None
        return by_logits @ ctx.weight, by_weight, by_logits.sum(0) if bias_trains else None


class Float32Head(nn.Linear):
    """Gives fp32 logits wherever a model's own forward calls its head: on the plain path, and in `generate`."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == torch.float32:
            return super().forward(input)
        logits = _WholeLogits.apply(input.reshape(-1, input.shape[-1]), self.weight, self.bias)
        return logits.view(*input.shape[:-1], logits.shape[1])


def keep_logits_in_float32(head: nn.Module | None) -> None:
    if type(head) is nn.Linear:
        head.__class__ = Float32Head


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """In place. 0 is no cap."""
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _cap_slopes(capped: Tensor, cap: float) -> Tensor:
    return capped.square().mul_(-(cap**-2)).add_(1)


def log_distribution(logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
    """In fp32, over the ids below `vocabulary`: embeddings often have rows that are no token."""
    logits = logits[..., :vocabulary]
    return (logits if temperature == 1 else logits.float() / temperature).log_softmax(-1, dtype=torch.float32)


def whole_logprobs(logits: Tensor, targets: Tensor, vocabulary: int, temperature: float) -> tuple[Tensor, Tensor]:
    """The plain twin of `SlicedLogprobs`: log-probs and entropies."""
    logprobs = log_distribution(logits, vocabulary, temperature)
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)


class SlicedLogprobs(torch.autograd.Function):
    """Gives log-probs and, if asked, entropies.

    Under a frozen head, forward also finds each log-prob's slope in its hidden state, which backward only scales.
    Otherwise, and for the entropy's gradient, backward computes each slice's logits again.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        vocabulary: int, temperature: float, with_entropy: bool, cap: float = 0.0,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        step = slice_tokens(len(weight), hidden.is_cuda)
        chosen, entropy = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        slopes = torch.empty_like(hidden) if ctx.needs_input_grad[:3] == (True, False, False) else None
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = soft_cap(head_logits(hidden[rows], weight, bias), cap)
            cap_slopes = _cap_slopes(logits, cap) if cap and slopes is not None else None
            logprobs = log_distribution(logits, vocabulary, temperature)
            chosen[rows] = logprobs.gather(1, targets[rows, None])[:, 0]
            if with_entropy or slopes is not None:
                probs = torch.exp(logprobs, out=logits[:, :vocabulary])
            if with_entropy:
                entropy[rows] = -logprobs.mul_(probs).sum(1)
            if slopes is not None:  # negated, to save a pass
                probs.scatter_(1, targets[rows, None], chosen[rows, None].expm1())
                logits[:, vocabulary:] = 0
                logits = logits if cap_slopes is None else logits.mul_(cap_slopes)
                torch.mm(logits.to(weight.dtype), weight, out=slopes[rows])
        # ZeRO-3 swaps a Parameter's data between forward and backward, so keep the Parameters themselves.
        ctx.head, ctx.settings = (weight, bias), (vocabulary, temperature, cap, step)
        ctx.save_for_backward(hidden, targets, entropy, slopes)
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, targets, entropy, slopes = ctx.saved_tensors
        (weight, bias), (vocabulary, temperature, cap, step) = ctx.head, ctx.settings
        by_chosen = (torch.zeros_like(entropy) if gradients[0] is None else gradients[0])[:, None] / temperature
        by_hidden = torch.empty_like(hidden)
        if slopes is not None and gradients[1] is None:
            return torch.mul(slopes, -by_chosen, out=by_hidden), *[None] * 7
        by_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        by_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for start in range(0, len(hidden), step):
            rows = slice(start, start + step)
            logits = soft_cap(head_logits(hidden[rows], weight, bias), cap)
            logprobs = log_distribution(logits, vocabulary, temperature)
            factor = -by_chosen[rows]
            if gradients[1] is not None:
                factor = factor - gradients[1][rows, None] / temperature * (logprobs + entropy[rows, None])
            by_logits = logprobs.exp_().mul_(factor).scatter_add_(1, targets[rows, None], by_chosen[rows])
            if cap:
                by_logits *= _cap_slopes(logits[:, :vocabulary], cap)
            # The fast matrix kernels want the weight's type and full width.
            if logits.dtype != weight.dtype:
                logits = torch.empty_like(logits, dtype=weight.dtype)
            logits[:, :vocabulary], logits[:, vocabulary:] = by_logits, 0
            torch.mm(logits, weight, out=by_hidden[rows])
            if by_weight is not None:
                by_weight.addmm_(logits.T, hidden[rows])
            if by_bias is not None:
                by_bias += logits.sum(0)
        return by_hidden, by_weight, by_bias, *[None] * 5
