"""Builds a model whose weights are still mapped from its files, so that placing it can go piece by piece."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from dschat.utils import log
from dschat.utils.errors import UserError, brief
from dschat.utils.model import faster_layers, lora
from dschat.utils.model.experts import has_experts
from dschat.utils.model.families import is_wrapper, output_width, text_config
from dschat.utils.model.files import quantized, towers
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.four_bit import move_four_bit_layers
from dschat.utils.model.logprobs import keep_logits_in_float32
from dschat.utils.model.merging import merge_adapters
from dschat.utils.model.packed import Classifier, LanguageModel, PackedModel, ValueModel
from dschat.utils.model.spec import ModelSpec

BACKBONE_PREFIX = r"^rwtranr?sformer\."  # Older DeepSpeed-Chat checkpoints have the extra r.
NEW_ENDING_BOLDNESS = 2.0  # A new EOS's row starts this many times as far from the mean as the old EOS's.
AUTO_CLASSES = {
    "language": AutoModelForCausalLM,
    "value": AutoModel,
    "classifier": AutoModelForSequenceClassification,
}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silences transformers, which would call a value head unexpected, and warn of slow layers that only
    the start-up check runs."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _config(spec: ModelSpec) -> transformers.PreTrainedConfig:
    """Returns a copy of the model's config, with the dropout that the run asks for."""
    config = copy.deepcopy(spec.source.config)
    if spec.dropout is not None:
        for name, value in text_config(config).to_dict().items():
            if re.search("dropout|pdrop", name) and type(value) in (int, float):
                setattr(text_config(config), name, spec.dropout)
    return config


def _model_class(spec: ModelSpec) -> Any:
    """A model's own code often registers only the language model, whose backbone a value model then takes."""
    source = spec.source
    if spec.head == "value" and source.has_custom_code and "AutoModel" not in source.settings["auto_map"]:
        return type(_from_config(replace(spec, head="language")).base_model)
    if spec.head == "language" and is_wrapper(source.config):
        return transformers.AutoModelForImageTextToText
    return AUTO_CLASSES[spec.head]


def _from_config(spec: ModelSpec, **options: Any) -> PreTrainedModel:
    """Builds the transformers model on the meta device."""
    model_class = _model_class(spec)
    with torch.device("meta"), quiet_transformers():
        if issubclass(model_class, PreTrainedModel):
            return model_class(_config(spec))
        try:
            return model_class.from_config(_config(spec), trust_remote_code=spec.source.trust_remote_code, **options)
        except ValueError as error:
            raise UserError(f"{spec.source.label} cannot be the {spec.role}: {brief(error)}") from None


