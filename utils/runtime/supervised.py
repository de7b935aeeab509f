"""The parts of a loop that trains one model on fixed text. The loop itself is in each recipe's main.py."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dschat.utils import log
from dschat.utils.config import SupervisedConfig
from dschat.utils.data.format import Format
from dschat.utils.data.rows import Rows, load_rows
from dschat.utils.data.sources import prompt_record
from dschat.utils.data.splits import RowOrder
from dschat.utils.data.tokenizing import Encoded, Purpose, RowEncoder
from dschat.utils.engine import passes
from dschat.utils.engine.building import Builder
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.trained import Outcome, step_together
from dschat.utils.errors import UserError
from dschat.utils.job import ranks, watchdog
from dschat.utils.memory.workload import Workload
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
from dschat.utils.runtime.run import Run


class SupervisedRecipe(ABC):
    """A step says what it measures on a row; the rest is shared. Making one reads configs and the tokenizer only."""

    head: ClassVar[Head] = "language"
    job: ClassVar[str]  # its name in TensorBoard
    purpose: Purpose
    uses_reference: ClassVar[bool] = False
    reference: Frozen

    def __init__(self, config: SupervisedConfig, planning: bool = False) -> None:
        self.config = config
        self.source = ModelSource(config.model_name_or_path, "--model_name_or_path", config.trust_remote_code, planning)
        ModelSpec("model", self.source, self.head).check_length(config.max_seq_len, "--max_seq_len")
        self.tokenizer = find_unless_planning(self.source, config.tokenizer_name_or_path)
        self.ending = AnswerEnding()
        if self.head == "language":
            self.ending = choose_ending(self.tokenizer, self.source, config.eos_token, config.added_token)
        elif self.tokenizer is not None:
            add_token(self.tokenizer, config.added_token)
            if config.eos_token:  # a reward model needs none, and reads an added token as part of the text
                choose_eos(self.tokenizer, self.source, config.eos_token, None)
        saved = Format.saved(self.source.record, self.tokenizer)
        self.format = replace(saved, stop_ids=self.ending.stop_ids).with_flags(config)
        self.record = prompt_record(config, self.source.record) | self.format.record(saved.has_chats)
        self.position = 0

    @abstractmethod
    def measure(self, rows: Sequence[Any]) -> dict[str, Tensor]:
        """By name, each row's sum over what `count` counts. Training follows `loss`."""

    @abstractmethod
    def describe(self, means: dict[str, float]) -> str:
        """The log line of an evaluation."""

    def count(self, row: Encoded) -> int:
        """This row's part of the denominator."""
        return 1

    def annotate(self, rows: list[Encoded]) -> Sequence[Any]:
        """Work with no gradients that `measure` needs done first."""
        return rows

    def conclude(self, metrics: dict[str, Any]) -> None:  # noqa: B027
        """Sees the last update's metrics, with the final evaluation."""

    def workload(self, config: SupervisedConfig) -> Workload:
        spec = ModelSpec.trained("model", self.source, self.head, vocabulary_size(self.tokenizer), config)
        spec = spec.ending_with(self.ending)
        record = self.record | ({"closing_text": ""} if self.head == "value" else {})
        models = {"model": replace(spec, record=record)}
        if self.uses_reference:
            models["reference"] = spec.as_reference(getattr(config, "offload_reference_model", False))
        items = config.per_device_train_batch_size * config.gradient_accumulation_steps
        return Workload(models, {"model": ""}, items, config.max_seq_len, self.purpose.answers)

    def state(self) -> dict[str, Any]:
        return {"position": self.position}

    def load_state(self, state: dict[str, Any]) -> None:
        self.position = state["position"]

    def set_up(self, run: Run, whole_paths: Sequence[str] = ()) -> Rows:
        """Plans the run, reads the data and builds the models. Returns the evaluation rows."""
        config = self.config
        workload = self.workload(config)
        self.chunks = run.admit(workload, self.workload)
        encoder = RowEncoder(self.tokenizer, self.purpose, config.max_seq_len, config.split_special_tokens)
        self._data, held_out = load_rows(config, encoder, self.record["prompt_template"], whole_paths, self.format)
        run.know_data("the data in --data_path", self._data.digest, self._data.is_composed)
        workload.main.record.update(self.format.record(self._data.has_chats))
        self._batch, self._order = workload.items * ranks.count(), RowOrder(len(self._data), config.seed)
        self._end = math.inf if config.max_steps else len(self._data) * config.num_train_epochs
        self.updates = config.max_steps or math.ceil(self._end / self._batch)
        log.say(f"The run has {self.updates} updates.")
        run.expect(self.updates)
        if self._batch > len(self._data):
            log.warn(f"One update takes {self._batch:,} rows, and the data has only {len(self._data):,}.")
        if not len(held_out) and (config.eval_steps or config.keep_best):
            name = "--keep_best" if config.keep_best else "--eval_steps"
            raise UserError(f"{name} has no evaluation rows to use. Name some with --eval_data_path.")
        if not len(held_out):
            log.warn("There are no evaluation rows, so the run is not evaluated. Name some with --eval_data_path.")

        build = Builder(config, self.chunks, self.updates)
        if self.uses_reference:
            self.model, self.reference = build.trained_with_reference(workload.main, workload.models["reference"])
        else:
            self.model = build.trained(workload.main)
        return held_out

    def next_rows(self) -> tuple[list[Encoded], bool]:
        """The next update's rows, over all ranks, and whether they end an epoch."""
        first, self.position = self.position, int(min(self.position + self._batch, self._end))
        self._epoch = first // len(self._data)
        rows = [self._data[self._order[position]] for position in range(first, self.position)]
        return rows, self.position // len(self._data) > self._epoch

    @property
    def epochs_done(self) -> float:
        return self.position / len(self._data)

    def update(self, encoded: list[Encoded]) -> tuple[Outcome, dict[str, Any]]:
        began, rows, denominator = time.perf_counter(), self.annotate(encoded), sum(map(self.count, encoded))
        sums: list[Tensor] = []
        lengths, texts, chunks = list(map(len, encoded)), [row.texts for row in encoded], self.chunks
        batches = passes.micro_batches(
            rows, lengths, chunks.micro_batch_tokens, [self.model], texts, chunks.keys_per_token
        )
        with passes.training(chunks):
            for micro in batches:
                watchdog.beat()
                parts = {
                    name: per_row.sum() * micro.weight / denominator
                    for name, per_row in self.measure(micro.items).items()
                }
                self.model.backward(parts["loss"], micro.last)
                sums.append(torch.stack(list(parts.values())).detach())
            outcome = step_together([self.model])
        means = dict(zip(parts, ranks.total(torch.stack(sums).sum(0)).tolist(), strict=True))
        seconds = ranks.seconds_since(began)
        speed = {
            "train_s": seconds,
            "samples_per_s": len(rows) / seconds,
            "tokens_per_s": sum(lengths) / seconds,
            "tokens": sum(lengths),
            "tokens_computed": passes.tokens_computed(batches),
        }
        return outcome, means | speed | {"learning_rate": self.model.learning_rate, "grad_norm": self.model.grad_norm}

    def log_loss(self, run: Run, loss: float) -> None:
        run.records.add_engine_scalars(self.job, loss, self.model.learning_rate, self.position)
        if self.config.print_loss:
            log.say_to_scripts(f"Epoch: {self._epoch}, Step: {run.step - 1}, Rank: 0, loss = {loss}")

    def evaluate(self, held_out: Rows, batches: int | None, step: int, prefix: str = "eval") -> dict[str, float]:
        batch = self.config.per_device_eval_batch_size * ranks.count()
        size = min(len(held_out), batch * batches) if batches else len(held_out)
        sums: dict[str, float] = {}
        denominator = 0

        def measure(rows: list[Any]) -> list[dict[str, float]]:
            columns = {name: per_row.tolist() for name, per_row in self.measure(rows).items()}
            return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

        for indices in np.array_split(np.arange(size), math.ceil(size / (16 * batch))) if size else []:
            encoded = [held_out[index] for index in indices]
            lengths, denominator = list(map(len, encoded)), denominator + sum(map(self.count, encoded))
            texts = [row.texts for row in encoded]
            for row in passes.run_without_gradients(
                "evaluation", self.annotate(encoded), lengths, self.chunks, [self.model], measure, texts
            ):
                sums = {name: sums.get(name, 0.0) + value for name, value in row.items()}
        means = {name: value / denominator for name, value in sums.items()}
        if means:
            log.say(f"***** Evaluating on {size:,} rows, after {step} updates *****\n{self.describe(means)}")
        return {f"{prefix}_{name}": value for name, value in means.items()}
