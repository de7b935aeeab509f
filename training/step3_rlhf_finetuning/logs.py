"""What step 3 prints and records: DeepSpeed-Chat's log lines, TensorBoard scalars and rollouts.jsonl."""

import json
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from dschat.utils import log
from dschat.utils.job import ranks
from dschat.utils.runtime.records import as_json
from dschat.utils.runtime.run import Run

from .flags import RLHFConfig
from .models import Models
from .samples import Experience, scores_of
from .schedule import Round, Schedule

REWARD_EMA_DECAY = 0.9
SHOWN_ANSWERS = 6


def print_answers(samples: Sequence[Experience], step: int) -> None:
    log.say(f"--- prompt --> step={step}, rank=0, {[sample.prompt_text for sample in samples]}")
    log.say(f"--- ans    --> step={step}, rank=0, {[s.completion if s.episode else s.answer_text for s in samples]}")


def answer_row(sample: Experience) -> dict[str, Any]:
    """For rollouts.jsonl, the evaluated answers and the report."""
    row = {
        "prompt": sample.prompt_text,
        "answer": sample.answer_text,
        "score": sample.score if sample.is_scored else None,
    }
    more = {
        "completion": sample.completion != sample.answer_text and sample.completion,
        "messages": sample.episode and sample.episode.messages,
        "scores": len(sample.scores) > 1 and sample.scores,
        "details": sample.details,
    }
    return row | {name: value for name, value in more.items() if value}


def say_where_clips_cannot_act(config: RLHFConfig, schedule: Schedule) -> None:
    chosen = config.chosen_values()
    if config.policy_loss == "cispo" and "cliprange" in chosen:
        log.warn("--cliprange has no effect under cispo, whose only clip is at 1 plus --cliprange_high.")
    if schedule.trains_on_stale_samples or config.actor_dropout:
        return
    (log.warn if chosen.keys() & {"cliprange", "cliprange_high"} or config.policy_loss != "ppo" else log.say)(
        "Each answer is trained on only in the update that sampled it, so its ratio is 1, and no clip can act. A clip "
        "needs --ppo_epochs 2, or a smaller --per_device_training_batch_size."
    )


class Work(NamedTuple):
    seconds: float
    flops: float  # on one rank


def speed_lines(
    config: RLHFConfig, samples: int, generating: Work, training: Work, steps: int, weight_bytes: float,
    total_s: float | None = None,
) -> str:  # fmt: skip
    """`steps` are those of decoding, each of which reads the actor's weights."""
    (rollout_s, rollout_flops), (train_s, train_flops) = generating, training
    total_s = total_s or rollout_s + train_s
    return (
        f"End-to-End => Latency: {total_s:.2f}s, TFLOPs: {(rollout_flops + train_flops) / total_s / 1e12:.2f}, "
        f"Samples/sec: {samples / total_s:.2f}, Time/seq {total_s / samples:.2f}s, Batch Size: {samples}, "
        f"Total Seq. Length: {config.max_prompt_seq_len + config.max_answer_seq_len}\n"
        f"Generation => Latency: {rollout_s:.2f}s, Per-token Latency {1e3 * rollout_s / steps:.2f} ms, "
        f"TFLOPs: {rollout_flops / rollout_s / 1e12:.2f}, BW: {weight_bytes * steps / rollout_s / 1e9:.2f} GB/sec, "
        f"Answer Seq. Length: {config.max_answer_seq_len}\n"
        f"Training   => Latency: {train_s:.2f}s, TFLOPs: {train_flops / train_s / 1e12:.2f}"
    )


