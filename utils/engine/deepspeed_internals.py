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
    import deepspeed.comm.torch as backend

    backend.build_shm_op = lambda: None  # marking the op as incompatible would first probe all ops, for over a second


@contextmanager
def building_alone(op: str) -> Iterator[None]:
    """Holds a lock on the build of a DeepSpeed op.

    torch marks a build with a file that outlives a kill, and waits on it for ever. Our lock ends with its process, so
    whoever holds it may remove that file.
    """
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
    """The parameter's shape when it is gathered."""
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
        """This fragment's view of the master, or of a tensor that is laid out like it, such as a moment of Adam."""
        return like_master.detach().view(-1)[self.offset : self.offset + self.size]


def fragments(engine: Any, optimizer: Any, parameters: Iterable[Any]) -> dict[Tensor, Fragment]:
    """What this rank's optimizer steps of each parameter. Under stages 1 and 2, that can be none of it."""
    masters = master_weights(engine, optimizer)
    if engine.zero_optimization_stage() == 0:
        return _whole_parameters(engine, optimizer, masters)
    found = {}
    for parameter in parameters:
        if is_sharded(parameter):
            found[parameter] = _stage_3_fragment(engine, parameter, masters)
        elif mapping := parameter._hp_mapping:
            found[parameter] = Fragment(
                master=masters[mapping.param_group_index],
                offset=mapping.hp_fragment_address.start,
                start=mapping.lp_fragment_address.start,
                size=mapping.lp_fragment_address.numel,
            )
    return found


def _whole_parameters(engine: Any, optimizer: Any, masters: list[Tensor]) -> dict[Tensor, Fragment]:
    """The fragments under stage 0. Unless DeepSpeed has wrapped the optimizer, each parameter is its master."""
    if engine.optimizer is optimizer:
        parameters = masters
    else:
        parameters = [parameter for group in engine.optimizer.fp16_groups for parameter in group]
    return {
        parameter: Fragment(master, offset=0, start=0, size=parameter.numel())
        for parameter, master in zip(parameters, masters, strict=True)
    }


def _stage_3_fragment(engine: Any, parameter: Any, masters: list[Tensor]) -> Fragment:
    """This rank's shard of the parameter, without its padding."""
    wrapper = engine.optimizer
    group, offset, shard_size = wrapper.grad_position[wrapper.get_param_id(parameter)]
    start = min(engine.global_rank * shard_size, parameter.ds_numel)
    size = min(shard_size, parameter.ds_numel - start)
    return Fragment(masters[group], offset=offset, start=start, size=size)


def loss_scaler_state(engine: Any) -> dict[str, Any]:
    """The attributes of fp16's loss scaler. They are not a copy: writing to them sets the scaler."""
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
    """Takes DeepSpeed's forward hooks off the model for the length of the block.

    ZeRO-3's hooks make collective calls even on gathered weights, which would hang ranks of unequal lengths.
    """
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
