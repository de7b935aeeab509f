"""One episode of an agent, as the server sees it: which tokens each call goes on from, and which draws it gets."""

import time
from array import array
from dataclasses import dataclass, replace
from itertools import count, takewhile
from typing import Any

import xxhash

from dschat.utils.data.chat_template import require_shown, tool_names
from dschat.utils.data.conversation import Message, Messages
from dschat.utils.data.tool_turns import tokens_after_turn
from dschat.utils.data.turns import result_messages
from dschat.utils.errors import UserError
from dschat.utils.model.files.tokenizer import decode
from dschat.utils.rl.agents.agent import Agent, failure
from dschat.utils.rl.rewards.marks import Mark
from dschat.utils.rl.samples import AgentRecord, Transcript
from dschat.utils.rl.token_account import TokenAccount, Turn
from dschat.utils.rollout.sampling import Answer, Request, Sampling
from dschat.utils.serving.chat_model import MOST_CHARACTERS_A_TOKEN
from dschat.utils.serving.dispatcher import Job
from dschat.utils.serving.protocol import ApiError, ChatRequest, too_long


@dataclass(eq=False)
class ModelCall:
    """A call that an agent has made of the actor."""

    job: Job
    parent: "ModelCall | None"
    messages: Messages  # that are new since the parent's reply, and in the end its own reply too
    tools: list[dict[str, Any]] | None
    finished_before: int  # how many calls had been answered when it came
    has_own_limit: bool  # whether the agent's max_tokens is below the run's
    turn: Turn | None = None  # once it has been answered

    @property
    def was_cut(self) -> bool:
        return bool(self.turn and not self.turn.answer.stopped)

    @property
    def draws(self) -> int:
        return self.job.request.sample


