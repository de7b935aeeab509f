"""The parts of a model that text never reaches, such as a vision tower.

They wait in host RAM, and are saved as they came.
"""

import re

from torch import Tensor
from transformers import PreTrainedModel

from dschat.utils.model.families import backbone_of, is_wrapper
from dschat.utils.model.files.source import ModelSource

# Old releases of transformers saved these buffers, which are now computed.
STALE_BUFFERS = re.compile(r"(inv_freq|masked_bias|position_ids|\.(attn|attention)\.bias|causal_mask)$")


def tower_names(model: PreTrainedModel) -> list[str]:
    """Names the modules and parameters that are neither the text model, nor its head, nor around them."""
    if not is_wrapper(model.config):
        return []
    text_parts = {backbone_of(model), model.get_output_embeddings()}
    names = []
    for path, parent in model.named_modules():
        if parent in text_parts or text_parts.isdisjoint(parent.modules()):
            continue
        prefix = f"{path}." if path else ""
        for name, child in parent.named_children():
            if text_parts.isdisjoint(child.modules()):
                names.append(prefix + name)
        names += [prefix + name for name, _ in parent.named_parameters(recurse=False)]
    return names


def take_towers(model: PreTrainedModel) -> dict[str, Tensor]:
    """Takes the towers out of the model, leaves None in their places, and returns their weights by name."""
    taken: dict[str, Tensor] = {}
    for name in tower_names(model):
        parent_name, _, attribute = name.rpartition(".")
        parent = model.get_submodule(parent_name)
        tower = getattr(parent, attribute)
        if isinstance(tower, Tensor):
            taken[name] = tower.data
        else:
            taken.update(tower.state_dict(prefix=f"{name}."))
        setattr(parent, attribute, None)
    # The weights are copied, so that the files can be unmapped.
    return {name: tensor if tensor.is_meta else tensor.to("cpu", copy=True) for name, tensor in taken.items()}


def unread_weights(model: PreTrainedModel, source: ModelSource) -> dict[str, Tensor]:
    """Returns the weights in the model's files that transformers passes over, such as a draft head."""
    patterns = model._keys_to_ignore_on_load_unexpected
    if not patterns or source.quantization or not model.can_generate():
        return {}
    # Some files leave the backbone's name out of their keys.
    loaded = {*model.state_dict(), *model.base_model.state_dict()}
    is_passed_over = re.compile("|".join(patterns)).search
    return {
        name: tensor.clone()
        for name, tensor in source.tensors().items()
        if is_passed_over(name) and name not in loaded and not STALE_BUFFERS.search(name)
    }
