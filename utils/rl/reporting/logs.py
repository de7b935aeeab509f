"""What step 3 prints and records: DeepSpeed-Chat's log lines, TensorBoard scalars and rollouts.jsonl."""

import json
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from dschat.utils import log
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks
from dschat.utils.rl.models import Models
from dschat.utils.rl.reporting.speed import Work, speed_lines, training_flops_per_token
from dschat.utils.rl.samples import Experience, scores_of
from dschat.utils.rl.schedule import Round
from dschat.utils.runtime.records import as_json
from dschat.utils.runtime.run import Run

REWARD_EMA_DECAY = 0.9
SHOWN_ANSWERS = 6  # The report shows this many answers from the first rollout, and as many from the last.
LOSSES = ("actor_loss", "critic_loss", "unsupervised_loss")


def print_answers(samples: Sequence[Experience], step: int) -> None:
    prompts = [sample.prompt_text for sample in samples]
    answers = [sample.completion if sample.episode else sample.answer_text for sample in samples]
    log.say(f"--- prompt --> step={step}, rank=0, {prompts}")
    log.say(f"--- ans    --> step={step}, rank=0, {answers}")


def answer_row(sample: Experience) -> dict[str, Any]:
    """Returns a sample's row for rollouts.jsonl, the evaluated answers and the report."""
    row: dict[str, Any] = {
        "prompt": sample.prompt_text,
        "answer": sample.answer_text,
        "score": sample.score if sample.is_scored else None,
    }
    if sample.completion and sample.completion != sample.answer_text:
        row["completion"] = sample.completion
    if sample.episode and sample.episode.messages:
        row["messages"] = sample.episode.messages
    if sample.episode and sample.episode.agent:
        row["calls"] = sample.episode.agent.calls
    if len(sample.scores) > 1:
        row["scores"] = sample.scores
    if sample.details:
        row["details"] = sample.details
    return row


def _total(round: Round, name: str) -> float:
    """Sums a figure over the updates that have trained on a round."""
    return sum(update[name] for update in round.history)


def _mean(round: Round, name: str) -> float:
    return _total(round, name) / len(round.history)


