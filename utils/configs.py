"""The small configs on which the engine and the plan run. Flags make them, and so does the Python API."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

STOCK_SCOPE = "decoder.layers."  # DeepSpeed-Chat's default for the layers to adapt, which stands for any family's
EOT_TOKEN = "<|endoftext|>"
MAX_GRAD_NORM = 1.0
ADAM_BETAS = (0.9, 0.95)

DtypeName = Literal["auto", "fp32", "bf16", "fp16"]
SaveFormat = Literal["safetensors", "bin"]


@dataclass(frozen=True, kw_only=True)
class ComputeConfig:
    """How all of a run's models compute, and within what memory. A size that is None is left to the plan."""

    seed: int = 1234  # of new weights
    dtype: DtypeName = "auto"
    grad_accum_dtype: Literal["bf16", "fp32"] | None = None
    micro_batch_tokens: int | None = None
    recompute_layers: int | None = None
    offload_inputs: bool | None = None
    tile_tokens: int | None = None
    compile_layers: bool = False
    gpu_memory_gib: float | None = None
    host_memory_gib: float | None = None
    save_format: SaveFormat = "safetensors"


def constant_rate(updates_applied: int) -> float:
    return 1.0


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """What all of a run's optimizers share. Each model's rates are in its `Tuning`."""

    adam_betas: tuple[float, ...] = ADAM_BETAS
    max_grad_norm: float = MAX_GRAD_NORM
    schedule: Callable[[int], float] = constant_rate  # the share of the peak rate, after so many updates
