"""Start-up check of the sliced head, which also measures any scale and soft cap that a model puts on its logits."""

import torch
from torch import Tensor, nn

from dschat.utils.model.checks.probes import plain_hidden, probe_texts, require_close_logits
from dschat.utils.model.logprobs import Float32Head
from dschat.utils.model.packed import LanguageModel, Paths
from dschat.utils.overriding import overridden

SMALL = 2.0**-12  # a logit that no cap changes, so it shows the scale
HUGE = 2.0**40  # a logit that any cap saturates, so it shows the cap


def has_plain_head(model: LanguageModel) -> bool:
    """Whether a linear layer is all that follows the backbone."""
    known = {*model.backbone.parameters(), *model.head.parameters()}
    return type(model.head) in (nn.Linear, Float32Head) and known.issuperset(model.model.parameters())


def _stock_logits(model: LanguageModel, ids: Tensor) -> Tensor:
    return model.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]


def _run_with_head_outputs(model: LanguageModel, ids: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Runs the stock model with a head that gives each token its value in `outputs`, for all ids.

    Returns what the head was given, and the logit that the model made of each value.
    """
    head_inputs = []

    def fake_head(input: Tensor) -> Tensor:
        head_inputs.append(input.float())
        return outputs[:, None].repeat(1, model.head.out_features).view(*input.shape[:-1], -1)

    with overridden(model.head, forward=fake_head):
        logits = _stock_logits(model, ids)[:, 0].float()
    return head_inputs[0], logits


def head_paths(model: LanguageModel) -> Paths:
    """Returns the paths with the sliced head and the model's scale and cap, or raises if it fails.

    Known values take the place of the head's outputs, so that no rounding in 16 bits can hide a cap.
    """
    if type(model.head) not in (nn.Linear, Float32Head):
        raise NotImplementedError("its head is not a plain linear layer")
    text = probe_texts(model)[0]
    ids = torch.tensor([text], device=model.device)
    (hidden,) = plain_hidden(model, [text])
    head_outputs = torch.linspace(-100, 100, len(text), device=model.device)
    head_outputs[0] = SMALL
    head_outputs[1] = HUGE
    head_input, logits = _run_with_head_outputs(model, ids, head_outputs)

    output_scale = float(logits[0]) / SMALL
    largest = float(logits[1])
    cap = largest if largest < output_scale * HUGE / 2 else 0.0
    with overridden(model, paths=Paths(logit_scale=output_scale, logit_cap=cap)):
        is_explained = output_scale > 0 and torch.allclose(
            model.scaled_and_capped(head_outputs), logits, rtol=1e-4, atol=1e-4
        )
    if not is_explained:
        raise NotImplementedError("it changes its logits by more than a scale and a soft cap")

    # Some models scale the head's input instead.
    head_input = head_input.reshape(hidden.shape)
    input_scale = float((head_input * hidden).sum() / hidden.float().square().sum())
    scale = input_scale * output_scale
    if abs(scale - 1) < 1e-5:
        scale = 1.0
    with overridden(model, paths=Paths(sliced_head=True, logit_scale=scale, logit_cap=cap)):
        require_close_logits(model.logits(hidden), _stock_logits(model, ids), model.model.dtype)
        return model.paths
