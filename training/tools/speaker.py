"""A saved language model, prompted the way that it was trained."""

from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig

from dschat.utils.config import FormatFlags
from dschat.utils.data.conversation import Conversation, message
from dschat.utils.data.format import Example, Format, fill_template
from dschat.utils.data.layout import template_columns
from dschat.utils.data.tokenizing import Purpose, RowEncoder
from dschat.utils.errors import UserError
from dschat.utils.job import ranks
from dschat.utils.model.families import position_limit
from dschat.utils.model.files.loading import load_frozen
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import choose_ending, decode_answer, find_tokenizer, vocabulary_size
from dschat.utils.model.spec import ModelSpec

Turns = list[tuple[str, str]]  # each question with its answer


class Speaker:
    def __init__(
        self, source: ModelSource, tokenizer_name: str | None = None, added_token: str | None = None,
        template: str | None = None, flags: FormatFlags | None = None,
    ) -> None:  # fmt: skip
        self.tokenizer, flags = find_tokenizer(source, tokenizer_name), flags or FormatFlags(prompt_template=template)
        ending = choose_ending(self.tokenizer, source, None, added_token)
        self.format = replace(Format.saved(source.record, self.tokenizer), stop_ids=ending.stop_ids).with_flags(flags)
        self.template = self.format.prompt_template
        was_chat = bool(self.format.has_chats or flags.chat_template)
        if self.format.has_chats is None:  # its folder does not say
            was_chat = bool(self.tokenizer.chat_template) and self.template is None
        self.is_chat = flags.prompt_format == "chat" if flags.prompt_format else was_chat
        self.is_dialogue = not self.is_chat and self.template is None and not source.record.get("plain_prompts")
        spec = ModelSpec("model", source, "language", vocabulary_size(self.tokenizer))
        ranks.select_device()
        self.model = load_frozen(spec, ranks.resolve_dtype("auto"), ranks.device()).model
        self.model.generation_config = GenerationConfig()
        self.limit = position_limit(source.config) or 2**31

    def _question(self, text: str) -> str:
        if not self.template or (
            self.is_chat and not (self.format.template_in_chats or self.format.prompt_format == "chat")
        ):
            return f"\n\nHuman: {text}\n\nAssistant:" if self.is_dialogue else text
        names = template_columns(self.template)  # what is typed goes into the first; the others stay empty
        return fill_template(self.template, {name: text if name == names[0] else "" for name in names})

    def _example(self, history: Turns, question: str) -> Example:
        turns = [(self._question(asked), answer) for asked, answer in history]
        prompt: Any
        if self.is_chat:
            prompt = [one for asked, said in turns for one in (message("user", asked), message("assistant", said))]
            prompt.append(message("user", self._question(question)))
        else:
            gap = "" if self.is_dialogue else "\n"
            prompt = "".join(asked + answer + gap for asked, answer in turns) + self._question(question)
        return replace(self.format, prompt_format="plain").render(Conversation(prompt, is_verbatim=True), answers=0)

    def prompt(self, history: Turns, question: str) -> str:
        return self._example(history, question).prompt or ""

    def tokens(self, example: Example, max_new_tokens: int) -> list[int]:
        if not 0 < max_new_tokens < self.limit:
            raise UserError(
                f"--max_new_tokens must be from 1 to {self.limit - 1}: the model has {self.limit} positions."
            )
        encoder = RowEncoder(self.tokenizer, Purpose("asked", step=3, answers=0), self.limit - max_new_tokens)
        if not (ids := encoder.encode([example])[0].tokens):
            raise UserError("The prompt is empty, or its system message leaves no room. Lower --max_new_tokens.")
        return ids

    def reply(self, history: Turns, question: str, max_new_tokens: int) -> str:
        """A chat that has grown too long loses its oldest turns."""
        return self._generate(self.tokens(self._example(history, question), max_new_tokens), max_new_tokens)[0]

    def answers(self, prompt: str, max_new_tokens: int, **options: Any) -> list[str]:
        ids = self.tokens(Example(prompt, is_chat=self.is_chat), max_new_tokens)
        return self._generate(ids, max_new_tokens, **options)

    def _generate(self, ids: list[int], max_new_tokens: int, **options: Any) -> list[str]:
        inputs, stops = torch.tensor([ids], device=self.model.device), list(self.format.all_stop_ids)
        rows = len(self.model.get_input_embeddings().weight)
        no_tokens = list(range(vocabulary_size(self.tokenizer), rows)) or None
        sequences = self.model.generate(
            input_ids=inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_new_tokens,
            eos_token_id=stops, pad_token_id=stops[0], suppress_tokens=no_tokens, **options,
        )  # fmt: skip
        answers = ([token for token in row[len(ids) :] if token not in stops] for row in sequences.tolist())
        return [decode_answer(self.tokenizer, ids, answer) for answer in answers]
