"""Layers that carry a state from token to token: the gated delta nets of Qwen3.5 and its kin."""
