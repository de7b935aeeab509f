"""Adding peft's LoRA layers, fresh or from an adapter folder, and choosing what trains."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dschat.utils.config import STOCK_SCOPE
from dschat.utils.errors import UserError, brief
from dschat.utils.model.experts import routed_modules
from dschat.utils.model.families import as_text_model, family_of, layers_of
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.packed import PackedModel, ValueModel
from dschat.utils.model.parameter_adapters import AdaptedParameter, parameter_factors
from dschat.utils.model.spec import Tuning
from dschat.utils.overriding import overridden

ADAPTER = "default"
PEFT_PREFIX = "base_model.model."
STOCK_SCOPES = (STOCK_SCOPE, "layers.")
UNDERSTOOD_SETTINGS = {
    "peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "r", "lora_alpha", "lora_dropout", "use_rslora", "rank_pattern", "alpha_pattern", "bias", "fan_in_fan_out",
    "target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern",
    "modules_to_save", "ensure_weight_tying", "eva_config", "runtime_config", "unsloth_fixed",
}  # fmt: skip


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def is_adapter(parameter_name: str) -> bool:
    return ".lora_" in parameter_name


def unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")


def adapted_weight(layer: Any) -> nn.Parameter:
    return getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))


def _linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not is_adapter(name) and not name.endswith(".base_layer")
    }


def routed_weights(model: nn.Module) -> set[nn.Parameter]:
    """Those of experts and routers, apart from their adapters."""
    adapters = {parameter for name, parameter in model.named_parameters() if is_adapter(name)}
    return {parameter for module in routed_modules(model) for parameter in module.parameters()} - adapters


def _targets(packed: PackedModel, tuning: Tuning) -> tuple[list[str], list[str]]:
    """Linear layers, and the matrices of experts and routers that belong to none."""
    model, routed = packed.model, set() if tuning.trains_experts else routed_modules(packed.model)
    usual = set(layers_of(model).modules()) - routed
    linear = {name: own for name, own in _linear_layers(model).items() if own is not model.get_output_embeddings()}
    matrices = [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if module in routed and path not in linear
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.ndim > 1 and "bias" not in name
    ]
    targets: set[str] = set()
    for scope in (part.strip() for part in tuning.lora_scope.split(",")):
        if scope in STOCK_SCOPES:
            matches = {name for name, module in linear.items() if module in usual}
        else:
            matches = {name for name in (*linear, *matrices) if scope and _is_named(name, scope, packed)}
        if not matches:
            known = {name.rpartition(".")[2] for name in linear} | ({"experts"} if routed else set())
            raise UserError(
                f"--{tuning.prefix}lora_module_name {scope!r} matches no linear layer of this {family_of(model).name} "
                f"model. Leave the flag out to adapt all layers, or choose from: {', '.join(sorted(known))}."
            )
        targets |= matches
    return sorted(targets.intersection(linear)), sorted(targets.intersection(matrices))


def _is_named(name: str, scope: str, packed: PackedModel) -> bool:
    return any(
        scope in own for own in (_backbone_prefix(packed) + name, as_text_model(_backbone_prefix(packed) + name))
    )


def _inject(packed: PackedModel, config: LoraConfig) -> list[Any]:
    """Gives the new layers."""
    earlier = lora_layers(packed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft sets it for GPT-2's layers itself
        inject_adapter_in_model(config, packed.model, ADAPTER)
    layers = [layer for name, layer in lora_layers(packed).items() if name not in earlier]
    for layer in layers:
        if type(layer) is ParamWrapper:
            layer.__class__ = AdaptedParameter
        for matrices in (layer.lora_A, layer.lora_B):
            matrices.float()  # the stored type may be coarser than the run's
    return layers


def add_fresh_adapters(packed: PackedModel, tuning: Tuning) -> None:
    modules, matrices = _targets(packed, tuning)
    config = LoraConfig(
        r=tuning.lora_dim, lora_alpha=tuning.lora_alpha, target_modules=modules, target_parameters=matrices or None
    )
    try:
        layers = _inject(packed, config)
    except ValueError as error:
        raise UserError(
            f"peft cannot adapt these layers; choose others with --{tuning.prefix}lora_module_name. {brief(error)}"
        ) from None
    bound = tuning.lora_dim**-0.5  # DeepSpeed-Chat's, so that its learning rates carry over
    for layer in layers:
        nn.init.uniform_(layer.lora_A[ADAPTER].weight, -bound, bound)


def name_targets_in_full(config: LoraConfig, packed: PackedModel) -> None:
    """peft shortens long lists of names, and on loading takes a short one such as `down_proj` for the experts' too."""
    modules, matrices = set(), set()
    for path, layer in lora_layers(packed.model).items():
        if isinstance(layer, ParamWrapper):
            matrices.add(f"{unwrapped(path)}.{layer.parameter_name}")
        else:
            modules.add(path)
    config.target_modules, config.target_parameters = modules, sorted(matrices) or None


