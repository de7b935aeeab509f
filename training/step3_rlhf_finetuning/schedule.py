"""Rounds, batches and updates: DeepSpeed-Chat's schedule with the work regrouped, and what changes as they pass."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from dschat.utils import log

from . import ppo_math
from .flags import RLHFConfig
from .samples import Experience


@dataclass(eq=False)
class Round:
    first: int  # position of its first prompt in the run's order
    samples: list[Experience]
    batches: list[list[int]]  # those still to train on, as ranges of `samples`
    history: list[dict[str, Any]] = field(default_factory=list)  # of the updates that it has been part of
    has_cost_an_update: bool = False  # by a bad score; its bad samples are left out from then on


def is_usable(sample: object) -> bool:
    return all(math.isfinite(getattr(sample, score, None) or 0) for score in ("reward", "advantage"))


class Schedule:
    """Sizes are over all ranks, so the same global batch gives the same run on any number of them."""

    def __init__(self, config: RLHFConfig, prompts: int, ranks: int) -> None:
        self.config, self.prompts = config, prompts
        self.round_prompts = config.per_device_generation_batch_size * config.generation_batches * ranks
        self.batch_sequences = config.per_device_training_batch_size * ranks
        self.limit = math.inf if config.max_steps else prompts * config.num_train_epochs
        if config.test_stop_step:
            self.limit = min(self.limit, config.test_stop_step * self.round_prompts)
        self.position = 0
        self.rounds: list[Round] = []
        self.bad_scores: Literal["bad score", "bad score again"] | None = None  # in the update that was taken last

    def _batches(self, prompts: int) -> list[list[int]]:
        sequences, size = prompts * self.config.samples_per_prompt, self.batch_sequences
        return [[start, min(start + size, sequences)] for start in range(0, sequences, size)] * self.config.ppo_epochs

    @property
    def updates(self) -> int:
        most = self.config.max_steps or math.inf
        if self.limit < math.inf:
            whole, rest = divmod(int(self.limit), self.round_prompts)
            batches = whole * len(self._batches(self.round_prompts)) + len(self._batches(rest))
            most = min(most, math.ceil(batches / self.config.gradient_accumulation_steps))
        return int(most)

    @property
    def most_prompts_at_once(self) -> int:
        rounds = math.ceil(self.config.gradient_accumulation_steps / len(self._batches(self.round_prompts)))
        return rounds * self.round_prompts

    @property
    def trains_on_stale_samples(self) -> bool:
        """Whether any round lasts longer than the update before which it was sampled."""
        return self.config.gradient_accumulation_steps % len(self._batches(self.round_prompts)) > 0

    def warn_of_odd_sizes(self, prompts: int) -> None:
        if (warmup := self.config.critic_warmup_steps) >= self.updates:
            log.warn(
                f"--critic_warmup_steps {warmup} takes all {self.updates} updates, so the actor will learn nothing."
            )
        if self.round_prompts > prompts:
            log.warn(f"One round takes {self.round_prompts:,} prompts, and the data has only {prompts:,}.")

    def prompts_due(self) -> range:
        """Positions of the prompts of all rounds that start before the next update. They see the same weights."""
        waiting, end = sum(len(round.batches) for round in self.rounds), self.position
        while waiting < self.config.gradient_accumulation_steps and end < self.limit:
            prompts = int(min(self.round_prompts, self.limit - end))
            waiting, end = waiting + len(self._batches(prompts)), end + prompts
        return range(self.position, end)

    def outliving(self, prompts: int) -> set[int]:
        """Of the samples about to be added for so many prompts, the numbers of those that a later update trains on."""
        room = self.config.gradient_accumulation_steps - sum(len(round.batches) for round in self.rounds)
        batches = [
            range(first * self.config.samples_per_prompt + start, first * self.config.samples_per_prompt + end)
            for first in range(0, prompts, self.round_prompts)
            for start, end in self._batches(min(self.round_prompts, prompts - first))
        ]
        return {number for batch in batches[room:] for number in batch}

    def add(self, samples: list[Experience]) -> None:
        per_prompt = self.config.samples_per_prompt
        for start in range(0, len(samples), self.round_prompts * per_prompt):
            members = samples[start : start + self.round_prompts * per_prompt]
            self.rounds.append(Round(self.position, members, self._batches(len(members) // per_prompt)))
            self.position += len(members) // per_prompt

    def take_update(self) -> tuple[list[list[Experience]], list[Round]]:
        """The next update's batches, and the rounds that they come from."""
        taken: list[tuple[Round, list[Experience]]] = []
        for round in self.rounds:
            count = self.config.gradient_accumulation_steps - len(taken)
            taken += [(round, round.samples[start:end]) for start, end in round.batches[:count]]
            del round.batches[:count]
        used = list(dict.fromkeys(round for round, _ in taken))
        batches = [[s for s in batch if is_usable(s) or not round.has_cost_an_update] for round, batch in taken]
        self.bad_scores = None
        for (round, _), batch in zip(taken, batches, strict=True):
            if not all(map(is_usable, batch)):
                self.bad_scores, round.has_cost_an_update = "bad score", True
        if not any(batches):
            self.bad_scores, batches = "bad score again", [batch for _, batch in taken]
        self.rounds = [round for round in self.rounds if round.batches]
        return batches, used

    @property
    def waiting(self) -> list[Experience]:
        """The samples that a later update will train on."""
        return list(dict.fromkeys(s for round in self.rounds for a, b in round.batches for s in round.samples[a:b]))

    def state(self) -> dict[str, Any]:
        rounds = [vars(round) | {"samples": [sample.to_json() for sample in round.samples]} for round in self.rounds]
        return {"position": self.position, "rounds": rounds}

    def load_state(self, state: dict[str, Any]) -> None:
        self.position = state["position"]
        self.rounds = [
            Round(**saved | {"samples": list(map(Experience.from_json, saved["samples"]))}) for saved in state["rounds"]
        ]


class LearningState:
    """What one update hands to the next, beside weights and samples."""

    def __init__(self, config: RLHFConfig) -> None:
        self.config, self.kl_ctl, self.updates_done = config, config.kl_ctl, 0
        self.texts_cut = 0  # for the reward model

    @property
    def actor_learns(self) -> bool:
        return self.updates_done >= self.config.critic_warmup_steps

    def advance(self, kl: float | None) -> None:
        """After an update that measured this KL per sequence."""
        if self.config.target_kl and self.actor_learns and kl is not None and math.isfinite(kl):
            self.kl_ctl = ppo_math.adapted_kl_ctl(self.kl_ctl, kl, self.config.target_kl)
        self.updates_done += 1

    def state(self) -> dict[str, Any]:
        return {"kl_ctl": self.kl_ctl, "updates_done": self.updates_done, "texts_cut": self.texts_cut}

    def load_state(self, state: dict[str, Any]) -> None:
        self.kl_ctl = state["kl_ctl"] if self.config.target_kl else self.config.kl_ctl
        self.updates_done, self.texts_cut = state["updates_done"], state["texts_cut"]
