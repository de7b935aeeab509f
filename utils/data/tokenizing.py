"""The one place where text becomes tokens: for training, rollouts, reward models, `score` and `chat`."""

import enum
import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from dschat.utils.data.conversation import REPLY_CUE, Conversation, Messages, is_dialogue
from dschat.utils.data.format import Example, Format
from dschat.utils.data.purposes import Purpose
from dschat.utils.data.turns import Answered
from dschat.utils.errors import UserError
from dschat.utils.model.files.tokenizer import (
    BREAK,
    Tokenizer,
    decode,
    encode,
    keep_end,
    tokenize,
    with_one_bos,
    without_closing_eos,
)
from dschat.utils.prefixes import common_prefix

DIALOGUE_REPLY = re.compile(rf"(?s){REPLY_CUE}(.*?)(?=\n\nHuman:)")
# A long text is tokenized this far past the limit, so that where it is cut off cannot change the tokens that are kept.
SPARE_TOKENS = 128
MOST_CHARACTERS_A_TOKEN = 8  # in usual text

TokensByText = dict[tuple[str, bool], list[int]]  # the key is a text, and whether it is a chat


class Note(enum.IntFlag):
    """What happened to a row when it was encoded. The token cache stores these values."""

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
    IS_COMPOSED = 1024  # the row has more than a prompt and answers; older checkpoints read such rows differently
    ONLY_PROMPT = 2048  # the text was cut, and none of its answer is left
    MARKER_AS_TEXT = 4096
    IS_BAD = 8192  # as UNWANTED, where such a row is learned from


DROPPED = (
    Note.EMPTY_PROMPT | Note.NO_ANSWER | Note.IDENTICAL_PAIR | Note.NOTHING_TO_LEARN | Note.TOO_LONG | Note.UNWANTED
)


@dataclass(frozen=True)
class Encoded:
    """A row as tokens: a prompt, a text, or a pair whose chosen text is `tokens`."""

    tokens: list[int] = field(default_factory=list)
    rejected: list[int] = field(default_factory=list)
    start: int = 0  # the first position that counts: the answer's start, or where a pair first differs
    text: str = ""  # the text of a prompt
    columns: str = "{}"  # JSON, for a reward function
    notes: int = 0  # flags of `Note`
    # Positions from `start` on that do not count, such as those of a user's turn:
    skipped: list[int] = field(default_factory=list)
    rejected_skipped: list[int] = field(default_factory=list)
    conversation: str = ""  # JSON, for a reward model that has another format
    asked: str = ""  # JSON: a prompt's conversation as its row has it, for reward functions and environments
    answer_start: int = 0  # the position at which the last answer of `tokens` begins

    def __len__(self) -> int:
        return len(self.tokens) + len(self.rejected)

    @property
    def texts(self) -> list[list[int]]:
        return [self.tokens, self.rejected] if self.rejected else [self.tokens]

    @property
    def is_good(self) -> bool:
        """Whether the answer in `tokens` is one to imitate."""
        return not self.notes & Note.IS_BAD

    def loss_positions(self, rejected: bool = False) -> np.ndarray:
        """The positions of the tokens that a loss counts."""
        tokens = self.rejected if rejected else self.tokens
        skipped = self.rejected_skipped if rejected else self.skipped
        return np.setdiff1d(np.arange(self.start, len(tokens)), skipped, assume_unique=True)


def _is_too_long(row: Encoded) -> bool:
    return bool(row.notes & (Note.CUT | Note.TOO_LONG))


def _longest_message(messages: Messages) -> int:
    """The index of the longest message that is no system message."""
    lengths = [0 if turn["role"] == "system" else len(turn["content"]) for turn in messages]
    return lengths.index(max(lengths))


def _reply_spans(example: Example, answer_index: int, context: str) -> list[tuple[int, int]]:
    """The spans of characters that the assistant's earlier replies take in `context`, the text before an answer."""
    conversation = example.conversation
    if not conversation:
        return []
    if example.format and example.is_chat:
        earlier = example.format.messages(conversation.answers[answer_index], conversation)[:-1]
        if not any(turn["role"] == "assistant" for turn in earlier):
            return []
        template = example.format.template
        opening = context.removesuffix(template.with_markers_as_text(conversation.prefill))
        return example.format.turns.reply_spans(earlier, conversation, opening)
    if is_dialogue(str(conversation.prompt)):
        return [match.span(1) for match in DIALOGUE_REPLY.finditer(context)]
    return []


