"""DeepSpeed engines, ranks, resume and metrics."""