def _full_names(targets: Iterable[str], names: Iterable[str], packed: PackedModel) -> set[str]:
    """The names that end in one of an adapter's targets."""
    endings = tuple(f".{as_text_model(target)}" for target in targets)
    return {name for name in names if f".{as_text_model(_backbone_prefix(packed) + name)}".endswith(endings)}


def _keyed_in_full(by_ending: dict[str, Any], names: list[str], packed: PackedModel) -> dict[str, Any]:
    """The first key that matches a layer counts. One that ends no name stays, as a regular expression."""
    by_name: dict[str, Any] = {}
    for ending, value in by_ending.items():
        for name in sorted(_full_names([ending], names, packed)) or [ending]:
            by_name.setdefault(name, value)
    return by_name


def _refuse_variants(source: ModelSource) -> None:
    """Any setting that we do not know might change the logits, in peft's later releases too."""
    usual = LoraConfig().to_dict()
    for name, value in (source.adapter or {}).items():
        if name == "init_lora_weights" and value in (True, False, "gaussian", "orthogonal", "eva"):
            continue  # the other starts change the base model's weights too
        if value and name not in UNDERSTOOD_SETTINGS and value != usual.get(name):
            what = "is a DoRA adapter (use_dora)" if name == "use_dora" else f"sets {name} to {value!r:.40}"
            raise UserError(f"{source.label} {what}, which dschat does not apply. Merge it with peft first.")


