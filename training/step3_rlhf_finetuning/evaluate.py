"""`dschat eval`: a model's mean reward and pass@k on held-out prompts. It trains nothing."""

import sys
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Literal

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from tqdm import tqdm

from dschat.utils import log
from dschat.utils.data.rows import load_held_out
from dschat.utils.engine import zero
from dschat.utils.errors import UserError
from dschat.utils.flags import Topic
from dschat.utils.job import ranks, watchdog
from dschat.utils.memory.sizing import size_run
from dschat.utils.memory.workload import Workload
from dschat.utils.model.files.tokenizer import vocabulary_size
from dschat.utils.model.spec import ModelSpec, require_four_bit
from dschat.utils.runtime.records import as_json, replace_text, write_settings

from .evaluation import answer_rows, in_words, measures, numbered, sample_prompts
from .flags import RLHFConfig
from .grpo import GRPOConfig, changed
from .inputs import Inputs
from .metrics import answer_metrics, episode_metrics
from .models import build_models
from .reward_function import RewardFunction
from .samples import Experience
from .schedule import LearningState, Schedule
from .scorers import make_scorers
from .toolbox import Toolbox

ANSWERS_AT_ONCE = 1024  # for each rank
TOPICS = (Topic.MODELS, Topic.DATA, Topic.FORMAT, Topic.REWARDS, Topic.EPISODES, Topic.SAMPLING, Topic.LAUNCHING)
ALSO_USED = """
    output_dir eval_prompts eval_samples dtype load_in_4bit actor_zero_stage critic_zero_stage gather_actor
    rollout_batch_size micro_batch_tokens gpu_memory_gib host_memory_gib skip_memory_check offload_reward_model
    stall_timeout
"""
ONLY_FOR_TRAINING = """
    actor_dropout critic_dropout unsupervised_dataset_name unsupervised_dataset_config_name samples_per_prompt
    clip_reward_value missing_eos_penalty overlong_tokens
"""


@dataclass(frozen=True, kw_only=True)
class EvalConfig(GRPOConfig):
    """Scores a model's answers to held-out prompts. It takes step 3's flags, and passes over those for training."""

    command = "eval"

    data_path: tuple[str, ...] = changed("data_path", (), help="Data whose held-out rows are used, as in training.")
    eval_data_path: tuple[str, ...] = changed("eval_data_path", (), help="In its place: data that is used whole.")
    eval_prompts: int = changed("eval_prompts", None, help="Most prompts to use. Default: all.")
    output_dir: str | None = changed("output_dir", None, help="Folder for answers.jsonl, eval.json and eval.yaml.")
    samples_per_prompt: int = changed("samples_per_prompt", 1)
    advantage_estimator: Literal["gae", "rloo", "grpo"] = changed("advantage_estimator", "gae")

    @classmethod
    def lists(cls, name: str) -> bool:
        is_used = cls._topics.get(name, Topic.OWN) in (Topic.OWN, *TOPICS) or name in ALSO_USED.split()
        return is_used and name not in ONLY_FOR_TRAINING.split()

    def __post_init__(self) -> None:
        if not self.data_path and not self.eval_data_path:
            raise UserError(
                "dschat eval needs data: --eval_data_path uses all rows, and --data_path the held-out ones."
            )
        unused = {f.name: f.default for f in fields(self) if not self.lists(f.name) and f.default is not MISSING}
        if passed_over := [f"--{name}" for name in unused if name in self.given]:
            log.say(f"These are for training, and have no effect here: {' '.join(passed_over)}.")
        own = {"data_path": self.data_path or self.eval_data_path, "given": self.given.difference(unused)}
        for name, value in (unused | own).items():
            object.__setattr__(self, name, value)
        super().__post_init__()


class EvalInputs(Inputs):
    def workload(self, config: RLHFConfig) -> Workload:
        stage = 3 if config.actor_zero_stage == 3 else 0
        if config.load_in_4bit:
            require_four_bit(self.actor, stage, "actor_")
        actor = ModelSpec("actor", self.actor, "language", vocabulary_size(self.tokenizer), zero_stage=stage)
        models = {"actor": replace(actor, four_bit=config.load_in_4bit)} | self.judges(config)
        rows = _prompts_at_once(config) * config.eval_samples
        rollouts = self.rollouts(config, rows, config.eval_samples)
        return Workload(models, {}, rows, config.sequence_tokens, 1, rollouts, notes=self.notes)


RECIPE = EvalConfig, EvalInputs


def _prompts_at_once(config: RLHFConfig) -> int:
    return max(1, ANSWERS_AT_ONCE // config.eval_samples)


def _output_folder(config: EvalConfig) -> Path | None:
    if not config.output_dir:
        log.warn("There is no --output_dir, so the answers will not be saved.")
    if not config.output_dir or ranks.rank():
        return None
    try:
        (folder := Path(config.output_dir)).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--output_dir {config.output_dir} cannot be written: {error.strerror}.") from None
    if (folder / "eval.json").exists():
        log.warn(f"{folder} holds an earlier evaluation. This one will replace it, once it has ended.")
    return folder


def evaluate_with(config: EvalConfig) -> None:
    folder, function, toolbox = _output_folder(config), RewardFunction.of(config), Toolbox.of(config)
    inputs = EvalInputs(config, tools=toolbox.schemas if toolbox else None)
    chunks = size_run(config, inputs.workload(config), inputs.workload).chunks
    prompts = load_held_out(config, inputs.encoder(config), inputs.format)
    models, schedule = build_models(config, inputs, chunks, 1, toolbox), Schedule(config, len(prompts), ranks.count())
    scorers = make_scorers(config, inputs, models, function, LearningState(config), schedule)

    count, stride = min(len(prompts), config.eval_prompts or len(prompts)), _prompts_at_once(config) * ranks.count()
    samples: list[Experience] = []
    for first in tqdm(range(0, count, stride), unit="round", disable=ranks.rank() > 0 or None):
        samples += sample_prompts(models, scorers, numbered(prompts, min(count, first + stride), first), config)

    found = measures(samples) | episode_metrics(samples, models)
    found["stopped_share"] = answer_metrics(samples)["stopped_share"]
    log.say(f"On {count:,} prompts with {config.eval_samples} answer(s) each, +- one standard error: {in_words(found)}")
    if folder:
        replace_text(folder / "answers.jsonl", "".join(as_json(row) + "\n" for row in answer_rows(samples)))
        results = {"prompts": count, "samples": config.eval_samples} | {f"eval_{n}": v for n, v in found.items()}
        replace_text(folder / "eval.json", as_json(results, indent=1))
        write_settings(config, folder / "eval.yaml")
        log.say(f"The answers are in {folder / 'answers.jsonl'}, and the figures in eval.json beside it.")


def main(argv: Sequence[str] | None = None) -> None:
    config = EvalConfig.parse(argv)
    zero.join_job(config.stall_timeout)
    with watchdog.watching(config.stall_timeout):
        evaluate_with(config)
        ranks.barrier()
