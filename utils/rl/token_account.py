"""The one account of an episode's tokens, for a single answer, an episode with tools and an agent's alike."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dschat.utils.rl.samples import Branch
from dschat.utils.rollout.sampling import Answer


@dataclass(frozen=True, eq=False)
class Turn:
    """An answer of the actor, with what it had read since the turn that it goes on from."""

    parent: "Turn | None"
    context: list[int]
    answer: Answer
    length: int  # of the whole sequence through this answer

    def path(self) -> list["Turn"]:
        """From the sequence's first turn through this one."""
        turns = [self]
        while turns[-1].parent:
            turns.append(turns[-1].parent)
        return turns[::-1]

    @property
    def tokens(self) -> list[int]:
        """The whole sequence through this answer."""
        return [token for turn in self.path() for token in turn.context + turn.answer.tokens]


class TokenAccount:
    """A tree of turns. Tokens are only ever appended, so training sees what the sampler saw."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []

    def add(self, parent: Turn | None, context: list[int], answer: Answer) -> Turn:
        turn = Turn(parent, context, answer, (parent.length if parent else 0) + len(context) + len(answer.tokens))
        self.turns.append(turn)
        return turn

    def _leaves(self) -> Iterator[Turn]:
        parents = {turn.parent for turn in self.turns}
        return (turn for turn in self.turns if turn not in parents)

    @property
    def tokens(self) -> int:
        """In all its sequences."""
        return sum(leaf.length for leaf in self._leaves())

    def sequences(self) -> tuple[list[Branch], np.ndarray]:
        """A sequence for each leaf, with the last turn's at the end, and the sampler's log-prob of each action.

        A turn that sequences share carries loss in one of them alone.
        """
        last = self.turns[-1]
        others = sorted((leaf for leaf in self._leaves() if leaf is not last), key=lambda leaf: leaf.tokens)
        counted: set[Turn] = set()
        turns_by_leaf = {}
        for leaf in (last, *others):
            turns_by_leaf[leaf] = [turn for turn in leaf.path() if turn not in counted]
            counted.update(turns_by_leaf[leaf])

        branches = []
        logprobs = []
        for leaf in (*others, last):
            spans = [range(turn.length - len(turn.answer.tokens), turn.length) for turn in turns_by_leaf[leaf]]
            positions = spans[0] if len(spans) == 1 else [position for span in spans for position in span]
            branches.append(Branch(leaf.tokens, positions))
            logprobs += [turn.answer.logprobs for turn in turns_by_leaf[leaf]]
        return branches, np.concatenate(logprobs)
