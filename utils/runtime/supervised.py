"""What steps 1 and 2 and DPO do around their updates. The loop and the loss are in each recipe's main.py."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dschat.utils import log
from dschat.utils.data.format import Format
from dschat.utils.data.purposes import Purpose
from dschat.utils.data.rows import Data
from dschat.utils.data.sources import prompt_record
from dschat.utils.data.splits import RowOrder
from dschat.utils.data.tokenizing import Encoded, Note, RowEncoder
from dschat.utils.engine.batches import Datum, LossFunction
from dschat.utils.engine.trainer import StepResult, Trainer
from dschat.utils.errors import UserError
from dschat.utils.flags.models import trained_spec
from dschat.utils.flags.shared import SupervisedConfig
from dschat.utils.job import ranks
from dschat.utils.model.families import position_limit
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import (
    AnswerEnding,
    add_token,
    choose_ending,
    choose_eos,
    find_unless_planning,
    vocabulary_size,
)
from dschat.utils.model.spec import Head, ModelSpec
from dschat.utils.plan.machine import Machine
from dschat.utils.plan.workload import Workload
from dschat.utils.runtime import before_and_after
from dschat.utils.runtime.building import builder_for, warn_of_idle_rates
from dschat.utils.runtime.lengths import assumed_lengths, limits_to_try, settle_first_that_fits
from dschat.utils.runtime.outlook import Outlook, usual_lengths
from dschat.utils.runtime.run import Run

EVAL_BATCHES_AT_ONCE = 16


class SupervisedInputs:
    """A step's model and the format of its rows. Making it reads only configs and the tokenizer."""

    def __init__(
        self,
        config: SupervisedConfig,
        purpose: Purpose,
        *,
        head: Head = "language",
        with_reference: bool = False,
        extra_passes: int = 0,
    ) -> None:
        """`extra_passes` over each row have no gradients, and come beside the reference's. The plan counts them."""
        self.extra_passes = extra_passes
        self.shows_answers = head == "language" and getattr(config, "save_rollouts", False)
        self.config = config
        self.purpose = purpose
        self.head = head
        self.with_reference = with_reference
        self.source = ModelSource(
            config.model_name_or_path, "--model_name_or_path", config.trust_remote_code, config.is_planning
        ).scale_rope(config.rope_scaling)
        self.positions = position_limit(self.source.config) or sys.maxsize
        if config.is_open("max_seq_len"):
            config.assume(max_seq_len=min(config.max_seq_len, self.positions))
        ModelSpec("model", self.source, head).check_length(config.max_seq_len, "--max_seq_len")
        self.tokenizer = find_unless_planning(self.source, config.tokenizer_name_or_path)
        self.ending = self._choose_ending()
        saved = Format.saved(self.source.record, self.tokenizer)
        self.format = replace(saved, stop_ids=self.ending.stop_ids).with_flags(config)
        # What is saved with the model, for the steps after this one:
        self.record = prompt_record(config, self.source.record) | self.format.record(saved.has_chats)
        if head == "value":
            self.record["closing_text"] = ""

    def _choose_ending(self) -> AnswerEnding:
        config = self.config
        if self.head == "language":
            return choose_ending(self.tokenizer, self.source, config.eos_token, config.added_token)
        if self.tokenizer is not None:
            add_token(self.tokenizer, config.added_token)
            if config.eos_token:  # a reward model needs none, and reads an added token as part of the text
                choose_eos(self.tokenizer, self.source, config.eos_token, None)
        return AnswerEnding()

    def workload(self, config: SupervisedConfig) -> Workload:
        """What the plan needs to know. The plan also asks with other flags than the run's."""
        spec = trained_spec("model", self.source, self.head, config, vocabulary=vocabulary_size(self.tokenizer))
        spec = spec.ending_with(self.ending)
        models = {"model": replace(spec, record=self.record)}
        if self.with_reference:
            models["reference"] = spec.as_reference(getattr(config, "offload_reference_model", False))
        return Workload(
            models,
            outputs={"model": ""},
            items=config.per_device_train_batch_size * config.gradient_accumulation_steps,
            sequence_tokens=config.max_seq_len,
            sequences_per_item=self.purpose.answers,
            extra_passes=self.extra_passes,
            side_rollouts=before_and_after.load_of_answers(config.max_seq_len) if self.shows_answers else None,
            notes=assumed_lengths(config, "max_seq_len"),
        )

    def data(self, whole_paths: Sequence[str], machine: Machine | None = None) -> Data:
        """Reads the data, and settles --max_seq_len if that is open."""
        config = self.config
        encoder = RowEncoder(self.tokenizer, self.purpose, config.max_seq_len, config.split_special_tokens)
        data = Data(config, encoder, self.format, whole_paths=whole_paths)
        if config.is_open("max_seq_len"):
            limits = limits_to_try(data.lengths(), self.positions)
            settle_first_that_fits(config, self.workload, [{"max_seq_len": limit} for limit in limits], machine)
        return data

    def outlook(self, config: SupervisedConfig, machine: Machine) -> Outlook:
        """Reads the data for a plan, as a run on that machine would."""
        rows, _ = self.data(getattr(config, "sft_only_data_path", ()), machine).rows(config.max_seq_len)
        batch_rows = _batch_rows(config, len(rows), machine.ranks)
        return Outlook(_updates(config, len(rows), batch_rows), usual_lengths(rows))


