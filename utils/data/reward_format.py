"""How a reward model reads a conversation: in its own format, up to the token at which it was trained."""

from dataclasses import replace

from dschat.utils import log
from dschat.utils.data.conversation import Conversation, message
from dschat.utils.data.format import Format
from dschat.utils.data.layout import template_columns
from dschat.utils.data.tokenizing import Purpose, RowEncoder
from dschat.utils.errors import UserError
from dschat.utils.model.files.tokenizer import encode
from dschat.utils.model.reward_reader import RewardReader


class RewardFormat:
    """Our folders say what their format is, and a classifier with a chat template reads chats. Of any other model
    nothing is known, so it gets the actor's layout."""

    def __init__(self, reader: RewardReader, actor: Format | None = None) -> None:
        self.reader, tokenizer, record = reader, reader.tokenizer, reader.source.record
        self.has_template = tokenizer is not None and bool(tokenizer.chat_template)
        self.is_known = "prompt_template" in record or (self.has_template and reader.source.kind != "value")
        if "prompt_template" in record:
            self.format = Format.saved(record, tokenizer)
        elif self.is_known or actor is None:
            self.format = Format(tokenizer, prompt_format="chat" if self.is_known else None)
        else:
            self.format = replace(actor, tokenizer=tokenizer)
        # Text stays text beside an actor that was trained on chats too: their data may have held rows of both kinds.
        usual = "chat" if record.get("has_chats") and not (actor and actor.has_chats) else "plain"
        self.format = replace(self.format, prompt_format=self.format.prompt_format or usual)

    def differs_from(self, actor: Format, shares_tokens: bool) -> tuple[bool, bool]:
        """Whether it must lay out a text row anew, and a chat, instead of reading what the actor has read."""

        def of_text(format: Format) -> tuple[object, ...]:
            return format.prompt_template or None, format.prompt_format == "chat", format.system_prompt

        def of_chats(format: Format) -> tuple[object, ...]:
            wraps = format.template_in_chats and bool(format.prompt_template)
            return (
                *of_text(format),
                wraps,
                format.chat_template_kwargs,
                getattr(format.tokenizer, "chat_template", None),
            )

        is_alike = of_chats(self.format) == of_chats(actor) or not (self.is_known or self.has_template)
        return of_text(self.format) != of_text(actor), not (
            is_alike and shares_tokens and self.reader.source.kind == "value"
        )

    def tokens(self, conversation: Conversation, answer: str) -> list[int]:
        """Of the prompt with this answer. For one of our models, they are those that step 2 gives such a row."""
        format, tokenizer = self.format, self.reader.tokenizer
        if not self.has_template:
            format, conversation = replace(format, prompt_format="plain"), self._as_text(conversation)
        conversation = format.as_read(conversation)
        fields = {name.strip().lower() for name in ("prompt", *conversation.row)}
        is_laid_out = not conversation.is_verbatim and (not conversation.is_chat or format.template_in_chats)
        if is_laid_out and (absent := [n for n in template_columns(format.prompt_template) if n.lower() not in fields]):
            raise UserError(
                f"{self.reader.source.label} was trained with the prompt template {format.prompt_template!r}, but the "
                f"data has no column {absent[0]}."
            )
        if isinstance(conversation.prompt, list):
            chat = format.messages([*conversation.prompt, message("assistant", answer)], conversation)
            if (
                self.reader.source.kind != "value"
            ):  # others train a classifier on the whole chat, as its template ends it
                text = format.template.render(chat, conversation, as_prompt=False)
                return self.reader.up_to_its_score(encode(tokenizer, text, add_special_tokens=False))
            answered = format.template.answered(chat, conversation)
        else:
            whole = conversation.prompt + answer if conversation.is_verbatim else answer
            example = format.render(replace(conversation, answers=(whole,), is_document=False), answers=1)
            if not (example.answered and example.answered[0]):
                raise UserError(
                    f"{self.reader.source.label} reads the prompt alone, and this data has no column for it."
                )
            answered = example.answered[0]
            if self.reader.source.kind != "value" or self.reader.closing_text:
                return self.reader.tokens_of_text(answered.text + self.reader.closing_text)
        encoder = RowEncoder(tokenizer, Purpose("scored", step=2, answers=1), self.reader.limit)
        context, whole_ids = encoder.ids([answered.context, answered.text], conversation.is_chat)
        return encoder.continued(answered, context, whole_ids, conversation.is_chat)

    def _as_text(self, conversation: Conversation) -> Conversation:
        if isinstance(conversation.prompt, str):
            return conversation
        log.warn(
            f"{self.reader.source.label} has no chat template, so it reads the text of each chat's messages alone."
        )
        return replace(conversation, prompt="\n\n".join(filter(None, (one["content"] for one in conversation.prompt))))
