"""What a recipe tells the plan about a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dschat.utils.model.spec import ModelSpec
from dschat.utils.prefixes import is_worth_sharing
from dschat.utils.rollout.scheduler import PAGE_TOKENS, pages_for

JUDGE_CACHE_TOKENS = 32768  # Most cases are far shorter than the longest, so many fit in this at once.


class Lengths(NamedTuple):
    """The tokens of a usual sequence. The sequences of a pair or a group share their `prompt`."""

    prompt: float
    answer: float


@dataclass(frozen=True)
class RolloutLoad:
    """How much one rank decodes in a rollout."""

    prompt_tokens: int
    answer_tokens: int
    rows: int  # the rows of one rank, over all the rounds that decode together
    rows_per_update: float  # the rows that it samples for an update, on average
    most_slots: int | None  # the limit on slots, if the user has set one
    group_size: int = 1  # the number of answers to a prompt
    gathers_actor: bool | None = None  # whether a sharded actor is gathered to decode, if the user has chosen
    draft_tokens: int | None = None  # if the user has chosen
    stale_share: float = 0.0  # of the rows that outlast an update, and so need a pass for their old log-probs

    def cache_tokens(self, rows: int, answer_share: float = 1.0) -> int:
        """Returns the most tokens of KV cache, in whole pages, that so many consecutive rows can take.

        Each row has come `answer_share` of the way through the longest answer.
        """
        answer_tokens = max(1, math.ceil(answer_share * self.answer_tokens))
        groups = math.ceil(rows / self.group_size)

        def pages(stored_prompt: int) -> int:
            shared_pages = stored_prompt // PAGE_TOKENS
            private_pages = pages_for(stored_prompt + answer_tokens) - shared_pages
            return groups * shared_pages + rows * private_pages

        longest = self.prompt_tokens - 1
        # A shorter prompt can take more, where it just fails to fill a page that its answers would share.
        just_short_of_a_page = max(0, longest - longest % PAGE_TOKENS - 1)
        return max(pages(longest), pages(just_short_of_a_page)) * PAGE_TOKENS


@dataclass(frozen=True)
class JudgeLoad:
    """What a local judge decodes on one rank. Its chunks are fixed, and small beside its weights."""

    case_tokens: int  # the most in a rubric and a group, with the verdicts
    reason_tokens: int  # the most that it writes about one answer
    slots: int = 32
    prefill_tokens: int = 2048

    @property
    def cache_tokens(self) -> int:
        return min(max(self.case_tokens, JUDGE_CACHE_TOKENS), self.slots * self.case_tokens)


@dataclass(frozen=True)
class Workload:
    """A run's models and the size of its updates, from which the plan estimates its memory and time."""

    models: dict[str, ModelSpec]  # by role; the first is the one that the run is for
    outputs: dict[str, str]  # by role, the folder below --output_dir
    items: int  # the sequences, or pairs of them, that one rank has in an update
    sequence_tokens: int  # the length of the longest sequence
    sequences_per_item: int = 1
    rollouts: RolloutLoad | None = None
    has_ema: bool = False
    notes: tuple[str, ...] = ()  # what had to be assumed
    has_text: bool = False  # whether an update also has a pass over unsupervised text
    extra_passes: int = 0  # of the main model without gradients, over each item
    side_rollouts: RolloutLoad | None = None  # the few answers of a run that does not learn from any
    judge: JudgeLoad | None = None  # of the model whose role is "judge"

    @property
    def main(self) -> ModelSpec:
        return next(iter(self.models.values()))

    @property
    def decoding(self) -> RolloutLoad | None:
        """What the main model's sampler needs memory for."""
        return self.rollouts or self.side_rollouts

    @property
    def item_tokens(self) -> int:
        return self.sequence_tokens * self.sequences_per_item

    @property
    def update_tokens(self) -> int:
        return self.items * self.item_tokens

    @property
    def full_lengths(self) -> Lengths:
        if self.rollouts:
            return Lengths(self.rollouts.prompt_tokens, self.rollouts.answer_tokens)
        return Lengths(0, self.sequence_tokens)

    @property
    def group_size(self) -> int:
        return self.rollouts.group_size if self.rollouts else 1

    def tree_tokens(self, items: int, may_straddle: bool = True) -> int:
        """Returns the most tokens that are computed for so many consecutive items, with shared prefixes counted once.

        Only a group's answers are sure to share anything. With `may_straddle`, the items may start within a group.
        """
        tokens = items * self.item_tokens
        if not self.rollouts:
            return tokens
        groups = math.ceil(items / self.group_size)
        if may_straddle and items % self.group_size > 0:
            groups += 1
        saved = max(0, items - groups) * self.rollouts.prompt_tokens
        return tokens - saved if is_worth_sharing(saved, tokens) else tokens


Describe = Callable[[Any], Workload]  # It turns a config into a workload, so that the plan can try other flags.
