"""A run: its output folder, checkpoints and records."""
