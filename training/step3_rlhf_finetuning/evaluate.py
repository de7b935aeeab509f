"""`dschat eval`: a model's mean reward and pass@k on held-out prompts. It trains nothing."""

import sys
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Literal

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.api import EvalInputs, EvalRun, Recipe, Topic, UserError, log

from .grpo import GRPOConfig, changed
from .models import build_models
from .scorers import make_scorers, score_samples

# It uses the flags of these topics, less those that are only for training, and some others.
TOPICS = (
    Topic.OWN,
    Topic.MODELS,
    Topic.DATA,
    Topic.FORMAT,
    Topic.REWARDS,
    Topic.EPISODES,
    Topic.SAMPLING,
    Topic.LAUNCHING,
)
ONLY_FOR_TRAINING = (
    "actor_dropout",
    "critic_dropout",
    "unsupervised_dataset_name",
    "unsupervised_dataset_config_name",
    "samples_per_prompt",
    "clip_reward_value",
    "missing_eos_penalty",
    "overlong_tokens",
)
ALSO_USED = (
    "output_dir",
    "resume",
    "eval_prompts",
    "eval_samples",
    "gpus",
    "dtype",
    "load_in_4bit",
    "actor_zero_stage",
    "critic_zero_stage",
    "gather_actor",
    "rollout_batch_size",
    "micro_batch_tokens",
    "tile_tokens",
    "gpu_memory_gib",
    "host_memory_gib",
    "skip_memory_check",
    "offload_reward_model",
    "stall_timeout",
)


@dataclass(frozen=True, kw_only=True)
class EvalConfig(GRPOConfig):
    """Scores a model's answers to held-out prompts. It takes step 3's flags, and passes over those for training."""

    command = "eval"
    keeps_columns = True

    data_path: tuple[str, ...] = changed("data_path", (), help="Data whose held-out rows are used, as in training.")
    eval_data_path: tuple[str, ...] = changed(
        "eval_data_path", (), help="Data that is used whole, in place of --data_path."
    )
    eval_prompts: int = changed("eval_prompts", None, help="Most prompts to use. Default: all.")
    output_dir: str | None = changed(
        "output_dir", None, help="Folder for the answers and figures. Default: a new one in output/."
    )
    hold_out: Literal["twentieth", "none", "original"] = changed(
        "hold_out", "twentieth", help="Which rows of --data_path are held out, as in training."
    )
    resume: bool = changed("resume", False, help="Go on after the answers that --output_dir has.")
    samples_per_prompt: int = changed("samples_per_prompt", 1)

    @property
    def compares_answers(self) -> bool:
        return False

    @classmethod
    def lists(cls, name: str) -> bool:
        is_used = cls.topic_of(name) in TOPICS or name in ALSO_USED
        return is_used and name not in ONLY_FOR_TRAINING

    def __post_init__(self) -> None:
        if self.needs_data and not (self.data_path or self.eval_data_path or self.environment or self.is_planning):
            raise UserError(
                "dschat eval needs data: --eval_data_path uses all rows, and --data_path the held-out ones."
            )
        unused = [flag for flag in fields(self) if not self.lists(flag.name) and flag.default is not MISSING]
        passed_over = [flag.name for flag in unused if flag.name in self.given]
        if passed_over:
            log.say(f"These have no effect on dschat {self.command}: --{' --'.join(passed_over)}.")
        for flag in unused:
            object.__setattr__(self, flag.name, flag.default)
        object.__setattr__(self, "given", self.given.difference(passed_over))
        object.__setattr__(self, "data_path", self.data_path or self.eval_data_path)
        super().__post_init__()


def evaluate(config: EvalConfig, kind: type[EvalRun] = EvalRun) -> None:
    with kind.started(config) as job:
        models = build_models(job.loader, config)
        scorers = make_scorers(job.reward_sources(models), models, config)
        job.evaluate(models, partial(score_samples, scorers=scorers, models=models, config=config))


RECIPE = Recipe(EvalConfig, EvalInputs, evaluate)


def main(argv: Sequence[str] | None = None) -> None:
    evaluate(EvalConfig.parse(argv))
