"""The `Sampler`, which answers requests on the training weights."""

import math
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.errors import RunError, UserError
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.cost import ModelCost
from dschat.utils.model.families import position_limit
from dschat.utils.model.fusing import fused
from dschat.utils.model.packed import GRAPHED, LanguageModel
from dschat.utils.model.rates import listed_rates
from dschat.utils.model.recurrence.hooks import is_recurrent
from dschat.utils.model.rope_switch import long_rope_for
from dschat.utils.model.states import LayerStates
from dschat.utils.rollout import scheduler
from dschat.utils.rollout.decode_loop import DecodeCounts, DecodeLoop, Stepping
from dschat.utils.rollout.draft_policy import DraftPolicy
from dschat.utils.rollout.episodes import Episode, Reply
from dschat.utils.rollout.paged_cache import PagedCache, states_of
from dschat.utils.rollout.plain import generate_plainly
from dschat.utils.rollout.projections import joined_projections, weights_first
from dschat.utils.rollout.sampling import Answer, Opening, Request, Sampling

Syncs = Iterator[list[Episode]]  # gives the episodes that have left at each sync
FILLER = Request([0], Sampling(max_tokens=1, stop_ids=()), index=0)  # for a rank that only keeps in step


@dataclass(frozen=True)
class WeightAccess:
    """How a sampler gets at weights that an engine holds. The defaults are for a model that stands alone."""

    ready: Callable[[], AbstractContextManager[None]] = nullcontext  # around all the sampling between two pauses
    stepping: Stepping = nullcontext
    lockstep: bool = False  # the weights stay sharded, so every rank must make the same number of forward calls
    version: Callable[[], int] = lambda: 0  # gives the updates that the weights have taken