class RoundLog:
    def __init__(self, run: Run, config: RLHFConfig, models: Models, prompts: int) -> None:
        self.run, self.config, self.models, self.prompts = run, config, models, prompts
        self.generation_batch = config.per_device_generation_batch_size * ranks.count()
        self.reward_ema: float | None = None
        self.samples_trained = 0
        say_where_clips_cannot_act(config, Schedule(config, prompts, ranks.count()))

    def state(self) -> dict[str, Any]:
        early = self.run.records.summary.get("early_answers", [])
        return {"reward_ema": self.reward_ema, "samples_trained": self.samples_trained, "early_answers": early}

    def load_state(self, state: dict[str, Any]) -> None:
        self.reward_ema, self.samples_trained = state["reward_ema"], state["samples_trained"]
        self.run.records.summary["early_answers"] = state["early_answers"]

    def _place(self, position: int) -> tuple[int, int]:
        """The epoch of a prompt, and its generation batch within that epoch."""
        epoch, offset = divmod(position, self.prompts)
        return epoch, offset // self.generation_batch

    def rollout(self, samples: list[Experience]) -> None:
        config, step, records = self.config, self.run.step, self.run.records
        rows = [{"step": step} | answer_row(sample) for sample in samples]
        if config.save_rollouts:
            records.append("rollouts.jsonl", rows)
        # The report shows a few answers even of a run that saves none.
        shown = json.loads(as_json({"rows": rows[:: max(1, len(rows) // SHOWN_ANSWERS)][:SHOWN_ANSWERS]}))["rows"]
        records.summary.setdefault("early_answers", shown)
        records.summary["late_answers"] = shown
        size = self.generation_batch * config.samples_per_prompt
        for start in range(0, len(samples) if config.print_answers else 0, size):
            if (number := self._place(samples[start].index)[1]) % config.print_answers_interval == 0:
                print_answers(samples[start : start + size], number)

    def update(self, metrics: dict[str, Any], sequences: int, rounds: list[Round], is_last: bool) -> None:
        self.samples_trained += sequences
        for role, model in (("actor", self.models.actor), ("critic", self.models.critic)):
            if model:
                self.run.records.add_engine_scalars(
                    f"step3_{role}", metrics[f"{role}_loss"], model.learning_rate, self.samples_trained
                )
        fresh = [round for round in rounds if not round.history]
        for round in rounds:
            shares = {
                "rollout_s": metrics["rollout_s"] / len(fresh) if round in fresh else 0.0,
                "train_s": (metrics["train_s"] + metrics["score_s"]) / len(rounds),
                "computed": metrics.get("tokens_computed", 1) / metrics.get("tokens", 1),
            }
            losses = {name: metrics[name] or 0.0 for name in ("actor_loss", "critic_loss", "unsupervised_loss")}
            round.history.append(losses | shares)
            if not round.batches or is_last:
                self._round(round)

    def _round(self, round: Round) -> None:
        config, samples = self.config, round.samples
        epoch, step = self._place(samples[-1].index)
        sums = {name: sum(update[name] for update in round.history) for name in round.history[0]}
        actor_loss, critic_loss, text_loss = (
            sums[f"{n}_loss"] / len(round.history) for n in ("actor", "critic", "unsupervised")
        )
        reward = float(scores_of(samples).mean())
        if math.isfinite(reward):
            before = reward if self.reward_ema is None else self.reward_ema
            self.reward_ema = REWARD_EMA_DECAY * before + (1 - REWARD_EMA_DECAY) * reward

        # Matrix work per rank, at 2 FLOPs for each parameter and token forward, and 6 with backward.
        sizes = self.run.plan.estimator.prints
        actor, tokens = sizes["actor"], sum(map(len, samples)) / ranks.count()
        scoring = 2 * sum(
            sizes.get(role, actor).parameters for role, spec in self.models.specs.items() if not spec.tuning
        )
        learning = sum(
            4 * sizes[role].parameters + 2 * sizes[role].trainable
            for role, spec in self.models.specs.items()
            if spec.tuning
        )
        generating = Work(max(sums["rollout_s"], 1e-9), 2 * actor.parameters * tokens)
        computed = tokens * fmean(update.get("computed", 1) for update in round.history)
        training = Work(sums["train_s"], (scoring + learning * config.ppo_epochs) * computed)
        longest = max(len(sample.answer) for sample in samples)
        log.say_to_scripts(
            f"Epoch: {epoch} | Step: {step} | PPO Epoch: {config.ppo_epochs} | Actor Loss: {actor_loss} | "
            f"Critic Loss: {critic_loss} | Unsupervised Loss: {text_loss}\n"
            f"{speed_lines(config, len(samples), generating, training, longest, actor.weight_bytes)}\n"
            f"Average reward score: {reward} | EMA reward score: {self.reward_ema}\n{'-' * 80}"
        )
        scalars = {"reward": reward} | {f"{role}_loss_sum": sums[f"{role}_loss"] for role in ("actor", "critic")}
        scalars |= {name: round.history[-1][name] for name in ("actor_loss", "critic_loss")}
        self.run.records.add_scalars("step3_tensorboard_logs", scalars, step)
