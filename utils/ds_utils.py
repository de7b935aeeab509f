"""The path under which DeepSpeed-Chat's scripts import `dschat.compat.ds_utils`."""

from dschat.compat.ds_utils import get_eval_ds_config, get_train_ds_config

__all__ = ["get_eval_ds_config", "get_train_ds_config"]
