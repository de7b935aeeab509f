"""What a recipe tells the plan about a run."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dschat.utils.model.spec import ModelSpec
from dschat.utils.prefixes import is_worth_sharing
from dschat.utils.rollout.scheduler import PAGE_TOKENS, pages_for


@dataclass(frozen=True)
class Rollouts:
    prompt_tokens: int
    answer_tokens: int
    rows: int  # per rank, of the rounds that decode together
    rows_per_wave: int | None  # the most slots, if the user has set that
    group_size: int = 1  # answers to a prompt
    gathers_actor: bool | None = None  # if the user has chosen

    def cache_tokens(self, rows: int, answer_share: float = 1.0) -> int:
        """In whole pages, for so many neighbours that have each come this far through the longest answer."""

        def pages(stored_prompt: int) -> int:
            shared = stored_prompt // PAGE_TOKENS
            own = pages_for(stored_prompt + max(1, math.ceil(answer_share * self.answer_tokens))) - shared
            return math.ceil(rows / self.group_size) * shared + rows * own

        # A shorter prompt can take more, where it just fails to fill a page that its answers would share.
        longest = self.prompt_tokens - 1
        return max(pages(longest), pages(max(0, longest - longest % PAGE_TOKENS - 1))) * PAGE_TOKENS


@dataclass(frozen=True)
class Workload:
    models: dict[str, ModelSpec]  # by role; the first is the one that the run is for
    outputs: dict[str, str]  # by role, the folder below --output_dir
    items: int  # per rank and update: sequences, or pairs of them
    sequence_tokens: int  # at the longest
    sequences_per_item: int = 1
    rollouts: Rollouts | None = None
    has_ema: bool = False
    notes: tuple[str, ...] = ()  # what had to be assumed

    @property
    def main(self) -> ModelSpec:
        return next(iter(self.models.values()))

    @property
    def item_tokens(self) -> int:
        return self.sequence_tokens * self.sequences_per_item

    @property
    def update_tokens(self) -> int:
        return self.items * self.item_tokens

    @property
    def group_size(self) -> int:
        return self.rollouts.group_size if self.rollouts else 1

    def tree_tokens(self, items: int, may_straddle: bool = True) -> int:
        """The most that are computed for so many neighbours. Only a group's answers are sure to share anything."""
        groups = math.ceil(items / self.group_size) + (may_straddle and items % self.group_size > 0)
        shared = max(0, items - groups) * self.rollouts.prompt_tokens if self.rollouts else 0
        return items * self.item_tokens - shared * is_worth_sharing(shared, items * self.item_tokens)


Describe = Callable[[Any], Workload]  # from a config, so that the plan can try other flags
