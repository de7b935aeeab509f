"""A value model that takes DeepSpeed-Chat's padded batches."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from dschat.step2_reward_model.main import compared_positions, pair_loss
from dschat.utils.config import EOT_TOKEN
from dschat.utils.data.tokenizing import common_prefix
from dschat.utils.engine.frozen import Frozen
from dschat.utils.model.families import text_config
from dschat.utils.model.files.tokenizer import Tokenizer, decode, encode
from dschat.utils.model.packed import ValueModel
from dschat.utils.packing import Pack


def _real_tokens(input_ids: Tensor, attention_mask: Tensor) -> list[list[int]]:
    return [ids[kept].tolist() for ids, kept in zip(input_ids.cpu(), attention_mask.cpu().bool(), strict=True)]


def _scored_part(model: Any, text: list[int]) -> list[int]:
    """Without a closing EOS, or the literal that scripts close a text with, unless the model was trained on that."""
    eos = getattr(model, "eos_token_id", text_config(model.model.config).eos_token_id)
    if len(text) > 1 and text[-1] in (eos if isinstance(eos, list) else [eos]):
        return text[:-1]
    if hasattr(model, "tokenizer") and model.spec.source.record.get("closing_text") == "":
        for start in range(len(text) - 1, max(0, len(text) - len(EOT_TOKEN) - 1), -1):
            if (tail := decode(model.tokenizer, text[start:], with_special_tokens=True)).endswith(EOT_TOKEN):
                return text[:start] + encode(model.tokenizer, tail.removesuffix(EOT_TOKEN), add_special_tokens=False)
    return text


def forward_value(
    self: Any, input_ids: Tensor, attention_mask: Tensor, return_value_only: bool = False, prompt_length: int = 0,
    use_cache: bool = False,
) -> Any:  # fmt: skip
    """Values are 0 on padding. The score is read at the last real token before any closing EOS."""
    mask, texts = attention_mask.bool(), _real_tokens(input_ids, attention_mask)
    scored = [_scored_part(getattr(self, "module", self), text) for text in texts]
    retokenized = [part for part, text in zip(scored, texts, strict=True) if part != text[: len(part)]]
    pack = Pack.of(texts + retokenized, [range(len(text)) for text in texts + retokenized], input_ids.device)
    with self.ready() if isinstance(self, Frozen) else nullcontext():
        rows = self(pack).split(pack.counts)
    values = rows[0].new_zeros(mask.shape).masked_scatter(mask, torch.cat(rows[: len(texts)]))
    if return_value_only:
        return values
    places = [len(texts) + retokenized.index(part) if part in retokenized else n for n, part in enumerate(scored)]
    scores = [rows[place][len(part) - 1] for place, part in zip(places, scored, strict=True)]
    return {"values": values, "chosen_end_scores": torch.stack(scores)}


class CriticModel(ValueModel):
    eos_token_id: int | None
    tokenizer: Tokenizer
    forward_value = forward_value
    rwtransformer = rwtranrsformer = property(lambda self: self.model)  # the original has both spellings

    def forward(
        self, pack: Pack | Tensor | None = None, attention_mask: Tensor | None = None, use_cache: bool = False, *,
        input_ids: Tensor | None = None,
    ) -> Any:  # fmt: skip
        """Values for a pack. For ids, whose first half are the chosen rows: step 2's loss, and both halves' scores."""
        if isinstance(pack, Pack):
            return super().forward(pack)
        ids = input_ids if pack is None else pack
        if ids is None or attention_mask is None or len(ids) % 2:
            raise ValueError("The model takes input_ids and attention_mask: chosen rows, then as many rejected ones.")
        texts, pairs = [_scored_part(self, text) for text in _real_tokens(ids, attention_mask)], len(ids) // 2
        starts: Sequence[int] = [common_prefix(*pair) for pair in zip(texts[:pairs], texts[pairs:], strict=True)] * 2
        packed = Pack.of(texts, list(map(compared_positions, texts, starts)), ids.device)
        values = super().forward(packed).split(packed.counts)
        chosen, rejected = torch.stack([row[-1] for row in values]).split(pairs)
        loss = torch.stack(list(map(pair_loss, values[:pairs], values[pairs:]))).mean()
        return {"loss": loss, "chosen_mean_scores": chosen, "rejected_mean_scores": rejected}

    def gradient_checkpointing_enable(self, *settings: Any, **options: Any) -> None:
        self.model.gradient_checkpointing_enable(*settings, **options)

    def gradient_checkpointing_disable(self) -> None:
        self.model.gradient_checkpointing_disable()
