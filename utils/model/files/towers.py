"""The parts of an image-text model that text never reaches. They wait in host RAM, and are saved as they came."""

import re

from torch import Tensor
from transformers import PreTrainedModel

from dschat.utils.model.families import backbone_of, is_wrapper
from dschat.utils.model.files.source import ModelSource

PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def tower_names(model: PreTrainedModel) -> list[str]:
    """Of the modules and parameters that are neither the text model, nor its head, nor around them."""
    if not is_wrapper(model.config):
        return []
    text, names = {backbone_of(model), model.get_output_embeddings()}, []
    for path, parent in model.named_modules(prefix="_"):
        if parent not in text and text.intersection(parent.modules()):
            names += [f"{path}.{name}" for name, child in parent.named_children() if text.isdisjoint(child.modules())]
            names += [f"{path}.{name}" for name, _ in parent.named_parameters(recurse=False)]
    return [name.removeprefix("_.") for name in names]


def take_towers(model: PreTrainedModel) -> dict[str, Tensor]:
    """Their weights, by name. The model is left with None in their places."""
    taken: dict[str, Tensor] = {}
    for name in tower_names(model):
        owner, _, attribute = name.rpartition(".")
        tower = getattr(parent := model.get_submodule(owner), attribute)
        taken |= {name: tower.data} if isinstance(tower, Tensor) else tower.state_dict(prefix=f"{name}.")
        setattr(parent, attribute, None)
    # Copies, so that the files can be unmapped.
    return {name: tensor if tensor.is_meta else tensor.to("cpu", copy=True) for name, tensor in taken.items()}


def unread_weights(model: PreTrainedModel, source: ModelSource) -> dict[str, Tensor]:
    """Those in a wrapper's files that transformers passes over, such as Qwen3.5's draft head."""
    patterns = model._keys_to_ignore_on_load_unexpected if is_wrapper(model.config) else None
    if not patterns or source.quantization or not model.can_generate():
        return {}
    own, is_unread = model.state_dict().keys(), re.compile("|".join(patterns)).search
    return {name: tensor.clone() for name, tensor in source.tensors().items() if name not in own and is_unread(name)}
