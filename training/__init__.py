"""The recipes: supervised fine-tuning, reward models, DPO and PPO."""
