"""Sources, columns, splits, tokenizing and packing."""
