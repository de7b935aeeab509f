"""DeepSpeed-Chat's model helpers, for scripts that import them."""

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
# This holds the dtype and offload of each model that was sharded as it loaded. Later adapters must match them.
SHARDED_BY: WeakKeyDictionary[nn.Module, tuple[torch.dtype, bool]] = WeakKeyDictionary()


def packed_view(model: Any, to_save: bool = False) -> PackedModel:
    """Returns the `PackedModel` in or around any model that a script may hold, on an engine or not."""
    module = getattr(model, "module", model)  # An engine holds its model as `module`.
    module = getattr(module, "wrapped", module)  # A `ScriptModule` holds its model as `wrapped`.
    if isinstance(module, PackedModel):
        return module
    return wrap_loaded(module) if to_save else PackedModel(module)


def _load(
    source: ModelSource, head: Head, tokenizer: Tokenizer, *, dropout: float | None, record: dict[str, Any]
) -> PackedModel:
    spec = ModelSpec(
        role="model",
        source=source,
        head=head,
        vocabulary=vocabulary_size(tokenizer),
        tuning=Tuning(""),
        dropout=dropout,
        record=source.record | record,
    )
    return load_mapped(spec, torch.float32, CPU)


def _recomputed_call(call: partial[Any], *args: Any) -> Any:
    """Stands in for a layer's checkpoint function. transformers has bound the layer's keyword arguments in `call`."""
    layer = partial(call.func, *call.args)
    return recomputed(layer, args, call.keywords, is_sharded=True)


def _enable_reentrant_checkpoints(self: Any, gradient_checkpointing_kwargs: Any = None) -> None:
    """Replaces `gradient_checkpointing_enable` under ZeRO-3, for the reason that `recomputed` gives."""
    enable = type(self).gradient_checkpointing_enable
    if gradient_checkpointing_kwargs:
        enable(self, gradient_checkpointing_kwargs)
        return
    enable(self, {"use_reentrant": True})
    for layer in self.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            # The function that transformers has set would drop the gradients of keyword arguments.
            layer._gradient_checkpointing_func = _recomputed_call


def _enabled_dtype(ds_config: dict[str, Any]) -> torch.dtype:
    for name, dtype in DTYPES.items():
        if ds_config.get(name, {}).get("enabled"):
            return dtype
    return torch.float32


def _place(model: nn.Module, backbone: PreTrainedModel, ds_config: Any) -> None:
    """Shards the model if ZeRO-3 is about to take it, as it may not fit on one card. Otherwise it stays on the CPU.

    A script sets the batch size in a configuration that it is about to use.
    """
    zero_settings = ds_config.get("zero_optimization", {}) if isinstance(ds_config, dict) else {}
    is_stage_3 = zero_settings.get("stage") == 3
    if is_stage_3:
        vars(backbone)["gradient_checkpointing_enable"] = MethodType(_enable_reentrant_checkpoints, backbone)
    if is_stage_3 and "train_batch_size" in ds_config and torch.distributed.is_initialized():
        dtype = _enabled_dtype(ds_config)
        offload = zero_settings.get("offload_param", {}).get("device") == "cpu"
        SHARDED_BY[backbone] = (dtype, offload)
        zero.shard(model, dtype, offload)
    else:
        place(model, torch.float32, CPU)


def create_hf_model(
    model_class: Any,
    model_name_or_path: str,
    tokenizer: Tokenizer,
    ds_config: Any = None,
    rlhf_training: bool = False,
    dropout: float | None = None,
) -> PreTrainedModel:
    """Loads a model, always with its weights: sharded already for ZeRO-3, and otherwise in fp32 on the CPU."""
    source = ModelSource(str(model_name_or_path), "model_name_or_path")
    model = _load(source, "language", tokenizer, dropout=dropout, record={}).model
    if model_class.__name__ == "AutoModel":
        model = model.base_model
    elif not hasattr(model, "model"):  # scripts reach the backbone by the name that OPT and Llama give it
        vars(model)["model"] = model.base_model
    _place(model, model, ds_config)
    return model


def create_critic_model(
    model_name_or_path: str,
    tokenizer: Tokenizer,
    ds_config: Any,
    num_padding_at_beginning: int = 0,
    rlhf_training: bool = False,
    dropout: float | None = None,
    zero_stage: int = 0,
    compute_fp32_loss: bool = False,
) -> CriticModel:
    """Loads a model with a value head.

    With `rlhf_training`, the folder must hold a trained head. Otherwise a missing one starts at random.
    """
    source = ModelSource(str(model_name_or_path), "model_name_or_path")
    closing_text = RewardReader(source, tokenizer).closing_text if rlhf_training else ""
    loaded = _load(source, "value", tokenizer, dropout=dropout, record={"closing_text": closing_text})
    assert isinstance(loaded, ValueModel)
    critic = CriticModel(loaded.model, loaded.v_head.weight.data)
    critic.spec = loaded.spec
    critic.tokenizer = tokenizer
    critic.eos_token_id = tokenizer.eos_token_id
    _place(critic, critic.model, ds_config)
    return critic.eval()


def causal_lm_model_to_fp32_loss(model: PreTrainedModel) -> None:
    """Gives a model fp32 logits, and so an fp32 loss. A model from `create_hf_model` has them already."""
    keep_logits_in_float32(model.get_output_embeddings())
