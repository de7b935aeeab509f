"""OpenAI's chat API: reading a request, and the forms of a reply and of an error."""

import json
import time
import uuid
from dataclasses import dataclass
from typing import Any

import xxhash

from dschat.utils import log
from dschat.utils.data.conversation import Conversation, Message, Messages, read_messages, read_tools
from dschat.utils.data.turns import THINKING_KEYS
from dschat.utils.errors import UserError

MOST_BODY_BYTES = 8 * 2**20
MOST_MESSAGES = 4096
MOST_STOPS = 16
MOST_STOP_CHARACTERS = 256
ROLES = ("system", "developer", "user", "assistant", "tool")
EFFORTS = ("low", "medium", "high")
# Each is refused unless it has this value or none.
UNSUPPORTED = {"n": 1, "logprobs": False, "functions": None, "audio": None}
# Each has no effect, which the log says once, unless it has one of these values or none.
IGNORED: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "top_k": (0, -1),
}
WRONG_KEY = "The API key is wrong, or has expired."
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class ApiError(Exception):
    """It costs one request, which gets it in the API's own form."""

    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = ERROR_TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


def too_long(message: str) -> ApiError:
    return ApiError(message, param="messages", code="context_length_exceeded")


@dataclass(frozen=True)
class ChatRequest:
    """A request that is well formed. None stands for a setting that it leaves to the server."""

    messages: Messages
    tools: list[dict[str, Any]] | None
    template_kwargs: dict[str, Any]
    stops: list[str]
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    seed: int | None
    streams: bool
    streams_usage: bool

    @property
    def conversation(self) -> Conversation:
        return Conversation(self.messages, tools=self.tools, template_kwargs=self.template_kwargs, place="The request")

    def history_keys(self, reply: Message | None = None) -> list[int]:
        """For each message, and then for a reply to them, a hash of all through it.

        It leaves out what clients change in a reply that they send back: its ids, its thinking and its outer spaces.
        """
        digest = xxhash.xxh3_128(json.dumps([self.tools, self.template_kwargs]).encode())
        keys = []
        for turn in [*self.messages, reply] if reply else self.messages:
            content = turn["content"].strip() if turn["role"] == "assistant" else turn["content"]
            calls = [
                [call["function"]["name"], call["function"].get("arguments")] for call in turn.get("tool_calls", ())
            ]
            digest.update(json.dumps([turn["role"], content, calls], sort_keys=True, default=str).encode())
            keys.append(digest.intdigest())
        return keys


def _field(
    body: dict[str, Any], name: str, kind: Any, wanted: str, least: float | None = None, most: float = 2**64
) -> Any:
    value = body.get(name)
    if value is None:
        return None
    has_kind = isinstance(value, kind) and (kind is bool or not isinstance(value, bool))
    if not has_kind or (least is not None and not least <= value <= most):
        raise ApiError(f"{name} must be {wanted}, not {value!r:.60}.", param=name)
    return value


def _stops(body: dict[str, Any]) -> list[str]:
    stops = _field(body, "stop", str | list, "a text or a list of texts") or []
    stops = [stops] if isinstance(stops, str) else stops
    if len(stops) > MOST_STOPS or not all(
        isinstance(stop, str) and len(stop) <= MOST_STOP_CHARACTERS for stop in stops
    ):
        raise ApiError(f"stop takes up to {MOST_STOPS} texts of up to {MOST_STOP_CHARACTERS} characters.", param="stop")
    return [stop for stop in stops if stop]


def _messages(body: dict[str, Any], template: str) -> Messages:
    """With only the keys that a chat template may read, and each call's arguments as a mapping."""
    given = _field(body, "messages", list, "a list")
    if not given or len(given) > MOST_MESSAGES:
        raise ApiError(f"messages must have from 1 to {MOST_MESSAGES} entries.", param="messages")
    messages = []
    names: dict[str, str] = {}  # of the tools that were called, by the call's id
    for entry in given:
        if not isinstance(entry, dict) or entry.get("role") not in ROLES:
            raise ApiError(f"Each message needs one of the roles {', '.join(ROLES)}: {entry!r:.80}", param="messages")
        known = {name: entry.get(name) for name in ("role", "content", "tool_calls")}
        (turn,) = read_messages("The request", "messages", known)
        names.update((str(call.get("id")), call["function"]["name"]) for call in turn.get("tool_calls", ()))
        if turn["role"] == "tool":
            call_id = str(entry.get("tool_call_id"))
            turn |= {"tool_call_id": call_id, "name": names.get(call_id) or str(entry.get("name", "unknown"))}
        thought = entry.get("reasoning_content")
        if isinstance(thought, str) and turn["role"] == "assistant":
            turn |= {key: thought for key in THINKING_KEYS if key in template}
        messages.append(turn)
    return messages


