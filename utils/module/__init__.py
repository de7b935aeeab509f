"""The path under which DeepSpeed-Chat's scripts import the LoRA helpers."""
