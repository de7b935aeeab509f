"""Lays out a chat that comes from no row of data, as the model was trained to read one."""

from dataclasses import dataclass, replace

from dschat.utils.data.columns import template_columns
from dschat.utils.data.conversation import Conversation, Messages
from dschat.utils.data.format import Example, Format, fill_template
from dschat.utils.errors import UserError
from dschat.utils.flags.shared import FormatFlags
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import choose_ending, find_tokenizer


@dataclass(frozen=True)
class Prompter:
    """For `chat`, `serve` and agents. A model that reads plain text gets the messages one after another."""

    format: Format
    is_chat: bool = True
    is_dialogue: bool = False  # whether plain text is written out as "Human: ... Assistant:"

    @staticmethod
    def of_saved(
        source: ModelSource, flags: FormatFlags, tokenizer_name: str | None = None, added_token: str | None = None
    ) -> "Prompter":
        tokenizer = find_tokenizer(source, tokenizer_name)
        ending = choose_ending(tokenizer, source, None, added_token)
        format = replace(Format.saved(source.record, tokenizer), stop_ids=ending.stop_ids).with_flags(flags)
        # A model that has trained on chats gets chats, whatever it made of text rows.
        is_chat = format.prompt_format == "chat" or bool(format.has_chats and not flags.prompt_format)
        is_dialogue = not is_chat and format.prompt_template is None and not source.record.get("plain_prompts")
        return Prompter(format, is_chat, is_dialogue)

    def _question(self, text: str) -> str:
        format = self.format
        template_applies = not self.is_chat or format.template_in_chats or format.prompt_format == "chat"
        if format.prompt_template and template_applies:
            first, *others = template_columns(format.prompt_template)  # what is typed goes into the first
            return fill_template(format.prompt_template, dict.fromkeys(others, "") | {first: text})
        return f"\n\nHuman: {text}\n\nAssistant:" if self.is_dialogue else text

    def laid_out(self, messages: Messages) -> Messages:
        """With the user's messages in any prompt template."""
        return [
            turn | {"content": self._question(turn["content"])} if turn["role"] == "user" else turn for turn in messages
        ]

    def example(self, chat: Conversation) -> Example:
        assert isinstance(chat.prompt, list)
        messages = self.laid_out(chat.prompt)
        chat = replace(chat, prompt=messages, is_verbatim=True)
        if self.is_chat:
            return self.format.render(chat, answers=0)
        if chat.tools or any(turn["role"] == "tool" or turn.get("tool_calls") for turn in messages):
            raise UserError("This model reads plain text, and only a chat can show tools.")
        after_reply = "" if self.is_dialogue else "\n"
        system = "\n\n".join(turn["content"] for turn in messages if turn["role"] == "system")
        text = ""
        for turn in messages:
            if turn["role"] != "system":
                text += turn["content"] + (after_reply if turn["role"] == "assistant" else "")
        return replace(self.format, prompt_format="plain").render(replace(chat, prompt=text, system=system), answers=0)
