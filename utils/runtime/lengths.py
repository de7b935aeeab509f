"""The lengths that a run takes from its data, where the user has given none."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from dschat.utils import log
from dschat.utils.data.rows import MOST_DROPPED
from dschat.utils.flags.shared import RunConfig
from dschat.utils.plan.machine import Machine, detect
from dschat.utils.plan.workload import Describe
from dschat.utils.runtime.placement import PlacementSearch

SHARES_DROPPED = (0, MOST_DROPPED / 5, MOST_DROPPED)  # the share of the rows that each limit leaves out


def limits_to_try(lengths: np.ndarray, positions: int) -> list[int]:
    """Returns length limits, longest first, for a model that reads so many `positions`.

    The first keeps all rows which the model can read, and the last drops a twentieth of the rows.
    """
    if not len(lengths):
        return [2]
    longest_first = np.sort(lengths)[::-1]
    limits = [int(longest_first[int(share * len(lengths))]) for share in SHARES_DROPPED]
    longest_that_fits = int(lengths[lengths <= positions].max(initial=0))
    if limits[-1] > positions:  # So many rows are too long that they are refused, or cut.
        longest_that_fits = positions
    limits = [max(2, min(limit, longest_that_fits)) for limit in limits]
    return list(dict.fromkeys(limits))


def settle_first_that_fits(
    config: RunConfig, describe: Describe, choices: Iterable[dict[str, Any]], machine: Machine | None
) -> None:
    """Sets the first choice of flags with which the run fits on that machine, or else on this one.

    If none fits, it sets the last, which the plan then refuses with its advice.
    """
    machine = machine or detect(config.compute)
    choices = list(choices)
    for number, choice in enumerate(choices, 1):
        tried = replace(config, **choice)
        needs_no_plan = number == len(choices) or config.skip_memory_check
        if needs_no_plan or PlacementSearch(tried, describe, machine).any_fits():
            config.settle(**choice)
            flags = " ".join(f"--{name} {value}" for name, value in choice.items())
            log.say(f"From the data and the plan: {flags}.")
            return


def assumed_lengths(config: RunConfig, *names: str) -> tuple[str, ...]:
    """The note of a plan that has had no data to take these flags from."""
    flags = " ".join(f"--{name} {getattr(config, name)}" for name in names if config.is_open(name))
    if not (config.is_planning and flags):
        return ()
    return (f"This assumes {flags}. A run takes the lengths that are not given from its data.",)
