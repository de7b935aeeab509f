"""Longrope turns a whole sequence by other angles once it passes some length. transformers asks that of the longest
sequence in a batch, so here each sequence answers for itself."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig

from dschat.utils.model.families import text_config
from dschat.utils.overriding import overridden

Angles = tuple[Tensor, ...]  # their cosines and sines


def rope_switch(config: PreTrainedConfig) -> int:
    """The longest sequence that is turned as a short one, or 0 where there is no such switch."""
    rope = getattr(text_config(config), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0


def _angles(stock: Callable[..., Angles], switch: int, is_long: Tensor, hidden: Tensor, position_ids: Tensor) -> Angles:
    short = stock(hidden, position_ids.clamp(max=switch - 1))
    long = stock(hidden, F.pad(position_ids, (0, 1), value=switch))
    return tuple(torch.where(is_long[..., None], own[:, :-1], other) for own, other in zip(long, short, strict=True))


@contextmanager
def turned_as_long(backbone: Any, is_long: Tensor) -> Iterator[None]:
    """`is_long` broadcasts to [rows, tokens]."""
    modules: list[nn.Module] = [own for own in backbone.modules() if getattr(own, "rope_type", None) == "longrope"]
    with ExitStack() as stack:
        for module in modules:
            forward = partial(_angles, module.forward, rope_switch(backbone.config), is_long)
            stack.enter_context(overridden(module, forward=forward))
        yield
