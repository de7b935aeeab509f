"""What `dschat eval` does around a recipe's models and rewards: its folder, its files, and resuming."""

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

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
from dschat.utils.rl.schedule import Schedule
from dschat.utils.rl.state import LearningState
from dschat.utils.rl.tools.toolbox import Toolbox
from dschat.utils.runtime import output_folder
from dschat.utils.runtime.pace import Pace
from dschat.utils.runtime.records import append_lines, as_json, replace_text, write_settings
from dschat.utils.runtime.sizing import place_run, size_run

ANSWERS = "answers.jsonl"
FILES = (ANSWERS, "eval.json", "eval.yaml", EVAL_STATE)


class EvalRun:
    """Answers held-out prompts with a frozen actor, and writes the answers as they come, and then their figures."""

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
        prompts = data.held_out(config.max_prompt_seq_len)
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
        self._outcomes: list[Outcome] = ranks.gather(self._earlier_outcomes() if ranks.rank() == 0 else [])[0]
        self.loader = ModelLoader(config, inputs, chunks, updates=1)

    @staticmethod
    @contextmanager
    def started(config: RLConfig) -> Iterator["EvalRun"]:
        ranks.require_on_node(config.gpus, "gpus" in config.given)
        log.start_afresh()
        zero.join_job(config.stall_timeout)
        with watchdog.watching(config.stall_timeout), ExitStack() as stack:
            for note in config.notes_on_idle_flags():
                log.say(note)
            yield EvalRun(config, stack)
            ranks.barrier()

    def _identity(self) -> dict[str, str]:
        """What a resumed evaluation must share with the one that it completes, by the words for a change in it."""
        identity = {"command": self._config.command}
        identity |= {name: json.dumps(value) for name, value in self._evaluation.conditions.items()}
        identity |= {f"the model in {source.flag}": source.digest for source in self._sources}
        return identity | {"--dtype or --load_in_4bit": f"{self._config.dtype} {self._config.load_in_4bit}"}

    def _earlier_outcomes(self) -> list[Outcome]:
        """Under --resume, the answers of the rounds that an earlier start has finished."""
        state_file = self._folder / EVAL_STATE
        if not (self._config.resume and state_file.exists()):
            return []
        try:
            state = json.loads(state_file.read_bytes())
            with (self._folder / ANSWERS).open("rb") as answers:
                lines = answers.read(state["answers_bytes"]).splitlines()
            outcomes = [Outcome.from_row(json.loads(line)) for line in lines]
            problems = [f"there is a change in {name}" for name in self._changes_since(state["identity"])]
            if len(outcomes) != state["answers"]:
                problems.append(f"{ANSWERS} has lost some answers")
        except (OSError, ValueError, KeyError, TypeError):
            problems = [f"{ANSWERS} or {EVAL_STATE} is damaged"]
        if problems:
            raise UserError(f"Cannot resume in {self._folder}: {problems[0]}. Leave out --resume to start afresh.")
        os.truncate(self._folder / ANSWERS, state["answers_bytes"])
        log.say(f"Resumed after {len(outcomes) // self._config.eval_samples:,} of {self._evaluation.count:,} prompts.")
        return outcomes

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
                if ranks.rank() == 0:
                    self._write_round(answer_rows(samples), is_first)
                bar.update(len(samples) // config.eval_samples)
                done = len(outcomes) // config.eval_samples
                log.say(f"Answered {done:,} of {count:,} prompts{pace.time_left(done)}")

        found = self._evaluation.report(outcomes)
        cut = sum(outcome.ending == "length" for outcome in outcomes)
        if cut:
            log.say(f"{cut:,} of the answers did not end within --max_answer_seq_len {config.max_answer_seq_len}.")
        if not found["scored_prompts"]:
            raise UserError(f"No answer got a score, so there are no figures. See {self._folder / ANSWERS}.")
        if ranks.rank() == 0:
            figures = {f"eval_{name}": value for name, value in found.items()}
            summary = {"prompts": count, "samples": config.eval_samples, **figures, "warnings": log.warnings}
            replace_text(self._folder / "eval.json", as_json(summary, indent=1))
            log.say(f"The answers are in {self._folder / ANSWERS}, and the figures in eval.json beside it.")

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if self._outcomes:
                error.add_note(f"The first {len(self._outcomes):,} answers are saved. Pass --resume to go on.")
            raise

    def _write_round(self, rows: list[dict[str, Any]], is_first: bool) -> None:
        folder = self._folder
        if is_first:
            output_folder.set_aside(folder, [folder / name for name in FILES])
            write_settings(self._config, folder / "eval.yaml")
        append_lines(folder / ANSWERS, rows)
        state = {
            "identity": self._identity(),
            "flags": self._config.used_values(),
            "answers": len(self._outcomes),
            "answers_bytes": (folder / ANSWERS).stat().st_size,
        }
        replace_text(folder / EVAL_STATE, as_json(state, indent=1))
