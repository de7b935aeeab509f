"""Chooses the ZeRO stages and offloads that the user has left open: the fastest that fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from dschat.utils.errors import UserError
from dschat.utils.flags.shared import RunConfig
from dschat.utils.plan.estimate import Estimator
from dschat.utils.plan.machine import GIB, Machine
from dschat.utils.plan.planner import Plan, make_plan
from dschat.utils.plan.workload import Describe, Workload

Placement = dict[str, int | bool]  # by flag
Config = TypeVar("Config", bound=RunConfig)
OFFLOAD_FLAGS = {
    "reference": "offload_reference_model",
    "teacher": "offload_reference_model",
    "reward": "offload_reward_model",
    "judge": "offload_reward_model",
}
LEAST_GAIN = 1.03  # for which a placement that shards or offloads more is taken
SAFE_FULLNESS = 0.93  # A plan that takes more of a memory is chosen only if all do.
ROOMY_FULLNESS = 0.5


def placement_flags(workload: Workload) -> dict[str, tuple[int | bool, ...]]:
    """The flags that place this run's models, each with its values from the plainest on."""
    flags: dict[str, tuple[int | bool, ...]] = {}
    for role, spec in workload.models.items():
        if spec.tuning:
            flags[f"{spec.tuning.prefix}zero_stage"] = (0, 1, 2, 3)
            flags["offload"] = (False, True)
        elif role == "actor":
            flags["actor_zero_stage"] = (0, 3)
        elif role == "reward":
            flags["critic_zero_stage"] = (0, 3)
        if role in OFFLOAD_FLAGS:
            flags[OFFLOAD_FLAGS[role]] = (False, True)
    return flags


def as_flags(change: dict[str, Any]) -> str:
    """Says a change as the user would make it on the command line. None leaves a flag out."""
    added = []
    dropped = []
    for name, value in change.items():
        if value is None:
            dropped.append(f"--{name}")
        elif isinstance(value, bool):
            added.append(f"--{name}" if value else f"--no_{name}")
        else:
            added.append(f"--{name} {value}")
    clauses = [" ".join(added), "leave out " + " ".join(dropped) if dropped else ""]
    return ", and ".join(filter(None, clauses))


def placed(config: Config, placement: Placement) -> Config:
    """A copy with those flags set for good. It raises a `UserError` where they clash with others."""
    return replace(config, **placement, derived=config.derived - placement.keys())  # type: ignore[arg-type]


def _in_words(placement: Placement) -> str:
    return as_flags({name: value for name, value in placement.items() if value is not False}) or "no offload"


def _is_better(plan: Plan, other: Plan) -> bool:
    if max(plan.fullness, other.fullness) > SAFE_FULLNESS:
        return plan.fullness * LEAST_GAIN < other.fullness or (plan.fits and not other.fits)
    return plan.listed_seconds * LEAST_GAIN < other.listed_seconds


