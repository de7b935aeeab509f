"""Answering and scoring held-out prompts. `dschat eval` and a run's own evaluations both go this way."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import xxhash

from dschat.utils import log
from dschat.utils.data.conversation import Conversation
from dschat.utils.data.rows import Rows
from dschat.utils.digests import file_digest
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks
from dschat.utils.job.seeding import seeded
from dschat.utils.rl.figures import Figures, describe, figures_of
from dschat.utils.rl.inputs import EvalInputs
from dschat.utils.rl.models import Models
from dschat.utils.rl.reporting.health import Health
from dschat.utils.rl.reporting.logs import answer_row
from dschat.utils.rl.reporting.outcomes import Outcome, without_idle_agent
from dschat.utils.rl.rollouts import roll_out
from dschat.utils.rl.samples import Experience, Sample
from dschat.utils.runtime.identity import code_digests

FIRST_INDEX = 2**40  # so that held-out prompts have draws of their own, which are the same at every evaluation
# Two evaluations of the same rows can be compared if they agree in these flags, and in the code that those name.
SETTINGS = (
    "seed",
    "eval_samples",
    "max_answer_seq_len",
    "temperature",
    "top_k",
    "top_p",
    "greedy",
    "stop_strings",
    "max_turns",
    "reward_weights",
    "reward_label",
)

ScoreSamples = Callable[[Sequence[Sample]], list[Experience]]  # a recipe's way from samples to rewards


class Evaluation:
    """The first --eval_prompts of some held-out prompts, and how they are answered and reported."""

    def __init__(self, config: RLConfig, prompts: Rows, health: Health) -> None:
        self._config = config
        self._health = health
        self._prompts = prompts
        self.count = min(len(prompts), config.eval_prompts or len(prompts))
        functions = [
            value.rpartition(":")[2] for value in (*config.reward_function, config.environment or config.agent or "")
        ]
        # Figures can be compared where all of this is equal. The keys are the words for a change in each part.
        self.conditions = {
            "the prompts": [prompts.digest, self.count],
            "the rewards or their code": [functions, code_digests(config.values())],
            **{f"--{name}": getattr(config, name) for name in SETTINGS},
        }
        if config.judge_model:
            rubric = file_digest(Path(config.judge_rubric)) if config.judge_rubric else None
            self.conditions["the judge or its rubric"] = [Path(config.judge_model).name, rubric]
        self.basis = xxhash.xxh3_64_hexdigest(json.dumps(self.conditions).encode())

    def rounds(self, models: Models, score: ScoreSamples, first_row: int = 0) -> Iterator[list[Experience]]:
        """Yields the scored answers as they come. The global generators are seeded for each round alone."""
        config = self._config
        stride = EvalInputs.prompts_at_once(config) * ranks.count()
        for first in range(first_row, self.count, stride):
            rows = range(first, min(self.count, first + stride))
            numbered = [(FIRST_INDEX + row, self._prompts[row]) for row in rows]
            with seeded(config.seed, FIRST_INDEX + first, ranks.rank()):
                samples = score(roll_out(models, numbered, config.eval_samples))
                has_kl = models.reference or models.teacher
                samples = models.with_old_policy(samples, samples if has_kl else ())
            yield samples

    def report(self, outcomes: Sequence[Outcome], heading: str = "") -> Figures:
        """Logs the figures, and warns of anything that would make them misleading."""
        outcomes = without_idle_agent(outcomes, self._health.agent_name)
        found = figures_of(outcomes)
        if heading:
            kl = "" if found["kl"] is None else f", KL {found['kl']:.3f}"
            log.say(f"{heading}: reward {found['reward']:.4f}{kl}")
        log.say(describe(found, outcomes))
        self._health.check_evaluation(outcomes)
        return found


def outcome_of(sample: Experience) -> Outcome:
    return Outcome.of(sample, row=sample.index - FIRST_INDEX)


def answer_rows(samples: Sequence[Experience]) -> list[dict[str, Any]]:
    rows = []
    for sample in samples:
        row = {"row": sample.index - FIRST_INDEX} | answer_row(sample) | outcome_of(sample).as_row()
        if sample.asked:
            asked = Conversation.from_json(sample.asked)
            row["asked"] = xxhash.xxh3_64_hexdigest(json.dumps([asked.prompt, asked.row], sort_keys=True).encode())
        if sample.question != sample.prompt_text:
            row["question"] = sample.question
        rows.append(row)
    return rows
