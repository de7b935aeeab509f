"""The recipes: supervised fine-tuning, reward models, DPO, and PPO, RLOO and GRPO."""

from dschat.compat import aliasing

aliasing.install()
