"""DeepSpeed-Chat's model helpers, for scripts that import them. Nothing in dschat uses this module."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dschat.utils.model.files.loading import load_mapped, place
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import Tokenizer, vocabulary_size
from dschat.utils.model.packed import PackedModel, ValueModel
from dschat.utils.model.reward_reader import RewardReader
from dschat.utils.model.spec import Head, ModelSpec, Tuning
from dschat.utils.packing import Pack

CPU = torch.device("cpu")


class CriticModel(ValueModel):
    eos_token_id: int | None

    def forward_value(
        self, input_ids: Tensor, attention_mask: Tensor, return_value_only: bool = False, prompt_length: int = 0
    ) -> Any:
        """Values are 0 on padding. The score is read at the last real token before any closing EOS."""
        mask = attention_mask.bool()
        texts = [ids[kept].tolist() for ids, kept in zip(input_ids, mask, strict=True)]
        pack = Pack.of(texts, [range(len(text)) for text in texts], input_ids.device)
        packed = self(pack)
        values = packed.new_zeros(mask.shape).masked_scatter(mask, packed)
        if return_value_only:
            return values
        closes = [len(text) > 1 and text[-1] == self.eos_token_id for text in texts]
        scores = [row[-1 - closed] for row, closed in zip(packed.split(pack.counts), closes, strict=True)]
        return {"values": values, "chosen_end_scores": torch.stack(scores)}


def _load(
    source: ModelSource, head: Head, tokenizer: Tokenizer, dropout: float | None, record: dict[str, Any]
) -> PackedModel:
    spec = ModelSpec(
        "model", source, head, vocabulary_size(tokenizer), Tuning(""), dropout, record=source.record | record
    )
    model = load_mapped(spec, torch.float32, CPU)
    place(model, torch.float32, CPU)
    return model


def create_hf_model(
    model_class: Any, model_name_or_path: str, tokenizer: Tokenizer, ds_config: Any = None,
    rlhf_training: bool = False, dropout: float | None = None,
) -> PreTrainedModel:  # fmt: skip
    """In fp32 on CPU, always with its weights; `deepspeed.initialize` then casts and shards it by `ds_config`."""
    model = _load(ModelSource(str(model_name_or_path), "model_name_or_path"), "language", tokenizer, dropout, {}).model
    return model.base_model if model_class.__name__ == "AutoModel" else model


def create_critic_model(
    model_name_or_path: str, tokenizer: Tokenizer, ds_config: Any, num_padding_at_beginning: int = 0,
    rlhf_training: bool = False, dropout: float | None = None, zero_stage: int = 0, compute_fp32_loss: bool = False,
) -> CriticModel:  # fmt: skip
    """With `rlhf_training`, the folder must hold a trained head; otherwise a missing one starts at random."""
    source = ModelSource(str(model_name_or_path), "model_name_or_path")
    closing_text = RewardReader(source, tokenizer).closing_text if rlhf_training else ""
    loaded = _load(source, "value", tokenizer, dropout, {"closing_text": closing_text})
    assert isinstance(loaded, ValueModel)
    critic = CriticModel(loaded.model, loaded.v_head.weight.data)
    critic.spec, critic.eos_token_id = loaded.spec, tokenizer.eos_token_id
    return critic.eval()
