"""Release 0.1's `Columns`, which both read a row and laid it out. Today that is a `Layout` and a `Format`."""

from dschat.utils.config import DataFlags
from dschat.utils.data.conversation import CHAT_ROLES, Conversation, Messages
from dschat.utils.data.format import Example, Format, fill_template
from dschat.utils.data.layout import PLACEHOLDER, USUAL_NAMES, Layout, known_names, template_columns
from dschat.utils.data.text_lines import Row
from dschat.utils.model.files.tokenizer import Tokenizer

__all__ = [
    "CHAT_ROLES", "PLACEHOLDER", "USUAL_NAMES", "Columns", "Messages", "fill_template", "known_names", "render_chat",
    "template_columns",
]  # fmt: skip


def render_chat(tokenizer: Tokenizer, messages: Messages, place: str, as_prompt: bool) -> str:
    template = Format(tokenizer).template
    text = template.render(messages, Conversation(messages, place=place), as_prompt)
    return text if as_prompt else template.without_closing(text)[0]


class Columns(Layout):
    def __init__(
        self, place: str, first: Row, flags: DataFlags, template: str | None, tokenizer: Tokenizer, answers: int
    ) -> None:
        super().__init__(place, [first], flags, template, answers)
        self.format = Format(tokenizer, template).with_flags(flags)

    def example(self, place: str, row: Row) -> Example:
        return self.format.render(self.conversation(place, row), self.needed)
