"""The longest row with which a run would fit."""

import math
from dataclasses import replace

from dschat.utils.flags.shared import RunConfig
from dschat.utils.model.families import position_limit
from dschat.utils.plan.machine import GIB
from dschat.utils.plan.planner import Plan, make_plan
from dschat.utils.plan.workload import Describe
from dschat.utils.runtime.placement import Placement, PlacementSearch, as_flags, placed

MOST_TOKENS = 2**24
PRECISION = 1.01
NEARLY = 0.95  # A plainer placement is named if its longest row is this share of the very longest.


def _longest(config: RunConfig, describe: Describe, plan: Plan, least_tokens: int) -> Plan | None:
    """The plan for the longest rows under one placement, if those have `least_tokens` or more."""
    rollouts = plan.estimator.workload.rollouts

    def plan_at(tokens: int) -> Plan:
        lengths = {"max_answer_seq_len": tokens - rollouts.prompt_tokens} if rollouts else {"max_seq_len": tokens}
        longer = replace(config, **lengths)  # type: ignore[arg-type]
        return make_plan(longer.compute, describe(longer), plan.machine)

    fitting = plan_at(least_tokens)
    if not fitting.fits:
        return None
    low = least_tokens
    high = MOST_TOKENS
    growth = PRECISION**8  # It starts small, since the answer is often near.
    while high > max(low * PRECISION, low + 1):
        tokens = max(low + 1, round(min(low * growth, math.sqrt(low * high))))
        growth = min(growth**4, MOST_TOKENS)
        tried = plan_at(tokens)
        if tried.fits:
            low = tokens
            fitting = tried
        else:
            high = tokens
    return fitting


def longest_row(config: RunConfig, describe: Describe, plan: Plan) -> tuple[int | None, str]:
    """Its tokens under any placement that the flags leave open, and a sentence. In step 3, the answer grows."""
    if math.isinf(min(plan.machine.gpu_bytes, plan.machine.host_bytes)):
        return None, ""
    workload = plan.estimator.workload
    tokens = workload.rollouts.prompt_tokens if workload.rollouts else 1
    placements = [placement for placement, _ in PlacementSearch(config, describe, plan.machine).ladder()]
    most_tokens = 0
    for placement in reversed(placements):
        longer = _longest(placed(config, placement), describe, plan, math.ceil(max(tokens, most_tokens) / NEARLY))
        most_tokens = longer.estimator.workload.sequence_tokens if longer else most_tokens
    for placement in placements if most_tokens else []:
        longest = _longest(placed(config, placement), describe, plan, max(tokens + 1, int(most_tokens * NEARLY)))
        if longest:
            return longest.estimator.workload.sequence_tokens, _in_words(longest, placement)
    return 0, ""


def _in_words(longest: Plan, placement: Placement) -> str:
    workload = longest.estimator.workload
    tokens = workload.sequence_tokens
    flags = as_flags({name: value for name, value in placement.items() if value})
    sentence = (
        f"The longest row that would fit has {tokens:,} tokens, with {longest.host_peak / GIB:,.0f} GiB of host RAM"
    )
    sentence += f" and {flags}." if flags else "."
    positions = position_limit(workload.main.source.config)
    if positions and positions < tokens:
        sentence += f" The {workload.main.role} has {positions:,} positions."
    return sentence