class Session:
    """The client behind one episode's key. The run's sampling wins, but a call may stop sooner."""

    def __init__(self, agent: Agent, sampling: Sampling, index: int, number: int) -> None:
        """It is answer `number` to the prompt at `index` in the run's order."""
        self.stops = [text.replace("\\n", "\n") for text in agent.config.stop_strings]
        self.account = TokenAccount()
        self.calls: list[ModelCall] = []  # that have been answered
        self.last_refusal = ""
        self._agent = agent
        self._sampling = sampling
        self._index = index
        self._number = number
        self._open: dict[Job, ModelCall] = {}
        self._by_history: dict[int, ModelCall] = {}
        self._last_active = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        """Time in which it waits for the actor does not count."""
        return 0.0 if self._open else time.monotonic() - self._last_active

    @property
    def has_met_a_limit(self) -> bool:
        """Whether one of the run's lengths has cut any reply."""
        return any(call.was_cut and not call.has_own_limit for call in self.calls)

    @property
    def _is_too_long(self) -> bool:
        return self.account.tokens > self._agent.config.episode_tokens

    def _extension(self, parent: ModelCall, following: Messages, chat: ChatRequest) -> list[int] | None:
        """The tokens that these messages add after the parent's. None if the template cannot write them apart."""
        assert parent.turn
        model = self._agent.model
        model.check_room(sum(len(turn["content"]) for turn in following) // MOST_CHARACTERS_A_TOKEN, self._most_tokens)
        results = list(takewhile(lambda turn: turn["role"] == "tool", following))
        messages = result_messages([turn["name"] for turn in results], [turn["content"] for turn in results])
        messages += model.prompter.laid_out(following[len(results) :])
        called = tool_names(parent.messages[-1].get("tool_calls"))
        is_closed = parent.turn.answer.finish_reason == "stop_token"
        try:
            tokens = tokens_after_turn(model.format, called, messages, chat.conversation, is_closed=is_closed)
            require_shown(decode(model.tokenizer, tokens, with_special_tokens=True), messages, "The request")
        except UserError:
            return None
        return tokens

    @property
    def _most_tokens(self) -> int:
        return self._agent.config.sequence_tokens

    def _prompt(self, chat: ChatRequest) -> tuple[ModelCall | None, Messages, list[int]]:
        """The call that this one extends, if any, the messages that are new, and all the tokens."""
        for place, key in reversed(list(enumerate(chat.history_keys()))):
            parent = self._by_history.get(key)
            if parent and parent.turn:
                following = chat.messages[place + 1 :]
                added = self._extension(parent, following, chat)
                if added is not None:
                    return parent, following, parent.turn.tokens + added
        return None, chat.messages, self._agent.model.prompt_tokens(chat, self._most_tokens)

    def _unused_draws(self, prompt: list[int], chat: ChatRequest) -> int:
        """They follow from the episode and the call, and from how often the very same call has been made."""
        taken = {call.draws for call in [*self.calls, *self._open.values()]}
        text = array("i", prompt).tobytes() + f"{self._number} {chat.stops} {chat.max_tokens}".encode()
        candidates = (xxhash.xxh3_64_intdigest(text, seed=repeat) for repeat in count())
        return next(draws for draws in candidates if draws not in taken)

    def begin(self, chat: ChatRequest, stops: list[str]) -> Job:
        config = self._agent.config
        if config.max_turns and len(self.calls) + len(self._open) >= config.max_turns:
            raise ApiError(f"The episode has had its --max_turns {config.max_turns} calls.", code="max_turns_exceeded")
        if self._is_too_long:
            raise too_long(f"The episode has passed --max_episode_tokens {config.episode_tokens}.")
        parent, messages, prompt = self._prompt(chat)
        self._agent.model.check_room(len(prompt), self._most_tokens)
        room = min(self._sampling.max_tokens, self._most_tokens - len(prompt))
        sampling = replace(
            self._sampling,
            max_tokens=min(room, chat.max_tokens or room),
            find_stop=self._agent.model.stop_finder(stops),
        )
        request = Request(prompt, sampling, self._index, sample=self._unused_draws(prompt, chat))
        job = Job(request, after=parent.job if parent else None)
        self._open[job] = ModelCall(
            job, parent, messages, chat.tools, finished_before=len(self.calls), has_own_limit=sampling.max_tokens < room
        )
        return job

    def end(self, job: Job, chat: ChatRequest, answer: Answer, reply: Message) -> None:
        call = self._open[job]
        earlier = call.parent.turn if call.parent else None
        call.turn = self.account.add(earlier, job.request.prompt[earlier.length if earlier else 0 :], answer)
        call.messages = [*call.messages, reply]
        self.calls.append(call)
        key = chat.history_keys(reply)[-1]
        self._by_history[key] = min(call, self._by_history.get(key, call), key=lambda twin: twin.draws)
        self.abandon(job)

    def abandon(self, job: Job) -> None:
        """A client that tries again gets the same draws."""
        self.note_activity()
        del self._open[job]

    def note_activity(self) -> None:
        self._last_active = time.monotonic()

    def note_refusal(self, error: ApiError) -> None:
        self.last_refusal = str(error)

    def transcript(self, mark: Mark) -> Transcript:
        """For an episode whose key has expired. Calls that were made together are put in an order of their own."""
        calls = sorted(self.calls, key=lambda call: (call.finished_before, call.draws))
        self.account.turns = [call.turn for call in calls if call.turn]
        if self._is_too_long:
            mark = failure(f"passed --max_episode_tokens {self._agent.config.episode_tokens}")
        if not calls:
            return Transcript([], agent=AgentRecord(mark, calls=[]))
        numbers = {call: number for number, call in enumerate(calls, 1)}
        shown = [
            {"extends": numbers[call.parent] if call.parent else None, "messages": call.messages} for call in calls
        ]
        path = [calls[-1]]
        while path[0].parent:
            path.insert(0, path[0].parent)
        first, *later = path
        return Transcript(
            [first.messages[-1], *(turn for call in later for turn in call.messages)],
            calls=sum(turn["role"] == "tool" for call in calls if call.parent for turn in call.messages),
            agent=AgentRecord(
                mark,
                shown,
                prompt=first.messages[:-1],
                tools=first.tools,
                has_cut_reply=any(call.was_cut for call in path),
            ),
        )
