"""DeepSpeed-Chat's configuration helper, for scripts that import it. Nothing in dschat uses this module."""

from typing import Any

from dschat.utils.engine.zero import BUCKET_ELEMENTS, engine_config
from dschat.utils.job.ranks import DTYPES


def get_eval_ds_config(offload: bool, dtype: str, stage: int = 0) -> dict[str, Any]:
    return engine_config(stage, DTYPES[dtype], offload, parameters=8 * BUCKET_ELEMENTS, trains=False)
