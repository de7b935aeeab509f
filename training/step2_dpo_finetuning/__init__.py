"""Direct preference optimization, in place of steps 2 and 3."""
