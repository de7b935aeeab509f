"""Every use of DeepSpeed's private API. Look here first when a new DeepSpeed breaks something."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from torch import Tensor, nn

from dschat.utils.overriding import overridden


def skip_shared_memory_op() -> None:
    """On CPU, `init_distributed` would spend minutes compiling an op that only inference uses."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


@contextmanager
def building_alone(op: str) -> Iterator[None]:
    """torch marks a build with a file that outlives a kill, and waits on it for ever. Our lock ends with its process,
    so whoever holds it may remove that file."""
    from torch.utils.cpp_extension import _get_build_directory

    folder = Path(_get_build_directory(op, verbose=False))
    with FileLock(folder / "dschat.lock"):
        (folder / "lock").unlink(missing_ok=True)
        yield


def is_sharded(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_tensor")


def local_part(parameter: Any) -> Tensor:
    """This rank's flat, padded shard under ZeRO-3; otherwise the whole tensor."""
    return parameter.ds_tensor.data if is_sharded(parameter) else parameter.data


def whole_shape(parameter: Any) -> Any:
    return parameter.ds_shape if is_sharded(parameter) else parameter.shape


def master_weights(engine: Any, optimizer: Any) -> list[Tensor]:
    """The fp32 tensors that this rank's optimizer steps. ZeRO-3 lends them to it only during a step."""
    if hasattr(engine.optimizer, "fp32_partitioned_groups_flat"):
        return engine.optimizer.fp32_partitioned_groups_flat
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Fragment(NamedTuple):
    """`size` elements of a flattened parameter from `start` on, which lie in `master` from `offset` on."""

    master: Tensor
    offset: int
    start: int
    size: int

    def of(self, like_master: Tensor) -> Tensor:
        return like_master.detach().view(-1)[self.offset : self.offset + self.size]


def fragments(engine: Any, optimizer: Any, parameters: Iterable[Any]) -> dict[Tensor, Fragment]:
    """What this rank's optimizer steps of each parameter. Under stages 1 and 2, that can be none of it."""
    masters, wrapper, found = master_weights(engine, optimizer), engine.optimizer, {}
    if engine.zero_optimization_stage() == 0:
        own = masters if wrapper is optimizer else [one for group in wrapper.fp16_groups for one in group]
        return {one: Fragment(master, 0, 0, one.numel()) for one, master in zip(own, masters, strict=True)}
    for one in parameters:
        if is_sharded(one):
            group, offset, size = wrapper.grad_position[wrapper.get_param_id(one)]
            start = min(engine.global_rank * size, one.ds_numel)
            found[one] = Fragment(masters[group], offset, start, min(size, one.ds_numel - start))
        elif mapping := one._hp_mapping:
            inside, place = mapping.lp_fragment_address, mapping.hp_fragment_address
            found[one] = Fragment(masters[mapping.param_group_index], place.start, inside.start, inside.numel)
    return found


def loss_scaler_state(engine: Any) -> dict[str, Any]:
    """Live: writing to it sets the scaler."""
    return vars(engine.optimizer.loss_scaler) if engine.fp16_enabled() else {}


def skip_reduction(engine: Any) -> None:
    """Stage 0 would copy every gradient to average it over a single rank."""
    engine.enable_backward_allreduce = False


def skip_overflow_search(engine: Any) -> None:
    """Stage 0 in bf16 would wait for the GPU once for each parameter, to learn what `Trained.verdict` knows."""
    if checker := getattr(engine.optimizer, "overflow_checker", None):
        checker.check = lambda: False


@contextmanager
def without_hooks(model: nn.Module) -> Iterator[None]:
    """ZeRO-3's hooks make collective calls even on gathered weights, which would hang ranks of unequal lengths."""
    with ExitStack() as stack:
        for module in model.modules():
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                if hooks := getattr(module, name):
                    kept = {key: hook for key, hook in hooks.items() if not hook.__module__.startswith("deepspeed.")}
                    stack.enter_context(overridden(module, **{name: OrderedDict(kept)}))
        yield


def without_stepping(optimizer: Any) -> Any:
    """Lets DeepSpeed clear its gradient buffers as in any step, while weights and moments stay as they are."""
    return overridden(optimizer, step=lambda *args, **kwargs: None, copy_supported=lambda: False)
