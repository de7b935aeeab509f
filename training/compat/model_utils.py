"""DeepSpeed-Chat's model helpers, for scripts that import them. Nothing in dschat uses this module."""

from functools import partial
from types import MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from dschat.compat.critic_model import CriticModel as CriticModel
from dschat.utils.engine import zero
from dschat.utils.job.ranks import DTYPES
from dschat.utils.model.files.loading import load_mapped, place, wrap_loaded
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import Tokenizer, vocabulary_size
from dschat.utils.model.logprobs import keep_logits_in_float32
from dschat.utils.model.packed import PackedModel, ValueModel
from dschat.utils.model.recomputing import recomputed
from dschat.utils.model.reward_reader import RewardReader
from dschat.utils.model.spec import Head, ModelSpec, Tuning

CPU = torch.device("cpu")
# The type and offload of each model that was sharded as it loaded, which adapters that come later must match.
SHARDED_BY: WeakKeyDictionary[nn.Module, tuple[torch.dtype, bool]] = WeakKeyDictionary()


def packed_view(model: Any, to_save: bool = False) -> PackedModel:
    """Of any model that a script may hold, on an engine or not."""
    module = getattr(model, "module", model)
    return module if isinstance(module, PackedModel) else (wrap_loaded if to_save else PackedModel)(module)


def _load(
    source: ModelSource, head: Head, tokenizer: Tokenizer, dropout: float | None, record: dict[str, Any]
) -> PackedModel:
    spec = ModelSpec(
        "model", source, head, vocabulary_size(tokenizer), Tuning(""), dropout, record=source.record | record
    )
    return load_mapped(spec, torch.float32, CPU)


def _recomputed_call(call: partial[Any], *args: Any) -> Any:
    return recomputed(partial(call.func, *call.args), args, call.keywords, is_sharded=True)


def _enable_reentrant_checkpoints(self: Any, gradient_checkpointing_kwargs: Any = None) -> None:
    type(self).gradient_checkpointing_enable(self, gradient_checkpointing_kwargs or {"use_reentrant": True})
    for layer in self.modules() if not gradient_checkpointing_kwargs else ():
        if isinstance(layer, GradientCheckpointingLayer):  # its own would drop the gradients of keyword arguments
            layer._gradient_checkpointing_func = _recomputed_call


def _place(model: nn.Module, backbone: PreTrainedModel, ds_config: Any) -> None:
    """A ZeRO-3 configuration with its batch size set is about to be used, and the model may not fit on one card."""
    settings = ds_config.get("zero_optimization", {}) if isinstance(ds_config, dict) else {}
    if settings.get("stage") == 3:  # see `recomputed`
        vars(backbone)["gradient_checkpointing_enable"] = MethodType(_enable_reentrant_checkpoints, backbone)
    if settings.get("stage") != 3 or "train_batch_size" not in ds_config or not torch.distributed.is_initialized():
        return place(model, torch.float32, CPU)
    dtype = next((DTYPES[name] for name in DTYPES if ds_config.get(name, {}).get("enabled")), torch.float32)
    SHARDED_BY[backbone] = dtype, settings.get("offload_param", {}).get("device") == "cpu"
    zero.shard(model, *SHARDED_BY[backbone])


def create_hf_model(
    model_class: Any, model_name_or_path: str, tokenizer: Tokenizer, ds_config: Any = None,
    rlhf_training: bool = False, dropout: float | None = None,
) -> PreTrainedModel:  # fmt: skip
    """Always with its weights: sharded already for ZeRO-3, and otherwise in fp32 on CPU."""
    model = _load(ModelSource(str(model_name_or_path), "model_name_or_path"), "language", tokenizer, dropout, {}).model
    if model_class.__name__ == "AutoModel":
        model = model.base_model
    elif not hasattr(model, "model"):  # scripts reach the backbone by the name that OPT and Llama give it
        vars(model)["model"] = model.base_model
    _place(model, model, ds_config)
    return model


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
    critic.spec, critic.tokenizer, critic.eos_token_id = loaded.spec, tokenizer, tokenizer.eos_token_id
    _place(critic, critic.model, ds_config)
    return critic.eval()


def causal_lm_model_to_fp32_loss(model: PreTrainedModel) -> None:
    """Those from `create_hf_model` have fp32 logits, and so an fp32 loss, already."""
    keep_logits_in_float32(model.get_output_embeddings())
