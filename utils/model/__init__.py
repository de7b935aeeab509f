"""Families, loading and saving, LoRA, and the log-prob and value heads."""
