"""Carry-over: under --round_tokens, long answers are written over several updates, so that none waits for them.

Everything here is decided by counts of tokens, so a run does not depend on slots or ranks. See docs/algorithms.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dschat.utils import log
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks, watchdog
from dschat.utils.packing import token_list
from dschat.utils.rl.answered import sample_of_answer
from dschat.utils.rl.models import Models
from dschat.utils.rl.prompts import Prompts
from dschat.utils.rl.rollouts import on_all_ranks
from dschat.utils.rl.samples import Sample
from dschat.utils.rl.schedule import Schedule
from dschat.utils.rollout.sampling import Answer, Request

UNBEGUN = Answer([], np.zeros(0, np.float32), "paused")


@dataclass(frozen=True)
class Group:
    """The answers to one prompt, as far as they have come."""

    index: int  # the prompt's place in the run's order
    answers: tuple[Answer, ...]

    @property
    def has_ended(self) -> bool:
        return all(answer.finish_reason != "paused" for answer in self.answers)

    def fitted(self, size: int, max_tokens: int) -> "Group":
        """For a run that is resumed with so many answers to a prompt, of so many tokens."""
        answers = []
        for answer in (*self.answers, *[UNBEGUN] * size)[:size]:
            length = len(answer.tokens)
            if length > max_tokens or (length == max_tokens and not answer.stopped):
                kept = slice(max_tokens)
                answer = replace(
                    answer, tokens=answer.tokens[kept], logprobs=answer.logprobs[kept], finish_reason="length"
                )
            elif answer.finish_reason == "length" and length < max_tokens:
                answer = replace(answer, finish_reason="paused")
            answers.append(answer)
        return Group(self.index, tuple(answers))

    def to_json(self) -> dict[str, Any]:
        answers = [vars(answer) | {"tokens": np.array(answer.tokens, np.int32)} for answer in self.answers]
        return {"index": self.index, "answers": answers}

    @staticmethod
    def from_json(stored: dict[str, Any]) -> "Group":
        answers = [Answer(**answer | {"tokens": token_list(answer["tokens"])}) for answer in stored["answers"]]
        return Group(stored["index"], tuple(answers))


class CarryOver:
    """The groups that have been begun, and not yet handed to training. Every rank holds them all, oldest first."""

    def __init__(self, config: RLConfig, prompts: Prompts, schedule: Schedule) -> None:
        self.config = config
        self.prompts = prompts
        self.schedule = schedule
        self.groups: list[Group] = []
        if config.round_tokens >= config.max_answer_seq_len:
            log.warn(
                f"--round_tokens {config.round_tokens} has no effect, since --max_answer_seq_len is "
                f"{config.max_answer_seq_len}. Raise that, or lower the budget."
            )

    @property
    def is_in_use(self) -> bool:
        """A run that is resumed without --round_tokens still finishes what it has begun."""
        return bool(self.config.round_tokens or self.groups)

    def take(self, models: Models, count: int) -> list[Sample]:
        """The samples of the oldest `count` groups that have ended. It runs rounds until there are so many."""
        watchdog.enter("rollout")
        drawn_before = {group.index: [len(answer.tokens) for answer in group.answers] for group in self.groups}
        while sum(group.has_ended for group in self.groups) < count:
            self._begin(count if self.config.round_tokens else count - len(self.groups))
            self._run_a_round(models)
        taken = [group for group in self.groups if group.has_ended][:count]
        indices = {group.index for group in taken}
        self.groups = [group for group in self.groups if group.index not in indices]

        samples = []
        for group in ranks.share_of(taken):
            ((_, prompt),) = self.prompts.at([group.index])
            carried = drawn_before.get(group.index, [0] * len(group.answers))
            for answer, carried_tokens in zip(group.answers, carried, strict=True):
                samples.append(
                    replace(sample_of_answer(models, group.index, prompt, answer), carried_tokens=carried_tokens)
                )
        return on_all_ranks(samples)

    def _begin(self, count: int) -> None:
        """Adds the next prompts, of those that the run has left. Each earlier one has been taken, or is here."""
        first = self.schedule.position + len(self.groups)
        for index in range(first, int(min(first + count, self.schedule.limit))):
            self.groups.append(Group(index, (UNBEGUN,) * self.config.samples_per_prompt))

    def _run_a_round(self, models: Models) -> None:
        """Each paused answer draws up to --round_tokens more. Ranks take groups in turn, so each has old and new."""
        running = [group for group in self.groups if not group.has_ended]
        advanced = self._advanced(models, running[ranks.rank() :: ranks.count()])
        stored = ranks.concatenate([group.to_json() for group in advanced])
        by_index = {group.index: group for group in map(Group.from_json, stored)}
        self.groups = [by_index.get(group.index, group) for group in self.groups]

    def _advanced(self, models: Models, groups: Sequence[Group]) -> list[Group]:
        sampler = models.actor.sampler
        episodes = {}
        for group in groups:
            ((_, prompt),) = self.prompts.at([group.index])
            for number, answer in enumerate(group.answers):
                if answer.finish_reason == "paused":
                    request = Request(prompt.tokens, models.sampling, group.index, number)
                    episodes[group.index, number] = sampler.add(request, begun=answer, budget=self.config.round_tokens)
        sampler.finish()
        drawn = {place: episode.turns[0] for place, episode in episodes.items()}
        advanced = []
        for group in groups:
            answers = [drawn.get((group.index, number), answer) for number, answer in enumerate(group.answers)]
            advanced.append(Group(group.index, tuple(answers)))
        return advanced

    def state(self) -> dict[str, Any]:
        return {"groups": self.groups}

    def load_state(self, state: dict[str, Any]) -> None:
        size = self.config.samples_per_prompt
        self.groups = [Group.from_json(group).fitted(size, self.config.max_answer_seq_len) for group in state["groups"]]
