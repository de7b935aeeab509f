"""The `Predictor`, which runs a model without gradients."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine import zero
from dschat.utils.engine.batches import Batch, Datum, LossFunction, Sums, Total, count_units, means_of, named_losses
from dschat.utils.engine.frozen import Frozen
from dschat.utils.engine.on_shards import OnShards
from dschat.utils.engine.passes import TokenCost
from dschat.utils.engine.trained import Trained
from dschat.utils.errors import RunError, UserError
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.files.tokenizer import Tokenizer
from dschat.utils.model.packed import LanguageModel, PackedModel
from dschat.utils.packing import Pack
from dschat.utils.rollout.sampler import Sampler, WeightAccess

Result = TypeVar("Result")


@dataclass(frozen=True)
class Prediction:
    """A model's outputs for one `Datum`, on the host: an fp32 array for each sequence, with an entry a position."""

    logprobs: list[np.ndarray]  # empty for a reward model
    values: list[np.ndarray]  # empty for a language model that has no critic


class Predictor:
    """A model with the means to run it on any data: packing, shared prefixes, micro-batches and ranks.

    Every rank calls the same methods with the same data. Each computes a share, and gets all the results.
    """

    def __init__(
        self, model: Trained | Frozen, chunks: Chunks, tokenizer: Tokenizer, stop_ids: tuple[int, ...] = ()
    ) -> None:
        self.model = model
        self.chunks = chunks
        self.tokenizer = tokenizer
        self.stop_ids = stop_ids  # the tokens with which the model ends an answer
        self.critic: Trained | None = None
        self._sampler: Sampler | None = None
        self._samplers_on_weights = WeakSet[Sampler]()  # a model and its reference share their frozen weights

    @property
    def sampler(self) -> Sampler:
        """The one that runs on this model's weights. Under ZeRO-3, all ranks must first ask for it together."""
        if self._sampler is None:
            self._sampler = Sampler(self._language_model(), self.chunks, self._weight_access())
            self._samplers_on_weights.add(self._sampler)
        return self._sampler

    def _language_model(self) -> LanguageModel:
        assert isinstance(self.model.module, LanguageModel), "Only a language model can sample."
        return self.model.module

    def _weight_access(self) -> WeightAccess:
        """Under ZeRO-3 the weights are gathered once, or stay on their shards, or are gathered for each token."""
        module = self._language_model()
        lockstep = self._is_sharded and not self.chunks.gather_actor
        placed: Any = nullcontext if lockstep else partial(zero.as_plain_torch, module)
        access = WeightAccess(lockstep=lockstep, version=partial(getattr, self.model, "updates_applied"))
        if lockstep and self.chunks.on_shards and module.paths.decoding != "plain":
            shards = OnShards(module)
            if shards.passes_check():
                placed = shards.ready
                access = replace(access, stepping=shards.stepping)

        model = self.model
        samplers = self._samplers_on_weights

        @contextmanager
        def ready() -> Iterator[None]:
            for sampler in samplers:
                sampler.pause()
            with model.ready(), placed():
                yield

        return replace(access, ready=ready)

    def pause_sampling(self) -> None:
        """A sampler fuses adapters into the weights, so nothing else may read those until it has paused."""
        for sampler in self._samplers_on_weights:
            sampler.pause()

    @property
    def device(self) -> torch.device:
        return ranks.device()

    @property
    def models(self) -> Sequence[Trained | Frozen]:
        return [self.model, self.critic] if self.critic else [self.model]

    @property
    def _is_sharded(self) -> bool:
        return internals.is_sharded(next(self.model.module.parameters()))

    def forward(self, data: Sequence[Datum], phase: str = "forward pass") -> list[Prediction]:
        """The log-probs and values at each datum's positions. `phase` names the pass in messages."""
        return self.map(data, _predictions, phase=phase)

    def evaluate(
        self, data: Sequence[Datum], loss_fn: LossFunction, *, with_entropy: bool = False, with_critic: bool = True
    ) -> dict[str, float]:
        """The mean of each loss and metric, without gradients."""
        return self.evaluate_in_parts([data], loss_fn, with_entropy=with_entropy, with_critic=with_critic)

    def evaluate_in_parts(
        self,
        parts: Iterable[Sequence[Datum]],
        loss_fn: LossFunction,
        *,
        with_entropy: bool = False,
        with_critic: bool = True,
    ) -> dict[str, float]:
        """As `evaluate`, over some lists of data, of which only one need be in memory at a time."""

        def totals_of(batch: Batch) -> list[list[Total]]:
            sums = Sums()
            sums.add(named_losses(loss_fn, batch), count_units(batch.data))
            return [sums.totals(), *([] for _ in batch.data[1:])]

        totals: list[Total] = []
        for data in parts:
            results = self.map(data, totals_of, phase="evaluation", with_entropy=with_entropy, with_critic=with_critic)
            totals += [total for result in results for total in result]
        return means_of(totals)

    @torch.no_grad()
    def map(
        self,
        data: Sequence[Datum],
        function: Callable[[Batch], Sequence[Result]],
        *,
        phase: str,
        with_entropy: bool = False,
        with_critic: bool = True,
    ) -> list[Result]:
        """Calls a function on each micro-batch. It gives a result for each datum, on the host."""
        self._check(data)
        if not data:
            return []
        self.pause_sampling()
        watchdog.enter(phase)
        chunks = self.chunks
        models = self.models if with_critic else [self.model]
        cost = TokenCost.of(models, chunks.keys_per_token)
        # A sharded pass cannot be repeated by one rank alone.
        is_sharded = any(internals.is_sharded(next(model.module.parameters())) for model in models)
        can_retry = ranks.count() == 1 or not is_sharded

        def attempt(part: list[Datum]) -> list[Result]:
            """If the card runs out of memory, this halves the micro-batches for the rest of the run."""
            watchdog.beat()
            tokens = cost.tokens(part) if cost.takes_trees else sum(datum.tokens for datum in part)
            if tokens <= chunks.scoring_tokens or len(part) == 1:
                try:
                    return list(function(self._run(part, with_entropy, with_critic)))
                except torch.OutOfMemoryError:
                    if len(part) == 1 or not can_retry:
                        raise RunError(
                            f"The GPU ran out of memory in the {phase}, on {tokens} tokens. "
                            f"Pass --micro_batch_tokens {max(1, tokens // 2)}, or shorter lengths."
                        ) from None
                chunks.scoring_tokens = tokens // 2
                log.warn(f"The GPU ran out of memory in the {phase}; going on with {tokens // 2} tokens at a time.")
                torch.cuda.empty_cache()
            middle = len(part) // 2
            return attempt(part[:middle]) + attempt(part[middle:])

        chunks.scoring_tokens = -int(ranks.maximum(-chunks.scoring_tokens))  # all ranks must partition alike
        results: list[tuple[int, Result]] = []
        with ExitStack() as stack:
            for model in models:
                stack.enter_context(model.ready())
            for micro in cost.micro_batches(data, chunks.scoring_tokens):
                found = attempt([data[index] for index in micro.indices])
                if not micro.is_filler:
                    results += zip(micro.indices, found, strict=True)
        by_index = dict(ranks.concatenate(results))
        return [by_index[index] for index in range(len(data))]

    def _check(self, data: Sequence[Datum]) -> None:
        """On all the data, so that every rank raises alike."""
        if not all(isinstance(datum, Datum) for datum in data):
            raise UserError("A pass takes a list of Datum.")
        if len({datum.temperature for datum in data}) > 1:
            raise UserError("The data of one pass must all have the same temperature.")
        if isinstance(self.model.module, LanguageModel):
            for datum in data:
                if any(len(positions) and np.min(positions) == 0 for positions in datum.positions):
                    raise UserError("Position 0 cannot carry loss, since no token comes before it to predict it from.")

    def _run(self, data: Sequence[Datum], with_entropy: bool, with_critic: bool) -> Batch:
        """One forward pass, over one pack."""
        sequences = [sequence for datum in data for sequence in datum.sequences]
        positions = [positions for datum in data for positions in datum.positions]
        if not isinstance(self.model.module, LanguageModel):
            pack = Pack.of(sequences, positions, ranks.device())
            values = self.model(pack)
            return Batch(data, pack.counts, logprobs=values.new_empty(0), values=values)

        predicted_at = [np.subtract(targets, 1) for targets in positions]
        pack = Pack.of(sequences, predicted_at, ranks.device())
        scores = self.model(pack, with_entropy, data[0].temperature)
        critic_values = None
        if self.critic and with_critic:
            is_whole_model = isinstance(self.critic.module, PackedModel)
            critic_values = self.critic(pack if is_whole_model else scores.hidden)
        return Batch(
            data,
            pack.counts,
            logprobs=scores.logprobs,
            values=critic_values,
            hidden=scores.hidden,
            computed_entropy=scores.entropy if with_entropy else None,
        )


def _predictions(batch: Batch) -> list[Prediction]:
    def by_datum(per_position: Tensor | None) -> list[list[np.ndarray]]:
        if per_position is None:
            return [[] for _ in batch.data]
        parts = iter(batch.split(per_position.float().cpu()))
        return [[next(parts).numpy() for _ in datum.sequences] for datum in batch.data]

    logprobs = by_datum(None if batch.hidden is None else batch.logprobs)
    return [Prediction(*outputs) for outputs in zip(logprobs, by_datum(batch.values), strict=True)]
