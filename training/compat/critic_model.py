"""A value model that takes DeepSpeed-Chat's padded batches."""

from typing import Any

import torch
from torch import Tensor

from dschat.step2_reward_model.main import compared_positions, pair_loss
from dschat.utils.configs import EOT_TOKEN
from dschat.utils.data.tokenizing import common_prefix
from dschat.utils.model.families import text_config
from dschat.utils.model.files.tokenizer import Tokenizer, decode, encode
from dschat.utils.model.packed import ValueModel
from dschat.utils.packing import Pack


def _real_tokens(input_ids: Tensor, attention_mask: Tensor) -> list[list[int]]:
    """Returns each row of a padded batch without its padding."""
    rows = zip(input_ids.cpu(), attention_mask.cpu().bool(), strict=True)
    return [ids[is_real].tolist() for ids, is_real in rows]


def _scored_part(model: Any, text: list[int]) -> list[int]:
    """Returns a text without its closing EOS.

    The literal that scripts close a text with is dropped too, unless the model was trained on it.
    """
    eos = getattr(model, "eos_token_id", text_config(model.model.config).eos_token_id)
    eos_ids = eos if isinstance(eos, list) else [eos]
    if len(text) > 1 and text[-1] in eos_ids:
        return text[:-1]
    if hasattr(model, "tokenizer") and model.spec.source.record.get("closing_text") == "":
        return _without_closing_literal(model.tokenizer, text)
    return text


def _without_closing_literal(tokenizer: Tokenizer, text: list[int]) -> list[int]:
    """Drops `EOT_TOKEN` from the end of a text. What shared a token with its start is tokenized again."""
    earliest = max(1, len(text) - len(EOT_TOKEN))  # The literal has at most a token for each character.
    for start in reversed(range(earliest, len(text))):
        tail = decode(tokenizer, text[start:], with_special_tokens=True)
        if tail.endswith(EOT_TOKEN):
            remainder = tail.removesuffix(EOT_TOKEN)
            return text[:start] + encode(tokenizer, remainder, add_special_tokens=False)
    return text


def forward_value(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor,
    return_value_only: bool = False,
    prompt_length: int = 0,
    use_cache: bool = False,
) -> Any:
    """Returns each token's value, which is 0 on padding, and each row's score.

    The score is read at the last real token before any closing EOS.
    """
    module = getattr(model, "module", model)
    texts = _real_tokens(input_ids, attention_mask)
    scored_parts = [_scored_part(module, text) for text in texts]
    # A scored part that is no prefix of its text needs a sequence of its own.
    retokenized = [part for part, text in zip(scored_parts, texts, strict=True) if part != text[: len(part)]]
    sequences = texts + retokenized
    pack = Pack.of(sequences, [range(len(tokens)) for tokens in sequences], input_ids.device)
    sequence_values = model(pack).split(pack.counts)

    mask = attention_mask.bool()
    real_values = torch.cat(sequence_values[: len(texts)])
    values = real_values.new_zeros(mask.shape).masked_scatter(mask, real_values)
    if return_value_only:
        return values
    scores = []
    for row, part in enumerate(scored_parts):
        sequence = row
        if part in retokenized:
            sequence = len(texts) + retokenized.index(part)
        scores.append(sequence_values[sequence][len(part) - 1])
    return {"values": values, "chosen_end_scores": torch.stack(scores)}


class CriticModel(ValueModel):
    """A value model with the methods of DeepSpeed-Chat's `RewardModel`."""

    eos_token_id: int | None
    tokenizer: Tokenizer
    forward_value = forward_value
    rwtransformer = property(lambda self: self.model)
    rwtranrsformer = rwtransformer  # DeepSpeed-Chat has both spellings.

    def forward(
        self,
        pack: Pack | Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_cache: bool = False,
        *,
        input_ids: Tensor | None = None,
    ) -> Any:
        """Returns the values of a pack. For padded ids, it returns step 2's loss and the scores of both halves.

        The first half of the ids are the chosen rows, and the second half the rejected ones.
        """
        if isinstance(pack, Pack):
            return super().forward(pack)
        ids = input_ids if pack is None else pack
        if ids is None or attention_mask is None or len(ids) % 2:
            raise ValueError("The model takes input_ids and attention_mask: chosen rows, then as many rejected ones.")
        texts = [_scored_part(self, text) for text in _real_tokens(ids, attention_mask)]
        pairs = len(ids) // 2
        prefixes = [common_prefix(texts[pair], texts[pairs + pair]) for pair in range(pairs)]
        positions = [compared_positions(text, prefix) for text, prefix in zip(texts, prefixes * 2, strict=True)]
        packed = Pack.of(texts, positions, ids.device)
        values = super().forward(packed).split(packed.counts)

        scores = torch.stack([row[-1] for row in values])
        chosen_scores, rejected_scores = scores.split(pairs)
        losses = [pair_loss(values[pair], values[pairs + pair]) for pair in range(pairs)]
        return {
            "loss": torch.stack(losses).mean(),
            "chosen_mean_scores": chosen_scores,
            "rejected_mean_scores": rejected_scores,
        }

    def gradient_checkpointing_enable(self, *settings: Any, **options: Any) -> None:
        self.model.gradient_checkpointing_enable(*settings, **options)

    def gradient_checkpointing_disable(self) -> None:
        self.model.gradient_checkpointing_disable()
