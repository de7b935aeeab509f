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
CPU_FEW_ROWS = 100  # with fewer rows than this, oneDNN computes the logits


def slice_tokens(vocabulary: int, on_cuda: bool) -> int:
    """Returns for how many tokens the logits are computed at once."""
    slice_logits = CUDA_SLICE_LOGITS if on_cuda else CPU_SLICE_LOGITS
    return max(1, slice_logits // vocabulary)


@cache
def _has_float32_results(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the card can multiply 16-bit matrices and keep the fp32 sums."""
    rows = torch.arange(256, device=device).view(16, 16).to(dtype)
    try:
        product = torch.mm(rows, rows.T, out_dtype=torch.float32)
        torch.testing.assert_close(product, rows.float() @ rows.float().T)
    except (RuntimeError, AssertionError) as error:
        log.warn(f"16-bit products with fp32 results failed their check ({brief(error)}); the head runs in fp32.")
        return False
    return True


def head_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes logits without gradients, and always in fp32.

    Pythia's logits pass 1,000, where bf16 moves in steps of 8.
    """
    is_16_bit_cuda = hidden.is_cuda and hidden.dtype != torch.float32
    if is_16_bit_cuda and _has_float32_results(hidden.dtype, hidden.device):
        logits = torch.mm(hidden, weight.T, out_dtype=torch.float32)
        return logits if bias is None else logits.add_(bias)
    hidden = hidden.float()
    weight = weight.float()
    if bias is not None:
        bias = bias.float()
    # On CPU, oneDNN takes few rows by a wide matrix up to twice as fast as the default BLAS.
    if hidden.is_cpu and len(hidden) < CPU_FEW_ROWS and torch.backends.mkldnn.is_available():
        # The operator is called directly, because ZeRO-3 replaces F.linear.
        return torch.ops.aten.linear(hidden.to_mkldnn(), weight, bias).to_dense()
    return F.linear(hidden, weight, bias)


class _WholeLogits(torch.autograd.Function):
    """`head_logits` with a backward, which runs in the type of the hidden states."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # ZeRO-3 swaps a Parameter's data between forward and backward, so keep the Parameter.
        ctx.weight = weight
        ctx.save_for_backward(hidden)
        return head_logits(hidden, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (hidden,) = ctx.saved_tensors
        _, weight_trains, bias_trains = ctx.needs_input_grad
        grad_logits = gradients[0].to(hidden.dtype)
        grad_weight = grad_logits.T @ hidden if weight_trains else None
        grad_hidden = grad_logits @ ctx.weight
        grad_bias = grad_logits.sum(0) if bias_trains else None
        return grad_hidden, grad_weight, grad_bias


class Float32Head(nn.Linear):
    """A head that gives fp32 logits to the model's stock forward: the plain path and `generate`."""

    def forward(self, input: Tensor) -> Tensor:
        if input.dtype == torch.float32:
            return super().forward(input)
        logits = _WholeLogits.apply(input.reshape(-1, input.shape[-1]), self.weight, self.bias)
        return logits.view(*input.shape[:-1], logits.shape[1])


def keep_logits_in_float32(head: nn.Module | None) -> None:
    if type(head) is nn.Linear:
        head.__class__ = Float32Head


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """Squashes the logits into (-cap, cap), in place. A cap of 0 leaves them as they are."""
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def _cap_slopes(capped: Tensor, cap: float) -> Tensor:
    """Returns the derivative of `soft_cap`, given its result."""
    return capped.square().mul_(-(cap**-2)).add_(1)


def log_distribution(logits: Tensor, vocabulary: int, temperature: float) -> Tensor:
    """Returns fp32 log-probs of the ids below `vocabulary`: embeddings often have unused rows."""
    logits = logits[..., :vocabulary]
    if temperature != 1:
        logits = logits.float() / temperature
    return logits.log_softmax(-1, dtype=torch.float32)


def whole_logprobs(logits: Tensor, targets: Tensor, vocabulary: int, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns the targets' log-probs and the entropies. It is the plain twin of `SlicedLogprobs`."""
    logprobs = log_distribution(logits, vocabulary, temperature)
    target_logprobs = logprobs.gather(1, targets[:, None])[:, 0]
    entropy = -(logprobs.exp() * logprobs).sum(1)
    return target_logprobs, entropy


class SlicedLogprobs(torch.autograd.Function):
    """Computes the targets' log-probs and, if asked, the entropies, a slice of tokens at a time.

    Under a frozen head, forward also finds each log-prob's slope in its hidden state, which
    backward only scales. Otherwise, and for the entropy's gradient, backward computes each slice's
    logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        vocabulary: int,
        temperature: float,
        with_entropy: bool,
        cap: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        slice_size = slice_tokens(len(weight), hidden.is_cuda)
        target_logprobs = hidden.new_zeros(len(hidden), dtype=torch.float32)
        entropy = hidden.new_zeros(len(hidden), dtype=torch.float32)
        only_hidden_needs_grad = ctx.needs_input_grad[:3] == (True, False, False)
        slopes = torch.empty_like(hidden) if only_hidden_needs_grad else None
        for start in range(0, len(hidden), slice_size):
            rows = slice(start, start + slice_size)
            logits = soft_cap(head_logits(hidden[rows], weight, bias), cap)
            cap_slopes = _cap_slopes(logits, cap) if cap and slopes is not None else None
            logprobs = log_distribution(logits, vocabulary, temperature)
            target_logprobs[rows] = logprobs.gather(1, targets[rows, None])[:, 0]
            if with_entropy or slopes is not None:
                probs = torch.exp(logprobs, out=logits[:, :vocabulary])  # overwrites the logits
            if with_entropy:
                entropy[rows] = -logprobs.mul_(probs).sum(1)
            if slopes is not None:
                # `logits` becomes probs - one_hot(target). That negates the slopes, but saves a pass.
                probs.scatter_(1, targets[rows, None], target_logprobs[rows, None].expm1())
                logits[:, vocabulary:] = 0
                if cap_slopes is not None:
                    logits.mul_(cap_slopes)
                torch.mm(logits.to(weight.dtype), weight, out=slopes[rows])
        # ZeRO-3 swaps a Parameter's data between forward and backward, so keep the Parameters.
        ctx.head = (weight, bias)
        ctx.settings = (vocabulary, temperature, cap, slice_size)
        ctx.save_for_backward(hidden, targets, entropy, slopes)
        ctx.set_materialize_grads(False)
        return target_logprobs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_logprobs, grad_entropy = gradients
        hidden, targets, entropy, slopes = ctx.saved_tensors
        weight, bias = ctx.head
        vocabulary, temperature, cap, slice_size = ctx.settings
        no_gradients = (None,) * 5  # the targets and the four settings have none

        if grad_logprobs is None:
            grad_logprobs = torch.zeros_like(entropy)
        grad_targets = grad_logprobs[:, None] / temperature
        grad_hidden = torch.empty_like(hidden)
        if slopes is not None and grad_entropy is None:
            torch.mul(slopes, -grad_targets, out=grad_hidden)
            return grad_hidden, None, None, *no_gradients

        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for start in range(0, len(hidden), slice_size):
            rows = slice(start, start + slice_size)
            logits = soft_cap(head_logits(hidden[rows], weight, bias), cap)
            logprobs = log_distribution(logits, vocabulary, temperature)
            # A logit's gradient is its probability times `factor`, plus `grad_targets` at the target.
            factor = -grad_targets[rows]
            if grad_entropy is not None:
                factor = factor - grad_entropy[rows, None] / temperature * (logprobs + entropy[rows, None])
            grad_logits = logprobs.exp_().mul_(factor)
            grad_logits.scatter_add_(1, targets[rows, None], grad_targets[rows])
            if cap:
                grad_logits *= _cap_slopes(logits[:, :vocabulary], cap)
            # The fast matrix kernels want the weight's type and full width. From here on, `logits`
            # is a buffer that holds the gradient in that form.
            if logits.dtype != weight.dtype:
                logits = torch.empty_like(logits, dtype=weight.dtype)
            logits[:, :vocabulary] = grad_logits
            logits[:, vocabulary:] = 0
            torch.mm(logits, weight, out=grad_hidden[rows])
            if grad_weight is not None:
                grad_weight.addmm_(logits.T, hidden[rows])
            if grad_bias is not None:
                grad_bias += logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, *no_gradients
