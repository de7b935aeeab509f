"""A language model as a reward: one behind a URL, or one on our own decoder."""
