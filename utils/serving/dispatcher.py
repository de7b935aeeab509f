"""Carries requests from the server's thread to the sampler's, and their tokens back."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

from dschat.utils.rollout.episodes import Episode
from dschat.utils.rollout.sampler import Sampler
from dschat.utils.rollout.sampling import Answer, Request

# An idle sampler waits this long after a request for another, and this long in all, so that they share a prefill.
NEXT_REQUEST_S = 0.01
ALL_REQUESTS_S = 0.1


@dataclass(eq=False)
class Job:
    """A request on its way through the sampler."""

    request: Request
    after: "Job | None" = None  # a finished one whose pages it may take over
    episode: Episode | None = None


Listener = Callable[[list[int] | Answer], None]  # It gets the tokens so far at each sync, and then the answer.


class Dispatcher:
    """Any thread may `submit` and `drop`. The thread that owns the sampler calls `step` over and over."""

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._orders = SimpleQueue[Callable[[], None]]()
        self._running: dict[Episode, Listener] = {}
        self._streamed: dict[Episode, int] = {}  # how many tokens each listener has been told of

    def submit(self, job: Job, listener: Listener, streams: bool) -> None:
        self._orders.put(partial(self._add, job, listener, streams))

    def drop(self, job: Job) -> None:
        """Gives up a job that runs, or frees the pages of one that has finished."""
        self._orders.put(partial(self._drop, job))

    def _add(self, job: Job, listener: Listener, streams: bool) -> None:
        job.episode = self._sampler.add(job.request, after=job.after.episode if job.after else None)
        job.after = None
        self._running[job.episode] = listener
        if streams:
            self._streamed[job.episode] = 0

    def _drop(self, job: Job) -> None:
        if job.episode:
            self._sampler.drop(job.episode)
            self._running.pop(job.episode, None)
            self._streamed.pop(job.episode, None)

    def _take_orders(self, idle_s: float) -> None:
        with suppress(Empty):
            if not self._running:
                self._orders.get(timeout=idle_s)()
                deadline = time.monotonic() + ALL_REQUESTS_S
                while self._running and time.monotonic() < deadline:
                    self._orders.get(timeout=NEXT_REQUEST_S)()
            for _ in range(self._orders.qsize()):
                self._orders.get_nowait()()

    def wait_for(self, requests: int, seconds: float) -> None:
        """Waits at most so long until that many have come, for a caller who knows that they are on their way."""
        deadline = time.monotonic() + seconds
        with suppress(Empty):
            while len(self._running) < requests:
                self._orders.get(timeout=max(0, deadline - time.monotonic()))()

    def step(self, idle_s: float) -> None:
        """Decodes until the next sync. With nothing to decode, it waits up to `idle_s` for a request."""
        self._take_orders(idle_s)
        for episode in self._sampler.step():
            self._streamed.pop(episode, None)
            self._running.pop(episode)(episode.turns[0])
        for episode, told in self._streamed.items():
            if len(episode.drawn) > told:
                self._streamed[episode] = len(episode.drawn)
                self._running[episode](episode.drawn[:])