class Sampler:
    """Answers requests on a model's own weights, with a paged cache that rows with the same start share.

    `sample` does it all. Below that, `add` takes a request for this rank, and each `step` decodes a few tokens of the
    running ones. From the first step until `pause`, the adapters are fused into the weights. Under ZeRO-3, all ranks
    must step and pause together.
    """

    def __init__(self, model: LanguageModel, chunks: Chunks, access: WeightAccess | None = None) -> None:
        self.model = model
        self.chunks = chunks
        self.access = access or WeightAccess()
        self.counts = DecodeCounts()
        self._unfinished: dict[Episode, None] = {}  # in the order in which they were added
        self._newcomers: list[Episode] = []  # since the last step
        self._dropped: list[Episode] = []
        self._opening: Opening | None = None  # while the batch is open
        self._weights: ExitStack | None = None  # restores them, and is None during a pause
        self._syncs: Generator[list[Episode], None, None] | None = None  # the work under way
        self._usual_pages: dict[int, int] = {}
        self._prompts_sampled = 0
        self._positions = position_limit(model.model.config)
        if chunks.draft_tokens and not self._can_draft:
            log.warn("--draft_tokens has no effect on the plain path, or on a model with recurrent layers.")

    def sample(self, prompts: Sequence[Sequence[int]], sampling: Sampling, group_size: int = 1) -> list[list[Answer]]:
        """For each prompt, `group_size` answers. Every rank passes the same prompts, and gets all the answers.

        The prompts are numbered on from those of earlier calls, so that each gets new draws.
        """
        numbered = list(enumerate(prompts, self._prompts_sampled))
        for _, prompt in numbered:  # on every rank, so that all raise alike
            self._check(prompt, sampling.max_tokens)
        self._prompts_sampled += len(numbered)
        episodes = []
        for index, prompt in ranks.share_of(numbered):
            tokens = [int(token) for token in prompt]
            episodes += [self.add(Request(tokens, sampling, index, number)) for number in range(group_size)]
        self.finish()
        answers = ranks.concatenate([episode.turns[0] for episode in episodes])
        return [answers[first : first + group_size] for first in range(0, len(answers), group_size)]

    def add(
        self,
        request: Request,
        reply: Reply | None = None,
        *,
        begun: Answer | None = None,
        budget: int | None = None,
        after: Episode | None = None,
    ) -> Episode:
        """Queues a request. `reply` gets each of its answers that stops, and other rows decode while it works.

        With a `budget`, the answer is "paused" after so many new tokens. It goes on if it is given again as `begun`.
        In an open batch, what it shares with the finished episode that it comes `after` is not prefilled again.
        """
        self._check(request.prompt, request.room)
        if reply and (begun or budget):
            raise UserError("An episode with replies cannot be paused.")
        if begun and (begun.finish_reason != "paused" or len(begun.tokens) >= request.room):
            raise UserError("Only an answer that has been paused, and has room left, can go on.")
        episode = Episode(request, reply, begun, budget)
        episode.after = after if self._opening else None
        self._unfinished[episode] = None
        self._newcomers.append(episode)
        return episode

    def drop(self, episode: Episode) -> None:
        """Gives up an episode, or frees the pages that an open batch has kept of a finished one."""
        if episode in self._unfinished or self._opening:
            self._unfinished.pop(episode, None)
            self._dropped.append(episode)

    @contextmanager
    def kept_open(self, opening: Opening) -> Iterator[None]:
        """In this block, requests join the running rows as they are added, and disturb none of them.

        That takes pages, and a rope that is the same at all lengths. Any other model starts its rows again.
        """
        self.pause()
        has_pages = self.model.paths.decoding != "plain"
        if has_pages and not 0 < self.model.rope_switch < opening.most_tokens:
            self._opening = opening
        try:
            yield
        finally:
            self._opening = None
            self._unfinished = {}
            self.pause()

    def _check(self, prompt: Sequence[int], answer_tokens: int) -> None:
        if np.ndim(prompt) != 1 or not len(prompt) or not np.issubdtype(np.asarray(prompt).dtype, np.integer):
            raise UserError(f"A prompt is a list of one token id or more, not {prompt!r:.60}.")
        limit = self._positions
        if limit is not None and len(prompt) + answer_tokens > limit:
            raise UserError(
                f"A prompt of {len(prompt)} tokens and an answer of up to {answer_tokens} exceed the model's "
                f"{limit} positions."
            )

    @property
    def decode_steps(self) -> int:
        """That this rank has taken so far."""
        return self.counts.steps

    @property
    def is_busy(self) -> bool:
        """Whether any request is unfinished; in lockstep, on any rank."""
        return bool(self._agree(len(self._unfinished)))

    @torch.no_grad()
    def step(self) -> list[Episode]:
        """Decodes until the host's next sync, and gives the episodes that have ended.

        Requests that were added since the last step join now. Unless the batch is `kept_open`, that prefills the
        running ones again.
        """
        try:
            if self._weights is None:
                self._take_weights()
            has_changed = not self._opening and self._agree(len(self._newcomers) + len(self._dropped))
            if has_changed or self._syncs is None:
                self._stop_decoding()
                self._syncs = self._decode_while_open(self._opening) if self._opening else self._decode_all()
            left = next(self._syncs, [])
        except BaseException:
            self.pause()
            raise
        ended = [episode for episode in left if episode.is_over]
        for episode in ended:
            del self._unfinished[episode]
        return ended

    def finish(self) -> None:
        """Steps until every request has been answered, and pauses. If that fails, the requests are dropped."""
        try:
            self.step()  # even with no request, since other ranks may need this one's shards
            while self.is_busy:
                self.step()
        finally:
            self._unfinished = {}
            self.pause()

    @torch.no_grad()
    def pause(self) -> None:
        """Frees the cache, and restores the weights bit for bit. Unfinished requests go on at the next step."""
        self._stop_decoding()
        weights = self._weights
        self._weights = None
        if weights is not None:
            weights.close()

    def _take_weights(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self.access.ready())
            stack.enter_context(self.model.decoding())
            if not self.access.lockstep:
                stack.enter_context(weights_first(self.model))
                stack.enter_context(fused(self.model, self.chunks.fuse_bytes))
                if self.chunks.join_projections:
                    stack.enter_context(joined_projections(self.model))
            self._weights = stack.pop_all()

    def _stop_decoding(self) -> None:
        """The next step begins anew, from all that is unfinished."""
        self._newcomers = []
        self._dropped = []
        if self._syncs is not None:
            self._syncs.close()
            self._syncs = None

    def _agree(self, value: int) -> int:
        watchdog.beat()
        return int(ranks.maximum(value) if self.access.lockstep else value)

    @cached_property
    def _layers(self) -> LayerStates:
        return states_of(self.model, self._device)

    @property
    def _device(self) -> torch.device:
        return ranks.device() if self.access.lockstep else self.model.device  # shards may lie in host RAM

    @property
    def _can_draft(self) -> bool:
        """A recurrent state cannot be wound back past a wrong draft."""
        return self.model.paths.decoding != "plain" and not is_recurrent(self.model.backbone)

    def _drafts(self) -> DraftPolicy | None:
        if self.chunks.draft_tokens == 0 or not self._can_draft:
            return None
        cost = ModelCost.of(self.model, self._layers.bytes_by_window, self._layers.flops_by_window)
        return DraftPolicy(cost, listed_rates(self._device), self.chunks.draft_tokens)

    def _decode_all(self) -> Generator[list[Episode], None, None]:
        """At each sync, yields the episodes that may have ended. Those that draw alike decode together."""
        # A prompt's answers stay together, and so do rows of like length, since the longest sets what torch reads.
        waiting = sorted(self._unfinished, key=lambda episode: (-len(episode.request.prompt), episode.request.index))
        while True:
            for episode in waiting:
                if episode.awaited:
                    episode.go_on()
            ended = [episode for episode in waiting if episode.is_over and episode in self._unfinished]
            waiting = [episode for episode in waiting if not episode.is_over]
            if self._agree(len(ended)):
                yield ended
            if not self._agree(len(waiting)):
                return
            sampling = waiting[0].request.sampling if waiting else FILLER.sampling
            alike = [episode for episode in waiting if episode.request.sampling.decodes_with(sampling)]
            yield from self._attempt(alike, sampling)

    def _decode_while_open(self, opening: Opening) -> Generator[list[Episode], None, None]:
        """It begins again only after the card has run out of memory."""
        while True:
            self._newcomers = []
            yield from self._attempt([episode for episode in self._unfinished if not episode.is_over], opening.sampling)
            yield [episode for episode in self._unfinished if episode.is_over]

    def _attempt(self, episodes: list[Episode], sampling: Sampling) -> Syncs:
        """If the card runs out, this halves the chunks. The draws are fixed, so going on later gives the same."""
        rows = self.chunks.rollout_rows if self._opening else min(len(episodes), self.chunks.rollout_rows)
        try:
            if self.model.paths.decoding == "plain":
                yield self._answer_a_wave(episodes)
            else:
                yield from self._decode_by_rope(episodes, sampling)
            return
        except torch.OutOfMemoryError:
            if self.access.lockstep or rows == 1:
                smaller = f"--rollout_batch_size {rows // 2}" if rows > 1 else "a shorter --max_answer_seq_len"
                raise RunError(f"The GPU ran out of memory in a rollout of {rows} rows. Pass {smaller}.") from None
        self.chunks.rollout_rows = rows // 2
        self.chunks.cache_tokens //= 2
        self.chunks.prefill_tokens = max(1, self.chunks.prefill_tokens // 2)
        log.warn(f"The GPU ran out of memory in a rollout; going on with --rollout_batch_size {rows // 2}.")
        torch.cuda.empty_cache()

    def _decode_by_rope(self, episodes: list[Episode], sampling: Sampling) -> Syncs:
        """Some ropes change past a length. A row that passes that switch is prefilled again, among the long ones."""
        switch = self.model.rope_switch
        if not switch or self._opening:
            yield from self._decode(episodes, sampling)
            return
        short = [episode for episode in episodes if len(episode.request.prompt) + len(episode.drawn) <= switch]
        if self._agree(len(short)):
            yield from self._decode(short, sampling, most_tokens=switch + 1)
            return
        with long_rope_for(self.model.backbone, torch.ones(1, dtype=torch.bool, device=self._device)):
            yield from self._decode(episodes, sampling)

    def _decode(self, episodes: list[Episode], sampling: Sampling, most_tokens: int = sys.maxsize) -> Syncs:
        cache = PagedCache(self.model, self._layers, scheduler.PAGE_TOKENS, self._device)
        loop = DecodeLoop(
            cache,
            episodes,
            sampling,
            self.chunks,
            version=self.access.version(),
            agree=self._agree,
            use_graph=self.model.paths.decoding in GRAPHED.values() and not self.access.lockstep,
            stepping=self.access.stepping,
            usual_pages=self._usual_pages,
            most_tokens=most_tokens,
            drafts=self._drafts(),
            counts=self.counts,
            opening=self._opening,
        )
        with closing(loop):
            while loop.is_open or self._agree(loop.has_rows_here()):
                watchdog.beat()
                if loop.is_open:
                    self._hand_changes_to(loop)
                left = loop.run_to_next_sync()
                if not loop.has_rows_here():
                    self._remember_pages(cache)
                yield left

    def _hand_changes_to(self, loop: DecodeLoop) -> None:
        for episode in self._newcomers:
            loop.add(episode)
        for episode in self._dropped:
            loop.drop(episode)
        self._newcomers = []
        self._dropped = []

    def _remember_pages(self, cache: PagedCache) -> None:
        for window, pages in cache.pages.items():
            self._usual_pages[window] = max(pages, self._usual_pages.get(window, 0))

    def _answer_a_wave(self, episodes: list[Episode]) -> list[Episode]:
        """The plain path has no pages: each row of a wave takes the room of the longest, and waits for it."""
        longest = max((len(episode.request.prompt) + episode.request.room for episode in episodes), default=1)
        if 0 < self.model.rope_switch < longest:  # `generate` would switch all rows with the longest
            length = len(episodes[0].text)
            episodes = [episode for episode in episodes if len(episode.text) == length]
        cache_tokens = self.chunks.cache_tokens or sys.maxsize
        most_rows = max(1, min(self.chunks.rollout_rows, cache_tokens // longest))
        waves = max(1, math.ceil(len(episodes) / most_rows))
        wave = episodes[: math.ceil(len(episodes) / waves)]
        rows = wave or [Episode(FILLER)]

        # All rows are padded to the widest, so one that began later than that may have to go on in another wave.
        most_tokens = min(self._positions or sys.maxsize, max(longest, cache_tokens // len(rows)))
        steps_that_fit = most_tokens - max(len(row.text) for row in wave) if wave else sys.maxsize
        steps = min(self._agree(max(row.room for row in rows)), -self._agree(-steps_that_fit))
        all_drawn = generate_plainly(self.model, rows, self._device, self._agree, steps)[: len(wave)]
        self.counts.add(max((drawn.steps for drawn in all_drawn), default=0), all_drawn)
        for episode, drawn in zip(wave, all_drawn, strict=True):
            episode.take(drawn.tokens, drawn.logprobs, self.access.version())
        return wave
