"""Everything that touches DeepSpeed: ZeRO, optimizers, trained and frozen models, and passes over them."""
