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


def _plan_at(config: RunConfig, describe: Describe, plan: Plan, tokens: int) -> Plan:
    rollouts = plan.estimator.workload.rollouts
    lengths = {"max_answer_seq_len": tokens - rollouts.prompt_tokens} if rollouts else {"max_seq_len": tokens}
    longer = replace(config, **lengths)  # type: ignore[arg-type]
    return make_plan(longer.compute, describe(longer), plan.machine)


def _most_tokens(config: RunConfig, describe: Describe, plan: Plan, least_tokens: int) -> int:
    """The longest row under one placement, or 0 if it has fewer than `least_tokens`."""
    if not _plan_at(config, describe, plan, least_tokens).fits:
        return 0
    low = least_tokens
    high = MOST_TOKENS
    growth = PRECISION**8  # It starts small, since the answer is often near.
    while high > max(low * PRECISION, low + 1):
        tokens = max(low + 1, round(min(low * growth, math.sqrt(low * high))))
        growth = min(growth**4, MOST_TOKENS)
        if _plan_at(config, describe, plan, tokens).fits:
            low = tokens
        else:
            high = tokens
    return low


def longest_row(config: RunConfig, describe: Describe, plan: Plan) -> tuple[int | None, str]:
    """Its tokens under any placement that the flags leave open, and a sentence. In step 3, the answer grows."""
    if math.isinf(min(plan.machine.gpu_bytes, plan.machine.host_bytes)):
        return None, ""
    workload = plan.estimator.workload
    too_few = workload.rollouts.prompt_tokens if workload.rollouts else 1
    search = PlacementSearch(config, describe, plan.machine)
    chosen = {name: getattr(config, name) for name in search.options}
    placements = [*(placement for placement, _ in search.ladder()), chosen]
    tokens = workload.sequence_tokens if plan.fits else 0
    for placement in reversed(placements):
        least_tokens = math.ceil(max(too_few, tokens) * PRECISION)
        tokens = max(tokens, _most_tokens(placed(config, placement), describe, plan, least_tokens))
    for placement in placements if tokens else []:  # The plainest that takes such a row is named.
        longest = _plan_at(placed(config, placement), describe, plan, tokens)
        if longest.fits:
            return tokens, _in_words(longest, placement)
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
