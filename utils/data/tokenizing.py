"""The one place where text becomes tokens: for training, rollouts, reward models, `score` and `chat`."""

import enum
import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dschat.utils.data.chat_template import Answered
from dschat.utils.data.conversation import REPLY_CUE, is_dialogue
from dschat.utils.data.format import Example
from dschat.utils.errors import UserError
from dschat.utils.model.files.tokenizer import Tokenizer, decode, encode, keep_end, with_one_bos, without_closing_eos

DIALOGUE_REPLY = re.compile(rf"(?s){REPLY_CUE}(.*?)(?=\n\nHuman:)")
SPARE_TOKENS = 128  # past the limit, so that where a long text is cut off cannot change the tokens before the limit
MOST_CHARACTERS_A_TOKEN = 8  # in usual text


@dataclass(frozen=True)
class Purpose:
    """What a recipe wants of a row."""

    key: str  # of the cache, by which checkpoints know their data, so it must never change
    step: int  # whose share of --data_split it gets
    answers: int  # 0 for the prompt alone, 2 for a pair
    predicts: bool = False  # tokens, through an EOS; otherwise a text is read before any closing EOS
    skips_prompt: bool = False  # so that only the last answer counts
    skips_others: bool = False  # so that only the assistant's turns count


class Note(enum.IntFlag):
    EMPTY_PROMPT = 1
    NO_ANSWER = 2
    IDENTICAL_PAIR = 4
    NOTHING_TO_LEARN = 8
    CUT = 16
    HAS_MARKER = 32
    TOO_LONG = 64
    UNWANTED = 128
    LOST_TURNS = 256
    IS_CHAT = 512
    IS_COMPOSED = 1024  # of more than a prompt and its answers; release 0.1 read such rows differently


DROPPED = (
    Note.EMPTY_PROMPT | Note.NO_ANSWER | Note.IDENTICAL_PAIR | Note.NOTHING_TO_LEARN | Note.TOO_LONG | Note.UNWANTED
)


