"""What the report knows of a run, and the figures that it reads from several."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from dschat.utils.config import MOSTLY_FLAT
from dschat.utils.flags import NOT_REPEATED


@dataclass(frozen=True)
class RunLog:
    name: str
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]

    def pairs(self, x: str, y: str) -> list[tuple[float, float]]:
        return [(row[x], row[y]) for row in self.metrics if row.get(x) is not None and row.get(y) is not None]

    def held_out(self, key: str) -> list[tuple[int, float, float]]:
        """Each evaluation's update, value and standard error, which is 0 where none is known."""
        return [
            (row["step"] * (prefix == "eval"), row[f"{prefix}_{key}"], row.get(f"{prefix}_{key}_se") or 0.0)
            for row in self.metrics
            for prefix in ("start_eval", "eval")
            if row.get(f"{prefix}_{key}") is not None
        ]

    def values(self, key: str) -> list[float]:
        return [value for _, value in self.pairs("step", key)] + [value for _, value, _ in self.held_out(key)]

    @property
    def alarm(self) -> str:
        """Why the run as a whole has learned little or nothing from its rewards, if that is so."""
        if not (shares := self.values("flat_groups")) or fmean(shares) < MOSTLY_FLAT:
            return ""
        if min(shares) == 1:
            return "All groups were flat: every prompt's answers got equal rewards, so the rewards have taught nothing."
        return f"{fmean(shares):.0%} of the groups were flat: their answers got equal rewards, and so taught nothing."


def pass_keys(runs: Sequence[RunLog]) -> list[str]:
    """pass@1, and the highest k of each run. With a reward model, a score above 0 means nothing."""
    highest = [
        max(
            (int(k[1]) for row in run.metrics for key in row if (k := re.fullmatch(r"eval_pass_at_(\d+)", key))),
            default=0,
        )
        for run in runs
        if not run.values("reward/model")
    ]
    return [f"pass_at_{k}" for k in sorted({1, *highest} - {0})] if any(highest) else []


def _trend(run: RunLog, key: str) -> str:
    if not (values := [value for _, value in run.pairs("step", key)]):
        return ""
    tenth = (len(values) + 9) // 10
    return f"{fmean(values[:tenth]):.3g} → {fmean(values[-tenth:]):.3g}"


def _held_out_trend(run: RunLog, key: str) -> str:
    points = run.held_out(key)
    ends = points[:1] + points[1:][-1:]
    return " → ".join(f"{value:.3g}" + (f" ± {error:.2g}" if error else "") for _, value, error in ends)


def overview(runs: Sequence[RunLog]) -> dict[str, list[str]]:
    """By heading, a cell for each run. A heading for which no run has anything is left out."""
    trends = {
        "Reward": "reward",
        "Flat groups": "flat_groups",
        "KL": "kl",
        "KL to the teacher": "teacher_kl",
        "Loss": "loss",
    }
    held_out = {"reward": "reward", **{key.replace("_at_", "@"): key for key in pass_keys(runs)}, "loss": "loss"}
    columns = {
        "Step": [run.summary.get("command", "") for run in runs],
        "Updates": [
            " of ".join(map(str, [len(run.metrics), *filter(None, [run.summary.get("updates")])])) for run in runs
        ],
        **{heading: [_trend(run, key) for run in runs] for heading, key in trends.items()},
        **{f"Held-out {heading}": [_held_out_trend(run, key) for run in runs] for heading, key in held_out.items()},
        "Skipped updates": [str(max(run.values("skipped_updates"), default=0) or "") for run in runs],
    }
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def differing_flags(runs: Sequence[RunLog]) -> dict[str, list[str]]:
    """By flag, its value in each run. A flag that only some of their commands have is compared among those."""
    flags = [run.summary.get("flags", {}) for run in runs]
    names = sorted({name for own in flags for name in own} - {"output_dir", *NOT_REPEATED})

    def shown(own: dict[str, Any], name: str) -> str:
        value = own.get(name, "")
        return (
            "not set" if value in (None, []) else " ".join(map(str, value)) if isinstance(value, list) else str(value)
        )

    return {
        f"--{name}": [shown(own, name) for own in flags]
        for name in names
        if len({shown(own, name) for own in flags if name in own}) > 1
    }
