"""The path under which DeepSpeed-Chat's scripts import `dschat.compat.utils`."""

from dschat.compat.saving import save_hf_format, save_zero_three_model
from dschat.compat.utils import (
    ExponentialMovingAverage,
    get_all_reduce_mean,
    get_optimizer_grouped_parameters,
    is_rank_0,
    load_hf_tokenizer,
    moving_average,
    print_rank_0,
    set_random_seed,
    to_device,
)

__all__ = [
    "ExponentialMovingAverage",
    "get_all_reduce_mean",
    "get_optimizer_grouped_parameters",
    "is_rank_0",
    "load_hf_tokenizer",
    "moving_average",
    "print_rank_0",
    "save_hf_format",
    "save_zero_three_model",
    "set_random_seed",
    "to_device",
]
