"""The client of `dschat serve`, whose requests choose their own sampling."""

import secrets
from dataclasses import replace

from dschat.utils.data.conversation import Message
from dschat.utils.rollout.sampling import Answer, Opening, Request
from dschat.utils.serving.chat_model import ChatModel
from dschat.utils.serving.dispatcher import Dispatcher, Job
from dschat.utils.serving.protocol import ApiError, ChatRequest

CHATS_REMEMBERED = 256  # whose pages are kept, while there is room, for a request that goes on from them
LEAST_TEMPERATURE = 1e-3  # Below this, a request gets the likeliest tokens.


class Visitor:
    """Each prompt is what the model's template makes of the messages, as it would be on any other server."""

    def __init__(self, model: ChatModel, opening: Opening, dispatcher: Dispatcher) -> None:
        self.stops: list[str] = []
        self._model = model
        self._opening = opening
        self._dispatcher = dispatcher
        self._finished: dict[int, Job] = {}  # by the key of its history with the reply, the oldest first

    def begin(self, chat: ChatRequest, stops: list[str]) -> Job:
        most_tokens = self._opening.most_tokens
        prompt = self._model.prompt_tokens(chat, most_tokens)
        self._model.check_room(len(prompt), most_tokens)
        temperature = 1.0 if chat.temperature is None else chat.temperature
        is_greedy = temperature < LEAST_TEMPERATURE or chat.top_p == 0
        sampling = replace(
            self._opening.sampling,
            max_tokens=min(chat.max_tokens or most_tokens, most_tokens - len(prompt)),
            seed=secrets.randbits(64) if chat.seed is None else chat.seed % 2**64,
            temperature=1.0 if is_greedy else temperature,
            top_p=chat.top_p or 1.0,
            greedy=is_greedy,
            find_stop=self._model.stop_finder(stops),
        )
        key = next((key for key in reversed(chat.history_keys()) if key in self._finished), None)
        return Job(Request(prompt, sampling, index=0), after=None if key is None else self._finished[key])

    def end(self, job: Job, chat: ChatRequest, answer: Answer, reply: Message) -> None:
        key = chat.history_keys(reply)[-1]
        if key in self._finished:
            self._dispatcher.drop(self._finished.pop(key))
        self._finished[key] = job
        if len(self._finished) > CHATS_REMEMBERED:
            self._dispatcher.drop(self._finished.pop(next(iter(self._finished))))

    def abandon(self, job: Job) -> None:
        """It has noted nothing of an unfinished job."""

    def note_refusal(self, error: ApiError) -> None:
        """The error has gone to the one who can mend it."""
