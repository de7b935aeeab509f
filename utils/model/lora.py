"""Adding peft's LoRA layers, fresh or from an adapter folder, and choosing what trains."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import check_target_module_exists
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dschat.utils.configs import STOCK_SCOPE
from dschat.utils.errors import UserError, brief
from dschat.utils.model.experts import routed_modules
from dschat.utils.model.families import as_text_model, family_of, layers_of
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.linear_adapters import AdaptedLinear
from dschat.utils.model.packed import PackedModel, ValueModel
from dschat.utils.model.parameter_adapters import AdaptedParameter, in_installed_peft_layout, parameter_factors
from dschat.utils.model.spec import Tuning
from dschat.utils.overriding import overridden

ADAPTER = "default"
PEFT_PREFIX = "base_model.model."
STOCK_SCOPES = (STOCK_SCOPE, "layers.")
# These values of `init_lora_weights` leave the base model's weights alone. The others change them.
UNDERSTOOD_INITS = (True, False, "gaussian", "orthogonal", "eva")
# These settings of an adapter's config are either applied or have no effect on the logits.
UNDERSTOOD_SETTINGS = {
    "peft_type",
    "peft_version",
    "task_type",
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "rank_pattern",
    "alpha_pattern",
    "bias",
    "fan_in_fan_out",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
    "ensure_weight_tying",
    "eva_config",
    "runtime_config",
    "unsloth_fixed",
}


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLayer)}


def is_adapter(parameter_name: str) -> bool:
    return ".lora_" in parameter_name


def unwrapped(name: str) -> str:
    """Returns the name that a module or a parameter had before peft wrapped its layer."""
    return name.replace(".base_layer", "")


def adapted_weight(layer: Any) -> nn.Parameter:
    """Returns the base model's weight that this LoRA layer adds to."""
    name = getattr(layer, "parameter_name", "weight")
    return getattr(layer.get_base_layer(), name)


def _linear_layers(model: Any) -> dict[str, nn.Module]:
    """Returns the linear layers that can take an adapter: neither the head nor parts of LoRA layers."""
    head = model.get_output_embeddings()
    layers: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        is_in_lora_layer = is_adapter(name) or name.endswith(".base_layer")
        if isinstance(module, nn.Linear | Conv1D) and module is not head and not is_in_lora_layer:
            layers[name] = module
    return layers


def routed_weights(model: nn.Module) -> set[nn.Parameter]:
    """Returns the parameters of experts and routers, apart from their adapters."""
    weights: set[nn.Parameter] = set()
    for module in routed_modules(model):
        weights.update(module.parameters())
    adapters = {parameter for name, parameter in model.named_parameters() if is_adapter(name)}
    return weights - adapters


def _bare_matrices(model: nn.Module, routed: set[nn.Module], linear: dict[str, nn.Module]) -> list[str]:
    """Returns the names of those matrices in `routed` modules that belong to no linear layer."""
    matrices = []
    for path, module in model.named_modules():
        if module not in routed or path in linear:
            continue
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.ndim > 1 and "bias" not in name:
                matrices.append(f"{path}.{name}")
    return matrices


def _targets(packed: PackedModel, tuning: Tuning) -> tuple[list[str], list[str]]:
    """Returns what --lora_module_name selects: linear layers, and matrices of experts and routers."""
    model = packed.model
    routed = set() if tuning.trains_experts else routed_modules(model)
    default_modules = set(layers_of(model).modules()) - routed
    linear = _linear_layers(model)
    matrices = _bare_matrices(model, routed, linear)
    targets: set[str] = set()
    for part in tuning.lora_scope.split(","):
        scope = part.strip()
        if scope in STOCK_SCOPES:
            matches = {name for name, module in linear.items() if module in default_modules}
        else:
            matches = {name for name in (*linear, *matrices) if _is_in_scope(name, scope, packed)}
        if not matches:
            known = {name.rpartition(".")[2] for name in linear}
            if routed:
                known.add("experts")
            raise UserError(
                f"--{tuning.prefix}lora_module_name {scope!r} matches no linear layer of this {family_of(model).name} "
                f"model. Leave the flag out to adapt all layers, or choose from: {', '.join(sorted(known))}."
            )
        targets |= matches
    return sorted(targets.intersection(linear)), sorted(targets.intersection(matrices))


