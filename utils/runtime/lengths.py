"""The lengths that a run takes from its data, where the user has given none."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from dschat.utils import log
from dschat.utils.data.rows import MOST_DROPPED
from dschat.utils.flags.shared import RunConfig
from dschat.utils.plan.machine import detect
from dschat.utils.plan.planner import make_plan
from dschat.utils.plan.workload import Describe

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


def settle_first_that_fits(config: RunConfig, describe: Describe, choices: Iterable[dict[str, Any]]) -> None:
    """Sets the first choice of flags with which the run fits.

    If none fits, it sets the last, which the plan then refuses with its advice.
    """
    machine = detect(config.compute)
    choices = list(choices)
    for number, choice in enumerate(choices, 1):
        tried = replace(config, **choice)
        needs_no_plan = number == len(choices) or config.skip_memory_check
        if needs_no_plan or make_plan(tried.compute, describe(tried), machine).fits:
            config.settle(**choice)
            flags = " ".join(f"--{name} {value}" for name, value in choice.items())
            log.say(f"From the data and the plan: {flags}.")
            return
