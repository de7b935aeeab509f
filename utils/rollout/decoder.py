"""Rollouts: requests are answered on the training weights, in chunks that shrink if the card runs out."""

import math
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial

import torch

from dschat.utils import log
from dschat.utils.errors import RunError
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.fusing import fused
from dschat.utils.model.packed import GRAPHED, LanguageModel
from dschat.utils.model.rope_switch import turned_as_long
from dschat.utils.model.states import LayerStates
from dschat.utils.overriding import overridden
from dschat.utils.packing import Chunks
from dschat.utils.rollout import scheduler
from dschat.utils.rollout.episodes import Episode
from dschat.utils.rollout.few_rows import weights_first
from dschat.utils.rollout.joining import joined_projections
from dschat.utils.rollout.looks import Rollout, Stepping
from dschat.utils.rollout.paged_cache import PagedCache, states_of
from dschat.utils.rollout.plain import generate_plainly
from dschat.utils.rollout.sampler import Answer, Request, Sampling

Replies = Callable[[int, Answer], Future[list[int] | None]]


class Decoder:
    """In `lockstep` the weights stay sharded, so every rank must make the same number of forward calls."""

    def __init__(self, model: LanguageModel, chunks: Chunks, device: torch.device, lockstep: bool = False) -> None:
        self.model, self.chunks, self.device, self.lockstep = model, chunks, device, lockstep
        self.stepping: Stepping = nullcontext
        self.steps = 0  # of the last call
        self._usual_pages: dict[int, int] = {}

    def _agree(self, value: int) -> int:
        watchdog.beat()
        return int(ranks.maximum(value) if self.lockstep else value)

    @cached_property
    def _layers(self) -> LayerStates:
        return states_of(self.model, self.device)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        return [turns[0] for turns in self.converse(requests, sampling)]

    @torch.no_grad()
    def converse(
        self, requests: Sequence[Request], sampling: Sampling, reply: Replies | None = None
    ) -> list[list[Answer]]:
        """Each request's turns. `reply` gets its number and each answer that stops; other rows decode meanwhile."""
        self.model.eval()
        self.steps = 0
        episodes = [Episode(own, sampling, partial(reply, n) if reply else None) for n, own in enumerate(requests)]
        # A prompt's answers stay together, and so do rows of like length, since the longest sets what torch reads.
        waiting = sorted(episodes, key=lambda episode: (-len(episode.request.prompt), episode.request.index))
        with overridden(self.model, is_decoding=True), ExitStack() as stack:
            if not self.lockstep:
                stack.enter_context(weights_first(self.model))
                stack.enter_context(fused(self.model, self.chunks.fuse_bytes))
                if self.chunks.join_projections:
                    stack.enter_context(joined_projections(self.model))
            while self._agree(len(waiting)):
                self._attempt(waiting, sampling)
                for episode in waiting:
                    if episode.awaited:
                        episode.go_on()
                waiting = [episode for episode in waiting if not episode.is_over]
        return [episode.turns for episode in episodes]

    def _attempt(self, episodes: list[Episode], sampling: Sampling) -> None:
        """If the card runs out, it halves the chunks. The draws are fixed, so going on later gives the same."""
        rows, is_plain = min(len(episodes), self.chunks.rollout_rows), self.model.paths.decoding == "plain"
        try:
            return (self._answer_a_wave if is_plain else self._answer_all)(episodes, sampling)
        except torch.OutOfMemoryError:
            if self.lockstep or rows == 1:
                smaller = f"--rollout_batch_size {rows // 2}" if rows > 1 else "a shorter --max_answer_seq_len"
                raise RunError(f"The GPU ran out of memory in a rollout of {rows} rows. Pass {smaller}.") from None
        self.chunks.rollout_rows = rows // 2
        self.chunks.cache_tokens //= 2
        self.chunks.prefill_tokens = max(1, self.chunks.prefill_tokens // 2)
        log.warn(f"The GPU ran out of memory in a rollout; going on with --rollout_batch_size {rows // 2}.")
        torch.cuda.empty_cache()

    def _answer_all(self, episodes: list[Episode], sampling: Sampling) -> None:
        """A row that passes its rope's switch is prefilled again, among the long ones."""
        if not (switch := self.model.rope_switch):
            return self._roll_out(episodes, sampling)
        short = [own for own in episodes if len(own.request.prompt) + len(own.drawn) <= switch]
        if self._agree(len(short)):
            return self._roll_out(short, sampling, switch + 1)
        with turned_as_long(self.model.backbone, torch.ones(1, dtype=torch.bool, device=self.device)):
            self._roll_out(episodes, sampling)

    def _roll_out(self, episodes: list[Episode], sampling: Sampling, most_tokens: int = sys.maxsize) -> None:
        cache = PagedCache(self.model, self._layers, scheduler.PAGE_TOKENS, self.device)
        use_graph = self.model.paths.decoding in GRAPHED.values() and not self.lockstep
        rollout = Rollout(
            cache,
            episodes,
            sampling,
            self.chunks,
            self._agree,
            use_graph,
            self.stepping,
            self._usual_pages,
            most_tokens,
        )
        rollout.run()
        self.steps += rollout.steps_done
        self._usual_pages = {window: max(own, self._usual_pages.get(window, 0)) for window, own in cache.pages.items()}

    def _answer_a_wave(self, episodes: list[Episode], sampling: Sampling) -> None:
        """The plain path has no pages: each row of a wave takes the room of the longest, and waits for it."""
        alike = [episode for episode in episodes if episode.request.start == episodes[0].request.start]
        longest = max((len(episode.request.prompt) + episode.turn_room for episode in alike), default=1)
        if 0 < self.model.rope_switch < longest:  # `generate` would switch all rows with the longest
            alike = [episode for episode in alike if len(episode.request.prompt) == len(alike[0].request.prompt)]
        rows = max(1, min(self.chunks.rollout_rows, (self.chunks.cache_tokens or sys.maxsize) // longest))
        wave = alike[: math.ceil(len(alike) / max(1, math.ceil(len(alike) / rows)))]
        requests = [episode.request for episode in wave] or [Request([0], 0)]
        answers = generate_plainly(self.model, requests, sampling, self.device, self._agree)
        self.steps += max(len(answer.tokens) for answer in answers)
        for episode, answer in zip(wave, answers, strict=False):
            episode.end_turn(answer)
