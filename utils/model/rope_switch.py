"""Longrope rotates a whole sequence by other angles once the sequence passes some length.

transformers chooses the angles by the longest sequence in a batch. Here each sequence gets the
angles for its length.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedConfig

from dschat.utils.model.families import text_config
from dschat.utils.overriding import overridden

Angles = tuple[Tensor, ...]  # the cosines and the sines


def rope_switch(config: PreTrainedConfig) -> int:
    """Returns the greatest length that gets the short angles, or 0 if the model has no switch."""
    rope = getattr(text_config(config), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else 0


def _angles(stock: Callable[..., Angles], switch: int, is_long: Tensor, hidden: Tensor, position_ids: Tensor) -> Angles:
    """Runs the stock module once below the switch and once past it, and picks token by token."""
    short_angles = stock(hidden, position_ids.clamp(max=switch - 1))
    # One more position, past the switch, makes the module take the long angles.
    long_angles = stock(hidden, F.pad(position_ids, (0, 1), value=switch))
    pairs = zip(long_angles, short_angles, strict=True)
    return tuple(torch.where(is_long[..., None], long[:, :-1], short) for long, short in pairs)


@contextmanager
def long_rope_for(backbone: Any, is_long: Tensor) -> Iterator[None]:
    """Inside this block, only the tokens that `is_long` marks get the long angles.

    `is_long` must broadcast to [rows, tokens].
    """
    with ExitStack() as stack:
        for module in backbone.modules():
            if getattr(module, "rope_type", None) != "longrope":
                continue
            forward = partial(_angles, module.forward, rope_switch(backbone.config), is_long)
            stack.enter_context(overridden(module, forward=forward))
        yield
