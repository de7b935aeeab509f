"""Step 3's data, by position in the run's order."""

from collections.abc import Iterable

from dschat.utils import log
from dschat.utils.data.blocks import load_blocks
from dschat.utils.data.conversation import Conversation
from dschat.utils.data.rows import load_rows
from dschat.utils.data.splits import RowOrder
from dschat.utils.data.tokenizing import Encoded
from dschat.utils.errors import UserError
from dschat.utils.job import ranks
from dschat.utils.model.files.tokenizer import decode
from dschat.utils.runtime.run import Run

from .flags import RLHFConfig
from .inputs import Inputs


class Prompts:
    def __init__(self, run: Run, config: RLHFConfig, inputs: Inputs) -> None:
        tokenizer, encoder, reward = inputs.tokenizer, inputs.encoder(config), inputs.reward_format
        self.train, self.held_out = load_rows(config, encoder, inputs.record["prompt_template"], format=inputs.format)
        inputs.record.update(inputs.format.record(self.train.has_chats))
        if reward and (first := self.train[0].conversation):  # a row that it cannot read stops the run before it starts
            shown = decode(reward.reader.tokenizer, reward.tokens(Conversation.from_json(first), "..."), True)
            log.say(f"The reward model has a format of its own, in which it reads that example as: {shown!r:.2000}")
        self.order = RowOrder(len(self.train), config.seed)
        if config.eval_steps and not len(self.held_out):
            raise UserError("--eval_steps has no held-out prompts to use. Name some with --eval_data_path.")
        if config.eval_steps and len(self.held_out) > config.eval_prompts and "eval_prompts" not in config.given:
            (log.warn if config.eval_data_path else log.say)(
                f"Evaluation uses {config.eval_prompts} of the {len(self.held_out):,} held-out prompts. "
                "--eval_prompts sets how many."
            )
        self.text = None
        if name := config.unsupervised_dataset_name:
            self.text = load_blocks(
                name, config.unsupervised_dataset_config_name, config, tokenizer, config.sequence_tokens
            )
            self.text_order = RowOrder(len(self.text), config.seed)
        self.blocks_per_update = (
            config.per_device_training_batch_size * config.gradient_accumulation_steps * ranks.count()
        )
        run.know_data("the data in --data_path", self.train.digest, self.train.is_composed)
        run.know_data("the data in --unsupervised_dataset_name", self.text.digest if self.text else "")

    def __len__(self) -> int:
        return len(self.train)

    def at(self, positions: Iterable[int]) -> list[tuple[int, Encoded]]:
        return [(position, self.train[self.order[position]]) for position in positions]

    def blocks(self, step: int, count: int) -> list[list[int]]:
        """Unsupervised text for an update: one block for each of its sequences."""
        first = (step - 1) * self.blocks_per_update
        return [self.text[self.text_order[first + n]].tokens for n in range(count)] if self.text else []
