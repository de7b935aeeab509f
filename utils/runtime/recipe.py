"""What a step's script tells the commands that plan and start it."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Recipe(NamedTuple):
    """A script sets `RECIPE` to one of these."""

    flags: Any  # the class of its flags
    inputs: Callable[[Any], Any]  # from the flags to an object with `workload(flags)`, with no weight loaded
    run: Callable[[Any], None]  # from the flags to the end of the run
