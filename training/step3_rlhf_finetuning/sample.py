"""`dschat sample`: answers a file of prompts, and keeps all answers, the best, or pairs, as rows to train on."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.api import EvalInputs, Recipe, SampleRun, Topic, UserError, flag

from .evaluate import EvalConfig, evaluate
from .grpo import changed

ANSWERS_TO_CHOOSE_FROM = 8
UNUSED = ("eval_data_path", "eval_samples", "data_split", "hold_out", "teacher_model_name_or_path")


@dataclass(frozen=True, kw_only=True)
class SampleConfig(EvalConfig):
    """Answers all the prompts of some data, and writes rows.jsonl, which sft, reward and dpo read as it is."""

    command = "sample"
    needs_reward = False

    data_path: tuple[str, ...] = changed("data_path", (), help="The prompts, which are all answered.")
    output_dir: str | None = changed("output_dir", None, help="Folder for the rows. Default: a new one in output/.")
    samples_per_prompt: int = changed(
        "samples_per_prompt",
        None,
        help=f"Answers to each prompt. Default: 1, or {ANSWERS_TO_CHOOSE_FROM} with --keep best or pairs.",
        follows=("keep",),
    )

    _sampling = Topic.SAMPLING
    keep: Literal["all", "best", "pairs"] = flag(
        "all", "Of each prompt's answers: all of them, the best, or the best with the worst."
    )
    min_score: float | None = flag(
        None,
        "The least score of a good answer. Under --keep all, it gives each row a label for KTO. Default: none, but a "
        "prompt whose answers all score 0 has no best.",
    )

    @classmethod
    def lists(cls, name: str) -> bool:
        return name == "samples_per_prompt" or (super().lists(name) and name not in UNUSED)

    def __post_init__(self) -> None:
        if not (self.data_path or self.environment or self.is_planning):
            raise UserError("dschat sample needs prompts. Name them with --data_path.")
        super().__post_init__()
        self.assume(eval_data_path=self.data_path, eval_samples=self.samples_per_prompt)
        asks_for_scores = f"--keep {self.keep}" if self.min_score is None else "--min_score"
        if asks_for_scores != "--keep all" and not (self.has_reward or self.is_planning):
            raise UserError(
                f"{asks_for_scores} needs a reward to choose by: give --reward_function, --judge_model or "
                "--critic_model_name_or_path."
            )
        if self.keep == "pairs" and self.samples_per_prompt < 2:
            raise UserError("--keep pairs needs a --samples_per_prompt of 2 or more.")

    def derived_defaults(self) -> Iterator[tuple[str, Any]]:
        yield "samples_per_prompt", 1 if self.keep == "all" else ANSWERS_TO_CHOOSE_FROM
        yield from super().derived_defaults()


def sample(config: SampleConfig) -> None:
    evaluate(config, SampleRun)


RECIPE = Recipe(SampleConfig, EvalInputs, sample)


def main(argv: Sequence[str] | None = None) -> None:
    sample(SampleConfig.parse(argv))
