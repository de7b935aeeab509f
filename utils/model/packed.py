"""Stock transformers models behind one interface: a pack goes in, a number per read position comes out."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from dschat.utils.model.attention import Attend, Heads, attend_each, attend_varlen, own_attention, suits_flash
from dschat.utils.model.experts import experts_run_by
from dschat.utils.model.families import backbone_of, layers_of
from dschat.utils.model.logprobs import SlicedLogprobs, head_logits, soft_cap, whole_logprobs
from dschat.utils.model.recomputing import recomputed
from dschat.utils.model.recurrence.hooks import Recur, is_recurrent, own_recurrence
from dschat.utils.model.recurrence.strands import Strands
from dschat.utils.model.rope_switch import rope_switch, turned_as_long
from dschat.utils.model.rotary import own_rotary
from dschat.utils.model.spec import ModelSpec
from dschat.utils.model.tree_attention import attend_tree_each, attend_tree_varlen
from dschat.utils.overriding import overridden
from dschat.utils.packing import Pack, Tree, on_device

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
    own_experts: bool = False
    logit_scale: float = 1.0  # the model's logits are its head's times this,
    logit_cap: float = 0.0  # and then softly capped at this, unless it is 0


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
        self.rope_switch = rope_switch(model.config)
        self._recur: Recur | None = None  # of the pass that is under way
        self.is_decoding = False  # fusing changes the layers, so compiled ones run as written meanwhile
        self._is_dropping = False

    def train(self, mode: bool = True) -> Self:
        self._is_dropping = mode and has_dropout(self)
        return super().train(mode)

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def aside(self) -> dict[str, Tensor]:
        """Weights that are saved with the model, and never run. The model holds them, since scripts pass it alone."""
        return vars(self.model).setdefault("weights_aside", {})

    @property
    def backbone(self) -> PreTrainedModel:
        return backbone_of(self.model)

    def _takes_flash(self, heads: Heads) -> bool:
        return self.paths.packing == "varlen" and suits_flash(heads)

    def attend(self, pack: Pack, heads: Heads) -> Tensor:
        return (attend_varlen if self._takes_flash(heads) else attend_each)(pack, heads)

    def attend_tree(self, pack: Pack, tree: Tree, heads: Heads) -> Tensor:
        return (attend_tree_varlen if self._takes_flash(heads) else attend_tree_each)(pack, tree, heads)

    def _straddles_switch(self, pack: Pack) -> bool:
        return min(pack.lengths) <= self.rope_switch < max(pack.lengths)

    def tree_of(self, pack: Pack) -> Tree | None:
        """None where the pack runs flat, because sequences would share their dropout or their rope's angles."""
        runs_flat = self._is_dropping or self._straddles_switch(pack)
        return pack.tree if self.paths.prefix_trees and not runs_flat else None

    def layout(self, pack: Pack) -> tuple[Tensor, Tensor, Attend, Strands]:
        """The ids and positions that are computed, and the attention and recurrence over them."""
        if (tree := self.tree_of(pack)) is None:
            strands = Strands(pack.lengths, [-1] * len(pack.lengths), pack.ids.device)
            return pack.ids, pack.positions, partial(self.attend, pack), strands
        strands = Strands(tree.lengths, tree.parents, pack.ids.device)
        return tree.ids, tree.positions, partial(self.attend_tree, pack, tree), strands

    def places(self, pack: Pack, tokens: Tensor) -> Tensor:
        """Where some of the pack's tokens are in its layout."""
        return tree.places[tokens] if (tree := self.tree_of(pack)) else tokens

    @contextmanager
    def _reading_packs(self, recur: Recur | None) -> Iterator[None]:
        backbone = self.backbone
        with ExitStack() as stack:
            stack.enter_context(own_attention(backbone.config))
            if self.paths.rotary_kernel:
                stack.enter_context(own_rotary(backbone))
            if self.paths.own_experts:
                stack.enter_context(experts_run_by(backbone.config))
            if is_recurrent(backbone):
                assert recur, "Without `recur`, this model's states would run on from one sequence into the next."
                stack.enter_context(own_recurrence(backbone, recur))
            yield

    def run_backbone(self, ids: Tensor, positions: Tensor, attend: Attend, recur: Recur | None = None) -> Tensor:
        with self._reading_packs(recur), overridden(self, _recur=recur):
            inputs = {"input_ids": ids[None], "position_ids": positions[None], "use_cache": False, "attend": attend}
            return self.backbone(**inputs)[0].squeeze(0)

    def _rope_by_sequence(self, pack: Pack, is_padded: bool) -> AbstractContextManager[None]:
        if not self._straddles_switch(pack):
            return nullcontext()
        is_long = np.array(pack.lengths) > self.rope_switch
        by_token = is_long[:, None] if is_padded else is_long.repeat(pack.lengths)
        return turned_as_long(self.backbone, on_device(by_token, pack.ids.device))

    def hidden_states(self, pack: Pack) -> Tensor:
        with self._rope_by_sequence(pack, is_padded := self.paths.packing == "plain"):
            if not is_padded:
                return self.run_backbone(*self.layout(pack)).index_select(0, self.places(pack, pack.reads))
            ids, mask = pack.padded()
            return self.backbone(input_ids=ids, attention_mask=mask.long(), use_cache=False)[0][mask][pack.reads]

    def recompute(self, count: int) -> None:
        """The first `count` layers keep only their input for backward."""
        for layer in layers_of(self.model)[:count]:
            layer.forward = partial(self._recomputed, layer.forward)

    def _recomputed(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)

        recur = self._recur

        def layer(*args: Any, **kwargs: Any) -> Any:
            with self._reading_packs(recur) if "attend" in kwargs else nullcontext():
                return forward(*args, **kwargs)

        return recomputed(layer, args, kwargs, is_sharded=self.spec.zero_stage == 3)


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
        return self.scaled_and_capped(head_logits(hidden, self.head.weight, self.head.bias))

    def scaled_and_capped(self, logits: Tensor) -> Tensor:
        """The head's logits become the model's, in place."""
        scale, cap = self.paths.logit_scale, self.paths.logit_cap
        return soft_cap(logits if scale == 1 else logits.mul_(scale), cap)

    def forward(self, work: Pack | Callable[[], Any], with_entropy: bool = False) -> Any:
        """`TokenScores` for a pack. The decoder passes a function instead, to run inside ZeRO-3's hooks."""
        if not isinstance(work, Pack):
            return work()
        if self.paths.sliced_head:
            hidden = self.hidden_states(work)
            logprobs, entropy = self._sliced_scores(hidden, work, with_entropy)
        else:
            ids, mask = work.padded()
            with self._rope_by_sequence(work, is_padded=True):
                inputs = {"input_ids": ids, "attention_mask": mask.long(), "use_cache": False}
                output = self.model(**inputs, output_hidden_states=True)
            hidden, logits = (states[mask][work.reads] for states in (output.hidden_states[-1], output.logits))
            logprobs, entropy = whole_logprobs(logits, work.targets, self.vocabulary, self.temperature)
        return TokenScores(logprobs, entropy, hidden.detach())

    def _sliced_scores(self, hidden: Tensor, pack: Pack, with_entropy: bool) -> list[Tensor]:
        tree, targets = self.tree_of(pack), pack.targets
        if tree:
            hidden, targets = hidden.index_select(0, tree.distinct_outputs), targets[tree.distinct_outputs]
        # A scale before the cap is the same as a smaller cap before the scale, which then joins the temperature.
        temperature, cap = (own / self.paths.logit_scale for own in (self.temperature, self.paths.logit_cap))
        head = self.head.weight, self.head.bias
        scores = SlicedLogprobs.apply(hidden, *head, targets, self.vocabulary, temperature, with_entropy, cap)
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
