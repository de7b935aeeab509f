"""Two torch modes: one shows Python a second device, and one applies CUDA's rules to each operation."""

import threading

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from pretend_card.kernels import compute
from pretend_card.state import CPU, CUDA, card, pin, place, real_device, side_of, storage_of, sync, tensors_in

ON_CARD = {"device": CUDA, "is_cuda": True, "is_cpu": False}
READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2", "bincount"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
asked_for = threading.local()  # `.side` is where the call in progress was told to put its result


def named_side(device):
    kind = "cuda" if isinstance(device, int) else torch.device(device).type
    return kind if kind in ("cuda", "cpu") else None


def destination(name, args, kwargs):
    """The side that `to`, `cuda` or `cpu` moves a tensor to, if it names one."""
    if name != "to":
        return name
    for target in (*args[1:2], kwargs.get("device")):
        if isinstance(target, Tensor):
            return side_of(target) or named_side(real_device(target))
        if isinstance(target, str | int | torch.device):
            return named_side(target)
    return None


class WhatPythonSees(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        tensor = args[0] if args and isinstance(args[0], Tensor) else None
        own = side_of(tensor) if tensor is not None else None
        if name == "__get__" and own == "cuda" and getattr(function.__self__, "__name__", "") in ON_CARD:
            return ON_CARD[function.__self__.__name__]
        if function is torch.device or name in ("__get__", "__set__", "_parse_to"):
            return function(*args, **kwargs)
        if name == "record_stream":
            return None
        if name == "is_pinned":
            return hasattr(storage_of(tensor), "in_pinned_block")
        if name == "pin_memory":
            return tensor if hasattr(storage_of(tensor), "in_pinned_block") else pin(tensor.clone())
        if own == "cuda" and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if own == "cuda" and name == "tolist":
            sync(name)
        if name in ("to", "cuda", "cpu") and tensor is not None and (side := destination(name, args, kwargs)):
            return self.move(tensor, side, args[1:], kwargs)

        is_pinned, side = kwargs.pop("pin_memory", False), None
        if kwargs.get("device") is not None:
            if side := named_side(kwargs["device"]):
                kwargs["device"] = CPU
            if side == "cuda" and name in ("tensor", "as_tensor") and own != "cuda":
                sync("copy to cuda")
        elif not tensors_in((args, kwargs)):
            side = "cpu"
        result = self.making_on(side, function, args, kwargs)
        return pin(result) if is_pinned else result

    def move(self, tensor, side, args, kwargs):
        typed = [part for part in (*args, kwargs.get("dtype")) if isinstance(part, torch.dtype | Tensor)]
        dtype = getattr(typed[0], "dtype", typed[0]) if typed else None
        moves = side != (side_of(tensor) or "cpu")
        if moves and (card.capturing or not (kwargs.get("non_blocking") or any(part is True for part in args))):
            sync(f"copy to {side}")
        options = {"copy": moves or kwargs.get("copy", False), "memory_format": kwargs.get("memory_format")}
        return self.making_on(side, Tensor.to, (tensor, CPU, dtype), options)

    def making_on(self, side, function, args, kwargs):
        before, asked_for.side = getattr(asked_for, "side", None), side
        try:
            result = function(*args, **kwargs)
        finally:
            asked_for.side = before
        for tensor in tensors_in(result) if side else []:
            place(tensor, side)
        return result


class WhatTheCardSees(TorchDispatchMode):
    """Below autograd, so it sees backward passes too."""

    @classmethod
    def _should_skip_dynamo(cls):
        """The card switches dynamo off, so no operation needs a wrapper against it."""
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            name, kwargs = operation._overloadpacket.__name__, kwargs or {}
            # A number on the host may join any operation.
            sides = {side for t in tensors_in((args, kwargs)) if (side := side_of(t)) == "cuda" or t.dim()}
            self.apply_rules(operation, name, args, "cuda" in sides, "cpu" in sides)
            if card.capturing:
                card.capturing.keep_for_undoing(operation, args, kwargs)
            result = compute(operation, args, kwargs)
            side = getattr(asked_for, "side", None)
            if side or name != "lift_fresh":
                for tensor in tensors_in(result):
                    place(tensor, side or ("cuda" if "cuda" in sides else "cpu" if "cpu" in sides else None))
            if card.capturing and not operation.is_view and "cuda" in map(side_of, tensors_in(result)):
                card.capturing.record_operation(operation, args, kwargs, result)
            return result

    def apply_rules(self, operation, name, args, on_card, on_host):
        if name in INDEXING and side_of(args[0]) == "cuda":
            if on_host or any(index.dtype == torch.bool for index in tensors_in(args[1])):
                sync(f"{name} by a mask or a host index")
        elif name == "copy_" and on_card and "cpu" in map(side_of, args[:2]):
            if card.capturing or not any(args[2:]):
                sync("copy_")
        elif on_host and (on_card or operation.namespace == "c10d"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda and cpu in {operation}")
        if on_card and name in READS:
            sync(name)
        if on_card and name == "_flash_attention_forward":
            card.counts["flash"] += 1


def install():
    # Otherwise backward would run outside the Python mode, and DeepSpeed's hooks would see plain CPU tensors.
    torch.autograd.has_torch_function = torch._tensor.has_torch_function_unary = lambda _: False
    # Recomputation compares its tensors' devices with the first pass's, and reads one of the two outside the mode.
    torch.utils.checkpoint._allowed_determinism_checks_to_fns["default"] = lambda tensor: {"shape": tensor.shape}
    WhatPythonSees().__enter__()
    WhatTheCardSees().__enter__()
