"""DeepSpeed-Chat's configuration helpers, for scripts that import them."""

from typing import Any

from dschat.utils import log
from dschat.utils.engine.zero import BUCKET_ELEMENTS, engine_config, working_stage
from dschat.utils.job.ranks import DTYPES


def _config(stage: int, dtype: str, offload: bool, *, trains: bool) -> dict[str, Any]:
    """Returns the configuration that dschat's own engines use, without a count of accumulation steps."""
    config = engine_config(stage, DTYPES[dtype], offload, parameters=8 * BUCKET_ELEMENTS, trains=trains)
    # DeepSpeed works out the accumulation from the two batch sizes that a script then sets.
    del config["gradient_accumulation_steps"]
    return config


def get_eval_ds_config(offload: bool, dtype: str, stage: int = 0) -> dict[str, Any]:
    return _config(stage, dtype, offload, trains=False)


def get_train_ds_config(
    offload: bool,
    dtype: str,
    stage: int = 2,
    enable_hybrid_engine: bool = False,
    inference_tp_size: int = 1,
    release_inference_cache: bool = False,
    pin_parameters: bool = True,
    tp_gather_partition_size: int = 8,
    max_out_tokens: int = 512,
    enable_tensorboard: bool = False,
    enable_mixed_precision_lora: bool = False,
    tb_path: str = "",
    tb_name: str = "",
) -> dict[str, Any]:
    log.say_once(
        "This script runs its own loop on padded batches. dschat's main.py takes the same flags and is faster, "
        "since it computes no padding; docs/migration.md shows how to move your edits there."
    )
    if enable_hybrid_engine or enable_mixed_precision_lora:
        log.say_once("enable_hybrid_engine and enable_mixed_precision_lora have no effect.")
    stage = working_stage(stage, DTYPES[dtype], offload, grad_accum_dtype=None)
    config = _config(stage, dtype, offload, trains=True)
    config["tensorboard"] = {
        "enabled": enable_tensorboard,
        "output_path": f"{tb_path}/ds_tensorboard_logs/",
        "job_name": f"{tb_name}_tensorboard",
    }
    return config
