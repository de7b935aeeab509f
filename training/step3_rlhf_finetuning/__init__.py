"""Step 3: reinforcement learning from a reward model or a reward function."""
