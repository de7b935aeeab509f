"""A saved language model, prompted the way that it was trained."""

from dataclasses import replace
from typing import Any

import torch
from transformers import GenerationConfig

from dschat.utils.chunks import Chunks
from dschat.utils.configs import ComputeConfig
from dschat.utils.data.conversation import Conversation, message
from dschat.utils.data.format import Example
from dschat.utils.data.prompter import Prompter
from dschat.utils.data.purposes import PROMPTS
from dschat.utils.data.tokenizing import RowEncoder
from dschat.utils.engine.building import Builder
from dschat.utils.engine.predictor import Predictor
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import FormatFlags
from dschat.utils.job import ranks
from dschat.utils.model.families import position_limit
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import decode_answer, vocabulary_size
from dschat.utils.model.spec import ModelSpec
from dschat.utils.rollout.sampling import Sampling

Turns = list[tuple[str, str]]  # each question with its answer


class Speaker:
    """Lays questions out in the model's own format, and gives its likeliest answers."""

    def __init__(
        self,
        source: ModelSource,
        tokenizer_name: str | None = None,
        added_token: str | None = None,
        flags: FormatFlags | None = None,
    ) -> None:
        self.prompter = Prompter.of_saved(source, flags or FormatFlags(), tokenizer_name, added_token)
        self.format = self.prompter.format
        self.tokenizer = self.format.tokenizer
        self.is_chat = self.prompter.is_chat
        self.is_dialogue = self.prompter.is_dialogue
        self.positions = position_limit(source.config) or 2**31
        self._greedy = Sampling(max_tokens=1, stop_ids=self.format.all_stop_ids, greedy=True)

        ranks.select_device()
        spec = ModelSpec("model", source, "language", vocabulary_size(self.tokenizer), only_real_tokens=True)
        chunks = Chunks(rollout_rows=1)
        self.predictor = Predictor(Builder(ComputeConfig(), chunks).frozen(spec, self._greedy), chunks, self.tokenizer)

    def _example(self, history: Turns, question: str) -> Example:
        messages = []
        for asked, answer in history:
            messages += [message("user", asked), message("assistant", answer)]
        return self.prompter.example(Conversation([*messages, message("user", question)]))

    def prompt(self, history: Turns, question: str) -> str:
        return self._example(history, question).prompt or ""

    def tokens(self, example: Example, max_new_tokens: int) -> list[int]:
        if not 0 < max_new_tokens < self.positions:
            raise UserError(
                f"--max_new_tokens must be from 1 to {self.positions - 1}: the model has {self.positions} positions."
            )
        (encoded,) = RowEncoder(self.tokenizer, PROMPTS, self.positions - max_new_tokens).encode([example])
        if not encoded.tokens:
            raise UserError("The prompt is empty, or its system message leaves no room. Lower --max_new_tokens.")
        return encoded.tokens

    def reply(self, history: Turns, question: str, max_new_tokens: int) -> str:
        """A chat that has grown too long loses its oldest turns."""
        prompt = self.tokens(self._example(history, question), max_new_tokens)
        [[answer]] = self.predictor.sampler.sample([prompt], replace(self._greedy, max_tokens=max_new_tokens))
        return self._text(prompt, answer.tokens)

    def search(self, text: str, max_new_tokens: int, **options: Any) -> list[str]:
        """Answers by transformers' `generate`, which has beam search."""
        model = self.predictor.model.module.model
        model.generation_config = GenerationConfig()
        prompt = self.tokens(Example(text, is_chat=self.is_chat), max_new_tokens)
        ids = torch.tensor([prompt], device=model.device)
        unused_rows = range(vocabulary_size(self.tokenizer), len(model.get_input_embeddings().weight))
        sequences = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            eos_token_id=list(self.format.all_stop_ids),
            pad_token_id=self.format.all_stop_ids[0],
            suppress_tokens=list(unused_rows) or None,
            **options,
        )
        return [self._text(prompt, row[len(prompt) :]) for row in sequences.tolist()]

    def _text(self, prompt: list[int], answer: list[int]) -> str:
        said = [token for token in answer if token not in self.format.all_stop_ids]
        return decode_answer(self.tokenizer, prompt, said)