class RoundLog:
    """Records each rollout and update, and prints DeepSpeed-Chat's lines once a round has been trained on."""

    def __init__(self, run: Run, config: RLConfig, models: Models, prompts: int) -> None:
        self.run = run
        self.config = config
        self.models = models
        self.prompts = prompts  # in an epoch
        self.generation_batch = config.per_device_generation_batch_size * ranks.count()
        self.reward_ema: float | None = None
        self.samples_trained = 0

    def state(self) -> dict[str, Any]:
        return {
            "reward_ema": self.reward_ema,
            "samples_trained": self.samples_trained,
            "early_answers": self.run.records.summary.get("early_answers", []),
        }

    def load_state(self, state: dict[str, Any]) -> None:
        self.reward_ema = state["reward_ema"]
        self.samples_trained = state["samples_trained"]
        early_answers = state["early_answers"] if self.config.save_rollouts else []
        self.run.records.summary["early_answers"] = early_answers

    def rollout(self, samples: list[Experience]) -> None:
        """Saves and prints a rollout's answers, as far as the flags ask for that."""
        if self.config.save_rollouts:
            self._save_answers(samples)
        if self.config.print_answers:
            self._print_batches(samples)

    def update(self, metrics: dict[str, Any], sequences: int, rounds: list[Round], is_last: bool) -> None:
        """Shares an update's figures among the rounds that it trained on, and logs the rounds that have ended."""
        self.samples_trained += sequences
        trained_models = {"actor": self.models.trainer.model, "critic": self.models.critic}
        for role, model in trained_models.items():
            if model:
                loss = metrics[f"{role}_loss"]
                self.run.records.add_engine_scalars(f"step3_{role}", loss, model.learning_rate, self.samples_trained)

        new_rounds = [round for round in rounds if not round.history]  # They were sampled for this update.
        for round in rounds:
            figures = {name: metrics[name] or 0.0 for name in LOSSES}
            figures["rollout_s"] = metrics["rollout_s"] / len(new_rounds) if round in new_rounds else 0.0
            figures["train_s"] = (metrics["train_s"] + metrics["score_s"]) / len(rounds)
            figures["computed"] = metrics.get("tokens_computed", 1) / metrics.get("tokens", 1)
            round.history.append(figures)
            if not round.batches or is_last:
                self._log_round(round)

    def _epoch_and_batch(self, position: int) -> tuple[int, int]:
        """Returns the epoch of a prompt, and its generation batch within that epoch."""
        epoch, offset = divmod(position, self.prompts)
        return epoch, offset // self.generation_batch

    def _save_answers(self, samples: list[Experience]) -> None:
        """Appends the answers to rollouts.jsonl, and keeps an evenly spaced few for the report."""
        records = self.run.records
        rows = [{"step": self.run.step} | answer_row(sample) for sample in samples]
        records.append("rollouts.jsonl", rows)

        stride = max(1, len(rows) // SHOWN_ANSWERS)
        shown = rows[::stride][:SHOWN_ANSWERS]
        shown = json.loads(as_json({"rows": shown}))["rows"]  # As in the file, a NaN becomes null.
        if not records.summary.get("early_answers"):
            records.summary["early_answers"] = shown
        records.summary["late_answers"] = shown

    def _print_batches(self, samples: list[Experience]) -> None:
        """Prints the generation batches that --print_answers_interval picks."""
        size = self.generation_batch * self.config.samples_per_prompt
        for start in range(0, len(samples), size):
            _, batch = self._epoch_and_batch(samples[start].index)
            if batch % self.config.print_answers_interval == 0:
                print_answers(samples[start : start + size], batch)

    def _log_round(self, round: Round) -> None:
        epoch, step = self._epoch_and_batch(round.samples[-1].index)
        reward = float(scores_of(round.samples).mean())
        if math.isfinite(reward):
            before = reward if self.reward_ema is None else self.reward_ema
            self.reward_ema = REWARD_EMA_DECAY * before + (1 - REWARD_EMA_DECAY) * reward

        log.say_to_scripts(
            f"Epoch: {epoch} | Step: {step} | PPO Epoch: {self.config.ppo_epochs} | "
            f"Actor Loss: {_mean(round, 'actor_loss')} | "
            f"Critic Loss: {_mean(round, 'critic_loss')} | "
            f"Unsupervised Loss: {_mean(round, 'unsupervised_loss')}\n"
            f"{self._speed_lines(round)}\n"
            f"Average reward score: {reward} | EMA reward score: {self.reward_ema}\n"
            f"{'-' * 80}"
        )
        last_update = round.history[-1]
        scalars = {
            "reward": reward,
            "actor_loss_sum": _total(round, "actor_loss"),
            "critic_loss_sum": _total(round, "critic_loss"),
            "actor_loss": last_update["actor_loss"],
            "critic_loss": last_update["critic_loss"],
        }
        self.run.records.add_scalars("step3_tensorboard_logs", scalars, step)

    def _speed_lines(self, round: Round) -> str:
        footprints = self.run.plan.estimator.footprints
        actor = footprints["actor"]
        tokens_per_rank = sum(len(sample) for sample in round.samples) / ranks.count()
        # Training computes a shared prefix once, and so only a share of the tokens.
        computed_share = fmean(update.get("computed", 1) for update in round.history)
        computed_tokens = tokens_per_rank * computed_share
        flops_per_token = training_flops_per_token(self.models.specs, footprints, self.config.ppo_epochs)
        rollout_s = max(_total(round, "rollout_s"), 1e-9)
        return speed_lines(
            self.config,
            samples=len(round.samples),
            generating=Work(rollout_s, 2 * actor.parameters * tokens_per_rank),
            training=Work(_total(round, "train_s"), flops_per_token * computed_tokens),
            decode_steps=max(len(sample.answer) for sample in round.samples),
            weight_bytes=actor.weight_bytes,
        )