@dataclass(frozen=True)
class RowEncoder:
    """Turns examples into `Encoded` rows for a purpose: it tokenizes them, cuts them, and marks what carries loss."""

    tokenizer: Tokenizer
    purpose: Purpose
    max_tokens: int
    split_special_tokens: bool = False
    keep_columns: bool = False
    drops_long_rows: bool = False
    keeps_conversation: tuple[bool, bool] = (False, False)  # for a text row, and for a chat

    def identity(self) -> list[Any]:
        """Everything beside the text that decides the tokens."""
        tokenizer = self.tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            # Padding and truncation are left over from the tokenizer's last call, and are no part of its rules.
            rules = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        else:
            rules = [type(tokenizer).__name__, sorted(tokenizer.get_vocab().items())]
        probe = tokenizer("a b")["input_ids"]
        settings = [rules, probe, tokenizer.eos_token_id, self.purpose.key, self.max_tokens, self.split_special_tokens]
        if self.drops_long_rows:
            settings.append("drop")
        return settings

    def texts(self, example: Example) -> list[str | None]:
        """The example's prompt, and as many of its answered texts as the purpose needs."""
        return [example.prompt, example.chosen, example.rejected][: 1 + self.purpose.answers]

    def columns(self, example: Example) -> str:
        """The example's value for `Encoded.columns`."""
        return json.dumps(example.columns, default=str) if self.keep_columns else "{}"

    def conversation(self, example: Example) -> str:
        """The example's value for `Encoded.conversation`."""
        keeps_texts, keeps_chats = self.keeps_conversation
        is_kept = keeps_chats if example.is_chat else keeps_texts
        return example.conversation.to_json() if example.conversation and is_kept else ""

    def asked(self, example: Example) -> str:
        """The example's value for `Encoded.asked`."""
        return example.asked.to_json() if example.asked and self.keep_columns else ""

    def _tokenize(self, texts: Sequence[str], is_chat: bool, **options: Any) -> Any:
        options.setdefault("add_special_tokens", not is_chat)
        splits = self.split_special_tokens and not is_chat
        return tokenize(self.tokenizer, texts, split_special_tokens=splits, **options)

    def ids(self, texts: Sequence[str], is_chat: bool) -> list[list[int]]:
        """Tokenizes texts. A chat has its special tokens already. Other text gets the tokenizer's BOS, but no EOS."""
        if not texts:
            return []
        rows = self._tokenize(texts, is_chat)["input_ids"]
        if is_chat:
            return rows
        eos = self.tokenizer.eos_token or "\0"
        trimmed_rows = []
        for text, ids in zip(texts, rows, strict=True):
            if not text.endswith(eos):
                ids = without_closing_eos(self.tokenizer, ids)
            trimmed_rows.append(with_one_bos(self.tokenizer, ids))
        return trimmed_rows

    def _opening_ids(self, texts: Sequence[str], is_chat: bool) -> list[list[int]]:
        """Works like `ids`, but a text that will lose its end is tokenized only a little past the limit."""
        enough_tokens = self.max_tokens + SPARE_TOKENS
        most_characters = enough_tokens * MOST_CHARACTERS_A_TOKEN if self.purpose.answers else None
        openings = [text[:most_characters] for text in texts]
        rows = []
        for text, opening, ids in zip(texts, openings, self.ids(openings, is_chat), strict=True):
            if len(ids) < enough_tokens and len(opening) < len(text):  # this text has unusually long tokens
                (ids,) = self.ids([text], is_chat)
            rows.append(ids)
        return rows

    def continued(self, answered: Answered, context: list[int], whole: list[int], is_chat: bool) -> list[int]:
        """The tokens of an answered text, given those of its `context` and of the `whole` text.

        They start with the context's tokens, as a rollout does, even where the answer would have merged with those.
        """
        if not is_chat:
            whole = without_closing_eos(self.tokenizer, whole)
        if whole[: len(context)] == context or not answered.context or not answered.text.startswith(answered.context):
            return whole
        answer = answered.text[len(answered.context) :]
        wanted = decode(self.tokenizer, whole, with_special_tokens=True)
        may_be_cut = len(whole) > self.max_tokens
        for anchor in ("", "\n"):  # sentencepiece puts a space before a text that stands alone
            encoding = self._tokenize([anchor, anchor + answer], is_chat, add_special_tokens=False)
            anchor_ids, anchored_ids = encoding["input_ids"]
            joined = context + anchored_ids[len(anchor_ids) :]
            found = decode(self.tokenizer, joined, with_special_tokens=True)
            if found == wanted or (may_be_cut and found.startswith(wanted)):
                return joined
        return whole

    def _answers(self, example: Example) -> list[Answered | None]:
        """The example's answered texts. An example that no `Format` made has only their strings."""
        if example.answered:
            return list(example.answered)
        prompt, *texts = self.texts(example)
        return [Answered(text, prompt or "") if text else None for text in texts]

    def _tokens(self, examples: Sequence[Example]) -> TokensByText:
        """Tokenizes every distinct text of the examples: the plain texts in one batch, and the chats in another."""
        tokens: TokensByText = {}
        for is_chat in (False, True):
            distinct: set[str] = set()
            for example in examples:
                if example.is_chat == is_chat:
                    distinct.update(text for text in self.texts(example) if text)
                    distinct.update(answer.context for answer in self._answers(example) if answer)
            texts = list(distinct)
            for text, ids in zip(texts, self._opening_ids(texts, is_chat), strict=True):
                tokens[text, is_chat] = ids
        return tokens

    def encode(self, examples: list[Example]) -> list[Encoded]:
        """Gives a row for every example. The notes of a row that cannot be used say why."""
        tokens = self._tokens(examples)
        markers = [] if self.split_special_tokens else self.tokenizer.all_special_tokens
        rows = []
        for example in examples:
            row = self._encode(example, tokens)
            if example.is_chat and _is_too_long(row) and not self.drops_long_rows:
                row = self._shortened_chat(example) or row
            notes = self._all_notes(example, row, markers)
            rows.append(replace(row, notes=int(notes), asked=self.asked(example)))
        return rows

    def _all_notes(self, example: Example, row: Encoded, markers: Sequence[str]) -> Note:
        """Adds the notes about an example's content to those that encoding it gave."""
        notes = Note(row.notes)
        texts = [text for text in self.texts(example) if text]
        if example.is_chat:
            notes |= Note.IS_CHAT
        elif len(row) > 0 and any(marker in text for text in texts for marker in markers):
            notes |= Note.HAS_MARKER
        if any(BREAK in text for text in texts):
            notes |= Note.MARKER_AS_TEXT
        source = example.conversation
        if source and (source.is_chat or source.system or source.context or source.is_unwanted):
            notes |= Note.IS_COMPOSED
        if source and source.is_unwanted and self.purpose.is_rated:
            notes |= Note.IS_BAD
        if notes & DROPPED:
            notes &= ~Note.CUT
        return notes

    def _encode(self, example: Example, tokens: TokensByText) -> Encoded:
        is_chat = example.is_chat
        if example.prompt == "" and example.format and example.format.awaits_observation:
            return self._encode_prompt(example, [])
        if not example.prompt or not tokens[example.prompt, is_chat]:
            return Encoded(notes=Note.EMPTY_PROMPT)
        if not self.purpose.answers:
            return self._encode_prompt(example, tokens[example.prompt, is_chat])
        answers = [answer for answer in self._answers(example) if answer and tokens[answer.text, is_chat]]
        if len(answers) < self.purpose.answers:
            return Encoded(notes=Note.NO_ANSWER)
        if example.conversation and example.conversation.is_unwanted and not self.purpose.is_rated:
            return Encoded(notes=Note.UNWANTED)

        contexts = [tokens[answer.context, is_chat] for answer in answers]
        texts = [self._answered_ids(answer, tokens, is_chat) for answer in answers]
        is_long = any(len(text) > self.max_tokens for text in texts)
        if is_long and self.drops_long_rows:
            return Encoded(notes=Note.TOO_LONG)
        texts = [text[: self.max_tokens] for text in texts]
        answer_starts = [common_prefix(context, text) for context, text in zip(contexts, texts, strict=True)]
        if len(texts) == 2:
            row = self._encode_pair(example, texts, answer_starts)
        else:
            row = self._encode_text(example, texts[0], answer_starts[0])
        return replace(row, notes=row.notes | Note.CUT if is_long else row.notes, answer_start=answer_starts[0])

    def _answered_ids(self, answer: Answered, tokens: TokensByText, is_chat: bool) -> list[int]:
        """The uncut tokens of an answered text. A reward model is read before the closing token, so it gets none."""
        ids = self.continued(answer, tokens[answer.context, is_chat], tokens[answer.text, is_chat], is_chat=is_chat)
        if not self.purpose.predicts:
            return ids
        closing = self.tokenizer.eos_token_id if answer.closing is None else answer.closing
        return [*ids, closing]

    def _encode_text(self, example: Example, ids: list[int], answer_start: int) -> Encoded:
        """Makes the row of a single text, whose tokens have been cut to the limit."""
        start = max(1, answer_start) if self.purpose.skips_prompt else 1
        has_lost_answer = answer_start >= self.max_tokens
        if start >= len(ids) or (example.is_chat and has_lost_answer):
            return Encoded(notes=Note.NOTHING_TO_LEARN)
        notes = Note.ONLY_PROMPT if has_lost_answer else Note(0)
        skipped = self._others_turns(example, answer_index=0, start=start, end=answer_start)
        if len(skipped) == len(ids) - start:
            return Encoded(notes=notes | Note.NOTHING_TO_LEARN)
        return Encoded(ids, start=start, notes=notes, skipped=skipped)

    def _encode_pair(self, example: Example, texts: list[list[int]], answer_starts: list[int]) -> Encoded:
        """Makes the row of a pair, whose tokens have been cut to the limit."""
        chosen, rejected = texts
        if chosen == rejected:
            return Encoded(notes=Note.IDENTICAL_PAIR)
        has_lost_answers = min(answer_starts) >= self.max_tokens
        if example.is_chat and has_lost_answers:
            return Encoded(notes=Note.NOTHING_TO_LEARN)
        start = common_prefix(chosen, rejected)
        if self.purpose.whole_answers:
            start = min(start, *answer_starts)
        if self.purpose.predicts:
            start = max(1, start)  # nothing predicts the first token
        return Encoded(
            chosen,
            rejected,
            start=start,
            notes=Note.ONLY_PROMPT if has_lost_answers else Note(0),
            skipped=self._others_turns(example, answer_index=0, start=start, end=answer_starts[0]),
            rejected_skipped=self._others_turns(example, answer_index=1, start=start, end=answer_starts[1]),
        )

    def skips_others(self, example: Example) -> bool:
        """Whether only the assistant's turns of this example carry loss."""
        return self.purpose.skips_others or (self.purpose.skips_others_in_chats and example.is_chat)

    def _others_turns(self, example: Example, *, answer_index: int, start: int, end: int) -> list[int]:
        """The positions that are not the assistant's, from `start` to `end`, where the last answer begins."""
        answer = self._answers(example)[answer_index]
        if not self.skips_others(example) or start >= end or not answer:
            return []
        spans = _reply_spans(example, answer_index, answer.context)
        if not spans:
            return list(range(start, end))
        # A token belongs to a reply if its last character does.
        ends_in_reply = np.zeros(len(answer.context) + 1, bool)
        for first, last in spans:
            ends_in_reply[first + 1 : last + 1] = True
        token_ends = self._token_ends(answer.context, example.is_chat)
        return [position for position in range(start, end) if not ends_in_reply[token_ends[position]]]

    def _token_ends(self, text: str, is_chat: bool) -> list[int]:
        """The offset in the text at which each of its tokens ends."""
        offsets = self._tokenize([text], is_chat, return_offsets_mapping=True).get("offset_mapping")
        if offsets is None:
            raise UserError(
                "Finding the assistant's turns needs a tokenizer that gives offsets, and this one does not."
            )
        ends = [end for _, end in offsets[0]]
        # A BOS that was added to a text that has one already is in the offsets, but not in the ids.
        has_second_bos = ends[:1] == [0] and text.startswith(self.tokenizer.bos_token or "\0")
        return ends[1:] if has_second_bos else ends

    def _encode_prompt(self, example: Example, ids: list[int]) -> Encoded:
        """Makes the row of a prompt. A long text loses its start, since its end holds the cue to reply."""
        text = example.prompt or ""
        notes = Note(0)
        if len(ids) > self.max_tokens:
            if self.drops_long_rows or (example.is_chat and example.format):
                return Encoded(notes=Note.TOO_LONG)
            ids = keep_end(self.tokenizer, ids, self.max_tokens)
            has_added_bos = not example.is_chat and ids[0] == self.tokenizer.bos_token_id
            text_ids = ids[1:] if has_added_bos else ids
            text = self.tokenizer.decode(text_ids, clean_up_tokenization_spaces=False)
            notes = Note.CUT
        return Encoded(
            ids,
            text=text.replace(BREAK, ""),
            columns=self.columns(example),
            notes=notes,
            conversation=self.conversation(example),
        )

    def _encode_chat(self, format: Format, chat: Conversation) -> Encoded:
        example = format.render(chat, self.purpose.answers)
        return self._encode(example, self._tokens([example]))

    def _shortened_chat(self, example: Example) -> Encoded | None:
        """Encodes as many of a chat's last turns as fit, and cuts the last turn if it is too long even alone."""
        format = example.format
        chat = example.conversation
        if not (format and chat):
            return None
        turns = len(chat.turn_starts())
        if not turns:
            return None
        kept_turns = self._turns_that_fit(format, chat, turns)
        notes = Note.LOST_TURNS if kept_turns < turns else Note(0)
        chat = chat.with_last_turns(kept_turns)
        row = self._encode_chat(format, chat)
        while row.notes & Note.TOO_LONG:  # only a prompt gets here, since an answered text has lost its end
            chat = self._with_longest_message_cut(format, chat)
            if chat is None:
                return None
            notes |= Note.CUT
            row = self._encode_chat(format, chat)
        return replace(row, notes=row.notes | notes)

    def _turns_that_fit(self, format: Format, chat: Conversation, turns: int) -> int:
        """How many of the last turns of a chat that is too long fit the limit. The result is at least 1."""
        unmasked_purpose = replace(self.purpose, skips_others=False, skips_others_in_chats=False)
        unmasked = replace(self, purpose=unmasked_purpose)  # a length needs no masks

        def is_long(count: int) -> bool:
            return _is_too_long(unmasked._encode_chat(format, chat.with_last_turns(count)))

        # The search doubles from the short end, so that the work does not grow with the chat.
        bound = 1
        while bound < turns and not is_long(bound):
            bound *= 2
        first_long = bisect_left(range(min(bound, turns)), True, lo=bound // 2 + 1, key=is_long)
        return max(1, first_long - 1)

    def _with_longest_message_cut(self, format: Format, chat: Conversation) -> Conversation | None:
        """Cuts the excess tokens off the start of the prompt's longest message, so that the template's markers stay.

        Returns None if nothing would be left of that message, or if it gets no shorter.
        """
        assert isinstance(chat.prompt, list)
        messages = list(chat.prompt)
        longest = _longest_message(messages)
        content = messages[longest]["content"]
        (prompt_ids,) = self.ids([format.render(chat, 0).prompt or ""], is_chat=True)
        excess = len(prompt_ids) - self.max_tokens
        content_ids = encode(self.tokenizer, content, add_special_tokens=False)
        rest = decode(self.tokenizer, content_ids[excess:], with_special_tokens=True).lstrip("\ufffd")
        if not rest.strip() or len(rest) >= len(content):
            return None
        messages[longest] = messages[longest] | {"content": rest}
        return replace(chat, prompt=messages)
