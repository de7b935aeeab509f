"""Start-up check of the sliced head, which also measures any scale and soft cap that a model puts on its logits."""

import torch
from torch import Tensor, nn

from dschat.utils.model.logprobs import Float32Head
from dschat.utils.model.packed import LanguageModel, Paths
from dschat.utils.model.probes import plain_hidden, probe_texts, require_close_logits
from dschat.utils.overriding import overridden

SMALL, HUGE = 2.0**-12, 2.0**40


def has_plain_head(model: LanguageModel) -> bool:
    """Whether a linear layer is all that follows the backbone."""
    known = {*model.backbone.parameters(), *model.head.parameters()}
    return type(model.head) in (nn.Linear, Float32Head) and known.issuperset(model.model.parameters())


def head_paths(model: LanguageModel) -> Paths:
    """Chosen values take the place of the head's outputs, so that no rounding in 16 bits can hide a cap."""
    if type(model.head) not in (nn.Linear, Float32Head):
        raise NotImplementedError("its head is not a plain linear layer")
    text, head_inputs = probe_texts(model)[0], []
    ids, (hidden,) = torch.tensor([text], device=model.device), plain_hidden(model, [text])
    chosen = torch.linspace(-100, 100, len(text), device=model.device)
    chosen[0], chosen[1] = SMALL, HUGE

    def logits() -> Tensor:
        return model.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0]

    def give_chosen(input: Tensor) -> Tensor:
        head_inputs.append(input.reshape(hidden.shape).float())
        return chosen[:, None].repeat(1, model.head.out_features).view(*input.shape[:-1], -1)

    with overridden(model.head, forward=give_chosen):
        shaped = logits()[:, 0].float()
    after, largest = float(shaped[0]) / SMALL, float(shaped[1])
    cap = largest if largest < after * HUGE / 2 else 0.0
    with overridden(model, paths=Paths(logit_scale=after, logit_cap=cap)):
        if not (after > 0 and torch.allclose(model.scaled_and_capped(chosen), shaped, rtol=1e-4, atol=1e-4)):
            raise NotImplementedError("it changes its logits by more than a scale and a soft cap")
    before = float((head_inputs[0] * hidden).sum() / hidden.float().square().sum())  # some scale the head's input
    scale = 1.0 if abs(before * after - 1) < 1e-5 else before * after
    with overridden(model, paths=Paths(sliced_head=True, logit_scale=scale, logit_cap=cap)):
        require_close_logits(model.logits(hidden), logits(), model.model.dtype)
        return model.paths