@dataclass(frozen=True)
class Encoded:
    tokens: list[int] = field(default_factory=list)
    rejected: list[int] = field(default_factory=list)
    start: int = 0  # of the tokens that count: the answer, or where a pair first differs
    text: str = ""  # a prompt's
    columns: str = "{}"  # JSON, for a reward function
    notes: int = 0
    # Positions from `start` on that do not count, such as those of a user's turn:
    skipped: list[int] = field(default_factory=list)
    rejected_skipped: list[int] = field(default_factory=list)
    conversation: str = ""  # JSON, for a reward model that has another format
    asked: str = ""  # JSON: a prompt's conversation as its row has it, for reward functions and environments

    def __len__(self) -> int:
        return len(self.tokens) + len(self.rejected)

    @property
    def texts(self) -> list[list[int]]:
        return [self.tokens, self.rejected] if self.rejected else [self.tokens]

    def counted(self, rejected: bool = False) -> np.ndarray:
        """The positions of the tokens that a loss counts."""
        tokens, skipped = (self.rejected, self.rejected_skipped) if rejected else (self.tokens, self.skipped)
        return np.setdiff1d(np.arange(self.start, len(tokens)), skipped, assume_unique=True)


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
    drops_long_rows: bool = False
    keeps_conversation: tuple[bool, bool] = (False, False)  # of a text row, and of a chat

    def identity(self) -> list[Any]:
        """Everything beside the text that decides the tokens."""
        tokenizer = self.tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}  # the last call's, not its own
        else:
            rules = [type(tokenizer).__name__, sorted(tokenizer.get_vocab().items())]
        probe = tokenizer("a b")["input_ids"]
        settings = [rules, probe, tokenizer.eos_token_id, self.purpose.key, self.max_tokens, self.split_special_tokens]
        return settings + ["drop"] * self.drops_long_rows

    def texts(self, example: Example) -> list[str | None]:
        return [example.prompt, example.chosen, example.rejected][: 1 + self.purpose.answers]

    def columns(self, example: Example) -> str:
        return json.dumps(example.columns, default=str) if self.keep_columns else "{}"

    def conversation(self, example: Example) -> str:
        is_kept = example.conversation and self.keeps_conversation[example.is_chat]
        return example.conversation.to_json() if example.conversation and is_kept else ""

    def asked(self, example: Example) -> str:
        return example.asked.to_json() if example.asked and self.keep_columns else ""

    def _tokenized(self, texts: Sequence[str], is_chat: bool, **options: Any) -> Any:
        options |= {
            "add_special_tokens": not is_chat,
            "split_special_tokens": self.split_special_tokens and not is_chat,
        }
        return self.tokenizer(list(texts), return_attention_mask=False, verbose=False, **options)

    def ids(self, texts: Sequence[str], is_chat: bool) -> list[list[int]]:
        """A chat template writes its own special tokens. Other text gets the tokenizer's BOS, but no EOS yet."""
        rows = self._tokenized(texts, is_chat)["input_ids"] if texts else []
        if is_chat:
            return rows
        eos = self.tokenizer.eos_token or "\0"
        rows = [
            ids if text.endswith(eos) else without_closing_eos(self.tokenizer, ids)
            for text, ids in zip(texts, rows, strict=True)
        ]
        return [with_one_bos(self.tokenizer, ids) for ids in rows]

    def _opening_ids(self, texts: Sequence[str], is_chat: bool) -> list[list[int]]:
        """Text that will lose its end is tokenized only a little past the limit."""
        enough = self.max_tokens + SPARE_TOKENS
        reach = enough * MOST_CHARACTERS_A_TOKEN if self.purpose.answers else None
        openings = [text[:reach] for text in texts]
        return [
            ids if len(ids) >= enough or len(opening) == len(text) else self.ids([text], is_chat)[0]
            for text, opening, ids in zip(texts, openings, self.ids(openings, is_chat), strict=True)
        ]

    def continued(self, answered: Answered, context: list[int], whole: list[int], is_chat: bool) -> list[int]:
        """Starts with the prompt's own tokens, as a rollout does, even where the answer would have merged with them."""
        whole = whole if is_chat else without_closing_eos(self.tokenizer, whole)
        if whole[: len(context)] == context or not answered.context or not answered.text.startswith(answered.context):
            return whole
        rest, wanted = answered.text[len(answered.context) :], decode(self.tokenizer, whole, with_special_tokens=True)
        for anchor in ("", "\n"):  # sentencepiece puts a space before a text that stands alone
            split = {"split_special_tokens": self.split_special_tokens and not is_chat}
            lead, ids = self.tokenizer([anchor, anchor + rest], add_special_tokens=False, verbose=False, **split)[
                "input_ids"
            ]
            found = decode(self.tokenizer, context + ids[len(lead) :], with_special_tokens=True)
            if found == wanted or (len(whole) > self.max_tokens and found.startswith(wanted)):  # `whole` may be cut
                return context + ids[len(lead) :]
        return whole

    def _answers(self, example: Example) -> list[Answered | None]:
        made = [text and Answered(text, example.prompt or "") for text in self.texts(example)[1:]]
        return list(example.answered) or [answer or None for answer in made]

    def _tokens(self, examples: Sequence[Example]) -> dict[tuple[str, bool], list[int]]:
        tokens: dict[tuple[str, bool], list[int]] = {}
        for is_chat in (False, True):
            own = [example for example in examples if example.is_chat == is_chat]
            texts = {text for example in own for text in self.texts(example) if text}
            texts |= {answer.context for example in own for answer in self._answers(example) if answer}
            rows = self._opening_ids(list(texts), is_chat)
            tokens |= {(text, is_chat): ids for text, ids in zip(texts, rows, strict=True)}
        return tokens

    def encode(self, examples: list[Example]) -> list[Encoded]:
        tokens, rows = self._tokens(examples), []
        markers = [] if self.split_special_tokens else self.tokenizer.all_special_tokens
        for example in examples:
            row = self._encode(example, tokens)
            if row.notes & (Note.CUT | Note.TOO_LONG) and not self.drops_long_rows and example.is_chat:
                row = self._shortened_chat(example) or row
            has_marker = not example.is_chat and any(m in text for text in self.texts(example) if text for m in markers)
            notes = Note(row.notes) | Note.IS_CHAT * example.is_chat | Note.HAS_MARKER * (has_marker and len(row) > 0)
            if (of := example.conversation) and (of.is_chat or of.system or of.context or of.is_unwanted):
                notes |= Note.IS_COMPOSED
            notes &= ~Note.CUT if notes & DROPPED else notes
            rows.append(replace(row, notes=int(notes), asked=self.asked(example)))
        return rows

    def _encode(self, example: Example, tokens: dict[tuple[str, bool], list[int]]) -> Encoded:
        if not example.prompt or not tokens[example.prompt, example.is_chat]:
            return Encoded(notes=Note.EMPTY_PROMPT)
        if not self.purpose.answers:
            return self._prompt(example, tokens[example.prompt, example.is_chat])
        answers = [answer for answer in self._answers(example) if answer and tokens[answer.text, example.is_chat]]
        if len(answers) < self.purpose.answers:
            return Encoded(notes=Note.NO_ANSWER)
        if example.conversation and example.conversation.is_unwanted:
            return Encoded(notes=Note.UNWANTED)
        contexts, texts = [tokens[answer.context, example.is_chat] for answer in answers], []
        for answer, context in zip(answers, contexts, strict=True):
            text = self.continued(answer, context, tokens[answer.text, example.is_chat], example.is_chat)
            closing = self.tokenizer.eos_token_id if answer.closing is None else answer.closing
            texts.append([*text, closing] if self.purpose.predicts else text)  # a reward model is read before it
        is_long = max(map(len, texts)) > self.max_tokens
        if is_long and self.drops_long_rows:
            return Encoded(notes=Note.TOO_LONG)
        notes, texts = Note.CUT * is_long, [text[: self.max_tokens] for text in texts]
        if len(texts) == 2 and texts[0] == texts[1]:
            return Encoded(notes=notes | Note.IDENTICAL_PAIR)
        answer_starts = [common_prefix(context, text) for context, text in zip(contexts, texts, strict=True)]
        if len(texts) == 2:
            start = max(common_prefix(*texts), self.purpose.predicts)
        else:
            start = max(1, answer_starts[0] if self.purpose.skips_prompt else 0)
        if (len(texts) == 1 and start >= len(texts[0])) or (example.is_chat and min(answer_starts) >= self.max_tokens):
            return Encoded(notes=notes | Note.NOTHING_TO_LEARN)
        skipped = [self._others_turns(example, number, start, end) for number, end in enumerate(answer_starts)] + [[]]
        row = Encoded(texts[0], [*texts, []][1], start, notes=notes, skipped=skipped[0], rejected_skipped=skipped[1])
        is_idle = len(texts) == 1 and len(row.skipped) == len(row.tokens) - start
        return Encoded(notes=notes | Note.NOTHING_TO_LEARN) if is_idle else row

    def _others_turns(self, example: Example, number: int, start: int, end: int) -> list[int]:
        """The positions from `start` to the last answer that are not the assistant's."""
        answer, conversation = self._answers(example)[number], example.conversation
        if not self.purpose.skips_others or start >= end or not answer:
            return []
        spans = []
        if example.format and conversation and example.is_chat:
            earlier = example.format.messages(conversation.answers[number], conversation)[:-1]
            if any(one["role"] == "assistant" for one in earlier):
                spans = example.format.template.reply_spans(earlier, conversation, answer.context)
        elif conversation and is_dialogue(str(conversation.prompt)):
            spans = [match.span(1) for match in DIALOGUE_REPLY.finditer(answer.context)]
        if not spans:
            return list(range(start, end))
        offsets = self._tokenized([answer.context], example.is_chat, return_offsets_mapping=True).get("offset_mapping")
        if offsets is None:
            raise UserError(
                "Finding the assistant's turns needs a tokenizer that gives offsets, and this one does not."
            )
        is_reply = np.zeros(len(answer.context) + 1, bool)
        for first, last in spans:
            is_reply[first + 1 : last + 1] = True
        # A token is a reply's if its last character is. A BOS that was added twice is in the offsets, but not the ids.
        ends = [last for _, last in offsets[0]]
        ends = ends[1:] if ends[:1] == [0] and answer.context.startswith(self.tokenizer.bos_token or "\0") else ends
        return [position for position in range(start, end) if not is_reply[ends[position]]]

    def _prompt(self, example: Example, ids: list[int]) -> Encoded:
        """A long text loses its start: its end holds the cue to reply."""
        text, is_long = example.prompt or "", len(ids) > self.max_tokens
        if is_long and (self.drops_long_rows or (example.is_chat and example.format)):
            return Encoded(notes=Note.TOO_LONG)
        if is_long:
            ids = keep_end(self.tokenizer, ids, self.max_tokens)
            has_added_bos = not example.is_chat and ids[0] == self.tokenizer.bos_token_id
            text = self.tokenizer.decode(ids[has_added_bos:], clean_up_tokenization_spaces=False)
        columns, conversation = self.columns(example), self.conversation(example)
        return Encoded(ids, text=text, columns=columns, notes=Note.CUT * is_long, conversation=conversation)

    def _shortened_chat(self, example: Example) -> Encoded | None:
        """With as many of its last turns as fit. If even one is too long, that one is cut."""
        format, whole = example.format, example.conversation
        if not (format and whole and (turns := len(whole.turn_starts()))):
            return None

        unmasked = replace(self, purpose=replace(self.purpose, skips_others=False))  # a length needs no masks

        def encoded(conversation: Any, encoder: RowEncoder = self) -> Encoded:
            shorter = format.render(conversation, self.purpose.answers)
            return encoder._encode(shorter, self._tokens([shorter]))

        def is_long(count: int) -> bool:
            return bool(encoded(whole.with_last_turns(count), unmasked).notes & (Note.CUT | Note.TOO_LONG))

        most = 1
        while most < turns and not is_long(most):  # from the short end, so that the work does not grow with the chat
            most *= 2
        count = max(1, bisect_left(range(min(most, turns)), True, lo=most // 2 + 1 if most > 1 else 1, key=is_long) - 1)
        kept = whole.with_last_turns(count)
        row, notes = encoded(kept), Note.LOST_TURNS * (count < turns)
        while row.notes & Note.TOO_LONG:  # a prompt: its longest message loses its start, and the markers stay
            messages: Any = list(kept.prompt)
            at = max(
                range(len(messages)), key=lambda at: len(messages[at]["content"]) * (messages[at]["role"] != "system")
            )
            excess = len(self.ids([format.render(kept, 0).prompt or ""], is_chat=True)[0]) - self.max_tokens
            content = encode(self.tokenizer, messages[at]["content"], add_special_tokens=False)
            rest = decode(self.tokenizer, content[excess:], with_special_tokens=True).lstrip("\ufffd")
            if not rest.strip() or len(rest) >= len(messages[at]["content"]):
                return None
            messages[at] = messages[at] | {"content": rest}
            kept, notes = replace(kept, prompt=messages), notes | Note.CUT
            row = encoded(kept)
        return replace(row, notes=row.notes | notes)
