"""A request on its way through its turns."""

from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from dschat.utils.rollout.sampling import Answer, FinishReason, Request

# Given a turn's answer, it promises the tokens that follow it, such as a tool's output, or None to end the episode.
# Where it knows at once that the episode is over, it gives None in place of a promise, which frees the row's pages.
Reply = Callable[[Answer], Future[list[int] | None] | None]


class Episode:
    """A request with the answers that it has had so far. Without a `reply`, it has a single turn.

    Its answers and replies together take at most the sampling's `max_tokens`. A single turn may go on from an answer
    that was `begun` earlier, and pauses once it has drawn a `budget` of new tokens.
    """

    def __init__(
        self, request: Request, reply: Reply | None = None, begun: Answer | None = None, budget: int | None = None
    ) -> None:
        self.request = request  # of the current turn
        self.reply = reply
        self.turns: list[Answer] = []
        self.drawn: list[int] = list(begun.tokens) if begun else []  # in the current turn
        self.logprobs = array("f", begun.logprobs.tobytes() if begun else b"")
        self.awaited: Future[list[int] | None] | None = None
        self.is_over = False
        self.after: Episode | None = None  # in an open batch: one that has ended, and whose pages it may take over
        self._pauses_at = len(self.drawn) + budget if budget else request.sampling.max_tokens
        self._searched = len(self.drawn)  # so many of those tokens hold no stop string
        self._version = begun.version if begun else 0  # of the weights that began the current turn
        self._uniforms: np.ndarray | None = None  # they are kept only while it runs

    @property
    def text(self) -> list[int]:
        return self.request.prompt + self.drawn

    @property
    def room(self) -> int:
        """How many more tokens the current turn may draw."""
        return min(self.request.room, self._pauses_at) - len(self.drawn)

    def next_uniforms(self, count: int) -> np.ndarray:
        if self._uniforms is None:
            self._uniforms = self.request.uniforms()
        position = self.request.start + len(self.drawn)
        return self._uniforms[position : position + count]

    def take(self, tokens: list[int], logprobs: Sequence[float], version: int, reads_text: bool = True) -> bool:
        """Adds tokens, of which only the last may be a stop token, and says whether they end the turn.

        Stop strings are slow to find, so before a turn's end they are looked for only if it `reads_text`.
        """
        if not self.drawn:
            self._version = version
        self.drawn += tokens
        self.logprobs.extend(logprobs)
        sampling = self.request.sampling
        length = len(self.drawn)
        reason: FinishReason | None = None
        if tokens[-1] in sampling.stop_ids:
            reason = "stop_token"
        elif not self.room:
            reason = "length" if length == self.request.room else "paused"
        if sampling.find_stop and (reason or reads_text):
            through_string = sampling.find_stop(self.request.prompt, self.drawn, self._searched)
            self._searched = length
            if through_string:
                length = through_string
                reason = "stop_string"
        if reason:
            kept_logprobs = np.array(self.logprobs[:length], np.float32)
            self._end_turn(Answer(self.drawn[:length], kept_logprobs, reason, self._version, sampling.temperature))
        return reason is not None

    def _end_turn(self, answer: Answer) -> None:
        self.turns.append(answer)
        self.drawn = []
        self.logprobs = array("f")
        self._searched = 0
        self._uniforms = None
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
