"""Builds a model whose weights are still mapped from its files, so that placing it can go piece by piece."""

import copy
import re
from collections import Counter
from collections.abc import Iterator, Mapping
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
from dschat.utils.model.packed import Classifier, LanguageModel, PackedModel, ValueModel
from dschat.utils.model.spec import ModelSpec

BACKBONE_PREFIX = r"^rwtranr?sformer\."  # older DeepSpeed-Chat checkpoints have the extra r
NEW_ENDING_BOLDNESS = 2.0
AUTO_CLASSES = {"language": AutoModelForCausalLM, "value": AutoModel, "classifier": AutoModelForSequenceClassification}


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """It would call a value head unexpected, and warn of slow layers that only the start-up check runs."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _config(spec: ModelSpec) -> transformers.PreTrainedConfig:
    config = copy.deepcopy(spec.source.config)
    if spec.dropout is not None:
        for name, value in text_config(config).to_dict().items():
            if re.search("dropout|pdrop", name) and type(value) in (int, float):
                setattr(text_config(config), name, spec.dropout)
    return config


def _model_class(spec: ModelSpec) -> Any:
    """A model's own code often registers only the language model, whose backbone a value model then takes."""
    if spec.head == "value" and spec.source.has_own_code and "AutoModel" not in spec.source.settings["auto_map"]:
        return type(_from_config(replace(spec, head="language")).base_model)
    if spec.head == "language" and is_wrapper(spec.source.config):
        return transformers.AutoModelForImageTextToText
    return AUTO_CLASSES[spec.head]


def _from_config(spec: ModelSpec, **options: Any) -> PreTrainedModel:
    model_class = _model_class(spec)
    with torch.device("meta"), quiet_transformers():
        if issubclass(model_class, PreTrainedModel):
            return model_class(_config(spec))
        try:
            return model_class.from_config(_config(spec), trust_remote_code=spec.source.trust_remote_code, **options)
        except ValueError as error:
            raise UserError(f"{spec.source.label} cannot be the {spec.role}: {brief(error)}") from None


def _stored_dtype(stored: Mapping[str, Tensor]) -> torch.dtype:
    sizes: Counter[torch.dtype] = Counter()
    for tensor in stored.values():
        if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.ndim <= 2:
            sizes[tensor.dtype] += tensor.numel()
    return max(sizes, key=sizes.__getitem__, default=torch.float32)


