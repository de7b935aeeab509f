"""What step 3 does around its updates. The update itself is in the recipe's main.py."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from copy import copy
from functools import partial
from typing import Any

from dschat.utils import log
from dschat.utils.data.tokenizing import Encoded
from dschat.utils.engine.trainer import StepResult
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks
from dschat.utils.rl.carry_over import CarryOver
from dschat.utils.rl.evaluation import Evaluation, ScoreSamples, answer_rows, outcome_of
from dschat.utils.rl.figures import means_by_prompt
from dschat.utils.rl.inputs import Inputs
from dschat.utils.rl.models import ModelLoader, Models
from dschat.utils.rl.prompts import Prompts
from dschat.utils.rl.reporting.health import Health, refuse_cut_answers
from dschat.utils.rl.reporting.logs import RoundLog
from dschat.utils.rl.reporting.metrics import (
    Stopwatch,
    decode_metrics,
    episode_metrics,
    flat_share,
    scorer_metrics,
    update_metrics,
)
from dschat.utils.rl.reporting.outcomes import Outcome
from dschat.utils.rl.rewards.functions import RewardFunctions
from dschat.utils.rl.rewards.sources import RewardSources
from dschat.utils.rl.samples import Experience, answer_lengths
from dschat.utils.rl.schedule import Schedule
from dschat.utils.rl.state import LearningState
from dschat.utils.rl.tools.toolbox import Toolbox
from dschat.utils.runtime.outlook import usual_lengths
from dschat.utils.runtime.run import Progress, Run


class RLRun:
    """A run that learns from rewards: its prompts, schedule, evaluations, logs and checkpoints.

    Making it refuses all that can be refused before any weight loads. In each turn of `updates`, a recipe calls
    `prompts_due`, `add_samples` if there were any, `take_batches` and `record`.
    """

    def __init__(self, run: Run, config: RLConfig) -> None:
        self._run = run
        self._config = config
        for name in ("eval_data_path", "eval_samples"):
            if name in config.given and not config.eval_steps:
                log.warn(f"--{name} is not used without --eval_steps.")
        self._functions = RewardFunctions.of(config)
        inputs = Inputs(config, toolbox=Toolbox.of(config))
        run.claim_folder(inputs.workload(config))
        if inputs.tool_turns:
            run.show_tools(inputs.format.tools, tokens=inputs.tool_turns.prompt_tokens)
        data = inputs.data(config)
        chunks = run.make_plan(inputs.workload)
        self._prompts = Prompts(run, config, inputs, data)
        self.schedule = Schedule(config, len(self._prompts), ranks.count())
        self.carry_over = CarryOver(config, self._prompts, self.schedule)
        self.state = LearningState(config)
        run.set_length(self.schedule.updates, usual_lengths(self._prompts.train, config.max_answer_seq_len))
        self.schedule.warn_of_odd_sizes()
        self.loader = ModelLoader(config, inputs, chunks, self.schedule.updates)
        self._clock = Stopwatch()
        self._health = Health(config, inputs, self.schedule.updates)
        self._evaluation = Evaluation(config, self._prompts.held_out, self._health)
        run.best.basis = self._evaluation.basis
        self._metrics: dict[str, Any] = {}  # of the update under way

    def reward_sources(self, models: Models) -> RewardSources:
        return RewardSources.of(models, self._functions, self.state, self.schedule)

    def updates(self, models: Models, score: ScoreSamples) -> Iterator[int]:
        """Resumes, and yields the numbers of the updates still to do. Evaluations use `score`."""
        self._models = models
        self._logs = RoundLog(self._run, self._config, models, len(self._prompts))
        progress: dict[str, Progress] = {
            "schedule": self.schedule,
            "carry_over": self.carry_over,
            "learner": self.state,
            "logs": self._logs,
        }
        evaluate = partial(self._evaluate, score) if self._config.eval_steps else None
        for step in self._run.updates(models.resumable, progress, evaluate):
            self._metrics = evaluate("start_eval") if evaluate and step == 1 else {}
            self._counts_before = copy(models.actor.sampler.counts)
            yield step

    def timing(self, phase: str) -> AbstractContextManager[None]:
        """Adds the time of a block to the metric `rollout_s`, `score_s` or `train_s`."""
        return self._clock.timing(phase)

    def prompts_due(self) -> list[tuple[int, Encoded]]:
        """The prompts to answer before this update, each with its place in the run's order. There may be none."""
        return self._prompts.at(self.schedule.prompts_due())

    def add_samples(self, samples: list[Experience]) -> None:
        """Logs the answers to those prompts, and queues them for training."""
        if self._run.step == 1:
            refuse_cut_answers(samples, self._config)
        self.schedule.add(samples)
        self._logs.rollout(samples)
        outcomes = [Outcome.of(sample, row=sample.index) for sample in samples]
        self._health.see_rollout(samples, outcomes)
        self._metrics |= scorer_metrics(outcomes) | episode_metrics(outcomes)
        self._metrics |= decode_metrics(self._counts_before, self._models.actor.sampler.counts)
        if self.carry_over.is_in_use or any(sample.carried_tokens for sample in samples):
            carried_tokens = sum(sample.carried_tokens for sample in samples)
            self._metrics["carried_share"] = carried_tokens / sum(answer_lengths(samples))

    def take_batches(self) -> list[list[Experience]]:
        """The batches that this update trains on."""
        batches, self._rounds = self.schedule.take_update()
        self._trained = [sample for batch in batches for sample in batch]
        self._metrics["kl_ctl"] = self.state.kl_ctl
        return batches

    def text_blocks(self) -> list[list[int]]:
        """A block of any unsupervised text for each sample of those batches."""
        return self._prompts.text_blocks(self.state.updates_done, len(self._trained))

    def record(self, means: Mapping[str, float], step: StepResult) -> None:
        """Logs what `forward_backward` and `optim_step` have given, and evaluates if that is due."""
        samples = self._trained
        metrics = self._metrics | update_metrics(samples, means, step, self._models, self.state)
        metrics["flat_groups"] = flat_share(self._rounds, self._config)
        metrics |= self._clock.take(len(samples))
        self._logs.update(metrics, len(samples), self._rounds, is_last=self._run.step == self._run.total_updates)
        self._health.check_update(samples, metrics)
        self._run.record(self.schedule.bad_scores or step.outcome, metrics)
        self._health.refuse_a_run_with_no_scores(is_last=self._run.step == self._run.total_updates)

    def answer_held_out(self, models: Models, score: ScoreSamples) -> list[Experience]:
        return [sample for samples in self._evaluation.rounds(models, score) for sample in samples]

    def _evaluate(self, score: ScoreSamples, prefix: str = "eval") -> dict[str, Any]:
        updates_done = self.state.updates_done
        outcomes: list[Outcome] = []
        for samples in self._evaluation.rounds(self._models, score):
            outcomes += map(outcome_of, samples)
            self._run.records.append(
                "eval_answers.jsonl", ({"step": updates_done} | row for row in answer_rows(samples))
            )
        found = self._evaluation.report(outcomes, heading=f"Held-out prompts after {updates_done} updates")
        self._run.best.by_prompt = means_by_prompt(outcomes, "score" if self._config.has_reward else "teacher_kl")
        return {f"{prefix}_{name}": value for name, value in found.items()}

    def save(self) -> None:
        self._models.save(self._run)
