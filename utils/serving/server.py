"""The HTTP side, on aiohttp, in a thread of its own. It listens on the loopback alone, and wants a key."""

import asyncio
import hashlib
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Protocol, Self, TypeVar

from aiohttp import web

from dschat.utils import log
from dschat.utils.data.conversation import Message
from dschat.utils.errors import UserError, brief, port_error
from dschat.utils.rollout.sampling import Answer
from dschat.utils.serving.chat_model import ChatModel
from dschat.utils.serving.dispatcher import Dispatcher, Job
from dschat.utils.serving.protocol import MOST_BODY_BYTES, WRONG_KEY, ApiError, ChatRequest, Completion, read_request
from dschat.utils.serving.replies import ReplyReader

HOST = "127.0.0.1"
MOST_REQUESTS_A_KEY = 1024  # at once
BACKLOG = 1024
Result = TypeVar("Result")
Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Client(Protocol):
    """Whoever holds a key. It decides what is sampled for a request. The server's thread makes all these calls."""

    stops: list[str]  # that end every answer, beside a request's own

    def begin(self, chat: ChatRequest, stops: list[str]) -> Job:
        """It raises an `ApiError` to refuse the request."""

    def end(self, job: Job, chat: ChatRequest, answer: Answer, reply: Message) -> None:
        """The job keeps its pages until the client has the dispatcher drop it."""

    def abandon(self, job: Job) -> None:
        """The connection was lost before the answer had ended."""

    def note_refusal(self, error: ApiError) -> None: ...


def _digest(key: str) -> bytes:
    """Keys are looked up by this, so that the time of a look-up tells nothing of them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()


class ChatServer:
    """Serves from the start of its `with` block to the end. A port of 0 is any free one."""

    def __init__(self, model: ChatModel, name: str, dispatcher: Dispatcher, port: int = 0) -> None:
        self._model = model
        self._name = name
        self._dispatcher = dispatcher
        self._port = port
        self._clients: dict[bytes, tuple[Client, set[asyncio.Task[Any]]]] = {}  # each with its open requests
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        application = web.Application(client_max_size=MOST_BODY_BYTES, middlewares=[self._errors_as_json])
        application.router.add_post("/v1/chat/completions", self._complete)
        application.router.add_get("/v1/models", self._list_models)
        self._runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)

    def _in_its_thread(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def __enter__(self) -> Self:
        self._thread.start()
        self._in_its_thread(self._runner.setup())
        try:
            self._in_its_thread(web.TCPSite(self._runner, HOST, self._port, backlog=BACKLOG).start())
        except OSError as error:
            self.__exit__()
            raise port_error(self._port, error) from None
        self.base_url = f"http://{HOST}:{self._runner.addresses[0][1]}/v1"
        return self

    def __exit__(self, *_: object) -> None:
        self._in_its_thread(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def admit(self, key: str, client: Client) -> None:
        self._clients[_digest(key)] = client, set()

    def expire(self, key: str) -> None:
        """Once this returns, the key's open requests have been cut off, and its client is no longer called."""

        async def cut_off() -> None:
            _, requests = self._clients.pop(_digest(key))
            for request in requests:
                request.cancel()
            if requests:
                await asyncio.wait(requests)

        self._in_its_thread(cut_off())

    @web.middleware
    async def _errors_as_json(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except ApiError as error:
            refusal = error
        except web.HTTPRequestEntityTooLarge:
            refusal = ApiError(f"The body is larger than the limit of {MOST_BODY_BYTES:,} bytes.", 413)
        except web.HTTPException as error:
            refusal = ApiError("This server has only POST /v1/chat/completions and GET /v1/models.", error.status)
        except ConnectionError:
            refusal = ApiError("The connection was lost.")
        except Exception as error:
            log.say(f"A request has failed with {type(error).__name__}: {brief(error)}")
            refusal = ApiError(f"The server has failed with {type(error).__name__}.", 500)
        with suppress(ApiError):
            client, _ = self._client_of(request)
            client.note_refusal(refusal)
        return web.json_response(refusal.body, status=refusal.status)

    def _client_of(self, request: web.Request) -> tuple[Client, set[asyncio.Task[Any]]]:
        key = request.headers.get("Authorization", "").partition(" ")[2].strip()
        if _digest(key) not in self._clients:
            raise ApiError(WRONG_KEY, 401, code="invalid_api_key")
        return self._clients[_digest(key)]

    async def _list_models(self, request: web.Request) -> web.Response:
        self._client_of(request)
        model = {"id": self._name, "object": "model", "created": int(time.time()), "owned_by": "dschat"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        client, open_requests = self._client_of(request)
        if len(open_requests) >= MOST_REQUESTS_A_KEY:
            raise ApiError(f"A key may have {MOST_REQUESTS_A_KEY:,} requests at once.", 429)
        task = asyncio.current_task()
        assert task
        open_requests.add(task)
        try:
            chat = read_request(await request.read(), self._model.template_source)
            stops = [*self._model.stops(chat), *client.stops]
            try:
                job = client.begin(chat, stops)
            except UserError as error:  # The chat template has refused the messages.
                raise ApiError(str(error), param="messages") from None
            return await self._answer(request, client, chat, job, stops)
        finally:
            open_requests.discard(task)

    async def _answer(
        self, request: web.Request, client: Client, chat: ChatRequest, job: Job, stops: list[str]
    ) -> web.StreamResponse:
        news = asyncio.Queue[list[int] | Answer]()

        def listen(update: list[int] | Answer) -> None:
            with suppress(RuntimeError):  # The server has closed.
                self._loop.call_soon_threadsafe(news.put_nowait, update)

        completion = Completion(self._name)
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
        try:
            reader = ReplyReader(self._model, job.request, chat.tools, stops)
            self._dispatcher.submit(job, listen, chat.streams)
            if chat.streams:
                await stream.prepare(request)
                await stream.write(completion.chunk({"role": "assistant", "content": ""}))
            while True:
                update = await news.get()
                if isinstance(update, Answer):
                    break
                if news.empty():  # or a later update has these tokens too
                    for delta in reader.read(update):
                        await stream.write(completion.chunk(delta))
            deltas, reply = reader.finish(update)
        except BaseException:
            self._dispatcher.drop(job)
            client.abandon(job)
            raise
        client.end(job, chat, update, reply)

        finish_reason = _finish_reason(update, reply)
        usage = {"prompt_tokens": len(job.request.prompt), "completion_tokens": len(update.tokens)}
        usage["total_tokens"] = sum(usage.values())
        if not chat.streams:
            return web.json_response(completion.whole(reply, finish_reason, usage))
        last_chunks = completion.last_chunks(reply, finish_reason, usage if chat.streams_usage else None)
        await stream.write_eof(b"".join([*map(completion.chunk, deltas), last_chunks]))
        return stream


def _finish_reason(answer: Answer, reply: Message) -> str:
    if not answer.stopped:
        return "length"
    return "tool_calls" if "tool_calls" in reply else "stop"
