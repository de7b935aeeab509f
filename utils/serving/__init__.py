"""OpenAI's chat API on the `Sampler`, for `dschat serve` and for agents."""
