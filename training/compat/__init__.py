"""DeepSpeed-Chat's Python names, on dschat's primitives. No command or recipe uses them."""
