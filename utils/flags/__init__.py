"""Flags: their parser, settings files, and those that the steps share. They make the small configs below them."""
