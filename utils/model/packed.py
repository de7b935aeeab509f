"""Stock transformers models behind one interface: a pack goes in, a number per read position comes out."""

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from dschat.utils.model.attention import Attend, Heads, attend_each, attend_varlen, packed_attention, suits_flash
from dschat.utils.model.experts import experts_run_by
from dschat.utils.model.families import backbone_of, layers_of
from dschat.utils.model.host_inputs import saved_on_host
from dschat.utils.model.logprobs import SlicedLogprobs, head_logits, soft_cap, whole_logprobs
from dschat.utils.model.recomputing import recomputed
from dschat.utils.model.recurrence.hooks import Recur, is_recurrent, packed_recurrence
from dschat.utils.model.recurrence.segments import Segments
from dschat.utils.model.rope_switch import long_rope_for, rope_switch
from dschat.utils.model.rotary import rotary_by_kernel
from dschat.utils.model.spec import ModelSpec
from dschat.utils.model.tiles import feed_forward_blocks, in_tiles
from dschat.utils.model.tree_attention import attend_tree_each, attend_tree_varlen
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
    grouped_experts: bool = False
    fla: bool = False  # whether delta nets run on the kernels of that package
    logit_scale: float = 1.0  # the model's logits are its head's times this,
    logit_cap: float = 0.0  # and then softly capped at this, unless it is 0


class TokenScores(NamedTuple):
    logprobs: Tensor  # [outputs]
    entropy: Tensor  # [outputs]; zeros unless asked for
    hidden: Tensor  # [outputs, width], detached


class Shards(Protocol):
    """Runs a model whose weights stay spread over the ranks."""

    holds_head: bool

    def run_backbone(self, ids: Tensor, positions: Tensor, attend: Attend, recur: Recur | None) -> Tensor: ...
    def head_logits(self, hidden: Tensor) -> Tensor: ...


def has_dropout(model: nn.Module) -> bool:
    rates = (item for part in model.modules() for item in vars(part).items() if isinstance(item[1], float))
    return any(rate and re.search("^p$|drop", name) for name, rate in rates)


