"""What goes into a pass, what a loss function sees of it and gives back, and the means of that."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dschat.utils.errors import UserError
from dschat.utils.packing import on_device
from dschat.utils.prefixes import Tokens
from dschat.utils.rollout.sampling import Answer

Unit = Literal["token", "answer", "datum"]
UNITS: tuple[Unit, ...] = ("token", "answer", "datum")


@dataclass(frozen=True, eq=False)
class Datum:
    """What a pass never splits: a row, a pair or a group.

    `positions` says for each sequence which of its tokens carry loss. A language model gives the log-prob of each of
    those, and a reward model its value there. Each of the `arrays` has an entry for each sequence, which is either a
    number or a number for each of its positions.
    """

    sequences: Sequence[Tokens]
    positions: Sequence[Tokens]
    arrays: Mapping[str, Sequence[ArrayLike]] = field(default_factory=dict)
    temperature: float = 1.0  # divides the logits
    info: Any = None  # anything else that the loss needs
    answers: int | None = None  # how many it counts as in a loss per answer, if not one for each sequence

    def __post_init__(self) -> None:
        count = len(self.sequences)
        for name, entries in {"positions": self.positions, **self.arrays}.items():
            if not count or np.isscalar(entries) or len(entries) != count:
                raise UserError(f"A Datum needs one sequence or more, and an entry of {name} for each of them.")
        for number, (sequence, positions) in enumerate(zip(self.sequences, self.positions, strict=True)):
            if np.isscalar(sequence) or np.isscalar(positions):
                raise UserError("A Datum takes lists of lists, as in Datum([tokens], [range(1, len(tokens))]).")
            if len(positions) and not 0 <= np.min(positions) <= np.max(positions) < len(sequence):
                raise UserError(f"A Datum has a position outside its sequence of {len(sequence)} tokens.")
            for name, entries in self.arrays.items():
                shape = np.shape(entries[number])
                if shape not in ((), (len(positions),)):
                    raise UserError(
                        f"A Datum's {name} must be a number, or one for each of {len(positions)} positions. "
                        f"It has the shape {list(shape)}."
                    )

    @staticmethod
    def of_answer(prompt: Sequence[int], answer: Answer, **arrays: ArrayLike) -> "Datum":
        """A prompt with a sampled answer, whose tokens carry loss. Its arrays include `sampler_logprobs`."""
        tokens = [*prompt, *answer.tokens]
        entries = {name: [value] for name, value in {"sampler_logprobs": answer.logprobs, **arrays}.items()}
        return Datum([tokens], [range(len(prompt), len(tokens))], entries, answer.temperature)

    @property
    def tokens(self) -> int:
        return sum(len(sequence) for sequence in self.sequences)


def count_units(data: Sequence[Datum]) -> dict[Unit, int]:
    """How many there are of each thing that a loss may be divided by."""
    return {
        "token": sum(len(positions) for datum in data for positions in datum.positions),
        "answer": sum(datum.answers or len(datum.sequences) for datum in data),
        "datum": len(data),
    }


@dataclass(frozen=True)
class Batch:
    """The outputs for one micro-batch. Each tensor has an entry for every position, with the sequences end to end."""

    data: Sequence[Datum]
    lengths: list[int]  # the positions of each sequence
    logprobs: Tensor  # empty for a reward model
    values: Tensor | None = None  # a reward model's or a critic's
    hidden: Tensor | None = None  # a language model's last states, without gradients
    computed_entropy: Tensor | None = None  # read it as `entropy`

    @property
    def device(self) -> torch.device:
        return self.logprobs.device

    @property
    def entropy(self) -> Tensor:
        if self.computed_entropy is None:
            raise UserError("The loss reads the entropy, which is computed only for a pass with with_entropy=True.")
        return self.computed_entropy

    def array(self, name: str) -> Tensor:
        """One of the data's arrays, in fp32. A sequence's single number is repeated for each of its positions."""
        entries: list[Any] = []
        for datum in self.data:
            if name not in datum.arrays:
                raise UserError(f"A Datum has no array {name!r}, only {list(datum.arrays)}.")
            entries += datum.arrays[name]
        parts = [np.broadcast_to(entry, length) for entry, length in zip(entries, self.lengths, strict=True)]
        return on_device(np.concatenate(parts, dtype=np.float32), self.device)

    def split(self, per_position: Tensor) -> tuple[Tensor, ...]:
        """A part for each sequence."""
        return per_position.split(self.lengths)

    def sums(self, per_position: Tensor) -> Tensor:
        """A sum for each sequence."""
        return torch.stack([part.sum() for part in self.split(per_position)])


@dataclass(frozen=True)
class Loss:
    """Terms that are summed over all micro-batches and ranks, and divided by the number of units in all the data.

    `per` names the unit: a position that carries loss, a sequence, or a `Datum`.
    """

    terms: Tensor
    per: Unit = "token"
    trains: Literal["actor", "critic"] | None = "actor"  # the trainer's model, its critic, or None to log it only
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # each is logged as the mean of all its entries

    def __post_init__(self) -> None:
        if self.per not in UNITS or self.trains not in ("actor", "critic", None):
            raise UserError("A Loss is per 'token', 'answer' or 'datum', and trains the 'actor', the 'critic' or None.")
        if not self.terms.ndim:
            raise UserError(
                "A Loss takes its terms before any sum or mean. The trainer reduces them, so that the result does not "
                "depend on the micro-batches or the ranks."
            )


LossFunction = Callable[[Batch], Loss | Mapping[str, Loss]]  # a single one is named "loss"


def named_losses(loss_fn: LossFunction, batch: Batch) -> Mapping[str, Loss]:
    result = loss_fn(batch)
    losses = result if isinstance(result, Mapping) else {"loss": result}
    if not all(isinstance(loss, Loss) for loss in losses.values()):
        raise UserError("A loss function gives Loss(terms), or a dict of those by name.")
    return losses


Total = tuple[str, float, int]  # a name, a sum, and the count that it is divided by


class Sums:
    """The sums of losses and metrics. They stay on the device, so that no micro-batch waits for it."""

    def __init__(self) -> None:
        self._sums: defaultdict[str, Tensor | float] = defaultdict(float)
        self._counts: Counter[str] = Counter()

    def add(self, losses: Mapping[str, Loss], units: Mapping[Unit, int]) -> None:
        """Adds the losses of a micro-batch that has so many units."""
        for name, loss in losses.items():
            self._add(name, loss.terms, units[loss.per])
            for metric, values in loss.metrics.items():
                self._add(metric, values, values.numel())

    def add_idle(self, losses: Mapping[str, Loss], units: Mapping[Unit, int]) -> None:
        """Counts units that got no pass. Their terms are 0 in a loss that trains, and unknown in any other."""
        for name, loss in losses.items():
            if loss.trains:
                self._counts[name] += units[loss.per]

    def _add(self, name: str, values: Tensor, count: int) -> None:
        self._sums[name] += values.detach().sum(dtype=torch.float32)
        self._counts[name] += count

    def totals(self) -> list[Total]:
        return [(name, float(self._sums[name]), count) for name, count in self._counts.items()]


def means_of(totals: Iterable[Total]) -> dict[str, float]:
    sums: defaultdict[str, float] = defaultdict(float)
    counts: Counter[str] = Counter()
    for name, total, count in totals:
        sums[name] += total
        counts[name] += count
    return {name: sums[name] / counts[name] for name in sums if counts[name]}
