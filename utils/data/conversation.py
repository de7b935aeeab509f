"""A row as messages or as text, before any model's format is applied."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from dschat.utils import log
from dschat.utils.data.table_rows import parse_literal
from dschat.utils.data.text_lines import Row
from dschat.utils.errors import UserError

Message = dict[str, Any]
Messages = list[Message]
CHAT_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call"), "assistant"
    ),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
REPLY_CUE = "\n\nAssistant:"  # in dialogues that are written out as text, as HH-RLHF's are


@dataclass(frozen=True)
class Conversation:
    """Every step reads a row into the same one. A chat's `prompt` is the messages before the answer."""

    prompt: str | Messages
    # The chosen answer and the rejected one, or None. In a chat, each is the whole chat that ends with that answer.
    answers: tuple[Any, ...] = ()
    system: str = ""  # unless the messages have their own
    context: dict[str, str] = field(default_factory=dict)  # by column: what follows the prompt on a new line
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    is_verbatim: bool = False  # its texts are laid out already, and each answer starts with the prompt
    is_document: bool = False  # a text with no answer, which is learned whole
    is_unwanted: bool = False  # its answer is labelled as a bad one
    row: Row = field(default_factory=dict)  # for a prompt template's fields
    columns: Row = field(default_factory=dict)  # for a reward function
    place: str = "The conversation"

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)

    def to_json(self) -> str:
        """The prompt's side alone."""
        return json.dumps(vars(replace(self, answers=(), columns={}, place="A prompt")), default=str)

    @staticmethod
    def from_json(text: str) -> "Conversation":
        return Conversation(**json.loads(text))

    def turn_starts(self) -> list[int]:
        """Of a chat: the user's messages that the prompt and all answers have in the same place."""
        chats = [chat for chat in (self.prompt, *self.answers) if chat]
        return [at for at, same in enumerate(zip(*chats, strict=False)) if all(m["role"] == "user" for m in same)]

    def with_last_turns(self, count: int) -> "Conversation":
        """Older turns go whole, with their tool calls and results. System messages stay."""
        start = self.turn_starts()[-count]

        def shortened(chat: Any) -> Any:
            return chat and [message for message in chat[:start] if message["role"] == "system"] + chat[start:]

        return replace(self, prompt=shortened(self.prompt), answers=tuple(map(shortened, self.answers)))


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def has_content(one: Message) -> bool:
    return bool(one["content"].strip() or one.get("tool_calls"))


def is_dialogue(text: str) -> bool:
    return text.lstrip().startswith("Human:") and "Assistant:" in text


def dialogue_messages(text: str) -> Messages:
    """From "Human: ... Assistant: ...". A closing cue with nothing after it is left out."""
    gap = "\n\n" if REPLY_CUE in text else r"\s+"
    _, *parts = re.split(rf"(?:^\s*|{gap})(Human|Assistant):", text)
    turns = [message(CHAT_ROLES[who.lower()], said.strip()) for who, said in zip(parts[::2], parts[1::2], strict=True)]
    return turns if turns[-1]["content"] else turns[:-1]


def without_nulls(value: Any) -> Any:
    """Parquet gives every mapping in a column all the keys that any of them has."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def structured(place: str, column: str, value: Any) -> Any:
    """A list or a mapping, which may have been saved as text."""
    return without_nulls(parse_literal(place, column, value) if isinstance(value, str) else value)


def read_tools(place: str, column: str, value: Any) -> list[dict[str, Any]]:
    """Descriptions of tools, or calls of them, in the form that transformers' templates take."""
    tools = structured(place, column, value)
    tools = [structured(place, column, tool) for tool in (tools if isinstance(tools, list) else [tools])]
    tools = [
        tool if isinstance(tool, dict) and "function" in tool else {"type": "function", "function": tool}
        for tool in tools
    ]
    for tool in tools:
        function = tool["function"]
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UserError(f"{place}: each tool or call in the field {column!r} needs a name, not {function!r:.60}.")
        if isinstance(function.get("arguments"), str):
            function["arguments"] = parse_literal(place, column, function["arguments"] or "{}")
    return tools


def _content(place: str, column: str, content: Any) -> str:
    if isinstance(content, list):
        return "".join(_content(place, column, part) for part in content)
    if (
        isinstance(content, dict)
        and content.get("type", "text") in ("text", "input_text", "output_text")
        and "text" in content
    ):
        return _content(place, column, content["text"])
    if isinstance(content, dict):
        raise UserError(f"{place}: a message in the field {column!r} holds something other than text: {content!r:.60}.")
    return content if isinstance(content, str) else json.dumps(content)


def _read_message(place: str, column: str, turn: Any) -> Message:
    own = without_nulls(turn) if isinstance(turn, dict) else {}
    said = next((own.pop(key) for key in ("content", "value", "text", "parts") if key in own), None)
    name, calls = (
        own.pop("role", None) or own.pop("from", None),
        own.pop("tool_calls", None) or own.pop("function_call", None),
    )
    if not isinstance(name, str) or (said is None and not calls and not {"content", "value"} & turn.keys()):
        raise UserError(f"{place}: each message in the field {column!r} needs a role and content, not {turn!r:.80}.")
    if name.strip().lower() == "function_call":
        said, calls = None, said
    role = CHAT_ROLES.get(name.strip().lower(), name)
    if role not in CHAT_ROLES.values():
        log.warn(f"The role {name!r} is not one that dschat knows, so it goes to the chat template as it is.")
    if role == "tool" and isinstance(said, dict):
        said = json.dumps(said, ensure_ascii=False)
    own |= {"tool_calls": read_tools(place, column, calls)} if calls else {}
    return message(role, "" if said is None else _content(place, column, said)) | own


def read_messages(place: str, column: str, value: Any) -> Messages:
    """One message or a list of them. A pair of texts in the list is a question with its answer."""
    messages = []
    for turn in value if isinstance(value, list) else [value]:
        if isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn):
            messages += [message("user", turn[0]), message("assistant", turn[1])]
        else:
            messages.append(_read_message(place, column, turn))
    if messages and messages[-1]["role"] not in CHAT_ROLES.values():
        raise UserError(
            f"{place}: the field {column!r} ends with the role {messages[-1]['role']!r}, so it is unclear whether that "
            "message is the answer. Use the roles system, user, assistant and tool."
        )
    return messages
