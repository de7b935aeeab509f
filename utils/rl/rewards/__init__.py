"""Scoring samples, by a reward model or by users' functions."""