def _batch_rows(config: SupervisedConfig, rows: int, rank_count: int) -> int:
    batch_rows = config.per_device_train_batch_size * config.gradient_accumulation_steps * rank_count
    if config.max_steps or config.hold_out == "original":
        return batch_rows
    return min(batch_rows, rows)  # so that each epoch has an update of its own


def _updates(config: SupervisedConfig, rows: int, batch_rows: int) -> int:
    return config.max_steps or math.ceil(rows * config.num_train_epochs / batch_rows)


@dataclass(frozen=True)
class HeldOutLoss:
    """How a step is evaluated: at its start, after each epoch, every --eval_steps updates, and at its end."""

    to_data: Callable[[Sequence[Encoded]], Sequence[Datum]]
    loss_fn: LossFunction
    describe: Callable[[Mapping[str, float]], str]  # gives the log's line for the means
    most_batches: int = 0  # 0 for all the held-out rows
    interval: int = 0  # also evaluate every so many updates
    with_entropy: bool = False


class SupervisedRun:
    """A run that trains one model on fixed rows. Making it plans the run, reads the data and builds the `trainer`.

    `whole_paths` name more data, which is not shared with the other steps.
    """

    def __init__(self, run: Run, inputs: SupervisedInputs, whole_paths: Sequence[str] = ()) -> None:
        self._run = run
        self._inputs = inputs
        self._config = config = inputs.config
        self._position = 0  # in the run's order of rows
        self._start_metrics: dict[str, float] = {}

        run.claim_folder(inputs.workload(config))
        data = inputs.data(whole_paths)
        chunks = run.make_plan(inputs.workload)
        workload = run.workload
        self._rows, self._held_out = data.rows(config.max_seq_len)
        inputs.record["trained_on_all_of"] = data.used_whole
        inputs.record.update(inputs.format.record(self._rows.has_chats))
        run.check_data("the data in --data_path", self._rows.digest, self._rows.is_composed)
        run.best.basis = self._held_out.digest
        self._set_length()
        self._check_held_out()

        builder = builder_for(config, chunks, run.total_updates)
        self._sampling = before_and_after.likeliest(inputs.format.all_stop_ids) if inputs.shows_answers else None
        reference = None
        if inputs.with_reference:
            model, reference = builder.trained_with_reference(
                workload.main, workload.models["reference"], sampling=self._sampling
            )
        else:
            model = builder.trained(workload.main, sampling=self._sampling)
        self.trainer = Trainer(model, chunks, inputs.tokenizer, inputs.ending.stop_ids, reference=reference)
        warn_of_idle_rates(self.trainer, config)

    def _set_length(self) -> None:
        config = self._config
        rows = len(self._rows)
        self._batch_rows = batch_rows = _batch_rows(config, rows, ranks.count())
        self._order = RowOrder(rows, config.seed)
        self._end = sys.maxsize if config.max_steps else rows * config.num_train_epochs
        self._run.set_length(_updates(config, rows, batch_rows), usual_lengths(self._rows))
        if batch_rows > rows:
            log.warn(f"One update takes {batch_rows:,} rows, and the data has only {rows:,}.")

    def _check_held_out(self) -> None:
        if len(self._held_out):
            return
        if self._config.eval_steps or self._config.keep_best:
            name = "--keep_best" if self._config.keep_best else "--eval_steps"
            raise UserError(f"{name} has no evaluation rows to use. Name some with --eval_data_path.")
        log.say("There are no evaluation rows, so the run is not evaluated. Name some with --eval_data_path.")

    @property
    def good_and_bad_rows(self) -> tuple[int, int]:
        """How many of the training rows are marked so."""
        bad_rows = self._rows.count(Note.IS_BAD)
        return len(self._rows) - bad_rows, bad_rows

    def _keep_answers(self, name: str, updates_done: int) -> None:
        """Under --save_rollouts, puts the answers to a few prompts into the run's summary."""
        if not self._sampling:
            return
        positions = self._inputs.positions
        prompts = before_and_after.first_prompts(self._held_out or self._rows, positions)
        if not prompts:
            log.warn("--save_rollouts has no prompts to answer, since the rows are whole texts.")
            return
        self._run.records.summary[name] = before_and_after.answer_rows(
            self.trainer, prompts, self._sampling, positions=positions, step=updates_done
        )

    def state(self) -> dict[str, Any]:
        return {"position": self._position, "early_answers": self._run.records.summary.get("early_answers", [])}

    def load_state(self, state: dict[str, Any]) -> None:
        self._position = state["position"]
        if self._sampling:
            self._run.records.summary["early_answers"] = state.get("early_answers", [])

    def batches(self, evaluation: HeldOutLoss) -> Iterator[list[Encoded]]:
        """Resumes, and yields the rows of each update still to do, over all ranks. End each with `record`."""
        run = self._run
        self._evaluation = evaluation
        for step in run.updates({"model": self.trainer.model}, {"data": self}, lambda: self._evaluate(run.step)):
            self._start_metrics = self._evaluate(0, "start_eval") if step == 1 else {}
            if step == 1:
                self._keep_answers("early_answers", updates_done=0)
            self._first = self._position
            self._position = min(self._position + self._batch_rows, self._end)
            rows = [self._rows[self._order[position]] for position in range(self._first, self._position)]
            self._update_began = time.perf_counter()
            yield rows

    def record(self, means: Mapping[str, float], step: StepResult) -> None:
        """Logs what `forward_backward` and `optim_step` have given, and evaluates if that is due."""
        run = self._run
        seconds = ranks.seconds_since(self._update_began)
        epoch = self._first // len(self._rows)
        loss = means.get("loss", math.nan)
        run.records.add_engine_scalars(
            f"step{self._inputs.purpose.step}_model", loss, step.learning_rate, self._position
        )
        if self._config.print_loss:
            log.say_to_scripts(f"Epoch: {epoch}, Step: {run.step - 1}, Rank: 0, loss = {loss}")
        metrics = {
            **self._start_metrics,
            **means,
            "train_s": seconds,
            "samples_per_s": (self._position - self._first) / seconds,
            "tokens_per_s": means["tokens"] / seconds,
            "learning_rate": step.learning_rate,
            "grad_norm": step.grad_norm,
            "epoch": self._position / len(self._rows),
        }
        ends_epoch = self._position // len(self._rows) > epoch
        interval = self._evaluation.interval
        run.record(step.outcome, metrics, evaluates=ends_epoch or bool(interval and run.step % interval == 0))

    def _evaluate(self, updates_done: int, prefix: str = "eval") -> dict[str, float]:
        evaluation = self._evaluation
        batch_rows = self._config.per_device_eval_batch_size * ranks.count()
        size = len(self._held_out)
        if evaluation.most_batches:
            size = min(size, batch_rows * evaluation.most_batches)
        if not size:
            return {}
        parts = np.array_split(np.arange(size), math.ceil(size / (EVAL_BATCHES_AT_ONCE * batch_rows)))
        data = (evaluation.to_data([self._held_out[index] for index in part]) for part in parts)
        means = self.trainer.evaluate_in_parts(data, evaluation.loss_fn, with_entropy=evaluation.with_entropy)
        log.say(f"***** Evaluating on {size:,} rows, after {updates_done} updates *****\n{evaluation.describe(means)}")
        return {f"{prefix}_{name}": value for name, value in means.items()}

    def save_with_model(self, **entries: Any) -> None:
        """Adds entries to the model folder's dschat.json."""
        self._inputs.record.update(entries)

    def save(self) -> None:
        self._run.save_model("model", self.trainer.model, self.trainer.tokenizer)
        self._keep_answers("late_answers", self._run.step)
