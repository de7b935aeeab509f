"""Which part of a `Conversation` each column of a table gives, and the `Conversation` that each row makes."""

import json
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from dschat.utils import log
from dschat.utils.data.columns import (
    CHAT_NAMES,
    CONTEXT_NAMES,
    ENDING_NAME,
    EXTRA_NAMES,
    MOST_COLUMNS_SHOWN,
    RATING_NAMES,
    USUAL_NAMES,
    ColumnSurvey,
    column_key,
    field_of,
    flattened,
    known_names,
    read_cell,
    spelled_label,
    template_columns,
    text_of,
    usual_names,
)
from dschat.utils.data.conversation import (
    CONTINUES,
    REPLY_CUE,
    Conversation,
    Messages,
    is_dialogue,
    message,
    read_messages,
    read_tools,
    structured,
)
from dschat.utils.data.folders import listed
from dschat.utils.data.labels import find_labels, find_ratings
from dschat.utils.data.text_lines import Row
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import DataFlags


class Layout:
    """Which columns of a table hold the prompt, the answers and the other parts of a `Conversation`.

    The layout is decided from all the rows, and alike for every step. `answers` is how many answers the step needs.
    """

    def __init__(
        self,
        name: str,
        rows: Iterable[Row],
        flags: DataFlags,
        template: str | None,
        answers: int,
        may_lack_prompt: bool = False,
        is_rated: bool = False,
    ) -> None:
        self.name = name
        self.flags = flags
        self.template = template
        self.needed = answers
        self.may_lack_prompt = may_lack_prompt  # where an environment gives the task
        self.is_rated = is_rated  # whether the step must know of each answer if it is good or bad
        self.columns = ColumnSurvey(
            name,
            (flattened(row) for row in rows),
            known=known_names(flags, template),
            label_names=(*RATING_NAMES, flags.label_column or ""),
        )
        template_fields = template_columns(template)
        self.placeholders = [field for field in template_fields if field.lower() != "prompt"]
        self.needs_prompt = not template or len(self.placeholders) < len(template_fields)

        self.prompt = self._find("prompt", is_needed=self.needs_prompt)
        self.chosen = self._find("chosen", is_needed=answers > 0)
        self.rejected = self._find("rejected", is_needed=answers > 1)
        self.chat = None if flags.prompt_column else self.columns.first_filled(CHAT_NAMES)
        prompt_is_chat = self.columns.holds(self.prompt, "messages")
        if prompt_is_chat and not flags.chosen_column and self.chosen == self.columns.named("solution"):
            self.chosen = None  # beside a chat, a solution is there for a reward function
        if self.prompt == self.chosen:
            self.prompt = None

        self.context = self._find_context()
        self.extras = {part: self.columns.first_filled(names) for part, names in EXTRA_NAMES.items()}
        if is_rated:
            self._labels = find_ratings(self.columns, flags.label_column, self.rejected)
        else:
            self._labels = find_labels(self.columns, flags.label_column, self.chosen, self.rejected, answers > 0)
        self.label = self._labels.column
        reads_one_answer = answers == 1 and not self.rejected and flags.label_column != ""
        self.ending = self.columns.named(ENDING_NAME) if reads_one_answer else None
        self.answers_repeat_prompt = self._answers_start_with_prompt()
        self.is_document = column_key(self.prompt) == "text" and not self.chosen
        self._refuse_what_is_missing()

    def _find(self, part: str, is_needed: bool) -> str | None:
        """Finds a part's column. A part that the step does not need still shapes the prompt, but causes no error."""
        try:
            given = getattr(self.flags, f"{part}_column")
            return self.columns.given(f"--{part}_column", given) if given else self._usual_column(part)
        except UserError:
            if is_needed:
                raise
            return None

    def _usual_column(self, part: str) -> str | None:
        for group in USUAL_NAMES[part]:
            present = self.columns.present(group)
            filled = [column for column in present if self.columns.holds(column)]
            if len(filled) > 1:
                raise UserError(
                    f"{self.name} has both {filled[0]!r} and {filled[1]!r}. Choose one with --{part}_column."
                )
            if present:
                return filled[0] if filled else present[0]
        return None

    def _find_context(self) -> list[str]:
        """Finds the columns that hold more of the question, such as Alpaca's input and Dolly's context."""
        if self.flags.prompt_column:
            return []
        return self.columns.present(CONTEXT_NAMES.get(column_key(self.prompt), ()))

    def _answers_start_with_prompt(self) -> bool:
        filled = [column for column in (self.chosen, self.rejected) if self.columns.holds(column)]
        return bool(filled) and all(self.columns.always_starts_with(column, self.prompt) for column in filled)

    def _refuse_what_is_missing(self) -> None:
        columns = self.columns
        for name in self.placeholders:
            if not columns.named(name):
                origin = "--prompt_template" if self.flags.prompt_template else "The model's saved --prompt_template"
                raise UserError(
                    f"{origin} uses {{{name}}}, but {self.name} has no such column. It has: {columns.listing()}. "
                    "Write {{ and }} for plain braces; --prompt_template '' uses no template."
                )
        # A pair of whole texts holds its prompt. With another text beside the pair, that text might be the prompt.
        is_bare_pair = self.rejected and not any(columns.holds(column, "text") for column in self.unused())
        answers_hold_prompt = is_bare_pair or columns.holds(self.chosen, "messages", "dialogue")
        if self.needs_prompt and not self.prompt and not answers_hold_prompt and not self.may_lack_prompt:
            raise self._missing("prompt", "prompt")
        if self.needed == 2 and not self.rejected:
            if self.label:
                raise UserError(
                    f"{self.name} has no pairs, but its column {self.label!r} marks answers as good or bad. "
                    "Learn from those with: dschat dpo --preference_loss kto"
                )
            raise self._missing("rejected", "rejected answer, so the data has no pairs")
        is_learned_whole = self.is_document and self.needed == 1
        prompt_holds_answer = self.chat or columns.holds(self.prompt, "messages") or is_learned_whole
        if self.needed and not self.chosen and not prompt_holds_answer:
            raise self._missing("chosen", "answer")

    def _missing(self, part: str, what: str) -> UserError:
        usual = ", ".join(usual_names(part))
        return UserError(
            f"{self.name} has no field for the {what}. Looked for: {usual}. Found: {self.columns.listing()}. "
            f"Name it with --{part}_column."
        )

    def unused(self) -> list[str]:
        """The columns that play no part in the step's text."""
        used = [*self.context, *self.extras.values(), *self.placeholders, self.label, self.ending]
        if self.needs_prompt:
            used.append(self.prompt)
        has_text_answer = self.prompt != self.chat and self.columns.holds(self.chosen, "text", "dialogue", "other")
        if not has_text_answer:
            used.append(self.chat)
        for index, column in enumerate((self.chosen, self.rejected)):
            shapes_prompt = not self.prompt or self.columns.holds(column, "messages")
            if index < self.needed or shapes_prompt or (self.is_rated and not self.label):
                used.append(column)
        used_keys = {column_key(column) for column in used if column}
        return [column for column in self.columns.kinds if column_key(column) not in used_keys]

    def _describe_prompt(self) -> str:
        if self.template:
            return f"template {self.template!r}"
        main_column = self.chat if self.chat and not self.chosen else self.prompt
        origins = [column for column in (main_column, *self.context) if column]
        if self.may_lack_prompt:
            origins.append("the agent" if getattr(self.flags, "agent", None) else "the environment")
        if self.columns.holds(self.chosen, "messages") or not origins:
            origins.append(f"what {self.chosen} has before its answer")
        return " + ".join(origins)

    def describe(self) -> str:
        """The line for the log that says where each part comes from, and which columns are not used."""
        origins = {"prompt": self._describe_prompt()}
        if self.needed >= 1:
            without_column = "the text itself" if self.is_document else "the last message"
            origins["chosen"] = self.chosen or without_column
            if self.answers_repeat_prompt:
                origins["chosen"] += ", less the prompt that each answer starts with"
        if self.needed >= 2 or (self.is_rated and not self.label):
            origins["rejected"] = str(self.rejected)
        for part, column in (self.extras | {"good or bad": self.label}).items():
            if column:
                origins[part] = column
        description = ", ".join(f"{part} <- {origin}" for part, origin in origins.items())
        if unused := self.unused():
            description += f". Not used in the text: {listed(unused, MOST_COLUMNS_SHOWN)}"
        return description

    def _read_extra(self, place: str, row: Row, part: str) -> Any:
        """Reads the list or the mapping that the row has for a part of `EXTRA_NAMES`. None if it has none."""
        column = self.extras[part]
        value = field_of(row, column)
        return structured(place, column, value) if column and value else None

    def _read_answers(self, place: str, row: Row) -> list[Any]:
        """Reads the chosen and the rejected answer. A malformed answer that the step does not need counts as empty."""
        answers = []
        for index, column in enumerate((self.chosen, self.rejected)):
            try:
                answers.append(read_cell(place, row, column))
            except UserError:
                if index < self.needed:
                    raise
                answers.append("")
        return answers

    def _read_context(self, place: str, row: Row) -> dict[str, str]:
        texts = {column: text_of(place, row, column) for column in self.context}
        return {column: text for column, text in texts.items() if text.strip()}

    def _is_chat(self, prompt: str | Messages, answers: list[Any]) -> bool:
        if any(self.extras[part] for part in ("history", "tools", "template arguments")):
            return True
        if self.columns.holds(self.chosen, "messages") and not self.columns.holds(self.chosen, "text"):
            return True
        return any(isinstance(cell, list) for cell in (prompt, *answers))

    def conversation(self, place: str, row: Row) -> Conversation:
        """Reads a row of the table. `place` names the row in errors."""
        reward_columns = {name: value for name, value in row.items() if name != self.prompt or not self.needs_prompt}
        row = flattened(row)
        answers = self._read_answers(place, row)
        prompt: str | Messages = ""
        if self.needs_prompt or not self.columns.holds(self.prompt, "other"):
            prompt = read_cell(place, row, self.prompt)
        if self.answers_repeat_prompt and isinstance(prompt, str):
            answers = [answer.removeprefix(prompt) if isinstance(answer, str) else answer for answer in answers]
        if not (prompt and answers[0]):
            prompt = read_cell(place, row, self.chat) or prompt

        tools = self._read_extra(place, row, "tools")
        arguments = self._read_extra(place, row, "template arguments") or {}
        if not isinstance(arguments, dict):
            raise UserError(f"{place}: the field 'chat_template_kwargs' must be a mapping, not {arguments!r:.60}.")
        label = spelled_label(field_of(row, self.label))
        is_bad = label in self._labels.bad
        is_cut = field_of(row, self.ending) == "length"  # Learning it would teach the model to stop in mid-sentence.
        draft = Conversation(
            prompt,
            system=text_of(place, row, self.extras["system"]),
            context=self._read_context(place, row),
            tools=read_tools(place, "tools", tools) if tools else None,
            template_kwargs=arguments,
            is_unwanted=is_bad or is_cut,
            row=row,
            columns=reward_columns,
            place=place,
        )
        if self._is_chat(prompt, answers):
            history = read_messages(place, "history", self._read_extra(place, row, "history") or [])
            conversation = self._as_chat(draft, answers, history)
        else:
            conversation = self._as_text(draft, answers)
        if self.is_rated and self.label:  # A label is of the first answer alone.
            is_unusable = label in self._labels.unrated or (is_cut and not is_bad)
            return replace(conversation, answers=() if is_unusable else conversation.answers[:1])
        return conversation

    def _as_text(self, draft: Conversation, answers: list[str]) -> Conversation:
        """Completes the conversation of a text row with its prompt and its answers."""
        prompt = str(draft.prompt)
        if not self.prompt and self.needs_prompt:
            shared = _prompt_in_texts([answer for answer in answers if answer])
            if shared is not None:
                prompt = shared
        answers_may_repeat_prompt = not self.prompt or is_dialogue(prompt)
        if prompt and answers_may_repeat_prompt:
            answers = [answer.removeprefix(prompt) for answer in answers]
        filled_answers = tuple(answer if answer.strip() else None for answer in answers)
        return replace(draft, prompt=prompt, answers=filled_answers, is_document=self.is_document)

    def _as_chat(self, draft: Conversation, answers: list[Any], history: Messages) -> Conversation:
        """Completes the conversation of a chat with the messages before the answer, and a whole chat per answer."""
        given = _prompt_messages(draft)
        prefill = given[-1]["content"] if self._ends_with_prefill(draft, given, answers) else ""
        chats = [self._whole_chat(draft, given, _after_prefill(prefill, answer)) for answer in answers]
        if any(chats):
            prompt = _shared_start([chat for chat in chats if chat])
        else:
            prompt = _without_last_reply(given)
            if not self.rejected and not prefill:
                chats[0] = _through_last_answer(given)

        if draft.system and _starts_with_system(prompt) and prompt[0]["content"] != draft.system:
            log.warn(f"Some rows of {self.name} have a system message and another in a column. The message is used.")
        whole_chats = tuple(_with_history(chat, history) or None for chat in chats)
        return replace(draft, prompt=_with_history(prompt, history), answers=whole_chats, prefill=prefill)

    def _ends_with_prefill(self, draft: Conversation, given: Messages, answers: list[Any]) -> bool:
        """Whether the prompt's last message holds the reply's opening words, and not the answer.

        As in TRL, it does in a column called prompt. The template argument `continue_final_message` overrides that.
        """
        if not given or given[-1]["role"] != "assistant" or given[-1].get("tool_calls"):
            return False
        if any(isinstance(answer, list) and answer and answer[0]["role"] != "assistant" for answer in answers):
            return False
        arguments = json.loads(self.flags.chat_template_kwargs or "{}") | draft.template_kwargs
        is_prompt = column_key(self.prompt) == "prompt" and not self.chat and (any(answers) or not self.needed)
        return bool(arguments.get(CONTINUES, is_prompt))

    def _whole_chat(self, draft: Conversation, given: Messages, answer: Any) -> Messages:
        """Joins the prompt's messages with an answer, which is a text, a reply, or a chat that may repeat them."""
        if not answer:
            return []
        prompt = _without_last_reply(given)
        if isinstance(answer, str):
            return [*prompt, message("assistant", answer)]
        if answer[0]["role"] == "assistant":
            return prompt + _through_last_answer(answer)

        spoken = _without_system(prompt)
        repeats_prompt = _without_system(answer)[: len(spoken)] == spoken
        if isinstance(draft.prompt, str) or repeats_prompt:
            if _starts_with_system(given) and not _starts_with_system(answer):
                answer = [given[0], *answer]
            return _through_last_answer(answer)
        if given[-1]["role"] == "assistant":
            return _through_last_answer(given + answer)
        raise UserError(
            f"{draft.place}: an answer starts with other messages than those in {self.prompt!r}, so it is unclear "
            f"which are the prompt. To take them from the answers, pass --prompt_column {self.chosen}."
        )


