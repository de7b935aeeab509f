"""A model as the server sees it: from a request to tokens, and what reads its turns."""

from dataclasses import replace
from functools import partial

from dschat.utils.data.prompter import Prompter
from dschat.utils.data.purposes import PROMPTS
from dschat.utils.data.responses import PROBED_TOOLS, ResponseReader, choose_reader
from dschat.utils.data.tokenizing import RowEncoder
from dschat.utils.errors import UserError
from dschat.utils.rollout.sampling import FindStop, tokens_through_stop
from dschat.utils.serving.protocol import ApiError, ChatRequest, too_long

MOST_CHARACTERS_A_TOKEN = 64  # With this bound, a huge prompt is refused before it is tokenized.


class ChatModel:
    """A model's format, and the parser of its thinking and its calls. `advice` says how to allow longer chats."""

    def __init__(self, prompter: Prompter, model_type: str, response_template: str | None, advice: str) -> None:
        self.prompter = prompter
        self.format = prompter.format
        self.tokenizer = self.format.tokenizer
        self.template_source = str(self.tokenizer.chat_template) if prompter.is_chat else ""
        self.reader: ResponseReader | None = None
        self._advice = advice
        self._why_no_tools = ""
        if not prompter.is_chat:
            return
        try:
            self.reader = choose_reader(replace(self.format, tools=PROBED_TOOLS), model_type, response_template)
        except UserError as error:
            self._why_no_tools = str(error)
            self.reader = choose_reader(self.format, model_type, response_template, reads_any_thinking=True)

    def check_room(self, prompt_tokens: int, most_tokens: int) -> None:
        if prompt_tokens >= most_tokens:
            raise too_long(
                f"The maximum context length is {most_tokens} tokens, and the messages take {prompt_tokens} or more. "
                + self._advice
            )

    def prompt_tokens(self, chat: ChatRequest, most_tokens: int) -> list[int]:
        """The whole chat, as the model's template writes it."""
        if chat.tools and self._why_no_tools:
            raise ApiError(f"This model cannot call tools. {self._why_no_tools}", param="tools")
        example = self.prompter.example(chat.conversation)
        if not example.prompt:
            raise ApiError("The messages are empty.", param="messages")
        self.check_room(len(example.prompt) // MOST_CHARACTERS_A_TOKEN, most_tokens)
        (tokens,) = RowEncoder(self.tokenizer, PROMPTS, most_tokens).ids([example.prompt], example.is_chat)
        return tokens

    def stops(self, chat: ChatRequest) -> list[str]:
        return [*chat.stops, "\n\nHuman:"] if self.prompter.is_dialogue else chat.stops

    def stop_finder(self, stops: list[str]) -> FindStop | None:
        return partial(tokens_through_stop, self.tokenizer, stops) if stops else None
