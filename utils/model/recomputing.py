"""A layer that keeps only its inputs, and runs again in backward."""

from collections.abc import Callable, MutableMapping
from typing import Any

from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint


def recomputed(layer: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_sharded: bool) -> Any:
    """Calls `layer` under activation checkpointing.

    A non-reentrant checkpoint recomputes in the midst of a module's backward, and ZeRO-3 then
    releases that module's weights. So a sharded model takes the reentrant kind.
    """
    if is_sharded:
        return _reentrant_checkpoint(layer, args, kwargs)
    return checkpoint(lambda *args: layer(*args, **kwargs), *args, use_reentrant=False)


def _reentrant_checkpoint(layer: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A reentrant checkpoint passes gradients only through its flat inputs and outputs.

    So all tensors go that way, including those that layers leave for one another in a mapping, as
    Gemma 4 does with its keys.
    """
    shared = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
    shared_as_dicts = {name: dict(mapping) for name, mapping in shared.items()}
    inputs, input_structure = tree_flatten((args, kwargs | shared_as_dicts))
    output_structures = []

    def flat_layer(*inputs: Any) -> tuple[Any, ...]:
        args, kwargs = tree_unflatten(inputs, input_structure)
        before = {name: dict(kwargs[name]) for name in shared}
        output = layer(*args, **kwargs)
        new_entries = [_changed_entries(before[name], kwargs[name]) for name in before]
        outputs, structure = tree_flatten((output, new_entries))
        output_structures.append(structure)
        return tuple(outputs)

    inputs[0].requires_grad_()  # otherwise the checkpoint would give no gradients at all
    outputs = checkpoint(flat_layer, *inputs, use_reentrant=True)
    output, new_entries = tree_unflatten(outputs, output_structures[0])
    for mapping, entries in zip(shared.values(), new_entries, strict=True):
        mapping.update(entries)
    return output


def _changed_entries(before: dict[Any, Any], after: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in after.items() if value is not before.get(key)}