def _untie_head(model: Any, copied: list[str]) -> None:
    """peft changes the head and the embeddings apart, even where the base model ties them."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    layer = head.get_base_layer() if isinstance(head, LoraLayer) else head
    if layer is None or layer.weight is not embedding.weight:
        return
    names = [name for name, module in model.named_modules() if module in (head, embedding)]
    if layer is not head or any(name.endswith(tuple(copied)) for name in names):
        layer.weight = nn.Parameter(embedding.weight.data)
        model.config.tie_word_embeddings = False


def add_saved_adapters(packed: PackedModel, source: ModelSource, with_weights: bool) -> None:
    _refuse_variants(source)
    config = LoraConfig.from_pretrained(source.name)
    copied = [] if getattr(config, "ensure_weight_tying", False) else config.modules_to_save or []
    leaves = [name for name, module in packed.model.named_modules() if not list(module.children())]
    if not isinstance(config.target_modules, str):
        targets = _full_names(config.target_modules or (), leaves, packed)
        # peft applies `layers_to_transform` only to a name that it matches by its end.
        config.target_modules = {name.rpartition(".")[2] for name in targets}
        leaves = [name for name in targets if check_target_module_exists(config, _backbone_prefix(packed) + name)]
        config.target_modules = set(leaves)
    for setting in ("rank_pattern", "alpha_pattern"):
        setattr(config, setting, _keyed_in_full(getattr(config, setting) or {}, leaves, packed))
    matrices = _full_names(config.target_parameters or (), dict(packed.model.named_parameters()), packed)
    config.target_parameters = sorted(matrices) or None
    if not config.target_modules and not matrices:
        raise UserError(f"{source.label} adapts no layer that its base model's text part has.")
    config.modules_to_save, config.task_type, config.inference_mode, config.init_lora_weights = None, None, False, True
    _inject(packed, config)
    if any(ADAPTER not in layer.lora_A for layer in lora_layers(packed).values()):
        raise UserError(f"{source.label} adapts an embedding. Merge it with peft first.")
    _untie_head(packed.model, copied)
    if with_weights:
        _load_saved(packed, source)


def _backbone_prefix(packed: PackedModel) -> str:
    """A value model is a bare backbone, while scopes and adapters are often written for the whole model."""
    return f"{packed.model.base_model_prefix}." if isinstance(packed, ValueModel) else ""


def stored_parameters(packed: PackedModel, source: ModelSource) -> dict[str, nn.Parameter]:
    """The parameter that each tensor of an adapter file belongs to. Loading puts a value head in place itself."""
    by_name = {_plain_name(saved_name(name)): p for name, p in packed.named_parameters(remove_duplicate=False)}
    parameters = {}
    for stored in source.tensors():
        name = _plain_name(stored.removeprefix(PEFT_PREFIX).removeprefix(_backbone_prefix(packed)))
        if name not in ("score.weight", "v_head.weight") and not (_backbone_prefix(packed) and "lm_head" in name):
            if name not in by_name:
                part = "text part" if packed.aside else "base model"
                raise UserError(f"{source.label} has a weight {stored} that its {part} lacks.")
            parameters[stored] = by_name[name]
    return parameters


def _plain_name(name: str) -> str:
    """Two adapters on one module differ only in how deep they are nested, so theirs keep that."""
    return as_text_model(name if is_adapter(name) else unwrapped(name)).replace("embed_out.", "lm_head.")


def _load_saved(packed: PackedModel, source: ModelSource) -> None:
    tensors, parameters = source.tensors(), stored_parameters(packed, source)
    for stored, parameter in parameters.items():
        if parameter.shape != tensors[stored].shape:
            raise UserError(
                f"{source.label}: {stored} has shape {list(tensors[stored].shape)}, not {list(parameter.shape)}."
            )
        parameter.data = tensors[stored]
    loaded = set(parameters.values())
    if missing := [
        name for name, parameter in packed.named_parameters() if is_adapter(name) and parameter not in loaded
    ]:
        raise UserError(f"{source.label} lacks {len(missing)} adapter weights, such as {saved_name(missing[0])}.")


def saved_name(parameter_name: str) -> str:
    """A `PackedModel` parameter's name in a peft adapter file, less peft's prefix."""
    return parameter_name.removeprefix("model.").replace(f".{ADAPTER}.", ".")


def choose_trainable(packed: PackedModel, tuning: Tuning | None) -> None:
    """Under plain LoRA only the adapted matrices, the experts and the routers freeze. A value head always trains."""
    frozen = set(map(adapted_weight, lora_layers(packed).values()))
    if tuning and tuning.lora_dim and not tuning.trains_experts:
        frozen |= routed_weights(packed)
    for name, parameter in packed.named_parameters():
        if tuning is None or parameter in frozen or not parameter.is_floating_point():
            parameter.requires_grad_(False)
        else:
            parameter.requires_grad_(not tuning.only_lora or is_adapter(name) or name.startswith("v_head."))


def factors(layer: Any, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """In the order whose product is laid out like the stored weight. GPT-2 stores its weights transposed."""
    if isinstance(layer, ParamWrapper):
        return parameter_factors(layer, down, up)
    return (down.T, up.T) if layer.fan_in_fan_out else (up, down)


def weight_update(layer: Any, down: Tensor, up: Tensor, rows: slice) -> Tensor:
    """What the adapter adds to some rows of the stored weight, or to some of its experts, in fp32."""
    left, right = factors(layer, down, up)
    return (left[rows].float() * layer.scaling[ADAPTER]) @ (right[rows] if right.ndim == 3 else right).float()


def remove_adapters(model: nn.Module, merge: bool) -> None:
    for name, layer in reversed(lora_layers(model).items()):  # one that is inside another goes first
        if merge:
            weight, down, up = adapted_weight(layer), layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
            with torch.no_grad():
                weight.data = (weight + weight_update(layer, down, up, slice(None))).to(weight.dtype)
        model.set_submodule(name, layer.get_base_layer())


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for layer in lora_layers(model).values():
            stack.enter_context(overridden(layer, _disable_adapters=True))
        yield