class PackedModel(nn.Module):
    """A transformers model that reads packs, by whichever fast paths it has passed the check for."""

    spec: ModelSpec  # what it was loaded from

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.paths = Paths()
        self.rope_switch = rope_switch(model.config)
        self._recur: Recur | None = None  # of the pass that is under way
        self.is_decoding = False  # fusing changes the layers, so compiled ones run as written meanwhile
        self.shards: Shards | None = None  # while it decodes on those
        self._is_dropping = False

    def train(self, mode: bool = True) -> Self:
        self._is_dropping = mode and has_dropout(self)
        return super().train(mode)

    @contextmanager
    def decoding(self) -> Iterator[None]:
        self.eval()
        self.is_decoding = True
        try:
            yield
        finally:
            self.is_decoding = False

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def unread_weights(self) -> dict[str, Tensor]:
        """Weights that are saved with the model, and never run. The model holds them, since scripts pass it alone."""
        return vars(self.model).setdefault("unread_weights", {})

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

    def layout(self, pack: Pack) -> tuple[Tensor, Tensor, Attend, Segments]:
        """The ids and positions that are computed, and the attention and recurrence over them."""
        tree = self.tree_of(pack)
        if tree is None:
            segments = Segments(pack.lengths, [-1] * len(pack.lengths), pack.ids.device, self.paths.fla)
            return pack.ids, pack.positions, partial(self.attend, pack), segments
        segments = Segments(tree.lengths, tree.parents, pack.ids.device, self.paths.fla)
        return tree.ids, tree.positions, partial(self.attend_tree, pack, tree), segments

    def places(self, pack: Pack, tokens: Tensor) -> Tensor:
        """Where some of the pack's tokens are in its layout."""
        tree = self.tree_of(pack)
        return tree.places[tokens] if tree else tokens

    @contextmanager
    def _reading_packs(self, recur: Recur | None) -> Iterator[None]:
        backbone = self.backbone
        with ExitStack() as stack:
            stack.enter_context(packed_attention(backbone.config))
            if self.paths.rotary_kernel:
                stack.enter_context(rotary_by_kernel(backbone))
            if self.paths.grouped_experts:
                stack.enter_context(experts_run_by(backbone.config))
            if is_recurrent(backbone):
                assert recur, "Without `recur`, this model's states would run on from one sequence into the next."
                stack.enter_context(packed_recurrence(backbone, recur))
            yield

    def run_backbone(self, ids: Tensor, positions: Tensor, attend: Attend, recur: Recur | None = None) -> Tensor:
        """The last hidden states of some tokens, which `attend` and `recur` mix."""
        if self.shards:
            return self.shards.run_backbone(ids, positions, attend, recur)
        return self.run_layers(ids, positions, attend, recur)

    def run_layers(self, ids: Tensor, positions: Tensor, attend: Attend, recur: Recur | None) -> Tensor:
        self._recur = recur
        try:
            with self._reading_packs(recur):
                output = self.backbone(
                    input_ids=ids[None], position_ids=positions[None], use_cache=False, attend=attend
                )
        finally:
            self._recur = None
        return output[0].squeeze(0)

    def _rope_by_sequence(self, pack: Pack, is_padded: bool) -> AbstractContextManager[None]:
        if not self._straddles_switch(pack):
            return nullcontext()
        is_long = np.array(pack.lengths) > self.rope_switch
        by_token = is_long[:, None] if is_padded else is_long.repeat(pack.lengths)
        return long_rope_for(self.backbone, on_device(by_token, pack.ids.device))

    def hidden_states(self, pack: Pack) -> Tensor:
        is_padded = self.paths.packing == "plain"
        with self._rope_by_sequence(pack, is_padded):
            if not is_padded:
                return self.run_backbone(*self.layout(pack)).index_select(0, self.places(pack, pack.reads))
            ids, mask = pack.padded()
            return self.backbone(input_ids=ids, attention_mask=mask.long(), use_cache=False)[0][mask][pack.reads]

    def recompute(self, count: int, offload_inputs: bool = False) -> None:
        """The first `count` layers keep only their input for backward, and with `offload_inputs` in host RAM."""
        for layer in layers_of(self.model)[:count]:
            layer.forward = partial(self._recomputed, layer.forward, offload_inputs)

    def _recomputed(self, forward: Callable[..., Any], offloads: bool, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)

        recur = self._recur

        def layer(*args: Any, **kwargs: Any) -> Any:
            with self._reading_packs(recur) if "attend" in kwargs else nullcontext():
                return forward(*args, **kwargs)

        with saved_on_host(args[0]) if offloads else nullcontext():
            return recomputed(layer, args, kwargs, is_sharded=self.spec.zero_stage == 3)

    def tile(self, tile_tokens: int) -> list[nn.Module]:
        """Makes the feed-forward blocks take at most so many tokens at a time, and returns those blocks.

        Only the check of packing has shown that they treat each token alone.
        """
        if not tile_tokens or self.paths.packing == "plain":
            return []
        blocks = feed_forward_blocks(layers_of(self.model))
        for block in blocks:
            block.forward = partial(self._tiled, block.forward, tile_tokens)
        return blocks

    def _tiled(self, forward: Callable[..., Any], tile_tokens: int, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or self.is_decoding or hidden.shape[-2] <= tile_tokens:
            return forward(hidden, *args, **kwargs)

        def block(tile: Tensor) -> Any:
            with experts_run_by(self.backbone.config) if self.paths.grouped_experts else nullcontext():
                return forward(tile)

        return in_tiles(block, hidden, tile_tokens)


class LanguageModel(PackedModel):
    """A causal language model, which gives the log-prob of the token after each position that is read."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.vocabulary: int = model.get_input_embeddings().weight.shape[0]

    @property
    def head(self) -> nn.Linear:
        return self.model.get_output_embeddings()

    def logits(self, hidden: Tensor) -> Tensor:
        """The logits for decoding, with no gradients."""
        if self.shards and self.shards.holds_head:
            return self.scaled_and_capped(self.shards.head_logits(hidden))
        return self.scaled_and_capped(head_logits(hidden, self.head.weight, self.head.bias))

    def scaled_and_capped(self, logits: Tensor) -> Tensor:
        """The head's logits become the model's, in place."""
        if self.paths.logit_scale != 1:
            logits.mul_(self.paths.logit_scale)
        return soft_cap(logits, self.paths.logit_cap)

    def forward(self, work: Pack | Callable[[], Any], with_entropy: bool = False, temperature: float = 1.0) -> Any:
        """`TokenScores` for a pack. The sampler passes a function instead, to run inside ZeRO-3's hooks."""
        if not isinstance(work, Pack):
            return work()
        if self.paths.sliced_head:
            hidden = self.hidden_states(work)
            logprobs, entropy = self._sliced_scores(hidden, work, with_entropy, temperature)
        else:
            ids, mask = work.padded()
            with self._rope_by_sequence(work, is_padded=True):
                inputs = {"input_ids": ids, "attention_mask": mask.long(), "use_cache": False}
                output = self.model(**inputs, output_hidden_states=True)
            hidden = output.hidden_states[-1][mask][work.reads]
            logits = output.logits[mask][work.reads]
            logprobs, entropy = whole_logprobs(logits, work.targets, self.vocabulary, temperature)
        return TokenScores(logprobs, entropy, hidden.detach())

    def _sliced_scores(self, hidden: Tensor, pack: Pack, with_entropy: bool, temperature: float) -> list[Tensor]:
        tree = self.tree_of(pack)
        targets = pack.targets
        if tree:
            hidden = hidden.index_select(0, tree.distinct_outputs)
            targets = targets[tree.distinct_outputs]
        # A scale before the cap is the same as a smaller cap before the scale, which then joins the temperature.
        temperature /= self.paths.logit_scale
        cap = self.paths.logit_cap / self.paths.logit_scale
        head = self.head
        scores = SlicedLogprobs.apply(
            hidden, head.weight, head.bias, targets, self.vocabulary, temperature, with_entropy, cap
        )
        if tree:
            return [score.index_select(0, tree.output_places) for score in scores]
        return list(scores)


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
