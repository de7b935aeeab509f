"""A request on its way through its turns. An ordinary one has a single turn."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import cached_property

import numpy as np

from dschat.utils.rollout.sampler import Answer, Request, Sampling

# Given a turn's answer, it promises the tokens that follow it, such as a tool's output, or None to end the episode.
Reply = Callable[[Answer], Future[list[int] | None]]


class Episode:
    """Its answers and replies together take at most the sampling's `max_tokens`."""

    def __init__(self, request: Request, sampling: Sampling, reply: Reply | None = None) -> None:
        self.request, self.sampling, self.reply = request, sampling, reply  # the request is that of the current turn
        self.turns: list[Answer] = []
        self.drawn: list[int] = []
        self.logprobs: list[float] = []
        self.awaited: Future[list[int] | None] | None = None
        self.is_over = False

    @property
    def turn_room(self) -> int:
        return self.sampling.max_tokens - self.request.start

    @cached_property
    def _uniforms(self) -> np.ndarray:
        return self.sampling.uniforms([replace(self.request, start=0)])[0]

    def next_uniforms(self, steps: int) -> np.ndarray:
        return self._uniforms[self.request.start + len(self.drawn) :][:steps]

    def take(self, tokens: list[int], logprobs: list[float], reads_text: bool) -> bool:
        """Whether these end the turn. Stop strings are slow to find, so they count only if it `reads_text`."""
        self.drawn += tokens
        self.logprobs += logprobs
        find_stop = self.sampling.find_stop
        has_ended = tokens[-1] in self.sampling.stop_ids or len(self.drawn) == self.turn_room
        if has_ended := has_ended or bool(reads_text and find_stop and find_stop(self.request.prompt, self.drawn)):
            self.end_turn(self.sampling.finish(self.request, self.drawn, np.array(self.logprobs, np.float32)))
        return has_ended

    def end_turn(self, answer: Answer) -> None:
        self.turns.append(answer)
        self.drawn, self.logprobs = [], []
        self.awaited = self.reply(answer) if self.reply and answer.stopped else None
        self.is_over = self.awaited is None

    def go_on(self) -> list[int] | None:
        """Waits for the reply, and starts the next turn after it. None if there is none, or no room for a turn."""
        assert self.awaited is not None
        more, self.awaited = self.awaited.result(), None
        added = self.turns[-1].tokens + (more or [])
        self.is_over = more is None or len(added) >= self.turn_room
        if self.is_over:
            return None
        self.request = replace(self.request, prompt=self.request.prompt + added, start=self.request.start + len(added))
        return more