def _is_in_scope(name: str, scope: str, packed: PackedModel) -> bool:
    """Whether `scope` is part of the name that a layer has in the whole model or in its text model."""
    if not scope:
        return False
    full_name = _backbone_prefix(packed) + name
    return scope in full_name or scope in as_text_model(full_name)


def _inject(packed: PackedModel, config: LoraConfig) -> list[Any]:
    """Has peft add its layers, gives them dschat's forward, and returns the new ones."""
    earlier = lora_layers(packed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="fan_in_fan_out")  # peft sets it for GPT-2's layers itself
        inject_adapter_in_model(config, packed.model, ADAPTER)
    layers = [layer for name, layer in lora_layers(packed).items() if name not in earlier]
    for layer in layers:
        if type(layer) is ParamWrapper:
            layer.__class__ = AdaptedParameter
        elif isinstance(layer.base_layer, nn.Linear | Conv1D):
            layer.__class__ = AdaptedLinear
        for matrices in (layer.lora_A, layer.lora_B):
            matrices.float()  # the stored type may be coarser than the run's
    return layers


def add_fresh_adapters(packed: PackedModel, tuning: Tuning) -> None:
    """Adds untrained adapters to the layers that the flags select."""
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
    if tuning.lora_start == "original":
        # DeepSpeed-Chat's start is far larger than peft's, and its small alpha makes up for that.
        bound = tuning.lora_dim**-0.5
        for layer in layers:
            nn.init.uniform_(layer.lora_A[ADAPTER].weight, -bound, bound)


def name_targets_in_full(config: LoraConfig, packed: PackedModel) -> None:
    """Writes the full name of each adapted layer and matrix into `config`.

    peft shortens long lists of names. On loading, it then takes a short name such as `down_proj`
    for the experts' matrix too.
    """
    modules = set()
    matrices = set()
    for path, layer in lora_layers(packed.model).items():
        if isinstance(layer, ParamWrapper):
            matrices.add(f"{unwrapped(path)}.{layer.parameter_name}")
        else:
            modules.add(path)
    config.target_modules = modules
    config.target_parameters = sorted(matrices) or None


def _full_names(targets: Iterable[str], names: Iterable[str], packed: PackedModel) -> set[str]:
    """Returns those of `names` that end in one of an adapter's targets."""
    endings = tuple(f".{as_text_model(target)}" for target in targets)
    prefix = _backbone_prefix(packed)
    return {name for name in names if f".{as_text_model(prefix + name)}".endswith(endings)}


def _keyed_in_full(by_ending: dict[str, Any], names: list[str], packed: PackedModel) -> dict[str, Any]:
    """Rewrites a `rank_pattern` or an `alpha_pattern` with full names as its keys.

    The first key that matches a layer counts. A key that ends no name stays, as a regular expression.
    """
    by_name: dict[str, Any] = {}
    for ending, value in by_ending.items():
        matches = sorted(_full_names([ending], names, packed))
        for name in matches or [ending]:
            by_name.setdefault(name, value)
    return by_name


def _refuse_variants(source: ModelSource) -> None:
    """Refuses any unknown setting, since it might change the logits, in peft's later releases too."""
    defaults = LoraConfig().to_dict()
    for name, value in (source.adapter or {}).items():
        if name == "init_lora_weights" and value in UNDERSTOOD_INITS:
            continue
        if value and name not in UNDERSTOOD_SETTINGS and value != defaults.get(name):
            what = "is a DoRA adapter (use_dora)" if name == "use_dora" else f"sets {name} to {value!r:.40}"
            raise UserError(f"{source.label} {what}, which dschat does not apply. Merge it with peft first.")


