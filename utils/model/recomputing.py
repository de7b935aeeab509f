"""A layer that keeps only its inputs, and runs again in backward."""

from collections.abc import Callable, MutableMapping
from typing import Any

from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint


def recomputed(layer: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_sharded: bool) -> Any:
    if not is_sharded:
        return checkpoint(lambda *args: layer(*args, **kwargs), *args, use_reentrant=False)
    # That kind recomputes in the midst of a module's backward, and ZeRO-3 then releases that module's weights. The
    # other kind passes gradients only through its flat inputs and outputs. So all tensors go that way, also those that
    # layers leave for one another in a mapping, as Gemma 4 does with its keys.
    shared = {name: value for name, value in kwargs.items() if isinstance(value, MutableMapping)}
    inputs, input_shape = tree_flatten((args, kwargs | {name: dict(value) for name, value in shared.items()}))
    output_shapes = []

    def flat_layer(*inputs: Any) -> tuple[Any, ...]:
        args, kwargs = tree_unflatten(inputs, input_shape)
        before = {name: dict(kwargs[name]) for name in shared}
        output = layer(*args, **kwargs)
        left = [{key: own for key, own in kwargs[name].items() if own is not before[name].get(key)} for name in before]
        outputs, shape = tree_flatten((output, left))
        output_shapes.append(shape)
        return tuple(outputs)

    inputs[0].requires_grad_()  # or it would give no gradients at all
    output, left = tree_unflatten(checkpoint(flat_layer, *inputs, use_reentrant=True), output_shapes[0])
    for mapping, own in zip(shared.values(), left, strict=True):
        mapping.update(own)
    return output