def _pretrained(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
    source = spec.source.base
    stored = {name: tensor.to("meta") for name, tensor in source.tensors().items()}
    # Asking for the stored type leaves every tensor a view of the mapped file.
    options: dict[str, Any] = {"dtype": _stored_dtype(stored), **quantized.dequantizing_options(source)}
    if spec.four_bit:
        quantization = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
        if is_wrapper(source.config):
            quantization.llm_int8_skip_modules = ["lm_head", *towers.tower_names(_from_config(spec))]
        home = "cpu" if has_experts(source.config) else device  # experts may not fit the card until they are quantized
        options = {"dtype": dtype, "quantization_config": quantization, "device_map": {"": home}}
    if source.kind == "value":
        options["key_mapping"] = {BACKBONE_PREFIX: ""}
    try:
        with quiet_transformers():
            model, report = _model_class(spec).from_pretrained(
                source.name, config=_config(spec), trust_remote_code=source.trust_remote_code,
                output_loading_info=True, ignore_mismatched_sizes=True, **options,
                use_kernels=False,  # on a card, transformers would fetch layers from the hub and swap them in unchecked
            )  # fmt: skip
    except (OSError, ValueError) as error:
        raise UserError(f"{source.label} does not load as the {spec.role}: {brief(error)}") from None
    quantized.require_scales(source, stored, report["unexpected_keys"])
    if source.quantization in quantized.DEQUANTIZED:
        model._weight_conversions = None  # or transformers 5.17 would try to undo the dequantizing when it is saved
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{source.label} lacks {len(missing)} of the {spec.role}'s weights, such as {missing[0]}.")
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        raise UserError(f"{source.label}: {name} has shape {list(stored)}, but config.json asks for {list(wanted)}.")
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # bitsandbytes would repack the weights for inference only
    move_four_bit_layers(model, device)
    return model


def _value_head(spec: ModelSpec) -> Tensor:
    source = spec.source
    tensors = source.base.tensors() | (source.tensors() if source.adapter else {})
    stored = [tensor for name, tensor in tensors.items() if re.search(r"(^|\.)(v_head|score)\.weight$", name)]
    if not stored:
        return nn.Linear(output_width(source.config), 1, bias=False).weight.data
    head = stored[-1].float()
    if len(head) > 1 and spec.tuning:
        # A critic has one output. For two labels this is exactly the log-odds.
        return head[spec.label, None] - (head.sum(0) - head[spec.label]) / (len(head) - 1)
    return head


def _grow_embeddings(model: PreTrainedModel, vocabulary: int) -> None:
    """New rows start as the mean row, which is the same on every rank and in every copy."""
    rows = len(model.get_input_embeddings().weight)
    if vocabulary > rows:
        with quiet_transformers():
            model.resize_token_embeddings(vocabulary, pad_to_multiple_of=8, mean_resizing=False)
        for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
            layer.weight.data[rows:] = layer.weight.data[:rows].mean(0, dtype=torch.float32)


def _start_new_ending(head: nn.Linear, token: int, former: int) -> None:
    """A frozen mean row can never have the top logit. A bolder copy of the old EOS's row has it wherever that EOS would
    have had it, so adapters alone can learn where to end."""
    for parameter in head.parameters():
        rows, mean = parameter.data.clone(), parameter.data.mean(0, dtype=torch.float32)
        rows[token] = mean + NEW_ENDING_BOLDNESS * (rows[former] - mean)
        parameter.data = rows


def _assemble(spec: ModelSpec, model: PreTrainedModel, value_head: Tensor | None, with_weights: bool) -> PackedModel:
    _grow_embeddings(model, spec.vocabulary)
    if spec.new_ending:
        _start_new_ending(model.get_output_embeddings(), *spec.new_ending)
    aside = towers.unread_weights(model, spec.source.base) if with_weights else {}
    aside |= towers.take_towers(model)
    faster_layers.use_torch_kernels(model)
    if spec.head == "classifier":
        keep_logits_in_float32([module for module in model.modules() if isinstance(module, nn.Linear)][-1])
    else:
        keep_logits_in_float32(model.get_output_embeddings())
    packed: PackedModel
    if value_head is not None:
        packed = ValueModel(model, value_head, spec.label)
    else:
        packed = LanguageModel(model) if spec.head == "language" else Classifier(model, spec.label)
    packed.spec = spec
    packed.aside.update(aside)
    if spec.source.adapter:
        lora.add_saved_adapters(packed, spec.source, with_weights)
        if spec.tuning and not spec.tuning.lora_dim:
            lora.remove_adapters(packed, merge=True)
        elif spec.tuning and with_weights:
            rank = spec.source.adapter["r"]
            log.say(
                f"The {spec.role} continues the adapter in {spec.source.name}, with its rank {rank}, scale and layers."
            )
    elif spec.tuning and spec.tuning.lora_dim:
        lora.add_fresh_adapters(packed, spec.tuning)
    if spec.zero_stage < 3:
        faster_layers.add_adapters_in_place(packed)
    lora.choose_trainable(packed, spec.tuning)
    return packed.eval()


def load_mapped(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> PackedModel:
    """Only 4-bit weights are on `device` and in `dtype` already; `place` does the rest."""
    if spec.head == "language" and spec.source.kind not in ("language", "unknown"):
        raise UserError(f"{spec.source.label} is a reward model, but the {spec.role} must be a language model.")
    if spec.head == "value" and spec.source.kind == "classifier":
        raise UserError(f"{spec.source.label} is not a causal model, which the {spec.role} must be.")
    quantized.require_readable(spec)
    head = _value_head(spec) if spec.head == "value" else None
    return _assemble(spec, _pretrained(spec, dtype, device), head, with_weights=True)


def build_empty(spec: ModelSpec, dtype: torch.dtype) -> PackedModel:
    """The same modules on the meta device, from the config alone."""
    quantized.require_readable(spec)
    model = _from_config(spec, dtype=dtype)
    with torch.device("meta"):
        head = torch.empty(1, output_width(model.config)) if spec.head == "value" else None
        return _assemble(spec, model, head, with_weights=False).to(dtype)


def wrap_loaded(model: PreTrainedModel) -> PackedModel:
    """A transformers model that was loaded by `from_pretrained`."""
    packed, source = LanguageModel(model), ModelSource(model.name_or_path, "The model")
    packed.spec = ModelSpec("model", source, "language", record=source.record)
    return packed


def place_tensor(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> None:
    """Always a copy, so that the file can be unmapped."""
    if tensor.is_floating_point():
        tensor.data = tensor.data.to(device, dtype, copy=True, memory_format=torch.contiguous_format)


def place_buffers(model: nn.Module, device: torch.device) -> None:
    """Buffers keep their type: rotary frequencies must stay fp32."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            # A new tensor, since a loaded buffer is a view, whose base would keep the whole file mapped.
            module._buffers[name] = buffer.detach().to(device, copy=True)


def place(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    for parameter in model.parameters():
        place_tensor(parameter, dtype, device)
    place_buffers(model, device)


def load_frozen(spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> PackedModel:
    """For tools that only run a model, with no engine."""
    model = load_mapped(replace(spec, tuning=None), dtype, device)
    place(model, dtype, device)
    return model


def sharing_copy(model: PackedModel, stand_ins: dict[int, Any]) -> PackedModel:
    """A deep copy that holds `stand_ins[id(parameter)]` in place of a copy, and shares 4-bit scales."""
    scales = [state for parameter in model.parameters() if (state := getattr(parameter, "quant_state", None))]
    return copy.deepcopy(model, stand_ins | {id(kept): kept for kept in (model.spec, model.aside, *scales)})


def reference_of(actor: PackedModel) -> PackedModel:
    """The actor as it is now, holding its frozen Parameters and copies of only those that train."""
    is_fresh = not actor.spec.source.adapter
    shared = [p for name, p in actor.named_parameters() if not p.requires_grad or (is_fresh and lora.is_adapter(name))]
    reference = sharing_copy(actor, {id(parameter): parameter for parameter in shared})
    if is_fresh:
        lora.remove_adapters(reference, merge=False)
    return reference.requires_grad_(False).eval()
