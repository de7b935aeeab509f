"""How a model reads a conversation. It is saved with the model, so that every step and `chat` agree."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from dschat.utils import log
from dschat.utils.data.chat_template import ChatTemplate
from dschat.utils.data.columns import template_columns, text_of
from dschat.utils.data.conversation import (
    REPLY_CUE,
    Conversation,
    Messages,
    as_messages,
    dialogue_messages,
    has_content,
    is_dialogue,
    message,
)
from dschat.utils.data.turns import Answered, Turns
from dschat.utils.errors import UserError, brief
from dschat.utils.flags.shared import DataFlags
from dschat.utils.model.files.saved_template import ESCAPES, PLACEHOLDER
from dschat.utils.model.files.tokenizer import Tokenizer


@dataclass(frozen=True)
class Example:
    """One row as text. `chosen` and `rejected` are the prompt and then that answer, or None if the row has none."""

    prompt: str | None
    chosen: str | None = None
    rejected: str | None = None
    is_chat: bool = False  # a chat template has put in the special tokens already
    columns: dict[str, Any] = field(default_factory=dict)  # for a reward function
    # The other fields say where the example came from, if a `Format` made it.
    answered: tuple[Answered | None, ...] = field(default=(), compare=False)
    conversation: Conversation | None = field(default=None, compare=False)
    format: "Format | None" = field(default=None, compare=False, repr=False)
    asked: Conversation | None = field(default=None, compare=False)  # as it was before --prompt_format made it a chat


def fill_template(template: str, values: dict[str, str]) -> str:
    """Fills a prompt template in one pass, so that braces and backslashes in the values stay as they are."""
    return PLACEHOLDER.sub(lambda match: values[match[1]] if match[1] else ESCAPES[match[0]], template)


@dataclass(frozen=True)
class Format:
    """How a model reads a `Conversation`: as plain text or as a chat, in which templates, under which system prompt."""

    tokenizer: Tokenizer
    prompt_template: str | None = None
    prompt_format: str | None = None  # how text rows are read: "chat", "plain", or None if nobody has said
    system_prompt: str = ""
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    template_in_chats: bool = True  # whether `prompt_template` lays out the user's messages too
    has_chats: bool | None = None  # whether the model was last trained on chats; None if its folder does not say
    stop_ids: tuple[int, ...] = ()  # the ids that the model lists; `all_stop_ids` adds the template's
    tools: list[dict[str, Any]] | None = None  # this run's tools, which replace a row's and are never saved
    day: date | None = None  # the date that a chat template prints as today's
    splits_special_tokens: bool = False
    awaits_observation: bool = False  # an environment will add to each prompt, which may be empty until then

    @staticmethod
    def saved(record: Mapping[str, Any], tokenizer: Tokenizer) -> "Format":
        """The format that a model's folder has recorded.

        A folder from before formats were saved has only its prompt template, which chats did not go through.
        """
        names = ("prompt_template", "prompt_format", "system_prompt", "chat_template_kwargs", "has_chats")
        settings = {name: record[name] for name in names if name in record}
        return Format(tokenizer, **settings, template_in_chats=record.get("template_in_chats", False))

    @property
    def _has_chat_template(self) -> bool:
        return self.tokenizer is not None and bool(self.tokenizer.chat_template)

    def with_flags(self, flags: Any) -> "Format":
        """Overrides the format with the flags that were given.

        --chat_template goes into the tokenizer, and is saved with that. A model with a chat template gets chats,
        unless the flags or its folder say otherwise.
        """
        if flags.chat_template and self.tokenizer is not None:
            try:
                self.tokenizer.chat_template = Path(flags.chat_template).read_text("utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise UserError(f"--chat_template takes a file of Jinja in UTF-8: {brief(error)}") from None
        if flags.prompt_template and not template_columns(flags.prompt_template):
            raise UserError(
                f"--prompt_template {flags.prompt_template!r} has no field, so every prompt would be the same. "
                "Put {prompt} in it, or a column's name in braces."
            )

        given = {"prompt_format": flags.prompt_format, "system_prompt": flags.system_prompt}
        if flags.prompt_template is not None:
            given["prompt_template"] = flags.prompt_template
            given["template_in_chats"] = True
        if flags.chat_template_kwargs is not None:
            given["chat_template_kwargs"] = json.loads(flags.chat_template_kwargs)
        if isinstance(flags, DataFlags):
            given["day"] = date.fromisoformat(flags.template_date)
            given["splits_special_tokens"] = flags.split_special_tokens

        is_undecided = not flags.prompt_format and not self.prompt_format
        was_trained_plain = self.has_chats is False or (self.has_chats is None and self.prompt_template)
        if self._has_chat_template and is_undecided and (flags.chat_template or not was_trained_plain):
            given["prompt_format"] = "chat"
        return replace(self, **{name: value for name, value in given.items() if value is not None})

    def record(self, has_chats: bool | None) -> dict[str, Any]:
        """What is saved with a model that has trained on chats, or on text alone."""
        record: dict[str, Any] = {
            "prompt_format": self.prompt_format,
            "system_prompt": self.system_prompt,
            "chat_template_kwargs": self.chat_template_kwargs,
            "prompt_template": self.prompt_template or None,
            "has_chats": has_chats,
            "template_in_chats": self.template_in_chats and bool(has_chats),
        }
        if self._has_chat_template:  # the chat template that is saved with the model is built from these two
            record["reply_closing"] = self.turns.after_last_reply
            record["reads_only_parts"] = self.template.reads_only_parts
        record["stop_ids"] = list(self.all_stop_ids if has_chats else self.stop_ids)
        return record

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(
            self.tokenizer,
            self.chat_template_kwargs,
            day=self.day,
            splits_special_tokens=self.splits_special_tokens,
        )

    @cached_property
    def turns(self) -> Turns:
        return Turns(self.template)

    @property
    def all_stop_ids(self) -> tuple[int, ...]:
        """The model's stop ids and the tokens that its chat template ends a turn with, each once."""
        ids = list(self.stop_ids)
        if self._has_chat_template:
            ids += [self.template.markers[token] for token in self.turns.stop_tokens]
        return tuple(dict.fromkeys(ids))

    def _question(self, text: str, conversation: Conversation, template: str | None, *, is_last: bool = True) -> str:
        """Lays out a question with its context, in the template. It is empty if the row has nothing to put there."""
        names = template_columns(template)
        columns = [name for name in names if name.lower() != "prompt"]
        if not is_last and columns:  # the row's other columns belong to its last question
            return text
        if is_last:
            placed = {column.lower() for column in columns}
            for column, context in conversation.context.items():
                if column.strip().lower() not in placed:
                    text += "\n" + context
        if not template:
            return text if text.strip() else ""
        values = dict.fromkeys(names, text)
        for column in columns:
            values[column] = text_of(conversation.place, conversation.row, column)
        return fill_template(template, values) if "".join(values.values()).strip() else ""

    def _system(self, conversation: Conversation) -> str:
        """The row's system prompt, or the format's if the row has none or the prompt template shows it already."""
        names = {name.lower() for name in template_columns(self.prompt_template)}
        is_in_template = "system" in names or "system_prompt" in names
        if is_in_template or not conversation.system.strip():
            return self.system_prompt
        return conversation.system

    def as_read(self, conversation: Conversation) -> Conversation:
        """Under --prompt_format chat, a text row becomes a user's message and its answer a reply."""
        prompt = conversation.prompt
        if not isinstance(prompt, str) or self.prompt_format != "chat":
            return conversation
        if self._has_chat_template and self.turns.has_laid_out(prompt):
            log.say_once("Some text rows have been through the chat template already, so they are read as they are.")
            return conversation
        prompt_messages = as_messages(prompt)

        def as_chat(answer: str | None) -> Messages | None:
            if not answer:
                return None
            whole_text = answer if conversation.is_verbatim else prompt + answer
            if is_dialogue(prompt):
                return dialogue_messages(whole_text) or None
            return [*prompt_messages, message("assistant", whole_text.removeprefix(prompt))]

        chats = tuple(as_chat(answer) for answer in conversation.answers)
        return replace(conversation, prompt=prompt_messages, answers=chats)

    def messages(self, chat: Messages, conversation: Conversation) -> Messages:
        """The chat as the chat template gets it: with the system prompt, and with the user's messages laid out."""
        uses_template = not conversation.is_verbatim and (self.template_in_chats or self.prompt_format == "chat")
        template = self.prompt_template if uses_template else None
        prompt = chat[: len(conversation.prompt)]
        last_question = max((index for index, turn in enumerate(prompt) if turn["role"] == "user"), default=None)
        messages = []
        for index, turn in enumerate(chat):
            if turn["role"] == "user":
                question = self._question(turn["content"], conversation, template, is_last=index == last_question)
                turn = turn | {"content": question}
            messages.append(turn)
        system = self._system(conversation)
        if system and messages and messages[0]["role"] != "system":
            messages.insert(0, message("system", system))
        return messages

    def has_prompt(self, conversation: Conversation) -> bool:
        """Whether the row asks anything, beside any system prompt that is added to it."""
        prompt = as_messages(conversation.prompt)
        laid_out = self.messages(prompt, conversation)
        return any(has_content(turn) for turn in laid_out[len(laid_out) - len(prompt) :])

    def render(self, conversation: Conversation, answers: int) -> Example:
        """Makes the text of a conversation, with as many answers as the step needs."""
        asked = conversation
        is_learned_whole = conversation.is_document and answers > 0  # such a text never becomes a chat
        if not is_learned_whole:
            conversation = self.as_read(conversation)
        conversation = replace(conversation, answers=(*conversation.answers, None, None)[:answers])
        if conversation.is_chat:
            prompt, answered = self._render_chat(conversation)
        else:
            prompt, answered = self._render_text(conversation)
        texts = [answer.text if answer else None for answer in answered]
        chosen, rejected = [*texts, None, None][:2]
        return Example(
            prompt,
            chosen,
            rejected,
            is_chat=conversation.is_chat,
            columns=conversation.columns,
            answered=tuple(answered),
            conversation=conversation,
            format=self,
            asked=asked,
        )

    def _render_chat(self, conversation: Conversation) -> tuple[str | None, list[Answered | None]]:
        """Returns the prompt and each answered text. The prompt is None if the row's messages are all empty."""
        assert isinstance(conversation.prompt, list)
        prompt_messages = self.messages(conversation.prompt or [message("user", "")], conversation)
        if not self.has_prompt(conversation) and not self.awaits_observation:
            return None, []
        if self.tools:
            conversation = replace(conversation, tools=self.tools)
        opening = self.template.prompt(prompt_messages, conversation)
        prompt = opening + self.template.with_markers_as_text(conversation.prefill)

        def answered(chat: Messages | None) -> Answered | None:
            if not (chat and chat[-1]["role"] == "assistant" and has_content(chat[-1])):
                return None
            messages = self.messages(chat, conversation)
            context = opening if messages[:-1] == prompt_messages else None
            answer = self.turns.answered(messages, conversation, context)
            is_prefilled = answer.context == opening and answer.text.startswith(prompt)
            return replace(answer, context=prompt) if is_prefilled else answer

        return prompt, [answered(chat) for chat in conversation.answers]

    def _with_system(self, system: str, text: str, question: str) -> str:
        """Puts the system prompt before a plain text. A BOS that the question starts with stays first."""
        if not system:
            return text
        bos = self.tokenizer.bos_token if self.tokenizer is not None else None
        lead = bos if bos and question.startswith(bos) else ""
        return f"{lead}{system}\n\n{text.removeprefix(lead)}"

    def _render_text(self, conversation: Conversation) -> tuple[str | None, list[Answered | None]]:
        """Returns the prompt and each answered text. The prompt is None if the row has no question."""
        assert isinstance(conversation.prompt, str)
        if self.tools:
            raise UserError(
                f"{conversation.place} is plain text, but only a chat can show tools. Pass --prompt_format chat."
            )
        question = conversation.prompt
        if not conversation.is_verbatim:
            question = self._question(question, conversation, self.prompt_template)
        if not question:
            return "" if self.awaits_observation else None, []
        system = self._system(conversation)
        prompt = self._with_system(system, question, question)
        if conversation.is_document:
            return prompt, [Answered(prompt, "") for _ in conversation.answers]

        def answered(answer: str) -> Answered:
            if conversation.is_verbatim:
                text = answer
            elif not self.prompt_template and _would_touch(question, answer):
                text = f"{question}\n{answer}"
            else:
                text = question + answer
            text = self._with_system(system, text, question)
            if is_dialogue(question) and REPLY_CUE in text:  # the answer may hold more turns, of which the last counts
                last_reply = text.rfind(REPLY_CUE) + len(REPLY_CUE)
                if last_reply > len(prompt):
                    return Answered(text, text[:last_reply])
            return Answered(text, prompt)

        return prompt, [None if answer is None else answered(answer) for answer in conversation.answers]


def _would_touch(question: str, answer: str) -> bool:
    """Whether no space would stand between the two texts if they were joined."""
    return bool(answer) and not question[-1].isspace() and not answer[0].isspace()