class PlacementSearch:
    """Plans a ladder of placements that treat all models alike, and then changes one flag of the best at a time."""

    def __init__(self, config: RunConfig, describe: Describe, machine: Machine) -> None:
        self.config = config
        self.describe = describe
        self.machine = machine
        workload = describe(config)
        Estimator(config.compute, workload, machine)  # It raises what no placement could mend.
        flags = placement_flags(workload)
        self.options = {name: values for name, values in flags.items() if config.is_open(name)}
        self._stage_flags = [name for name in flags if name.endswith("zero_stage")]
        if not machine.has_cuda:  # All is in host RAM anyway.
            self.options = {name: values for name, values in self.options.items() if name in self._stage_flags}
        self._plans: dict[tuple[int | bool, ...], Plan | None] = {}

    def _plan(self, placement: Placement) -> Plan | None:
        """None for a placement that the other flags rule out."""
        key = tuple(placement.values())
        if key not in self._plans:
            try:
                config = placed(self.config, placement)
                self._plans[key] = make_plan(config.compute, self.describe(config), self.machine)
            except UserError:
                self._plans[key] = None
        return self._plans[key]

    def _can_offload(self, placement: Placement) -> bool:
        """DeepSpeed offloads from stage 1 on, so a stage of 0 rules it out."""
        stages = [placement.get(name, getattr(self.config, name)) for name in self._stage_flags]
        return not placement.get("offload") or 0 not in stages[:1]

    def ladder(self) -> Iterator[tuple[Placement, Plan]]:
        """From the placement that needs the most GPU memory to the one that needs the least."""
        for offloads_trained, offloads_frozen in ((False, False), (False, True), (True, False), (True, True)):
            for stage in range(4):
                placement: Placement = {}
                for name, values in self.options.items():
                    if name in self._stage_flags:
                        placement[name] = max(value for value in values if value <= stage)
                    else:
                        placement[name] = offloads_trained if name == "offload" else offloads_frozen
                plan = self._plan(placement) if self._can_offload(placement) else None
                if plan:
                    yield placement, plan

    def any_fits(self) -> bool:
        return any(plan.fits for _, plan in self.ladder())

    def best(self) -> tuple[Placement, Plan]:
        """If none fits, it is the one that comes nearest."""
        ladder = self.ladder()
        best, best_plan = next(ladder)
        if self.machine.ranks == 1 and best_plan.fullness < ROOMY_FULLNESS:
            return best, best_plan  # There is nothing to share with another rank, and nothing to make room for.
        for placement, plan in ladder:
            if _is_better(plan, best_plan):
                best, best_plan = placement, plan
        for name, values in self.options.items():
            for value in values:
                placement = best | {name: value}
                other = self._plan(placement) if self._can_offload(placement) else None
                if other and _is_better(other, best_plan):
                    best, best_plan = placement, other
        return best, best_plan

    def reason(self, chosen: Placement, plan: Plan) -> str:
        """Says which placement was taken, and what was wrong with its rivals."""
        tried = [(dict(zip(self.options, key, strict=True)), other) for key, other in self._plans.items()]
        others = [(placement, other) for placement, other in tried if other and placement != chosen]
        sentences = [f"Placement, by the plan: {_in_words(chosen)}."]
        if not others:
            has_chosen_a_stage = self.options.keys() & self._stage_flags
            return f"{sentences[0]} Nothing needs to be sharded or offloaded." if has_chosen_a_stage else ""
        if not plan.fits:
            sentences.append(f"None of the {len(others) + 1} that it has tried fits, and this one comes nearest.")
            fitting_the_gpu = [(flags, other) for flags, other in others if other.gpu_peak <= self.machine.gpu_bytes]
            if fitting_the_gpu and plan.gpu_peak > self.machine.gpu_bytes:
                flags, other = min(fitting_the_gpu, key=lambda pair: pair[1].host_peak)
                sentences.append(f"{_in_words(flags)} would fit with {other.host_peak / GIB:,.0f} GiB of host RAM.")
            return " ".join(sentences)
        plainest, plainest_plan = others[0]
        if not plainest_plan.fits:
            sentences.append(
                f"With {_in_words(plainest)}, each GPU would need {plainest_plan.gpu_peak / GIB:,.1f} GiB."
            )
        rivals = [(placement, other) for placement, other in others if other.fullness <= SAFE_FULLNESS]
        if not rivals:
            return " ".join([*sentences, "No other fits with room to spare."])
        rival, rival_plan = min(rivals, key=lambda pair: pair[1].listed_seconds)
        ratio = rival_plan.listed_seconds / plan.listed_seconds
        verdict = f"take {ratio:.2f} times as long" if ratio > LEAST_GAIN else "be about as fast"
        return " ".join([*sentences, f"The next best, {_in_words(rival)}, would {verdict}."])


def place(config: RunConfig, describe: Describe, machine: Machine) -> str:
    """Sets the open flags to the best placement, and returns the reason for the log."""
    search = PlacementSearch(config, describe, machine)
    placement, plan = search.best()
    config.assume(**placement)
    return search.reason(placement, plan)
