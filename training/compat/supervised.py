"""Release 0.1's `Recipe`, which held the loop of steps 1, 2 and DPO, and its names for what a row is wanted for."""

from collections.abc import Sequence
from typing import Any

from dschat.step1_supervised_finetuning.main import ANSWERS, WHOLE_TEXTS
from dschat.step2_dpo_finetuning.main import PREDICTED_PAIRS
from dschat.step2_reward_model.main import SCORED_PAIRS
from dschat.step3_rlhf_finetuning.inputs import PROMPTS
from dschat.utils.config import SupervisedConfig
from dschat.utils.data.tokenizing import RowEncoder
from dschat.utils.memory.workload import Workload
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.runtime.run import started
from dschat.utils.runtime.supervised import SupervisedRecipe

PURPOSES: dict[Any, Any] = {one.key: one for one in (WHOLE_TEXTS, ANSWERS, SCORED_PAIRS, PREDICTED_PAIRS, PROMPTS)}
ANSWERS_NEEDED = {key: purpose.answers for key, purpose in PURPOSES.items()}
STEP_OF = {key: purpose.step for key, purpose in PURPOSES.items()}


class Encoder(RowEncoder):
    def __init__(
        self, tokenizer: Tokenizer, purpose: Any, max_tokens: int, split_special_tokens: bool = False,
        keep_columns: bool = False, **more: Any,
    ) -> None:  # fmt: skip
        super().__init__(
            tokenizer, PURPOSES.get(purpose, purpose), max_tokens, split_special_tokens, keep_columns, **more
        )


class Recipe(SupervisedRecipe):
    def workload(self, config: SupervisedConfig) -> Workload:
        self.purpose = PURPOSES.get(self.purpose, self.purpose)
        return super().workload(config)


def train(
    self: SupervisedRecipe, whole_paths: Sequence[str] = (), eval_interval: int = 0, eval_batches: int | None = None
) -> None:
    """A method of every recipe, today's too."""
    self.purpose = PURPOSES.get(self.purpose, self.purpose)
    with started(self.config) as run:
        held_out = self.set_up(run, whole_paths)

        def evaluate() -> dict[str, float]:
            return self.evaluate(held_out, eval_batches, run.step)

        for step in run.updates(self.updates, {"model": self.model}, {"data": self}, evaluate):
            metrics = self.evaluate(held_out, eval_batches, 0, "start_eval") if step == 1 else {}
            rows, ends_epoch = self.next_rows()
            outcome, results = self.update(rows)
            self.log_loss(run, results["loss"])
            is_due = ends_epoch or bool(eval_interval and step % eval_interval == 0)
            run.record(outcome, metrics | results | {"epoch": self.epochs_done}, evaluates=is_due)
        self.conclude(run.metrics)
        run.save_model("model", self.model, self.tokenizer)
