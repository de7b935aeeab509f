"""What scripts expect of the models in DeepSpeed-Chat's engine. `old_names.py` lends these to our classes."""

from typing import Any

from dschat.utils import log
from dschat.utils.engine import deepspeed_internals as internals
from dschat.utils.engine import zero
from dschat.utils.model.packed import LanguageModel

config = property(lambda self: self.model.config)


def generate(self: LanguageModel, *inputs: Any, **options: Any) -> Any:
    """transformers' own, which is far slower than our decoder. Under ZeRO-3 every rank must call it."""
    with zero.gathered(list(self.parameters())), internals.without_hooks(self):
        return self.model.generate(*inputs, **options)


def gradient_checkpointing_enable(self: Any, *_: Any, **__: Any) -> None:
    log.say_once("Layers are recomputed where the memory plan requires it, or as args.recompute_layers says.")


def gradient_checkpointing_disable(self: Any) -> None:
    """Rollouts never recompute, so there is nothing to switch off for them."""
