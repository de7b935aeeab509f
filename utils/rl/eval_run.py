"""What `dschat eval` does around a recipe's models and rewards."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from dschat.utils import log
from dschat.utils.engine import zero
from dschat.utils.errors import UserError
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks, watchdog
from dschat.utils.rl.evaluation import ScoreSamples, answer_held_out, answer_rows, in_words, measures
from dschat.utils.rl.inputs import EvalInputs
from dschat.utils.rl.models import ModelLoader, Models
from dschat.utils.rl.reporting.health import refuse_cut_answers
from dschat.utils.rl.reporting.metrics import answer_metrics, episode_metrics
from dschat.utils.rl.rewards.functions import RewardFunctions
from dschat.utils.rl.rewards.sources import RewardSources
from dschat.utils.rl.samples import Experience
from dschat.utils.rl.schedule import Schedule
from dschat.utils.rl.state import LearningState
from dschat.utils.rl.tools.toolbox import Toolbox
from dschat.utils.runtime import output_folder
from dschat.utils.runtime.records import as_json, replace_text, write_settings
from dschat.utils.runtime.sizing import size_run

FILES = ("answers.jsonl", "eval.json", "eval.yaml")


class EvalRun:
    """Answers held-out prompts with a frozen actor, and writes the answers and their figures."""

    def __init__(self, config: RLConfig) -> None:
        self._config = config
        self._folder = _make_folder(config)
        self._functions = RewardFunctions.of(config)
        inputs = EvalInputs(config, toolbox=Toolbox.of(config))
        data = inputs.data(config, trains=False)
        chunks = size_run(config, inputs.workload(config), inputs.workload).chunks
        self._prompts = data.held_out(config.max_prompt_seq_len)
        trained_on = inputs.actor.record.get("trained_on_all_of", ())
        if not config.eval_data_path and set(self._prompts.sources) & set(trained_on):
            raise UserError(
                f"{inputs.actor.label} was trained on all of --data_path, because its run did not evaluate. "
                "Name rows that it has not seen with --eval_data_path."
            )
        self.loader = ModelLoader(config, inputs, chunks, updates=1)

    @staticmethod
    @contextmanager
    def started(config: RLConfig) -> Iterator["EvalRun"]:
        zero.join_job(config.stall_timeout)
        with watchdog.watching(config.stall_timeout):
            yield EvalRun(config)
            ranks.barrier()

    def reward_sources(self, models: Models) -> RewardSources:
        schedule = Schedule(self._config, len(self._prompts), ranks.count())
        return RewardSources.of(models, self._functions, LearningState(self._config), schedule)

    def evaluate(self, models: Models, score: ScoreSamples) -> None:
        config = self._config
        count = min(len(self._prompts), config.eval_prompts or len(self._prompts))
        stride = EvalInputs.prompts_at_once(config) * ranks.count()
        samples: list[Experience] = []
        for first in tqdm(range(0, count, stride), unit="round", disable=ranks.rank() > 0 or None):
            rows = range(first, min(count, first + stride))
            samples += answer_held_out(models, score, self._prompts, rows, config.eval_samples)
            if first == 0:
                refuse_cut_answers(samples, config)

        found = measures(samples) | episode_metrics(samples, models)
        found["stopped_share"] = answer_metrics(samples)["stopped_share"]
        log.say(
            f"On {count:,} prompts with {config.eval_samples} answer(s) each, +- one standard error: {in_words(found)}"
        )
        cut = sum(not sample.stopped for sample in samples)
        if cut:
            log.say(f"{cut:,} of the answers did not end within --max_answer_seq_len {config.max_answer_seq_len}.")
        if ranks.rank() == 0:
            figures = {f"eval_{name}": value for name, value in found.items()}
            self._write(samples, {"prompts": count, "samples": config.eval_samples, **figures})

    def _write(self, samples: list[Experience], figures: dict[str, float | None]) -> None:
        folder = self._folder
        output_folder.set_aside(folder, [folder / name for name in FILES])
        replace_text(folder / "answers.jsonl", "".join(as_json(row) + "\n" for row in answer_rows(samples)))
        replace_text(folder / "eval.json", as_json(figures, indent=1))
        write_settings(self._config, folder / "eval.yaml")
        log.say(f"The answers are in {folder / 'answers.jsonl'}, and the figures in eval.json beside it.")


def _make_folder(config: RLConfig) -> Path:
    folder = output_folder.shared_folder(config)
    try:
        if ranks.rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--output_dir {config.output_dir} cannot be written: {error.strerror}.") from None
    return folder