def _prompt_in_texts(texts: list[str]) -> str | None:
    """The prompt that whole texts start with: a dialogue through its last cue, or the words that a pair shares."""
    shared = os.path.commonprefix(texts)
    if is_dialogue(shared):
        cue = REPLY_CUE if REPLY_CUE in shared else "Assistant:"
        return shared[: shared.rindex(cue) + len(cue)]
    if len(texts) == 2:
        last_gap = max(shared.rfind(" "), shared.rfind("\n"))
        return shared[: last_gap + 1].rstrip()
    return None


def _prompt_messages(draft: Conversation) -> Messages:
    if isinstance(draft.prompt, list):
        return draft.prompt
    return [message("user", draft.prompt)] if draft.prompt else []


def _starts_with_system(chat: Messages) -> bool:
    return bool(chat) and chat[0]["role"] == "system"


def _without_system(chat: Messages) -> Messages:
    return [turn for turn in chat if turn["role"] != "system"]


def _without_last_reply(chat: Messages) -> Messages:
    return chat[:-1] if chat and chat[-1]["role"] == "assistant" else chat


def _with_history(chat: Messages, history: Messages) -> Messages:
    """Puts the earlier turns at the start of a chat, after any system message. An empty chat stays empty."""
    if not chat:
        return chat
    start = 1 if _starts_with_system(chat) else 0
    return chat[:start] + history + chat[start:]


def _after_prefill(prefill: str, answer: Any) -> Any:
    """The answer with the prefill at its start, which it may have there already."""
    if not answer or not prefill:
        return answer
    if isinstance(answer, str):
        return prefill + answer.removeprefix(prefill)
    first, *rest = answer
    content = prefill + first["content"].removeprefix(prefill)
    return [first | {"content": content}, *rest]


def _through_last_answer(chat: Messages) -> Messages:
    """Cuts a chat after its last reply that is to be learned. OpenAI's files give the other replies the weight 0."""
    for index in reversed(range(len(chat))):
        if chat[index]["role"] == "assistant" and chat[index].get("weight", 1):
            return chat[: index + 1]
    return []


def _shared_start(chats: list[Messages]) -> Messages:
    """The messages before the first reply in which the chats differ, or else before their last reply."""
    first = chats[0]
    pairs = enumerate(zip(first, chats[-1], strict=False))
    first_difference = next((index for index, (left, right) in pairs if left != right), len(first))
    replies = [index for index, turn in enumerate(first) if turn["role"] == "assistant"]
    if not replies:
        return first[:]
    end = next((index for index in replies if index >= first_difference), replies[-1])
    return first[:end]
