"""Model folders: finding, loading and saving weights, configs and tokenizers."""
