"""The work of a model's passes. The plan, the choice of drafts and the benchmark's floor all count by this."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from dschat.utils.model.experts import expert_matrices, fused_experts
from dschat.utils.model.families import layers_of, text_config
from dschat.utils.model.four_bit import is_four_bit
from dschat.utils.model.lora import is_adapter
from dschat.utils.model.packed import LanguageModel, PackedModel
from dschat.utils.model.rates import Work
from dschat.utils.model.states import RECURRENT

# The bytes that are moved for one logit, to take a log-prob and to draw a token.
BYTES_PER_LOGIT = 20
BYTES_PER_DRAWN_LOGIT = 40
# A weight in 4 bits is read, written out in 16 bits and read again.
BYTES_PER_FOUR_BIT_WEIGHT = 4.5


class Text(NamedTuple):
    """The tokens of some passes. One that several rows share counts once."""

    tokens: float
    read: float  # of those, the ones whose next token is predicted
    span: float  # the keys that a token attends to, on average
    passes: float = 1


def _elements(parameters: Iterable[Tensor]) -> int:
    """Also of those that are sharded, or packed into 4 bits."""
    return sum(2 * each.nbytes if is_four_bit(each) else getattr(each, "ds_numel", each.numel()) for each in parameters)


def _over_span(by_window: Mapping[int, int], span: float) -> float:
    return sum(amount * min(span, window or span) for window, amount in by_window.items() if window != RECURRENT)


@dataclass(frozen=True)
class ModelCost:
    """What a model's work is counted from. The first five are elements of weights."""

    dense: int  # in the layers, apart from experts and adapters
    head: int = 0
    experts: int = 0
    adapters: int = 0
    trained: float = 0  # of those in the layers that a token meets, the ones that get gradients
    trains_head: bool = False
    routed_share: float = 1.0  # of the experts, that one token uses
    vocabulary: int = 0
    itemsize: int = 2
    is_four_bit: bool = False
    # By sliding window: for a token, and for a pair of a query and a key.
    cache_bytes: Mapping[int, int] = field(default_factory=dict)
    attention_flops: Mapping[int, int] = field(default_factory=dict)
    # What a forward pass does beside its products. Only the plan traces these.
    other_bytes: float = 0  # for a token
    operations: float = 0

    @staticmethod
    def of(model: PackedModel, cache_bytes: Mapping[int, int], attention_flops: Mapping[int, int]) -> "ModelCost":
        modules = fused_experts(model)
        experts = {matrix for module in modules for matrix in expert_matrices(module)}
        routed_share = 1.0
        if modules:
            all_experts = modules[0].num_experts
            routed_share = getattr(text_config(model.model.config), "num_experts_per_tok", all_experts) / all_experts
        in_layers = dict(layers_of(model.model).named_parameters())
        adapters = {parameter for name, parameter in in_layers.items() if is_adapter(name)}
        trained = {parameter for parameter in in_layers.values() if parameter.requires_grad}
        head = [model.head.weight] if isinstance(model, LanguageModel) else []
        return ModelCost(
            dense=_elements(set(in_layers.values()) - experts - adapters),
            head=_elements(head),
            experts=_elements(experts),
            adapters=_elements(adapters),
            trained=_elements(trained - experts) + routed_share * _elements(trained & experts),
            trains_head=any(weight.requires_grad for weight in head),
            routed_share=routed_share,
            vocabulary=model.vocabulary if isinstance(model, LanguageModel) else 0,
            itemsize=model.model.dtype.itemsize,
            is_four_bit=model.spec.four_bit,
            cache_bytes=cache_bytes,
            attention_flops=attention_flops,
        )

    def weight_bytes(self, tokens: float) -> float:
        """What a pass of so many tokens reads. More tokens use more of the experts."""
        experts_used = 1 - (1 - self.routed_share) ** tokens
        per_weight = BYTES_PER_FOUR_BIT_WEIGHT if self.is_four_bit else self.itemsize
        return (self.dense + experts_used * self.experts) * per_weight + self.head * self.itemsize

    def cached_bytes(self, length: float) -> float:
        """What a decode step moves of one row's cache. Recurrent states are read and written."""
        return _over_span(self.cache_bytes, length) + 2 * self.cache_bytes.get(RECURRENT, 0)

    def _flops(self, text: Text, with_adapters: bool) -> float:
        per_token = self.dense + self.routed_share * self.experts + (self.adapters if with_adapters else 0)
        return 2 * (per_token * text.tokens + self.head * text.read)

    def forward(self, text: Text, with_adapters: bool = True) -> Work:
        weights = text.passes * self.weight_bytes(text.tokens / max(1, text.passes))
        return Work(
            flops=self._flops(text, with_adapters),
            attention_flops=text.tokens * _over_span(self.attention_flops, text.span),
            bytes=weights + text.tokens * self.other_bytes + text.read * self.vocabulary * BYTES_PER_LOGIT,
            launches=text.passes * self.operations,
        )

    def training(self, text: Text) -> Work:
        """Forward and backward. Each product is done again for its input's gradient, and once more if it trains."""
        forward = self.forward(text)
        trained_head = self.head if self.trains_head else 0
        return forward + Work(
            flops=forward.flops + 2 * (self.trained * text.tokens + trained_head * text.read),
            attention_flops=2 * forward.attention_flops,
            bytes=1.5 * forward.bytes,
            launches=1.5 * forward.launches,
        )

    def decode_step(self, rows: float, mean_length: float, width: int = 1) -> Work:
        """Each row feeds `width` tokens. Attention is bound by reading the cache, so its products are left out."""
        tokens = rows * width
        per_token = self.other_bytes + self.vocabulary * BYTES_PER_DRAWN_LOGIT
        return Work(
            flops=self._flops(Text(tokens, tokens, mean_length), with_adapters=False),
            bytes=self.weight_bytes(tokens) + rows * self.cached_bytes(mean_length) + tokens * per_token,
            launches=self.operations,
        )
