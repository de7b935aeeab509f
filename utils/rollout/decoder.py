"""Rollouts: requests are cut into waves, and answered on the training weights."""

import math
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch

from dschat.utils import log
from dschat.utils.errors import RunError
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.fusing import fused
from dschat.utils.model.packed import GRAPHED, LanguageModel
from dschat.utils.overriding import overridden
from dschat.utils.packing import Chunks
from dschat.utils.rollout.few_rows import weights_first
from dschat.utils.rollout.joining import joined_projections
from dschat.utils.rollout.plain import generate_plainly
from dschat.utils.rollout.sampler import Answer, Request, Sampling
from dschat.utils.rollout.wave import Wave


class Decoder:
    """In `lockstep` the weights stay sharded, so every rank must make the same number of forward calls."""

    def __init__(self, model: LanguageModel, chunks: Chunks, device: torch.device, lockstep: bool = False) -> None:
        self.model, self.chunks, self.device, self.lockstep = model, chunks, device, lockstep

    def _agree(self, value: int) -> int:
        watchdog.beat()
        return int(ranks.maximum(value)) if self.lockstep else value

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        self.model.eval()
        # Rows of like length share a wave, since the longest prompt sets its cache's size.
        waiting = sorted(range(len(requests)), key=lambda row: (-len(requests[row].prompt), requests[row].index))
        answers: dict[int, Answer] = {}
        with overridden(self.model, is_decoding=True), ExitStack() as stack:
            if not self.lockstep:
                stack.enter_context(weights_first(self.model))
                stack.enter_context(fused(self.model, self.chunks.fuse_bytes))
                if self.chunks.join_projections:
                    stack.enter_context(joined_projections(self.model))
            while self._agree(len(waiting)):
                waves = max(1, math.ceil(len(waiting) / self.chunks.rollout_rows))
                rows = np.array_split(waiting, waves)[0].tolist()
                wave = self._attempt([requests[row] for row in rows] or [Request([0], 0)], sampling)
                if wave is not None:
                    answers.update(zip(rows, wave, strict=False))
                    waiting = waiting[len(rows) :]
        return [answers[row] for row in range(len(requests))]

    def _attempt(self, requests: list[Request], sampling: Sampling) -> list[Answer] | None:
        """None if the card ran out, after halving the chunks. The draws are fixed, so a repeat gives the same."""
        try:
            return self._answer(requests, sampling)
        except torch.OutOfMemoryError:
            if self.lockstep or len(requests) == 1:
                smaller = (
                    f"--rollout_batch_size {len(requests) // 2}"
                    if len(requests) > 1
                    else "a shorter --max_answer_seq_len"
                )
                raise RunError(
                    f"The GPU ran out of memory in a rollout of {len(requests)} rows. Pass {smaller}."
                ) from None
        self.chunks.rollout_rows = len(requests) // 2
        self.chunks.prefill_tokens = max(1, self.chunks.prefill_tokens // 2)
        log.warn(
            f"The GPU ran out of memory in a rollout; going on with --rollout_batch_size {self.chunks.rollout_rows}."
        )
        torch.cuda.empty_cache()
        return None

    def _answer(self, requests: list[Request], sampling: Sampling) -> list[Answer]:
        if self.model.paths.decoding == "plain":
            return generate_plainly(self.model, requests, sampling, self.device, self._agree)
        wave = Wave(self.model, requests, sampling, self.device)
        wave.prefill(self.chunks.prefill_tokens, self._agree)
        return wave.decode(self._agree, use_graph=self.model.paths.decoding in GRAPHED.values() and not self.lockstep)