def _untie_head(model: Any, saved_modules: list[str]) -> None:
    """Unties the head from the embeddings if the adapter changes either.

    peft changes the two separately, even where the base model ties them.
    """
    head = model.get_output_embeddings()
    embedding = model.get_input_embeddings()
    head_is_adapted = isinstance(head, LoraLayer)
    base_head = head.get_base_layer() if head_is_adapted else head
    if base_head is None or base_head.weight is not embedding.weight:
        return
    names = [name for name, module in model.named_modules() if module in (head, embedding)]
    if head_is_adapted or any(name.endswith(tuple(saved_modules)) for name in names):
        base_head.weight = nn.Parameter(embedding.weight.data)
        model.config.tie_word_embeddings = False


def _resolve_targets(config: LoraConfig, packed: PackedModel) -> None:
    """Rewrites a saved adapter's targets and patterns with the full names that this model has."""
    names = [name for name, module in packed.model.named_modules() if not list(module.children())]
    if not isinstance(config.target_modules, str):  # a string is a regular expression, and stays
        targets = _full_names(config.target_modules or (), names, packed)
        # peft applies `layers_to_transform` only to a name that it matches by its end.
        config.target_modules = {name.rpartition(".")[2] for name in targets}
        prefix = _backbone_prefix(packed)
        names = [name for name in targets if check_target_module_exists(config, prefix + name)]
        config.target_modules = set(names)
    config.rank_pattern = _keyed_in_full(config.rank_pattern or {}, names, packed)
    config.alpha_pattern = _keyed_in_full(config.alpha_pattern or {}, names, packed)
    parameter_names = [name for name, _ in packed.model.named_parameters()]
    matrices = _full_names(config.target_parameters or (), parameter_names, packed)
    config.target_parameters = sorted(matrices) or None


def add_saved_adapters(packed: PackedModel, source: ModelSource, with_weights: bool) -> None:
    """Adds the layers that an adapter folder describes and, if asked, loads its weights."""
    _refuse_variants(source)
    config = LoraConfig.from_pretrained(source.name)
    saved_modules = config.modules_to_save or []
    keeps_tying = getattr(config, "ensure_weight_tying", False)
    _resolve_targets(config, packed)
    if not config.target_modules and not config.target_parameters:
        raise UserError(f"{source.label} adapts no layer that its base model's text part has.")
    # From here on, the matrices have the layout of the installed peft.
    config.peft_version = LoraConfig().peft_version
    config.modules_to_save = None
    config.task_type = None
    config.inference_mode = False
    config.init_lora_weights = True
    _inject(packed, config)
    if any(ADAPTER not in layer.lora_A for layer in lora_layers(packed).values()):
        raise UserError(f"{source.label} adapts an embedding. Merge it with peft first.")
    _untie_head(packed.model, [] if keeps_tying else saved_modules)
    if with_weights:
        _load_saved(packed, source)


def _backbone_prefix(packed: PackedModel) -> str:
    """Returns what this model's names lack of the names in the whole language model.

    A value model is a bare backbone, while scopes and adapters are often written for the whole model.
    """
    return f"{packed.model.base_model_prefix}." if isinstance(packed, ValueModel) else ""


