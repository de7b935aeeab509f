"""A request on its way through its turns."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property

import numpy as np

from dschat.utils.rollout.sampling import Answer, Request

# Given a turn's answer, it promises the tokens that follow it, such as a tool's output, or None to end the episode.
# Where it knows at once that the episode is over, it gives None in place of a promise, which frees the row's pages.
Reply = Callable[[Answer], Future[list[int] | None] | None]


class Episode:
    """A request with the answers that it has had so far. Without a `reply`, it has a single turn.

    Its answers and replies together take at most the sampling's `max_tokens`.
    """

    def __init__(self, request: Request, reply: Reply | None = None) -> None:
        self.request = request  # of the current turn
        self.reply = reply
        self.turns: list[Answer] = []
        self.drawn: list[int] = []  # in the current turn
        self.logprobs: list[float] = []
        self.awaited: Future[list[int] | None] | None = None
        self.is_over = False
        self._version = 0  # of the weights that began the current turn

    @cached_property
    def _uniforms(self) -> np.ndarray:
        return self.request.uniforms()

    def next_uniforms(self, steps: int) -> np.ndarray:
        position = self.request.start + len(self.drawn)
        return self._uniforms[position : position + steps]

    def take(self, tokens: list[int], logprobs: list[float], version: int, reads_text: bool) -> bool:
        """Adds tokens, and says whether they end the turn.

        Stop strings are slow to find, so they are looked for only if it `reads_text`.
        """
        if not self.drawn:
            self._version = version
        self.drawn += tokens
        self.logprobs += logprobs
        request = self.request
        find_stop = request.sampling.find_stop
        has_ended = tokens[-1] in request.sampling.stop_ids or len(self.drawn) == request.room
        if not has_ended and reads_text and find_stop:
            has_ended = bool(find_stop(request.prompt, self.drawn))
        if has_ended:
            self.end_turn(request.answer(self.drawn, np.array(self.logprobs, np.float32), self._version))
        return has_ended

    def end_turn(self, answer: Answer) -> None:
        self.turns.append(answer)
        self.drawn = []
        self.logprobs = []
        self.awaited = self.reply(answer) if self.reply and answer.stopped else None
        self.is_over = self.awaited is None

    def go_on(self) -> list[int] | None:
        """Waits for the reply, starts the next turn after it, and gives its tokens.

        It gives None if the episode is over, for lack of a reply or of room for another turn.
        """
        assert self.awaited is not None
        reply = self.awaited.result()
        self.awaited = None
        request = self.request
        added = self.turns[-1].tokens + (reply or [])
        self.is_over = reply is None or len(added) >= request.room
        if self.is_over:
            return None
        self.request = replace(request, prompt=request.prompt + added, start=request.start + len(added))
        return reply
