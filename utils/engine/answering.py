"""A model's decoder, with its weights where the plan wants them for a rollout."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine import zero
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.on_shards import OnShards
from dschat.utils.engine.trained import Trained
from dschat.utils.job import ranks
from dschat.utils.packing import Chunks
from dschat.utils.rollout.decoder import Decoder, Replies
from dschat.utils.rollout.looks import Stepping
from dschat.utils.rollout.sampler import Answer, Request, Sampling


class Answerer:
    """Under ZeRO-3 the weights are gathered once, or stay on their shards, or are gathered for each token."""

    def __init__(self, actor: Trained | Frozen, chunks: Chunks) -> None:
        model: Any = actor.module
        lockstep = internals.is_sharded(next(model.parameters())) and not chunks.gather_actor
        self.ready: Stepping = nullcontext if lockstep else partial(zero.as_plain_torch, model)
        self.decoder = Decoder(model, chunks, ranks.device(), lockstep)
        if lockstep and chunks.on_shards and model.paths.decoding != "plain":
            shards = OnShards(model)
            if shards.passes_check():
                self.ready, self.decoder.stepping = shards.ready, shards.stepping
        self.steps = 0  # of the last rollout, on the rank that took most

    def answer(self, requests: Sequence[Request], sampling: Sampling) -> list[Answer]:
        return [turns[0] for turns in self.converse(requests, sampling)]

    def converse(
        self, requests: Sequence[Request], sampling: Sampling, reply: Replies | None = None
    ) -> list[list[Answer]]:
        """Each request's turns. Every rank must call this, with its own requests or with none."""
        with self.ready():
            turns = self.decoder.converse(requests, sampling, reply)
        self.steps = int(ranks.maximum(self.decoder.steps))
        return turns
