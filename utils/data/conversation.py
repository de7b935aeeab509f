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
ROLE_SPELLINGS = {
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call"),
    "system": ("system", "developer"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
CHAT_ROLES = {spelling: role for role, spellings in ROLE_SPELLINGS.items() for spelling in spellings}
CONTENT_KEYS = ("content", "value", "text", "parts")
# The keys by which other trainers' files say whether a reply is to be learned. Ours is "weight".
WEIGHT_KEYS = ("weight", "loss", "loss_weight", "loss_scale", "train", "trainable")
CONTINUES = "continue_final_message"  # transformers' argument for a prompt that ends with a prefill
TEXT_PARTS = ("text", "input_text", "output_text")
REPLY_CUE = "\n\nAssistant:"  # in dialogues that are written out as text, as HH-RLHF's are


@dataclass(frozen=True)
class Conversation:
    """What a row says, whatever its columns were called. Every step reads a row into the same conversation.

    `prompt` is a text, or in a chat the messages before the answer.
    """

    prompt: str | Messages
    # The chosen answer and the rejected one, or None. In a chat, each is the whole chat that ends with that answer.
    answers: tuple[Any, ...] = ()
    system: str = ""  # the system prompt, which a system message overrides
    context: dict[str, str] = field(default_factory=dict)  # by column: what follows the prompt on a new line
    tools: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    is_verbatim: bool = False  # its texts are laid out already, and each answer starts with the prompt
    is_document: bool = False  # a text with no answer, which is learned whole
    is_unwanted: bool = False  # its answer is labelled as a bad one
    row: Row = field(default_factory=dict)  # for a prompt template's fields
    columns: Row = field(default_factory=dict)  # for a reward function
    place: str = "The conversation"
    # The assistant's opening words, which belong to a chat's prompt, and which each answer starts with.
    prefill: str = ""

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, list)

    def to_json(self) -> str:
        """Writes the prompt's side of the conversation, without its answers and columns."""
        prompt_side = replace(self, answers=(), columns={}, place="A prompt")
        return json.dumps(vars(prompt_side), default=str)

    @staticmethod
    def from_json(text: str) -> "Conversation":
        return Conversation(**json.loads(text))

    def turn_starts(self) -> list[int]:
        """The indices at which a chat's prompt and all its answers have a message of the user."""
        chats = [chat for chat in (self.prompt, *self.answers) if chat]
        starts = []
        for index, turns in enumerate(zip(*chats, strict=False)):
            if all(turn["role"] == "user" for turn in turns):
                starts.append(index)
        return starts

    def with_last_turns(self, count: int) -> "Conversation":
        """Keeps the system messages and the last `count` turns. Older turns go whole, with their calls and results."""
        start = self.turn_starts()[-count]

        def shortened(chat: Any) -> Any:
            if not chat:
                return chat
            system_messages = [turn for turn in chat[:start] if turn["role"] == "system"]
            return system_messages + chat[start:]

        answers = tuple(shortened(answer) for answer in self.answers)
        return replace(self, prompt=shortened(self.prompt), answers=answers)


def message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def has_content(turn: Message) -> bool:
    return bool(turn["content"].strip() or turn.get("tool_calls"))


def is_dialogue(text: str) -> bool:
    """Whether the text is a chat that is written out as "Human: ... Assistant: ..."."""
    return text.lstrip().startswith("Human:") and "Assistant:" in text


def dialogue_messages(text: str) -> Messages:
    """Splits "Human: ... Assistant: ..." into messages. A closing cue with nothing after it is left out."""
    gap = "\n\n" if REPLY_CUE in text else r"\s+"
    _, *parts = re.split(rf"(?:^\s*|{gap})(Human|Assistant):", text)
    turns = []
    for speaker, content in zip(parts[::2], parts[1::2], strict=True):
        turns.append(message(CHAT_ROLES[speaker.lower()], content.strip()))
    return turns if turns[-1]["content"] else turns[:-1]


def as_messages(prompt: str | Messages) -> Messages:
    """A prompt as a chat model reads it. A text is the user's message, unless it is a dialogue."""
    if not isinstance(prompt, str):
        return prompt
    return dialogue_messages(prompt) if is_dialogue(prompt) else [message("user", prompt)]


def without_nulls(value: Any) -> Any:
    """Drops the keys whose value is None, since Parquet gives every mapping in a column the keys of all."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def structured(place: str, column: str, value: Any) -> Any:
    """Reads a field that holds a list or a mapping, which may have been saved as text."""
    if isinstance(value, str):
        value = parse_literal(place, column, value)
    return without_nulls(value)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_function_tool(tool: Any) -> dict[str, Any]:
    if isinstance(tool, dict) and "function" in tool:
        return tool
    return {"type": "function", "function": tool}


def read_tools(place: str, column: str, value: Any) -> list[dict[str, Any]]:
    """Reads descriptions of tools, or calls of them, into the form that transformers' templates take."""
    entries = _as_list(structured(place, column, value))
    tools = [_as_function_tool(structured(place, column, entry)) for entry in entries]
    for tool in tools:
        function = tool["function"]
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise UserError(f"{place}: each tool or call in the field {column!r} needs a name, not {function!r:.60}.")
        if isinstance(function.get("arguments"), str):
            function["arguments"] = parse_literal(place, column, function["arguments"] or "{}")
    return tools


def _text_of_part(part: Any) -> Any:
    """The text in a part of a message's content. None if the part is of another type, such as an image."""
    if not isinstance(part, dict) or part.get("type", "text") not in TEXT_PARTS:
        return None
    keys = ("text", "value", "content") if "type" in part else ("text",)
    return next((part[key] for key in keys if key in part), None)


def _is_text_part(part: Any) -> bool:
    return _text_of_part(part) is not None


def _joined_parts(place: str, column: str, parts: list[Any], role: str) -> str:
    texts = [part if isinstance(part, str) else _text_of_part(part) for part in parts]
    return "".join(_content(place, column, text, role=role) for text in texts)


def _content(place: str, column: str, content: Any, role: str) -> str:
    """A message's content as text. Parts of text are joined, and other lists and a tool's results become JSON."""
    if isinstance(content, str):
        return content
    if role == "tool":
        if isinstance(content, list) and content and all(_is_text_part(part) for part in content):
            return _joined_parts(place, column, content, role=role)
        return json.dumps(content, ensure_ascii=False, default=str)

    parts = _as_list(content)
    other_parts = [part for part in parts if not (isinstance(part, str) or _is_text_part(part))]
    if not other_parts:
        return _joined_parts(place, column, parts, role=role)
    for part in other_parts:
        if isinstance(part, dict):
            raise UserError(
                f"{place}: a message in the field {column!r} holds something other than text: {part!r:.60}. "
                'Give its content as a string, or as parts like {"type": "text", "text": "..."}.'
            )
    return json.dumps(content, ensure_ascii=False, default=str)


def _weight(place: str, column: str, key: str, value: Any) -> int:
    spelled = str(value).strip().lower()
    if spelled in ("0", "0.0", "false"):
        return 0
    if spelled in ("1", "1.0", "true"):
        return 1
    raise UserError(
        f"{place}: a message in the field {column!r} has the {key} {value!r:.40}. A reply is learned or it is not, "
        "so make that 1 or 0."
    )


def _read_message(place: str, column: str, turn: Any) -> Message:
    """Rewrites a message with the usual keys and role names. Keys that dschat does not know stay as they are."""
    fields = without_nulls(turn) if isinstance(turn, dict) else {}
    content_key = next((key for key in CONTENT_KEYS if key in fields), None)
    content = fields.pop(content_key) if content_key else None
    speaker = fields.pop("role", None) or fields.pop("from", None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    has_null_content = isinstance(turn, dict) and ("content" in turn or "value" in turn)
    if not isinstance(speaker, str) or (content is None and not calls and not has_null_content):
        raise UserError(f"{place}: each message in the field {column!r} needs a role and content, not {turn!r:.80}.")

    spelling = speaker.strip().lower()
    if spelling == "function_call":  # ShareGPT's form has the call in the place of the content
        calls = content
        content = None
    role = CHAT_ROLES.get(spelling, speaker)
    if role not in ROLE_SPELLINGS:
        log.warn(f"The role {speaker!r} is not one that dschat knows, so it goes to the chat template as it is.")

    weights = [_weight(place, column, key=key, value=fields.pop(key)) for key in WEIGHT_KEYS if key in fields]
    if weights:
        fields["weight"] = min(weights)
    if calls:
        fields["tool_calls"] = read_tools(place, column, calls)
    text = "" if content is None else _content(place, column, content, role=role)
    return message(role, text) | fields


def read_messages(place: str, column: str, value: Any) -> Messages:
    """Reads a message or a list of them. A pair of texts in the list is a question with its answer."""
    messages = []
    for turn in _as_list(value):
        if isinstance(turn, list) and len(turn) == 2 and all(isinstance(text, str) for text in turn):
            messages += [message("user", turn[0]), message("assistant", turn[1])]
        else:
            messages.append(_read_message(place, column, turn))
    if messages and messages[-1]["role"] not in ROLE_SPELLINGS:
        raise UserError(
            f"{place}: the field {column!r} ends with the role {messages[-1]['role']!r}, so it is unclear whether that "
            "message is the answer. Use the roles system, user, assistant and tool."
        )
    return messages
