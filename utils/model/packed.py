"""Stock transformers models behind one interface: a pack goes in, a number per read position comes out."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from dschat.utils.model.attention import Attend, Heads, attend_each, attend_varlen, own_attention
from dschat.utils.model.families import layers_of
from dschat.utils.model.logprobs import SlicedLogprobs, head_logits, whole_logprobs
from dschat.utils.model.rotary import own_rotary
from dschat.utils.model.spec import ModelSpec
from dschat.utils.model.tree_attention import attend_tree_each, attend_tree_varlen
from dschat.utils.packing import Pack, Tree

Decoding = Literal["graph", "kernel", "cache_graph", "cache", "plain"]  # "kernel" attends by Triton, "cache" by torch
GRAPHED: dict[Decoding, Decoding] = {"kernel": "graph", "cache": "cache_graph"}  # the same step, replayed


@dataclass(frozen=True)
class Paths:
    """The fast paths that a model has passed the start-up check for."""

    packing: Literal["varlen", "each", "plain"] = "plain"
    sliced_head: bool = False
    decoding: Decoding = "plain"
    rotary_kernel: bool = False
    prefix_trees: bool = False


class TokenScores(NamedTuple):
    logprobs: Tensor  # [outputs]
    entropy: Tensor  # [outputs]; zeros unless asked for
    hidden: Tensor  # [outputs, width], detached


def has_dropout(model: nn.Module) -> bool:
    rates = (item for part in model.modules() for item in vars(part).items() if isinstance(item[1], float))
    return any(rate and re.search("^p$|drop", name) for name, rate in rates)


class PackedModel(nn.Module):
    spec: ModelSpec  # what it was loaded from

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.paths = Paths()
        self.is_decoding = False  # fusing changes the layers, so compiled ones run as written meanwhile
        self._is_dropping = False

    def train(self, mode: bool = True) -> Self:
        self._is_dropping = mode and has_dropout(self)
        return super().train(mode)

    @property
    def device(self) -> torch.device:
        return self.model.device

    def attend(self, pack: Pack, heads: Heads) -> Tensor:
        return (attend_varlen if self.paths.packing == "varlen" else attend_each)(pack, heads)

    def attend_tree(self, pack: Pack, tree: Tree, heads: Heads) -> Tensor:
        return (attend_tree_varlen if self.paths.packing == "varlen" else attend_tree_each)(pack, tree, heads)

    def tree_of(self, pack: Pack) -> Tree | None:
        """None where the pack runs flat. With dropout it does, or sequences would share their masks."""
        return pack.tree if self.paths.prefix_trees and not self._is_dropping else None

    def layout(self, pack: Pack) -> tuple[Tensor, Tensor, Attend]:
        """The ids and positions that are computed, and the attention over them."""
        if (tree := self.tree_of(pack)) is None:
            return pack.ids, pack.positions, partial(self.attend, pack)
        return tree.ids, tree.positions, partial(self.attend_tree, pack, tree)

    def places(self, pack: Pack, tokens: Tensor) -> Tensor:
        """Where some of the pack's tokens are in its layout."""
        return tree.places[tokens] if (tree := self.tree_of(pack)) else tokens

    @contextmanager
    def _reading_packs(self) -> Iterator[None]:
        with own_attention(self.model.config), own_rotary(self.model) if self.paths.rotary_kernel else nullcontext():
            yield

    def run_backbone(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        with self._reading_packs():
            inputs = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False, "attend": attend}
            return self.model.base_model(**inputs)[0].squeeze(0)

    def hidden_states(self, pack: Pack) -> Tensor:
        if self.paths.packing != "plain":
            return self.run_backbone(*self.layout(pack)).index_select(0, self.places(pack, pack.reads))
        ids, mask = pack.padded()
        return self.model.base_model(input_ids=ids, attention_mask=mask.long(), use_cache=False)[0][mask][pack.reads]

    def recompute(self, count: int) -> None:
        """The first `count` layers keep only their input for backward."""
        for layer in layers_of(self.model)[:count]:
            layer.forward = partial(self._recomputed, layer.forward)

    def _recomputed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)

        def layer(*args: Any) -> Any:
            with self._reading_packs() if "attend" in kwargs else nullcontext():
                return forward(*args, **kwargs)

        if self.spec.zero_stage < 3:
            return checkpoint(layer, *args, use_reentrant=False)
        # The other kind recomputes in the midst of a module's backward, and ZeRO-3 then releases that module's
        # weights. This kind gives no gradients unless its input wants some.
        return checkpoint(layer, args[0].requires_grad_(), *args[1:], use_reentrant=True)


class LanguageModel(PackedModel):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]
        self.temperature = 1.0

    @property
    def head(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    def logits(self, hidden: Tensor) -> Tensor:
        """For decoding, with no gradients."""
        return head_logits(hidden, self.head.weight, self.head.bias)

    def forward(self, work: Pack | Callable[[], Any], with_entropy: bool = False) -> Any:
        """`TokenScores` for a pack. The decoder passes a function instead, to run inside ZeRO-3's hooks."""
        if not isinstance(work, Pack):
            return work()
        if self.paths.sliced_head:
            hidden = self.hidden_states(work)
            logprobs, entropy = self._sliced_scores(hidden, work, with_entropy)
        else:
            ids, mask = work.padded()
            output = self.model(input_ids=ids, attention_mask=mask.long(), use_cache=False, output_hidden_states=True)
            hidden, logits = (states[mask][work.reads] for states in (output.hidden_states[-1], output.logits))
            logprobs, entropy = whole_logprobs(logits, work.targets, self.vocabulary, self.temperature)
        return TokenScores(logprobs, entropy, hidden.detach())

    def _sliced_scores(self, hidden: Tensor, pack: Pack, with_entropy: bool) -> list[Tensor]:
        tree, targets = self.tree_of(pack), pack.targets
        if tree:
            hidden, targets = hidden.index_select(0, tree.distinct_outputs), targets[tree.distinct_outputs]
        head, distribution = (self.head.weight, self.head.bias), (self.vocabulary, self.temperature)
        scores = SlicedLogprobs.apply(hidden, *head, targets, *distribution, with_entropy)
        return [own.index_select(0, tree.output_places) if tree else own for own in scores]


class Float32Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input.float(), self.weight.float())


def log_odds(logits: Tensor, label: int) -> Tensor:
    """Of one label against all others; a single output is a score already."""
    if logits.shape[1] == 1:
        return logits[:, 0]
    return logits[:, label] - torch.cat([logits[:, :label], logits[:, label + 1 :]], 1).logsumexp(1)


class ValueModel(PackedModel):
    """A causal backbone with a linear head: reward models and critics."""

    def __init__(self, model: PreTrainedModel, head: Tensor, label: int = 0) -> None:
        super().__init__(model)
        self.v_head = Float32Linear(head.shape[1], head.shape[0], bias=False, device="meta")
        self.v_head.weight = nn.Parameter(head)
        self.label = label

    def forward(self, pack: Pack) -> Tensor:
        return log_odds(self.v_head(self.hidden_states(pack)), self.label)


class Classifier(PackedModel):
    """Any other sequence classifier, such as an encoder: one score for each sequence."""

    def __init__(self, model: PreTrainedModel, label: int) -> None:
        super().__init__(model)
        self.label = label

    def forward(self, pack: Pack) -> Tensor:
        ids, mask = pack.padded(self.model.config.pad_token_id or 0)
        return log_odds(self.model(input_ids=ids, attention_mask=mask.long()).logits.float(), self.label)
