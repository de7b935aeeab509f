"""The path under which DeepSpeed-Chat's scripts import `dschat.compat.model_utils`."""

from dschat.compat.model_utils import causal_lm_model_to_fp32_loss, create_critic_model, create_hf_model

__all__ = ["causal_lm_model_to_fp32_loss", "create_critic_model", "create_hf_model"]