def _tools(body: dict[str, Any]) -> list[dict[str, Any]] | None:
    given = _field(body, "tools", list, "a list")
    if not given or body.get("tool_choice") == "none":
        return None
    if not all(isinstance(tool, dict) and isinstance(tool.get("function"), dict) for tool in given):
        raise ApiError('Each tool must be like {"type": "function", "function": {"name": ...}}.', param="tools")
    return read_tools("The request", "tools", given)


def _template_kwargs(body: dict[str, Any], template: str) -> dict[str, Any]:
    """Only the switches for thinking are taken, since another argument could replace the template itself."""
    given = _field(body, "chat_template_kwargs", dict, "an object") or {}
    if given.keys() - {"enable_thinking"}:
        raise ApiError("chat_template_kwargs may hold only enable_thinking.", param="chat_template_kwargs")
    effort = body.get("reasoning_effort")
    arguments = {
        "enable_thinking": False if effort == "none" else _field(given, "enable_thinking", bool, "true or false"),
        "reasoning_effort": effort if effort in EFFORTS else None,
    }
    return {name: value for name, value in arguments.items() if value is not None and name in template}


def read_request(raw: bytes, template: str) -> ChatRequest:
    """`template` is the source of the model's chat template."""
    try:
        body = json.loads(raw)
        json.dumps(body, ensure_ascii=False).encode()  # JSON can spell half of a character.
    except (ValueError, RecursionError):
        raise ApiError("The body is not valid JSON in UTF-8.") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    for name, value in UNSUPPORTED.items():
        if body.get(name) not in (None, value):
            raise ApiError(f"This server does not support {name}: {body[name]!r:.60}.", param=name)
    for name, values in IGNORED.items():
        if body.get(name) not in (None, *values):
            log.warn(f"A request has set {name}, which has no effect here.")
    try:
        messages = _messages(body, template)
        tools = _tools(body)
    except (UserError, RecursionError) as error:
        raise ApiError(str(error), param="messages") from None
    limits = [_field(body, name, int, "1 or more", least=1) for name in ("max_completion_tokens", "max_tokens")]
    stream_options = _field(body, "stream_options", dict, "an object") or {}
    return ChatRequest(
        messages,
        tools,
        template_kwargs=_template_kwargs(body, template),
        stops=_stops(body),
        max_tokens=next(filter(None, limits), None),
        temperature=_field(body, "temperature", int | float, "from 0 to 2", least=0, most=2),
        top_p=_field(body, "top_p", int | float, "from 0 to 1", least=0, most=1),
        seed=_field(body, "seed", int, "a whole number"),
        streams=bool(_field(body, "stream", bool, "true or false")),
        streams_usage=bool(stream_options.get("include_usage")),
    )


def calls_on_the_wire(reply: Message) -> list[dict[str, Any]]:
    """There the arguments are text."""
    calls = []
    for call in reply.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return calls


class Completion:
    """Writes the reply to one request, whole or as the chunks of a stream."""

    def __init__(self, model: str) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    def whole(self, reply: Message, finish_reason: str, usage: dict[str, int]) -> dict[str, Any]:
        calls = calls_on_the_wire(reply)
        message = reply | {"content": reply["content"] or None, "tool_calls": calls} if calls else reply
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": finish_reason}
        return self._head | {"object": "chat.completion", "choices": [choice], "usage": usage}

    def _event(self, **fields: Any) -> bytes:
        return f"data: {json.dumps(self._head | {'object': 'chat.completion.chunk', **fields})}\n\n".encode()

    def chunk(self, delta: dict[str, Any], finish_reason: str | None = None) -> bytes:
        return self._event(choices=[{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}])

    def last_chunks(self, reply: Message, finish_reason: str, usage: dict[str, int] | None) -> bytes:
        """Each call comes whole, once the turn has ended."""
        calls = [call | {"index": index} for index, call in enumerate(calls_on_the_wire(reply))]
        chunks = [self.chunk({"tool_calls": [call]}) for call in calls]
        chunks.append(self.chunk({}, finish_reason))
        if usage:
            chunks.append(self._event(choices=[], usage=usage))
        return b"".join([*chunks, b"data: [DONE]\n\n"])
