"""The path under which DeepSpeed-Chat's scripts import `dschat.compat.rlhf_engine`."""

from dschat.compat.rlhf_engine import DeepSpeedRLHFEngine

__all__ = ["DeepSpeedRLHFEngine"]
