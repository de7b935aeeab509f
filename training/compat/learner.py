"""Release 0.1's step 3: methods that call today's stages and write their results into the samples.

They go through one another as they did, so a subclass that overrides one still changes the training.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dschat.compat.experience import mutable_copy
from dschat.compat.rlhf_engine import DeepSpeedRLHFEngine
from dschat.step3_rlhf_finetuning import advantages, scorers
from dschat.step3_rlhf_finetuning.evaluation import held_out_metrics, numbered
from dschat.step3_rlhf_finetuning.flags import RLHFConfig
from dschat.step3_rlhf_finetuning.health import Health
from dschat.step3_rlhf_finetuning.inputs import Inputs
from dschat.step3_rlhf_finetuning.logs import RoundLog
from dschat.step3_rlhf_finetuning.losses import Loss, compute_losses
from dschat.step3_rlhf_finetuning.metrics import Stopwatch, update_metrics
from dschat.step3_rlhf_finetuning.prompts import Prompts
from dschat.step3_rlhf_finetuning.reward_function import RewardFunction
from dschat.step3_rlhf_finetuning.rollouts import roll_out_groups
from dschat.step3_rlhf_finetuning.samples import in_groups, members
from dschat.step3_rlhf_finetuning.schedule import LearningState, Schedule
from dschat.step3_rlhf_finetuning.update import UnsupervisedText, next_token_losses, training_pass, update
from dschat.utils import log
from dschat.utils.config import DEFAULT_SCORE_CLIP
from dschat.utils.data.rows import Rows
from dschat.utils.data.tokenizing import Encoded
from dschat.utils.engine.passes import Runnables, run_without_gradients
from dschat.utils.engine.trained import Outcome, Trained
from dschat.utils.errors import UserError
from dschat.utils.job import ranks
from dschat.utils.overriding import overridden
from dschat.utils.packing import on_device
from dschat.utils.runtime.run import Run

Sample = Any  # release 0.1's, which today's stages read as one of their own
CPU = advantages.CPU
PER_TOKEN_SUMS = ("actor_loss", "critic_loss", "entropy", "logprob_gap", "kl")
ONLY_IN_MAIN = (
    "tools", "environment", "teacher_model_name_or_path", "policy_loss", "cliprange_high", "sampler_weight_cap",
    "eval_samples",
)  # fmt: skip


def roll_out(
    engine: DeepSpeedRLHFEngine, prompts: Sequence[tuple[int, Encoded]], samples_per_prompt: int, clock: Stopwatch
) -> list[Sample]:
    with clock.timing("rollout_s"):
        return list(map(mutable_copy, members(roll_out_groups(engine, prompts, samples_per_prompt))))


class Rewards:
    def __init__(self, engine: DeepSpeedRLHFEngine, config: RLHFConfig, function: RewardFunction | None = None) -> None:
        self.engine, self.config, self.texts_cut = engine, config, 0
        self.function = function or RewardFunction.of(config)

    def start(self, samples: list[Sample]) -> Callable[[], None]:
        engine, zeros = self.engine, [0.0] * len(samples)
        function_scores = self.function.start(samples) if self.function else lambda: zeros

        def complete() -> None:
            counter: Any = self  # of the texts that are cut
            scores = scorers.reward_model_scores(engine, engine.inputs, counter, samples) if engine.reward else zeros
            for sample, by_model, by_function in zip(samples, scores, function_scores(), strict=True):
                sample.score = by_model + by_function
                self.finish(sample, by_model)

        return complete

    def finish(self, sample: Sample, by_model: float) -> None:
        excess = by_model - float(np.clip(by_model, -DEFAULT_SCORE_CLIP, DEFAULT_SCORE_CLIP))
        _, sample.reward, sample.was_clipped = scorers.reward_of(
            sample, sample.score, sample.score - excess, self.config
        )


class Learner(LearningState):
    def __init__(self, engine: DeepSpeedRLHFEngine, config: RLHFConfig, function: RewardFunction | None = None) -> None:
        if unknown := [name for name in ONLY_IN_MAIN if getattr(config, name) != getattr(RLHFConfig, name)]:
            raise UserError(f"--{unknown[0]} works in today's main.py, but not in a loop on the Python API.")
        self.engine, self.device, self.rewards = engine, ranks.device(), Rewards(engine, config, function)
        self.lam, self.clock = advantages.gae_lambda(config, engine), Stopwatch()
        self.given_losses: dict[Sample, dict[str, Any]] = {}  # by name, where a trainer's own methods have made them
        super().__init__(config)

    @property
    def texts_cut(self) -> int:
        return self.rewards.texts_cut

    @texts_cut.setter
    def texts_cut(self, count: int) -> None:
        self.rewards.texts_cut = count

    @property
    def trained(self) -> list[Trained]:
        return self.engine.trained

    def without_gradients(self, phase: str, samples: Sequence[Any], models: Runnables, work: Any) -> list[Any]:
        return run_without_gradients(phase, samples, list(map(len, samples)), self.engine.chunks, models, work)

    def score(self, samples: list[Sample]) -> None:
        with self.clock.timing("score_s"):
            complete_rewards = self.rewards.start(samples)
            for sample, logprobs in zip(samples, scorers.reference_logprobs(self.engine, samples), strict=True):
                sample.ref_logprobs = logprobs
            complete_rewards()

    def remember_old(self, samples: Sequence[Sample]) -> None:
        samples = [sample for sample in dict.fromkeys(samples) if sample.old_logprobs is None]
        with self.clock.timing("score_s"):
            for sample, old in zip(samples, advantages.old_policy(self.engine, samples), strict=True):
                sample.old_logprobs, sample.old_values = old

    def calibrate_value_head(self, samples: Sequence[Sample]) -> None:
        with self.clock.timing("score_s"):
            advantages.calibrate_value_head(self.engine, samples, self.config, self.kl_ctl)

    def compare_answers(self, samples: list[Sample]) -> None:
        config, size = self.config, self.config.samples_per_prompt
        if config.advantage_estimator == "gae":
            return
        if config.kl_ctl or advantages.needs_old_pass(config, outlives_update=False):
            self.remember_old(samples)
        if len(samples) % size:
            raise ValueError("Under RLOO and GRPO, a batch must hold all the answers to each of its prompts.")
        for group in in_groups(samples, [size] * (len(samples) // size)):
            known = advantages.known_advantages(group.samples, config, self.kl_ctl)
            for sample, own in zip(group.samples, known, strict=True):
                sample.advantage = own

    def losses(self, samples: list[Sample], whitened: dict[Sample, np.ndarray] | None = None) -> dict[str, Tensor]:
        batch = training_pass(self.engine, samples, replace(self.config, lam=self.lam), self.kl_ctl, whitened)
        terms = {name: loss.terms for name, loss in compute_losses(batch, self.config).items()}
        for name in self.given_losses.get(samples[0], ()):
            given = [self.given_losses[sample][name] for sample in samples]
            outputs = batch.logprobs if name == "actor_loss" else batch.values
            assert outputs is not None
            slopes = on_device(np.concatenate([loss.slopes for loss in given]), self.device)
            values = on_device(
                np.repeat(np.array([loss.value for loss in given], np.float32), batch.lengths), self.device
            )
            terms[name] = values + slopes * (outputs - outputs.detach())
        return {"critic_loss": torch.zeros_like(batch.advantages)} | terms

    def text_losses(self, blocks: Sequence[list[int]]) -> Tensor:
        return next_token_losses(self.engine, blocks)

    def update(
        self, batches: list[list[Sample]], later: Sequence[Sample] = (), blocks: Sequence[list[int]] = (),
        unsup_coef: float = 0,
    ) -> tuple[Outcome, dict[str, Any]]:  # fmt: skip
        config, samples = replace(self.config, lam=self.lam), [sample for batch in batches for sample in batch]
        self.remember_old([*samples, *later] if advantages.needs_old_pass(config, outlives_update=False) else later)
        whitened = advantages.whitened_advantages(samples, self.engine, config, self.kl_ctl)

        def losses_of(micro_batch: list[Sample]) -> dict[str, Loss]:
            terms = self.losses(micro_batch, whitened)
            return {name: Loss(terms[name], trains=None) for name in PER_TOKEN_SUMS} | {
                "actor_loss": Loss(terms["actor_loss"]),
                "critic_loss": Loss(terms["critic_loss"], trains="critic"),
                "kl": Loss(terms["kl"], per="answer", trains=None),
            }

        text = UnsupervisedText(blocks, unsup_coef, lambda _, some: self.text_losses(some))
        with self.clock.timing("train_s"):
            outcome, means = update(self.engine, batches, losses_of, text, self.actor_learns)
        metrics = update_metrics(samples, means, self.engine, self)
        self.advance(metrics["kl"])
        return outcome, metrics


class Logs(RoundLog):
    def __init__(self, run: Run, config: RLHFConfig, engine: DeepSpeedRLHFEngine, prompts: int) -> None:
        super().__init__(run, config, engine, prompts)
        self.engine = engine


def answer_held_out(learner: Learner, prompts: Rows) -> list[Sample]:
    with overridden(learner, clock=Stopwatch()):  # so that the update's timings leave this out
        samples = roll_out(learner.engine, numbered(prompts, learner.config.eval_prompts), 1, learner.clock)
        learner.score(samples)
        if learner.engine.ref:
            learner.remember_old(samples)
    return samples


def evaluate(learner: Learner, prompts: Rows, prefix: str = "eval") -> dict[str, float | None]:
    return held_out_metrics(answer_held_out(learner, prompts), learner.updates_done, prefix)


def prepare(run: Run, config: RLHFConfig) -> tuple[Learner, Prompts, Schedule]:
    function = RewardFunction.of(config)
    inputs = Inputs(config)
    chunks, prompts = run.admit(inputs.workload(config), inputs.workload), Prompts(run, config, inputs)
    schedule = Schedule(config, len(prompts), ranks.count())
    log.say(f"The run has {schedule.updates} updates.")
    paths = config.actor_model_name_or_path, config.critic_model_name_or_path
    engine = DeepSpeedRLHFEngine(*paths, inputs.tokenizer, config, schedule.updates, inputs=inputs, chunks=chunks)
    return Learner(engine, config, function), prompts, schedule


def train(run: Run, config: RLHFConfig, learner: Learner, prompts: Prompts, schedule: Schedule) -> None:
    engine, total = learner.engine, schedule.updates
    logs, health = Logs(run, config, engine, len(prompts)), Health(config, total)
    for step in run.updates(total, engine.resumable, {"schedule": schedule, "learner": learner, "logs": logs}):
        metrics = evaluate(learner, prompts.held_out, "start_eval") if config.eval_steps and step == 1 else {}
        if due := schedule.prompts_due():
            samples = roll_out(engine, prompts.at(due), config.samples_per_prompt, learner.clock)
            for stage in (learner.score, learner.calibrate_value_head, learner.compare_answers, schedule.add):
                stage(samples)
            logs.rollout(samples)
        batches, rounds = schedule.take_update()
        trained = [sample for batch in batches for sample in batch]
        outcome, results = learner.update(
            batches, schedule.waiting, prompts.blocks(step, len(trained)), config.unsup_coef
        )
        metrics |= results | learner.clock.take(len(trained))
        logs.update(metrics, len(trained), rounds, is_last=step == total)
        health.check(trained, metrics)
        if config.eval_steps and (step % config.eval_steps == 0 or step == total):
            metrics |= evaluate(learner, prompts.held_out)
        run.record(schedule.bad_scores or outcome, metrics)
    engine.save(run)
