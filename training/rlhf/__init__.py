"""DeepSpeed-Chat's import paths for step 3."""