def stored_parameters(packed: PackedModel, source: ModelSource) -> dict[str, nn.Parameter]:
    """Maps the name of each tensor in an adapter file to the parameter that it belongs to.

    A value head is left out, because loading puts it in place separately.
    """
    by_name = {}
    for name, parameter in packed.named_parameters(remove_duplicate=False):
        by_name[_plain_name(saved_name(name))] = parameter
    prefix = _backbone_prefix(packed)
    parameters = {}
    for stored in source.tensors():
        name = _plain_name(stored.removeprefix(PEFT_PREFIX).removeprefix(prefix))
        is_value_head = name in ("score.weight", "v_head.weight")
        is_unused_lm_head = isinstance(packed, ValueModel) and "lm_head" in name
        if is_value_head or is_unused_lm_head:
            continue
        if name not in by_name:
            part = "text part" if packed.unread_weights else "base model"
            raise UserError(f"{source.label} has a weight {stored} that its {part} lacks.")
        parameters[stored] = by_name[name]
    return parameters


def _plain_name(name: str) -> str:
    """Returns a spelling in which a file's names and the model's can be compared.

    Two adapters on one module differ only in how deep they are nested, so their names keep that.
    """
    if not is_adapter(name):
        name = unwrapped(name)
    return as_text_model(name).replace("embed_out.", "lm_head.")


def _load_saved(packed: PackedModel, source: ModelSource) -> None:
    """Loads an adapter file's tensors into the layers that were added for it."""
    tensors = source.tensors()
    parameters = stored_parameters(packed, source)
    stored_names = {parameter: stored for stored, parameter in parameters.items()}
    written_by = (source.adapter or {}).get("peft_version")
    for layer in lora_layers(packed).values():
        down = stored_names.get(layer.lora_A[ADAPTER].weight)
        up = stored_names.get(layer.lora_B[ADAPTER].weight)
        if isinstance(layer, AdaptedParameter) and down and up:
            tensors[down], tensors[up] = in_installed_peft_layout(
                layer, tensors[down], tensors[up], written_by=written_by
            )
    for stored, parameter in parameters.items():
        if parameter.shape != tensors[stored].shape:
            raise UserError(
                f"{source.label}: {stored} has shape {list(tensors[stored].shape)}, not {list(parameter.shape)}."
            )
        parameter.data = tensors[stored]
    missing = []
    for name, parameter in packed.named_parameters():
        if is_adapter(name) and parameter not in stored_names:
            missing.append(name)
    if missing:
        raise UserError(f"{source.label} lacks {len(missing)} adapter weights, such as {saved_name(missing[0])}.")


def saved_name(parameter_name: str) -> str:
    """Returns a `PackedModel` parameter's name in a peft adapter file, less peft's prefix."""
    return parameter_name.removeprefix("model.").replace(f".{ADAPTER}.", ".")


def choose_trainable(packed: PackedModel, tuning: Tuning | None) -> None:
    """Sets `requires_grad` on every parameter. With no `tuning`, nothing trains.

    Under plain LoRA only the adapted matrices, the experts and the routers freeze. A value head
    trains even where otherwise only adapters do.
    """
    frozen = {adapted_weight(layer) for layer in lora_layers(packed).values()}
    if tuning and tuning.lora_dim and not tuning.trains_experts:
        frozen |= routed_weights(packed)
    for name, parameter in packed.named_parameters():
        if tuning is None or parameter in frozen or not parameter.is_floating_point():
            trains = False
        elif tuning.only_lora:
            trains = is_adapter(name) or name.startswith("v_head.")
        else:
            trains = True
        parameter.requires_grad_(trains)


def factors(layer: Any, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """Returns an adapter's matrices as two factors whose product is laid out like the weight."""
    if isinstance(layer, ParamWrapper):
        return parameter_factors(layer, down, up)
    if layer.fan_in_fan_out:  # GPT-2 stores its weights transposed
        return down.T, up.T
    return up, down


def remove_adapters(model: nn.Module) -> None:
    # In reverse, a LoRA layer that is nested inside another goes first.
    for name, layer in reversed(lora_layers(model).items()):
        model.set_submodule(name, layer.get_base_layer())


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Inside this block the model computes as if it had no adapters."""
    with ExitStack() as stack:
        for layer in lora_layers(model).values():
            stack.enter_context(overridden(layer, _disable_adapters=True))
        yield
