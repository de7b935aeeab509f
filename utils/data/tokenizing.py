"""Examples as tokens, in the form that each step trains on."""

import enum
import json
from dataclasses import dataclass, field
from typing import Any

from dschat.utils.data.columns import Example
from dschat.utils.model.files.tokenizer import Tokenizer, keep_end, without_closing_eos


@dataclass(frozen=True)
class Purpose:
    """What a recipe wants of a row."""

    key: str  # of the cache, by which checkpoints know their data, so it must never change
    step: int  # whose share of --data_split it gets
    answers: int  # 0 for the prompt alone, 2 for a pair
    predicts: bool = False  # tokens, through an EOS; otherwise a text is read before any closing EOS
    skips_prompt: bool = False


class Note(enum.IntFlag):
    EMPTY_PROMPT = 1
    NO_ANSWER = 2
    IDENTICAL_PAIR = 4
    NOTHING_TO_LEARN = 8
    CUT = 16
    HAS_MARKER = 32


DROPPED = Note.EMPTY_PROMPT | Note.NO_ANSWER | Note.IDENTICAL_PAIR | Note.NOTHING_TO_LEARN


@dataclass(frozen=True)
class Encoded:
    tokens: list[int] = field(default_factory=list)
    rejected: list[int] = field(default_factory=list)
    start: int = 0  # of the tokens that count: the answer, or where a pair first differs
    text: str = ""  # a prompt's
    columns: str = "{}"  # JSON, for a reward function
    notes: int = 0

    def __len__(self) -> int:
        return len(self.tokens) + len(self.rejected)


def common_prefix(first: list[int], second: list[int]) -> int:
    return next(
        (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


@dataclass(frozen=True)
class RowEncoder:
    tokenizer: Tokenizer
    purpose: Purpose
    max_tokens: int
    split_special_tokens: bool = False
    keep_columns: bool = False

    def identity(self) -> list[Any]:
        """Everything that decides the tokens, for the cache's key."""
        tokenizer = self.tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}  # the last call's, not its own
        else:
            rules = [type(tokenizer).__name__, sorted(tokenizer.get_vocab().items())]
        probe = tokenizer("a b")["input_ids"]
        return [rules, probe, tokenizer.eos_token_id, self.purpose.key, self.max_tokens, self.split_special_tokens]

    def texts(self, example: Example) -> list[str | None]:
        return [example.prompt, example.chosen, example.rejected][: 1 + self.purpose.answers]

    def columns(self, example: Example) -> str:
        return json.dumps(example.columns, default=str) if self.keep_columns else "{}"

    def encode(self, examples: list[Example]) -> list[Encoded]:
        tokens: dict[tuple[str, bool], list[int]] = {}
        for is_chat in (False, True):
            texts = [t for example in examples if example.is_chat == is_chat for t in self.texts(example) if t]
            if texts:
                split = self.split_special_tokens and not is_chat
                options = {"add_special_tokens": not is_chat, "split_special_tokens": split, "verbose": False}
                ids = self.tokenizer(texts, return_attention_mask=False, **options)["input_ids"]
                tokens.update(zip(((text, is_chat) for text in texts), ids, strict=True))
        markers = [] if self.split_special_tokens else self.tokenizer.all_special_tokens
        return [
            self._encode(
                example, [tokens[text, example.is_chat] if text else [] for text in self.texts(example)], markers
            )
            for example in examples
        ]

    def _encode(self, example: Example, ids: list[list[int]], markers: list[str]) -> Encoded:
        if not example.prompt or not ids[0]:
            return Encoded(notes=Note.EMPTY_PROMPT)
        if not all(ids):
            return Encoded(notes=Note.NO_ANSWER)
        has_marker = not example.is_chat and any(m in text for text in self.texts(example) if text for m in markers)
        notes = Note.HAS_MARKER * has_marker
        prompt, *answers = (without_closing_eos(self.tokenizer, sequence) for sequence in ids)
        if not self.purpose.answers:
            return self._prompt(example, ids[0], notes)
        if self.purpose.predicts:
            answers = [[*answer, self.tokenizer.eos_token_id] for answer in answers]
        notes |= Note.CUT * any(len(answer) > self.max_tokens for answer in answers)
        answers = [answer[: self.max_tokens] for answer in answers]
        if len(answers) == 2:
            if answers[0] == answers[1]:
                return Encoded(notes=Note.IDENTICAL_PAIR)
            return Encoded(answers[0], answers[1], max(common_prefix(*answers), self.purpose.predicts), notes=notes)
        start = max(1, common_prefix(prompt, answers[0])) if self.purpose.skips_prompt else 1
        return (
            Encoded(answers[0], start=start, notes=notes)
            if start < len(answers[0])
            else Encoded(notes=Note.NOTHING_TO_LEARN)
        )

    def _prompt(self, example: Example, ids: list[int], notes: int) -> Encoded:
        """A long prompt loses its start: its end holds the cue to reply."""
        text, kept = example.prompt or "", keep_end(self.tokenizer, ids, self.max_tokens)
        if len(kept) < len(ids):
            has_added_bos = not example.is_chat and kept[0] == self.tokenizer.bos_token_id
            text, notes = (
                self.tokenizer.decode(kept[has_added_bos:], clean_up_tokenization_spaces=False),
                notes | Note.CUT,
            )
        return Encoded(kept, text=text, columns=self.columns(example), notes=notes)
