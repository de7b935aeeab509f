"""Whether drafts pay. That is decided by counts, never by a clock, so a run can be repeated bit for bit.

A step's *width* is the tokens that each row feeds: its last one, and a draft of the next.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from dschat.utils.model.experts import expert_matrices, fused_experts
from dschat.utils.model.families import text_config
from dschat.utils.model.four_bit import is_four_bit
from dschat.utils.model.packed import LanguageModel
from dschat.utils.model.states import RECURRENT, LayerStates

WIDTHS = (1, 2, 4)
# So many tokens' products take as long as reading the weights does. These are rough ratios of a device's two rates.
TOKENS_PER_READ = {"cuda": 200, "cpu": 8}
MOST_STEP_TOKENS = {"cuda": 512, "cpu": 32}  # past these a step is bound by its products, so no draft is tried
DRAW_BYTES_PER_LOGIT = 40
LEAST_GAIN = 1.05  # that is worth a change of width, which may cost a new graph
REMEMBERED_GUESSES = 2048
PRIOR_MISSES = 16


def most_step_tokens(slots: int, draft_tokens: int | None, device_type: str) -> int:
    """The most tokens that one step feeds. With `draft_tokens` None, the counts decide."""
    if draft_tokens is not None:
        return slots * (1 + draft_tokens)
    return max(slots, min(slots * WIDTHS[-1], MOST_STEP_TOKENS[device_type]))


def _elements(parameter: nn.Parameter) -> int:
    """Also of one that is sharded, or packed into 4 bits."""
    if is_four_bit(parameter):
        return 2 * parameter.nbytes
    return getattr(parameter, "ds_numel", parameter.numel())


@dataclass(frozen=True)
class StepCost:
    """The time of a decode step, as the bytes that the device could read in that time."""

    device_type: str  # "cuda" or "cpu"
    dense_bytes: int
    cache_bytes: Mapping[int, int]  # for a token, by sliding window
    vocabulary: int
    expert_bytes: int = 0
    routed_share: float = 1.0  # of the experts, that one token uses

    @staticmethod
    def of(model: LanguageModel, layers: LayerStates, device_type: str) -> "StepCost":
        itemsize = model.model.dtype.itemsize
        experts = fused_experts(model)
        expert_elements = sum(_elements(matrix) for module in experts for matrix in expert_matrices(module))
        routed_share = 1.0
        if experts:
            all_experts = experts[0].num_experts
            routed_share = getattr(text_config(model.model.config), "num_experts_per_tok", all_experts) / all_experts
        return StepCost(
            device_type=device_type,
            dense_bytes=itemsize * (sum(map(_elements, model.parameters())) - expert_elements),
            cache_bytes={window: size for window, size in layers.bytes_by_window.items() if window != RECURRENT},
            vocabulary=model.vocabulary,
            expert_bytes=itemsize * expert_elements,
            routed_share=routed_share,
        )

    def bytes_read(self, rows: int, mean_length: float, width: int) -> float:
        """The weights that any token needs, and each row's cache."""
        experts_used = 1 - (1 - self.routed_share) ** (rows * width)
        per_row = sum(size * min(mean_length, window or mean_length) for window, size in self.cache_bytes.items())
        return self.dense_bytes + experts_used * self.expert_bytes + rows * per_row

    def total(self, rows: int, mean_length: float, width: int) -> float:
        """Reading and computing partly overlap. Their sum is used, which errs against drafts."""
        products = (self.dense_bytes + self.routed_share * self.expert_bytes) / TOKENS_PER_READ[self.device_type]
        per_token = products + DRAW_BYTES_PER_LOGIT * self.vocabulary
        return self.bytes_read(rows, mean_length, width) + rows * width * per_token


class DraftPolicy:
    """Chooses the width at which a token costs least, from the share of recent guesses that were right.

    The drafter guesses at every width, so that share is known while drafts are off, too.
    """

    def __init__(self, cost: StepCost, draft_tokens: int | None = None) -> None:
        self.cost = cost
        self.draft_tokens = draft_tokens  # if given, every step drafts so many
        self._width = 1
        self._guesses = 0.0
        self._hits = 0.0

    def count(self, guesses: int, hits: int) -> None:
        kept = 0.5 ** (guesses / REMEMBERED_GUESSES)
        self._guesses = kept * self._guesses + guesses
        self._hits = kept * self._hits + hits

    def tokens_per_step(self, width: int) -> float:
        """A drafted token is kept only if all before it are."""
        hit_rate = self._hits / (self._guesses + PRIOR_MISSES)
        return sum(hit_rate**ahead for ahead in range(width))

    def width(self, rows: int, mean_length: float) -> int:
        if self.draft_tokens is not None:
            return 1 + self.draft_tokens
        most_tokens = most_step_tokens(rows, None, self.cost.device_type)
        speeds = {}
        for width in WIDTHS:
            if rows * width <= most_tokens:
                speeds[width] = self.tokens_per_step(width) / self.cost.total(rows, mean_length, width)
        fastest = max(speeds, key=lambda width: speeds[width])
        loses = speeds.get(self._width, 0) < speeds[1]
        if loses or speeds[fastest] > LEAST_GAIN * speeds[self._width]:
            self._width = fastest
        return self._width
