"""A saved language model, prompted the way that it was trained."""

from typing import Any

import torch
from transformers import GenerationConfig

from dschat.utils.data.columns import fill_template, render_chat, template_columns
from dschat.utils.errors import UserError
from dschat.utils.job import ranks
from dschat.utils.model.families import position_limit
from dschat.utils.model.files.loading import load_frozen
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import (
    choose_eos,
    decode_answer,
    encode,
    find_tokenizer,
    keep_end,
    vocabulary_size,
)
from dschat.utils.model.spec import ModelSpec

Turns = list[tuple[str, str]]  # each question with its answer


class Speaker:
    def __init__(
        self,
        source: ModelSource,
        tokenizer_name: str | None = None,
        added_token: str | None = None,
        template: str | None = None,
    ) -> None:
        self.tokenizer = find_tokenizer(source, tokenizer_name)
        choose_eos(self.tokenizer, source, None, added_token)
        self.template = source.record.get("prompt_template") if template is None else template
        self.is_chat = bool(self.tokenizer.chat_template) and self.template is None
        self.is_dialogue = not self.is_chat and self.template is None and not source.record.get("plain_prompts")
        spec = ModelSpec("model", source, "language", vocabulary_size(self.tokenizer))
        ranks.select_device()
        self.model = load_frozen(spec, ranks.resolve_dtype("auto"), ranks.device()).model
        self.model.generation_config = GenerationConfig()
        self.limit = position_limit(source.config) or 2**31

    def _question(self, text: str) -> str:
        if not self.template:
            return f"\n\nHuman: {text}\n\nAssistant:" if self.is_dialogue else text
        names = template_columns(self.template)  # what is typed goes into the first; the others stay empty
        return fill_template(self.template, {name: text if name == names[0] else "" for name in names})

    def prompt(self, history: Turns, question: str) -> str:
        if not self.is_chat:
            gap = "" if self.is_dialogue else "\n"
            return "".join(self._question(asked) + answer + gap for asked, answer in history) + self._question(question)
        texts = [*(text for turn in history for text in turn), question]
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        return render_chat(self.tokenizer, messages, "The conversation", as_prompt=True)

    def answers(self, prompt: str, max_new_tokens: int, **options: Any) -> list[str]:
        if not 0 < max_new_tokens < self.limit:
            raise UserError(
                f"--max_new_tokens must be from 1 to {self.limit - 1}: the model has {self.limit} positions."
            )
        ids = keep_end(self.tokenizer, encode(self.tokenizer, prompt, not self.is_chat), self.limit - max_new_tokens)
        inputs, eos = torch.tensor([ids], device=self.model.device), self.tokenizer.eos_token_id
        rows = len(self.model.get_input_embeddings().weight)
        no_tokens = list(range(vocabulary_size(self.tokenizer), rows)) or None
        sequences = self.model.generate(
            input_ids=inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=max_new_tokens,
            eos_token_id=eos, pad_token_id=eos, suppress_tokens=no_tokens, **options,
        )  # fmt: skip
        return [decode_answer(self.tokenizer, ids, row[len(ids) :]) for row in sequences.tolist()]
