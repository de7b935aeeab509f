"""How a model reads a conversation. It is saved with the model, so that every step and `chat` agree."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.data.chat_template import Answered, ChatTemplate
from dschat.utils.data.conversation import (
    REPLY_CUE,
    Conversation,
    Messages,
    dialogue_messages,
    has_content,
    is_dialogue,
    message,
)
from dschat.utils.data.layout import PLACEHOLDER, template_columns, text_of
from dschat.utils.errors import UserError, brief
from dschat.utils.model.files.tokenizer import Tokenizer


@dataclass(frozen=True)
class Example:
    """One row as text. `chosen` and `rejected` are the prompt and then that answer, or None if the row has none."""

    prompt: str | None
    chosen: str | None = None
    rejected: str | None = None
    is_chat: bool = False  # a chat template has put in the special tokens already
    columns: dict[str, Any] = field(default_factory=dict)  # for a reward function
    # Where it came from, if a `Format` made it:
    answered: tuple[Answered | None, ...] = field(default=(), compare=False)
    conversation: Conversation | None = field(default=None, compare=False)
    format: "Format | None" = field(default=None, compare=False, repr=False)
    asked: Conversation | None = field(default=None, compare=False)  # before --prompt_format has made it a chat


def fill_template(template: str, values: dict[str, str]) -> str:
    """In one pass, so that braces and backslashes in the values stay as they are."""
    escapes = {"{{": "{", "}}": "}", "\\n": "\n"}
    return PLACEHOLDER.sub(lambda match: values[match[1]] if match[1] else escapes[match[0]], template)


@dataclass(frozen=True)
class Format:
    tokenizer: Tokenizer
    prompt_template: str | None = None
    prompt_format: str | None = None  # of text rows: "chat", "plain", or None if nobody has said
    system_prompt: str = ""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    template_in_chats: bool = True  # whether `prompt_template` lays out the user's messages too
    has_chats: bool | None = None  # whether the model was last trained on chats; None if its folder does not say
    stop_ids: tuple[int, ...] = ()  # those that the model lists; `all_stop_ids` adds the template's
    tools: list[dict[str, Any]] | None = None  # those of this run, in place of any that a row has; never saved

    @staticmethod
    def saved(record: Mapping[str, Any], tokenizer: Tokenizer) -> "Format":
        """A folder from before formats were saved has only its prompt template, which chats did not go through."""
        names = ("prompt_template", "prompt_format", "system_prompt", "chat_template_kwargs", "has_chats")
        own = {name: record[name] for name in names if name in record}
        return Format(tokenizer, **own, template_in_chats=record.get("template_in_chats", False))

    def with_flags(self, flags: Any) -> "Format":
        """Those that were given win. --chat_template goes into the tokenizer, and is saved with that."""
        if flags.chat_template and self.tokenizer is not None:
            try:
                self.tokenizer.chat_template = Path(flags.chat_template).read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UserError(f"--chat_template takes a file of Jinja in UTF-8: {brief(error)}") from None
        given = {name: getattr(flags, name) for name in ("prompt_format", "system_prompt")}
        if flags.prompt_template and not template_columns(flags.prompt_template):
            raise UserError(
                f"--prompt_template {flags.prompt_template!r} has no field, so every prompt would be the same. "
                "Put {prompt} in it, or a column's name in braces."
            )
        if flags.prompt_template is not None:
            given |= {"prompt_template": flags.prompt_template, "template_in_chats": True}
        if flags.chat_template_kwargs is not None:
            given["chat_template_kwargs"] = json.loads(flags.chat_template_kwargs)
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    def record(self, has_chats: bool | None) -> dict[str, Any]:
        """What is saved with a model that has trained on chats, or on text alone."""
        record = {name: getattr(self, name) for name in ("prompt_format", "system_prompt", "chat_template_kwargs")}
        record |= {"prompt_template": self.prompt_template or None, "has_chats": has_chats}
        record["template_in_chats"] = self.template_in_chats and bool(has_chats)
        return record | {"stop_ids": list(self.all_stop_ids if has_chats else self.stop_ids)}

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.chat_template_kwargs)

    @property
    def all_stop_ids(self) -> tuple[int, ...]:
        closing = self.template.end_of_turn if self.tokenizer is not None else None
        return tuple(
            dict.fromkeys([*self.stop_ids, *([self.tokenizer.convert_tokens_to_ids(closing)] if closing else [])])
        )

    def _question(self, text: str, of: Conversation, template: str | None, is_last: bool = True) -> str:
        """A prompt with its context, in the template. Empty if the row has nothing to put there."""
        names = template_columns(template)
        fields = [name for name in names if name.lower() != "prompt"]
        if not is_last and fields:  # the row's other columns belong to its last question
            return text
        named = {name.lower() for name in fields}
        text = "\n".join(
            [text, *(extra for name, extra in of.context.items() if is_last and name.strip().lower() not in named)]
        )
        if not template:
            return text if text.strip() else ""
        values = {name: text_of(of.place, of.row, name) if name in fields else text for name in names}
        return fill_template(template, values) if "".join(values.values()).strip() else ""

    def _system(self, of: Conversation) -> str:
        is_placed = {"system", "system_prompt"} & set(map(str.lower, template_columns(self.prompt_template)))
        return self.system_prompt if is_placed or not of.system.strip() else of.system

    def as_read(self, conversation: Conversation) -> Conversation:
        """Under --prompt_format chat, a text row becomes a user's message and its answer a reply."""
        prompt = conversation.prompt
        if not isinstance(prompt, str) or self.prompt_format != "chat":
            return conversation
        if self.tokenizer is not None and self.template.has_laid_out(prompt):
            log.say_once("Some text rows have been through the chat template already, so they are read as they are.")
            return conversation
        answers = [
            answer and (answer if conversation.is_verbatim else prompt + answer) for answer in conversation.answers
        ]
        if is_dialogue(prompt):
            asked, chats = dialogue_messages(prompt), [answer and dialogue_messages(answer) for answer in answers]
        else:
            asked = [message("user", prompt)]
            chats = [answer and [*asked, message("assistant", answer.removeprefix(prompt))] for answer in answers]
        return replace(conversation, prompt=asked, answers=tuple(chat or None for chat in chats))

    def messages(self, chat: Messages, of: Conversation) -> Messages:
        """With the system prompt, and the user's messages laid out."""
        wraps = not of.is_verbatim and (self.template_in_chats or self.prompt_format == "chat")
        questions = [at for at, one in enumerate(chat[: len(of.prompt)]) if one["role"] == "user"]
        chat = [
            one
            | {
                "content": self._question(
                    one["content"], of, self.prompt_template if wraps else None, [at] == questions[-1:]
                )
            }
            if one["role"] == "user"
            else one
            for at, one in enumerate(chat)
        ]
        system = self._system(of)
        return [message("system", system), *chat] if system and chat and chat[0]["role"] != "system" else chat

    def render(self, conversation: Conversation, answers: int) -> Example:
        """With as many answers as the step needs."""
        asked, conversation = conversation, self.as_read(conversation)
        conversation = replace(conversation, answers=(*conversation.answers, None, None)[:answers])
        prompt, answered = self._chat(conversation) if conversation.is_chat else self._text(conversation)
        chosen, rejected = (one.text if one else None for one in [*answered, None, None][:2])
        origin = tuple(answered), conversation, self, asked
        return Example(prompt, chosen, rejected, conversation.is_chat, conversation.columns, *origin)

    def _chat(self, of: Conversation) -> tuple[str | None, list[Answered | None]]:
        assert isinstance(of.prompt, list)
        if of.is_document and of.answers:
            raise UserError(
                f"{of.place} is a text with no answer, which cannot be made a chat. Pass --prompt_format plain."
            )
        asked = self.messages(of.prompt, of)
        if not any(has_content(one) for one in asked[len(asked) - len(of.prompt) :]):
            return None, []
        of = replace(of, tools=self.tools) if self.tools else of
        prompt, answered = self.template.prompt(asked, of), list[Answered | None]()
        for chat in of.answers:
            is_answered = chat and chat[-1]["role"] == "assistant" and has_content(chat[-1])
            whole = self.messages(chat, of) if is_answered else []
            answered.append(
                self.template.answered(whole, of, prompt if whole[:-1] == asked else None) if whole else None
            )
        return prompt, answered

    def _text(self, of: Conversation) -> tuple[str | None, list[Answered | None]]:
        assert isinstance(of.prompt, str)
        if self.tools:
            raise UserError(f"{of.place} is plain text, but only a chat can show tools. Pass --prompt_format chat.")
        template = None if of.is_verbatim else self.prompt_template
        question = of.prompt if of.is_verbatim else self._question(of.prompt, of, template)
        if not question:
            return None, []
        self._warn_of_unused_chat_template(question)
        system, bos = self._system(of), (self.tokenizer is not None and self.tokenizer.bos_token) or ""
        lead = bos * question.startswith(bos)

        def with_system(text: str) -> str:
            return f"{lead}{system}\n\n{text.removeprefix(lead)}" if system else text

        def answered(answer: str) -> Answered:
            touches = not template and answer and not question[-1].isspace() and not answer[0].isspace()
            text = with_system(answer if of.is_verbatim else question + "\n" * bool(touches) + answer)
            last_cue = text.rfind(REPLY_CUE) + len(REPLY_CUE) if is_dialogue(question) and REPLY_CUE in text else 0
            return Answered(text, text[:last_cue] if last_cue > len(prompt) else prompt)

        prompt = with_system(question)
        if of.is_document:
            return prompt, [Answered(prompt, "") for _ in of.answers]
        return prompt, [None if answer is None else answered(answer) for answer in of.answers]

    def _warn_of_unused_chat_template(self, text: str) -> None:
        is_chosen = self.prompt_format or self.prompt_template or self.has_chats is False
        if is_chosen or self.tokenizer is None or not self.tokenizer.chat_template:
            return
        if not (self.template.end_of_turn and self.template.end_of_turn in text):  # unless it was applied by hand
            log.warn(
                "The model has a chat template, but gets rows of plain text as they are, and a chat model may not "
                "answer those. Pass --prompt_format chat to make each a user's message, or plain to keep them so."
            )
