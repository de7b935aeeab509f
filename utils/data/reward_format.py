"""How a reward model reads a conversation: in its own format, up to the token at which it was trained."""

from dataclasses import replace

from dschat.utils import log
from dschat.utils.data.columns import template_columns
from dschat.utils.data.conversation import Conversation, message
from dschat.utils.data.format import Format
from dschat.utils.data.purposes import Purpose
from dschat.utils.data.tokenizing import RowEncoder
from dschat.utils.errors import UserError
from dschat.utils.model.files.tokenizer import encode
from dschat.utils.model.reward_reader import RewardReader


def _text_settings(format: Format) -> tuple[object, ...]:
    """The settings that decide how a format lays out a row of text."""
    return format.prompt_template or None, format.prompt_format == "chat", format.system_prompt


def _chat_settings(format: Format) -> tuple[object, ...]:
    """The settings that decide how a format lays out a chat."""
    uses_prompt_template = format.template_in_chats and bool(format.prompt_template)
    chat_template = getattr(format.tokenizer, "chat_template", None)
    return *_text_settings(format), uses_prompt_template, format.chat_template_kwargs, chat_template


class RewardFormat:
    """Turns a conversation and an answer into the tokens that a reward model scores.

    A folder that dschat saved says what its format is, and a classifier with a chat template reads chats. Nothing is
    known of any other model, so it gets the actor's layout.
    """

    def __init__(self, reader: RewardReader, actor: Format | None = None) -> None:
        tokenizer = reader.tokenizer
        record = reader.source.record
        has_saved_format = "prompt_template" in record
        self.reader = reader
        self.has_template = tokenizer is not None and bool(tokenizer.chat_template)
        self.is_known = has_saved_format or (self.has_template and not self._has_value_head)
        if has_saved_format:
            format = Format.saved(record, tokenizer)
        elif self.is_known:
            format = Format(tokenizer, prompt_format="chat")
        elif actor is None:
            format = Format(tokenizer)
        else:
            format = replace(actor, tokenizer=tokenizer)
        trained_on = "chat" if record.get("has_chats") else "plain"
        self.format = replace(format, prompt_format=format.prompt_format or trained_on)

    @property
    def _has_value_head(self) -> bool:
        return self.reader.source.kind == "value"

    def differs_from(self, actor: Format, shares_tokens: bool) -> tuple[bool, bool]:
        """Whether a text row, and whether a chat, must be laid out anew, instead of being read as the actor read it."""
        texts_differ = _text_settings(self.format) != _text_settings(actor)
        has_a_format = self.is_known or self.has_template
        chats_are_alike = _chat_settings(self.format) == _chat_settings(actor) or not has_a_format
        reads_actors_chats = chats_are_alike and shares_tokens and self._has_value_head
        return texts_differ, not reads_actors_chats

    def tokens(self, conversation: Conversation, answer: str) -> list[int]:
        """The tokens of the prompt with this answer. A model that step 2 saved gets those that it was trained on."""
        format = self.format
        tokenizer = self.reader.tokenizer
        if not self.has_template:
            format = replace(format, prompt_format="plain")
            conversation = self._as_text(conversation)
        conversation = format.as_read(conversation)
        self._require_template_columns(format, conversation)

        if isinstance(conversation.prompt, list):
            reply = message("assistant", conversation.prefill + answer)
            chat = format.messages([*conversation.prompt, reply], conversation)
            if not self._has_value_head:  # other trainers give a classifier the whole chat, as its template ends it
                text = format.template.render(chat, conversation, as_prompt=False)
                return self.reader.up_to_its_score(encode(tokenizer, text, add_special_tokens=False))
            answered = format.turns.answered(chat, conversation)
        else:
            if conversation.is_verbatim:
                answer = conversation.prompt + answer
            example = format.render(replace(conversation, answers=(answer,), is_document=False), answers=1)
            if not (example.answered and example.answered[0]):
                raise UserError(
                    f"{self.reader.source.label} reads the prompt alone, and this data has no column for it."
                )
            answered = example.answered[0]
            if not self._has_value_head or self.reader.closing_text:
                return self.reader.tokens_of_text(answered.text + self.reader.closing_text)

        encoder = RowEncoder(tokenizer, Purpose("scored", step=2, answers=1), self.reader.limit)
        context_ids, whole_ids = encoder.ids([answered.context, answered.text], conversation.is_chat)
        return encoder.continued(answered, context_ids, whole_ids, is_chat=conversation.is_chat)

    def _require_template_columns(self, format: Format, conversation: Conversation) -> None:
        uses_template = not conversation.is_verbatim and (not conversation.is_chat or format.template_in_chats)
        if not uses_template:
            return
        columns = {name.strip().lower() for name in ("prompt", *conversation.row)}
        for name in template_columns(format.prompt_template):
            if name.lower() not in columns:
                raise UserError(
                    f"{self.reader.source.label} was trained with the prompt template {format.prompt_template!r}, but "
                    f"the data has no column {name}."
                )

    def _as_text(self, conversation: Conversation) -> Conversation:
        """Joins the messages of a chat into a plain prompt, for a model that has no chat template."""
        if isinstance(conversation.prompt, str):
            return conversation
        log.warn(
            f"{self.reader.source.label} has no chat template, so it reads the text of each chat's messages alone."
        )
        contents = [turn["content"] for turn in conversation.prompt if turn["content"]]
        return replace(conversation, prompt="\n\n".join(contents))
