"""What `dschat eval` does around a recipe's models and rewards: its folder, its files, and resuming."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar, Self

from tqdm import tqdm

from dschat.utils import log
from dschat.utils.engine import zero
from dschat.utils.errors import UserError
from dschat.utils.flags.resumed import EVAL_STATE
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks, watchdog
from dschat.utils.rl.evaluation import Evaluation, ScoreSamples, answer_rows, outcome_of
from dschat.utils.rl.inputs import EvalInputs
from dschat.utils.rl.models import ModelLoader, Models
from dschat.utils.rl.prompts import show_reward_format
from dschat.utils.rl.reporting.health import Health, refuse_cut_answers
from dschat.utils.rl.reporting.outcomes import Outcome
from dschat.utils.rl.rewards.functions import RewardFunctions
from dschat.utils.rl.rewards.sources import RewardSources
from dschat.utils.rl.samples import Experience
from dschat.utils.rl.schedule import Schedule
from dschat.utils.rl.state import LearningState
from dschat.utils.rl.tools.toolbox import Toolbox
from dschat.utils.runtime import output_folder
from dschat.utils.runtime.pace import Pace
from dschat.utils.runtime.records import append_lines, as_json, replace_text, write_settings
from dschat.utils.runtime.sizing import place_run, size_run

ANSWERS = "answers.jsonl"
FIGURES = "eval.json"
SETTINGS = "eval.yaml"


class EvalRun:
    """Answers held-out prompts with a frozen actor, and writes the answers as they come, and then their figures."""

    line_files: ClassVar[tuple[str, ...]] = (ANSWERS,)  # to which each round adds
    rows_in_words: ClassVar[str] = "held-out rows"

    def __init__(self, config: RLConfig, until_the_end: ExitStack) -> None:
        self._config = config
        self._folder = output_folder.shared_folder(config)
        if ranks.rank() == 0:
            until_the_end.enter_context(output_folder.locked(self._folder, (self._folder / EVAL_STATE).parent))
        self._functions = RewardFunctions.of(config)
        inputs = EvalInputs(config, toolbox=Toolbox.of(config))
        data = inputs.data(config, trains=False)
        place_run(config, inputs.workload)
        workload = inputs.workload(config)
        chunks = size_run(config, inputs.workload).chunks
        prompts = data.held_out(config.max_prompt_seq_len, self.rows_in_words)
        show_reward_format(inputs, prompts)
        trained_on = inputs.actor.record.get("trained_on_all_of", ())
        if not config.eval_data_path and set(prompts.sources) & set(trained_on):
            raise UserError(
                f"{inputs.actor.label} was trained on all of --data_path, because its run did not evaluate. "
                "Name rows that it has not seen with --eval_data_path."
            )
        self._evaluation = Evaluation(config, prompts, Health(config, inputs))
        if self._evaluation.count < len(prompts):
            log.say(f"By --eval_prompts, only the first {self._evaluation.count:,} of them are used.")
        self._sources = [spec.source for spec in workload.models.values()]
        self._outcomes: list[Outcome] = []
        self._counts = Counter[str]()  # that `_lines` keeps
        if ranks.rank() == 0:
            self._resume()
        self._outcomes, self._counts = ranks.gather((self._outcomes, self._counts))[0]
        self.loader = ModelLoader(config, inputs, chunks, updates=1)

    @classmethod
    @contextmanager
    def started(cls, config: RLConfig) -> Iterator[Self]:
        ranks.require_on_node(config.gpus, "gpus" in config.given)
        log.start_afresh()
        zero.join_job(config.stall_timeout)
        with watchdog.watching(config.stall_timeout), ExitStack() as stack:
            for note in config.notes_on_idle_flags():
                log.say(note)
            yield cls(config, stack)
            ranks.barrier()

    def _identity(self) -> dict[str, str]:
        """What a resumed evaluation must share with the one that it completes, by the words for a change in it."""
        identity = {"command": self._config.command}
        identity |= {name: json.dumps(value) for name, value in self._evaluation.conditions.items()}
        identity |= {f"the model in {source.flag}": source.digest for source in self._sources}
        return identity | {"--dtype or --load_in_4bit": f"{self._config.dtype} {self._config.load_in_4bit}"}

    def _resume(self) -> None:
        """Under --resume, takes over the rounds that an earlier start has finished."""
        state_file = self._folder / EVAL_STATE
        if not (self._config.resume and state_file.exists()):
            return
        try:
            state = json.loads(state_file.read_bytes())
            problems = [f"there is a change in {name}" for name in self._changes_since(state["identity"])]
            sizes = {} if problems else {name: state[_size_key(name)] for name in self.line_files}
            for name, size in sizes.items():
                if (self._folder / name).stat().st_size < size:
                    problems.append(f"{name} has lost some answers")
            if not problems:
                with (self._folder / ANSWERS).open("rb") as answers:
                    lines = answers.read(sizes[ANSWERS]).splitlines()
                self._outcomes = [Outcome.from_row(json.loads(line)) for line in lines]
                self._counts.update(state.get("counts", {}))
                if len(self._outcomes) != state["answers"]:
                    problems.append(f"{ANSWERS} has lost some answers")
        except (OSError, ValueError, KeyError, TypeError):
            problems = [f"{', '.join(self.line_files)} or {EVAL_STATE} is damaged"]
        if problems:
            raise UserError(f"Cannot resume in {self._folder}: {problems[0]}. Leave out --resume to start afresh.")
        for name, size in sizes.items():
            os.truncate(self._folder / name, size)
        done = len(self._outcomes) // self._config.eval_samples
        log.say(f"Resumed after {done:,} of {self._evaluation.count:,} prompts.")

    def _changes_since(self, earlier: dict[str, str]) -> list[str]:
        now = self._identity()
        return [name for name in now | earlier if now.get(name) != earlier.get(name)]

    def reward_sources(self, models: Models) -> RewardSources:
        schedule = Schedule(self._config, self._evaluation.count, ranks.count())
        return RewardSources.of(models, self._functions, LearningState(self._config), schedule)

    def evaluate(self, models: Models, score: ScoreSamples) -> None:
        config = self._config
        outcomes = self._outcomes
        count = self._evaluation.count
        done = len(outcomes) // config.eval_samples
        pace = Pace(done, count)
        with tqdm(total=count, initial=done, unit="prompt", disable=ranks.rank() > 0 or None) as bar, self._advising():
            for samples in self._evaluation.rounds(models, score, first_row=done):
                is_first = not outcomes
                if is_first:
                    refuse_cut_answers(samples, config)
                outcomes += map(outcome_of, samples)
                lines = self._lines(samples, self._counts)
                if ranks.rank() == 0:
                    self._write_round(lines, is_first)
                bar.update(len(samples) // config.eval_samples)
                done = len(outcomes) // config.eval_samples
                log.say(f"Answered {done:,} of {count:,} prompts{pace.time_left(done)}")

        has_figures = self._is_measured and (
            config.needs_reward or any(outcome.score is not None for outcome in outcomes)
        )
        found = self._evaluation.report(outcomes) if has_figures else {}
        cut = sum(outcome.ending == "length" for outcome in outcomes)
        if cut:
            log.say(f"{cut:,} of the answers did not end within --max_answer_seq_len {config.max_answer_seq_len}.")
        if config.needs_reward and not found["scored_prompts"]:
            raise UserError(f"No answer got a score, so there are no figures. See {self._folder / ANSWERS}.")
        if ranks.rank() == 0:
            figures = {f"eval_{name}": value for name, value in found.items()}
            summary = {"prompts": count, "samples": config.eval_samples, **figures, "warnings": log.warnings}
            replace_text(self._folder / FIGURES, as_json(summary, indent=1))
        self._conclude()

    @property
    def _is_measured(self) -> bool:
        return self._config.has_reward or bool(self._config.teacher_model_name_or_path)

    def _conclude(self) -> None:
        log.say(f"The answers are in {self._folder / ANSWERS}, and the figures in {FIGURES} beside it.")

    def _lines(self, samples: Sequence[Experience], counts: Counter[str]) -> dict[str, list[dict[str, Any]]]:
        """What a round adds to each of the `line_files`. What it adds to `counts` outlasts a resumption."""
        rows = answer_rows(samples)
        return {ANSWERS: rows if self._is_measured else [row | {"score": None} for row in rows]}

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._outcomes:
                error.add_note(f"The first {len(self._outcomes):,} answers are saved. Pass --resume to go on.")
            raise

    def _write_round(self, lines: dict[str, list[dict[str, Any]]], is_first: bool) -> None:
        folder = self._folder
        if is_first:
            names = (*self.line_files, FIGURES, SETTINGS, EVAL_STATE)
            output_folder.set_aside(folder, [folder / name for name in names])
            write_settings(self._config, folder / SETTINGS)
        state: dict[str, Any] = {
            "identity": self._identity(),
            "flags": self._config.used_values(),
            "answers": len(self._outcomes),
            "counts": self._counts,
        }
        for name, rows in lines.items():
            append_lines(folder / name, rows)
            state[_size_key(name)] = (folder / name).stat().st_size
        replace_text(folder / EVAL_STATE, as_json(state, indent=1))


def _size_key(file: str) -> str:
    return file.replace(".jsonl", "_bytes")
