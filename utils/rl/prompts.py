"""Step 3's data, by position in the run's order."""

from collections.abc import Iterable

from dschat.utils import log
from dschat.utils.data.blocks import load_blocks
from dschat.utils.data.conversation import Conversation
from dschat.utils.data.rows import Data, Rows
from dschat.utils.data.splits import RowOrder
from dschat.utils.data.tokenizing import Encoded
from dschat.utils.errors import UserError
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks
from dschat.utils.model.files.tokenizer import decode
from dschat.utils.rl.inputs import Inputs
from dschat.utils.runtime.run import Run


def show_reward_format(inputs: Inputs, prompts: Rows) -> None:
    """A row that the reward model cannot read thus stops the run before it starts."""
    format = inputs.reward_format
    first = prompts[0].conversation
    if format and first:
        tokens = format.tokens(Conversation.from_json(first), "...")
        shown = decode(format.reader.tokenizer, tokens, with_special_tokens=True)
        log.say(f"The reward model has a format of its own, in which it reads that example as: {shown!r:.2000}")


class Prompts:
    """A run's prompts, for training and held out, and any unsupervised text."""

    def __init__(self, run: Run, config: RLConfig, inputs: Inputs, data: Data) -> None:
        self.train, self.held_out = data.rows(config.max_prompt_seq_len)
        self._order = RowOrder(len(self.train), config.seed)
        inputs.record["trained_on_all_of"] = data.used_whole
        inputs.record.update(inputs.format.record(self.train.has_chats))
        show_reward_format(inputs, self.train)
        if config.eval_steps:
            self._check_held_out(config)

        self._text = None
        if config.unsupervised_dataset_name:
            self._text = load_blocks(
                config.unsupervised_dataset_name,
                config.unsupervised_dataset_config_name,
                config,
                inputs.tokenizer,
                config.sequence_tokens,
            )
            self._text_order = RowOrder(len(self._text), config.seed)
        self._blocks_per_update = (
            config.per_device_training_batch_size * config.gradient_accumulation_steps * ranks.count()
        )
        run.check_data("the data in --data_path", self.train.digest, self.train.is_composed, self.train.origin)
        run.check_data("the data in --unsupervised_dataset_name", self._text.digest if self._text else "")

    def _check_held_out(self, config: RLConfig) -> None:
        if not len(self.held_out):
            raise UserError("--eval_steps has no held-out prompts to use. Name some with --eval_data_path.")
        if len(self.held_out) > config.eval_prompts and "eval_prompts" not in config.given:
            tell = log.warn if config.eval_data_path else log.say
            tell(
                f"Evaluation uses {config.eval_prompts} of the {len(self.held_out):,} held-out prompts. "
                "--eval_prompts sets how many."
            )

    def __len__(self) -> int:
        return len(self.train)

    def at(self, positions: Iterable[int]) -> list[tuple[int, Encoded]]:
        return [(position, self.train[self._order[position]]) for position in positions]

    def text_blocks(self, updates_done: int, count: int) -> list[list[int]]:
        """So many blocks of unsupervised text for the next update, or none if the run has no such text."""
        if not self._text:
            return []
        first = updates_done * self._blocks_per_update
        return [self._text[self._text_order[position]].tokens for position in range(first, first + count)]
