"""Rounds, batches and updates: DeepSpeed-Chat's schedule, with the work regrouped.

A *round* is the prompts that are answered together. Its samples are cut into *batches*, once for each PPO epoch, and an
*update* takes the next --gradient_accumulation_steps batches.
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from dschat.utils import log
from dschat.utils.flags.rl import RLConfig
from dschat.utils.rl.samples import Experience


@dataclass(eq=False)
class Round:
    """The samples of one round, and how far training has come through them."""

    first: int  # the position of its first prompt in the run's order
    samples: list[Experience]
    batches: list[list[int]]  # the batches still to train on, each as a start and an end in `samples`
    history: list[dict[str, Any]] = field(default_factory=list)  # of the updates that it has been part of
    has_cost_an_update: bool = False  # by a bad score; its bad samples are left out from then on


def _is_usable(sample: Experience) -> bool:
    return math.isfinite(sample.reward) and math.isfinite(sample.advantage or 0)


class Schedule:
    """Says which prompts are due, and hands out each update's samples.

    Sizes are over all ranks, so the same global batch gives the same run on any number of them.
    """

    def __init__(self, config: RLConfig, prompts: int, ranks: int) -> None:
        self.config = config
        self.prompts = prompts
        self.round_prompts = config.per_device_generation_batch_size * config.generation_batches * ranks
        self.batch_sequences = config.per_device_training_batch_size * ranks
        self.limit = math.inf if config.max_steps else prompts * config.num_train_epochs
        if config.test_stop_step:
            self.limit = min(self.limit, config.test_stop_step * self.round_prompts)
        self.position = 0  # of the next prompt, in the run's order
        self.rounds: list[Round] = []
        self.bad_scores: Literal["bad score", "bad score again"] | None = None  # in the update that was taken last

    def _batches(self, prompts: int) -> list[list[int]]:
        """The batches of a round that has so many prompts."""
        sequences = prompts * self.config.samples_per_prompt
        starts = range(0, sequences, self.batch_sequences)
        return [[start, min(start + self.batch_sequences, sequences)] for start in starts] * self.config.ppo_epochs

    @property
    def _batches_per_round(self) -> int:
        return len(self._batches(self.round_prompts))

    @property
    def _batches_waiting(self) -> int:
        return sum(len(round.batches) for round in self.rounds)

    @property
    def updates(self) -> int:
        most = self.config.max_steps or math.inf
        if self.limit < math.inf:
            whole_rounds, other_prompts = divmod(int(self.limit), self.round_prompts)
            batches = whole_rounds * self._batches_per_round + len(self._batches(other_prompts))
            most = min(most, math.ceil(batches / self.config.gradient_accumulation_steps))
        return int(most)

    @property
    def most_prompts_at_once(self) -> int:
        rounds = math.ceil(self.config.gradient_accumulation_steps / self._batches_per_round)
        return rounds * self.round_prompts

    @property
    def trains_on_stale_samples(self) -> bool:
        """Whether any round lasts longer than the update before which it was sampled."""
        return self.config.gradient_accumulation_steps % self._batches_per_round > 0

    def warn_of_odd_sizes(self) -> None:
        warmup = self.config.critic_warmup_steps
        if warmup >= self.updates:
            log.warn(
                f"--critic_warmup_steps {warmup} takes all {self.updates} updates, so the actor will learn nothing."
            )
        if self.round_prompts > self.prompts and self.limit > self.prompts:
            log.warn(f"One round takes {self.round_prompts:,} prompts, and the data has only {self.prompts:,}.")

    def prompts_due(self) -> range:
        """The positions of the prompts of all rounds that start before the next update. They see the same weights."""
        batches = self._batches_waiting
        end = self.position
        while batches < self.config.gradient_accumulation_steps and end < self.limit:
            prompts = int(min(self.round_prompts, self.limit - end))
            batches += len(self._batches(prompts))
            end += prompts
        return range(self.position, end)

    def outliving(self, prompts: int) -> set[int]:
        """Of the samples about to be added for so many prompts, the numbers of those that a later update trains on."""
        batches = []
        for first_prompt in range(0, prompts, self.round_prompts):
            offset = first_prompt * self.config.samples_per_prompt
            for start, end in self._batches(min(self.round_prompts, prompts - first_prompt)):
                batches.append(range(offset + start, offset + end))
        in_next_update = self.config.gradient_accumulation_steps - self._batches_waiting
        return {number for batch in batches[in_next_update:] for number in batch}

    def add(self, samples: list[Experience]) -> None:
        group_size = self.config.samples_per_prompt
        round_samples = self.round_prompts * group_size
        for start in range(0, len(samples), round_samples):
            members = samples[start : start + round_samples]
            prompts = len(members) // group_size
            self.rounds.append(Round(self.position, members, self._batches(prompts)))
            self.position += prompts

    def take_update(self) -> tuple[list[list[Experience]], list[Round]]:
        """The next update's batches, and the rounds that they come from."""
        taken: list[tuple[Round, list[Experience]]] = []
        for round in self.rounds:
            count = self.config.gradient_accumulation_steps - len(taken)
            taken += [(round, round.samples[start:end]) for start, end in round.batches[:count]]
            del round.batches[:count]
        self.rounds = [round for round in self.rounds if round.batches]
        rounds = list(dict.fromkeys(round for round, _ in taken))
        return self._without_known_bad_samples(taken), rounds

    def _without_known_bad_samples(self, taken: list[tuple[Round, list[Experience]]]) -> list[list[Experience]]:
        """A sample whose reward is not finite costs one update, which is skipped, and is left out of later ones."""
        batches = []
        for round, batch in taken:
            batches.append([sample for sample in batch if _is_usable(sample) or not round.has_cost_an_update])
        self.bad_scores = None
        for (round, _), batch in zip(taken, batches, strict=True):
            if not all(_is_usable(sample) for sample in batch):
                self.bad_scores = "bad score"
                round.has_cost_an_update = True
        if any(batches):
            return batches
        self.bad_scores = "bad score again"
        return [batch for _, batch in taken]

    def state(self) -> dict[str, Any]:
        return {"position": self.position, "rounds": [vars(round) for round in self.rounds]}

    def load_state(self, state: dict[str, Any]) -> None:
        self.position = state["position"]
        self.rounds = []
        for stored in state["rounds"]:
            samples = [Experience.from_json(sample) for sample in stored["samples"]]
            self.rounds.append(Round(**stored | {"samples": samples}))