def _four_bit_options(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> dict[str, Any]:
    """Returns the arguments with which `from_pretrained` quantizes the weights to 4 bits."""
    config = spec.source.base.config
    quantization = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    if is_wrapper(config):
        quantization.llm_int8_skip_modules = ["lm_head", *towers.tower_names(_from_config(spec))]
    # Experts may not fit the card until they are quantized.
    first_device = "cpu" if has_experts(config) else device
    return {"dtype": dtype, "quantization_config": quantization, "device_map": {"": first_device}}


def _require_all_weights(spec: ModelSpec, report: dict[str, Any]) -> None:
    """Refuses a model whose loading report has a weight that is missing or has the wrong shape."""
    label = spec.source.base.label
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{label} lacks {len(missing)} of the {spec.role}'s weights, such as {missing[0]}.")
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise UserError(f"{label}: {name} has shape {list(stored)}, but config.json asks for {list(wanted)}.")


def _pretrained(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    """Loads the transformers model, without any adapter."""
    source = spec.source.base
    stored = {name: tensor.to("meta") for name, tensor in source.tensors().items()}
    if spec.four_bit:
        options = _four_bit_options(spec, dtype, device)
    else:
        # Asking for the stored type leaves every tensor a view of the mapped file.
        options = {"dtype": source.stored_dtype, **quantized.dequantizing_options(source)}
    if source.kind == "value":
        options["key_mapping"] = {BACKBONE_PREFIX: ""}
    try:
        with quiet_transformers():
            model, report = _model_class(spec).from_pretrained(
                source.name,
                revision=source.revision,
                config=_config(spec),
                trust_remote_code=source.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                # On a card, transformers would fetch layers from the hub and swap them in unchecked.
                use_kernels=False,
                **options,
            )
    except (OSError, ValueError) as error:
        raise UserError(f"{source.label} does not load as the {spec.role}: {brief(error)}") from None
    quantized.require_scales(source, stored, report["unexpected_keys"])
    _require_all_weights(spec, report)
    if source.quantization in quantized.DEQUANTIZED:
        # Otherwise transformers 5.17 would try to undo the dequantizing when the model is saved.
        model._weight_conversions = None
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Otherwise bitsandbytes would repack the weights for inference only.
            module.support_avx512bf16_for_cpu = False
    move_four_bit_layers(model, device)
    return model


def _value_head(spec: ModelSpec) -> Tensor:
    """Returns the value head's weight from the model's files, or a fresh one if they have none."""
    source = spec.source
    tensors = source.base.tensors()
    if source.adapter:
        tensors = tensors | source.tensors()
    stored = [tensor for name, tensor in tensors.items() if re.search(r"(^|\.)(v_head|score)\.weight$", name)]
    if not stored:
        return nn.Linear(output_width(source.config), 1, bias=False).weight.data
    head = stored[-1].float()
    if len(head) > 1 and spec.tuning:
        # A critic has one output. For two labels this is exactly the log-odds.
        mean_of_others = (head.sum(0) - head[spec.label]) / (len(head) - 1)
        return head[spec.label, None] - mean_of_others
    return head


def _grow_embeddings(model: PreTrainedModel, vocabulary: int) -> None:
    """New rows start as the mean row, which is the same on every rank and in every copy."""
    rows = len(model.get_input_embeddings().weight)
    if vocabulary > rows:
        with quiet_transformers():
            model.resize_token_embeddings(vocabulary, pad_to_multiple_of=8, mean_resizing=False)
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
            if layer is not None:
                layer.weight.data[rows:] = layer.weight.data[:rows].mean(0, dtype=torch.float32)


def _start_new_ending(head: nn.Linear, token: int, former: int) -> None:
    """Starts the head's row for a new EOS as a bolder copy of the `former` EOS's row.

    A frozen mean row can never have the top logit. The copy has it wherever the former EOS would have
    had it, so adapters alone can learn where to end.
    """
    for parameter in head.parameters():
        rows = parameter.data.clone()
        mean = parameter.data.mean(0, dtype=torch.float32)
        rows[token] = mean + NEW_ENDING_BOLDNESS * (rows[former] - mean)
        parameter.data = rows


def _with_head(spec: ModelSpec, model: PreTrainedModel, value_head: Tensor | None) -> PackedModel:
    """Wraps the model in the class for its kind of head."""
    if spec.head == "classifier":
        linears = [module for module in model.modules() if isinstance(module, nn.Linear)]
        keep_logits_in_float32(linears[-1])
    else:
        keep_logits_in_float32(model.get_output_embeddings())
    if value_head is not None:
        return ValueModel(model, value_head, spec.label)
    return LanguageModel(model) if spec.head == "language" else Classifier(model, spec.label)


def _add_adapters(model: PackedModel, dtype: torch.dtype, with_weights: bool) -> None:
    """Adds the saved or fresh adapters. A run that trains all the weights merges saved ones into them."""
    spec = model.spec
    if not spec.source.adapter:
        if spec.tuning and spec.tuning.lora_dim:
            lora.add_fresh_adapters(model, spec.tuning)
        return
    lora.add_saved_adapters(model, spec.source, with_weights)
    if spec.tuning and not spec.tuning.lora_dim:
        if with_weights:
            merge_adapters(model, dtype)
        lora.remove_adapters(model)
    elif spec.tuning and with_weights:
        rank = spec.source.adapter["r"]
        log.say(f"The {spec.role} continues the adapter in {spec.source.name}, with its rank {rank}, scale and layers.")


def _assemble(
    spec: ModelSpec, model: PreTrainedModel, *, value_head: Tensor | None, dtype: torch.dtype, with_weights: bool
) -> PackedModel:
    """Turns a transformers model into the model that `spec` describes."""
    _grow_embeddings(model, spec.vocabulary)
    if spec.new_ending:
        _start_new_ending(model.get_output_embeddings(), *spec.new_ending)
    unused_weights = towers.unread_weights(model, spec.source.base) if with_weights else {}
    unused_weights |= towers.take_towers(model)
    faster_layers.use_torch_kernels(model)
    packed = _with_head(spec, model, value_head)
    packed.spec = spec
    packed.unread_weights.update(unused_weights)
    _add_adapters(packed, dtype, with_weights)
    if spec.zero_stage < 3:
        faster_layers.add_adapters_in_place(packed)
    lora.choose_trainable(packed, spec.tuning)
    return packed.eval()


def load_mapped(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> PackedModel:
    """Loads a model whose weights are still mapped from its files. `place` then moves and casts them.

    Only 4-bit weights are on `device` already, and only those and merged ones are in `dtype`.
    """
    if spec.head == "language" and spec.source.kind not in ("language", "unknown"):
        raise UserError(f"{spec.source.label} is a reward model, but the {spec.role} must be a language model.")
    if spec.head == "value" and spec.source.kind == "classifier":
        raise UserError(f"{spec.source.label} is not a causal model, which the {spec.role} must be.")
    quantized.require_readable(spec)
    head = _value_head(spec) if spec.head == "value" else None
    model = _pretrained(spec, dtype, device)
    return _assemble(spec, model, value_head=head, dtype=dtype, with_weights=True)


def build_empty(spec: ModelSpec, dtype: torch.dtype) -> PackedModel:
    """Builds the same modules as `load_mapped` on the meta device, from the config alone."""
    quantized.require_readable(spec)
    model = _from_config(spec, dtype=dtype)
    with torch.device("meta"):
        head = torch.empty(1, output_width(model.config)) if spec.head == "value" else None
        return _assemble(spec, model, value_head=head, dtype=dtype, with_weights=False).to(dtype)


def wrap_loaded(model: PreTrainedModel) -> PackedModel:
    """Wraps a language model that the caller has loaded with `from_pretrained`."""
    packed = LanguageModel(model)
    source = ModelSource(model.name_or_path, "The model")
    packed.spec = ModelSpec("model", source, "language", record=source.record)
    return packed


def place_tensor(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """Moves and casts a floating-point tensor in place. It always copies, so that the file can be unmapped."""
    if tensor.is_floating_point():
        tensor.data = tensor.data.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def place_buffers(model: nn.Module, device: torch.device) -> None:
    """Buffers keep their type: rotary frequencies must stay fp32."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            # A loaded buffer is replaced, since it is a view whose base would keep the whole file mapped.
            module._buffers[name] = buffer.detach().to(device, copy=True)


def place(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    for parameter in model.parameters():
        place_tensor(parameter, dtype, device)
    place_buffers(model, device)


def load_frozen(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> PackedModel:
    """Loads and places a model for a tool that only runs it, with no engine."""
    model = load_mapped(replace(spec, tuning=None), dtype, device)
    place(model, dtype, device)
    return model


def sharing_copy(model: PackedModel, stand_ins: dict[int, Any]) -> PackedModel:
    """Makes a deep copy that holds `stand_ins[id(parameter)]` in place of a copy, and shares 4-bit scales."""
    memo = dict(stand_ins)
    memo[id(model.spec)] = model.spec
    memo[id(model.unread_weights)] = model.unread_weights
    for parameter in model.parameters():
        if scales := getattr(parameter, "quant_state", None):
            memo[id(scales)] = scales
    return copy.deepcopy(model, memo)


def reference_of(actor: PackedModel) -> PackedModel:
    """Freezes the actor as it is now. The result shares its frozen parameters, and copies only those that train."""
    is_fresh = not actor.spec.source.adapter
    shared = {}
    for name, parameter in actor.named_parameters():
        # Fresh adapters are removed below, so they need no copy either.
        if not parameter.requires_grad or (is_fresh and lora.is_adapter(name)):
            shared[id(parameter)] = parameter
    reference = sharing_copy(actor, shared)
    if is_fresh:
        lora.remove_adapters(reference)
    return reference.requires_grad_(False).eval()
