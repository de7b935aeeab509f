"""The KV cache, attention for decoding, the sampler and the decode loop."""
