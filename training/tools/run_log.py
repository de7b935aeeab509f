"""What the report knows of a run, and the figures that it reads from several."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from dschat.utils.flags.parser import NOT_REPEATED
from dschat.utils.flags.shared import MOSTLY_FLAT

# The overview's columns for the training metrics: each heading with its key in metrics.jsonl.
TRENDS = {
    "Reward": "reward",
    "Flat groups": "flat_groups",
    "KL": "kl",
    "KL to the teacher": "teacher_kl",
    "Loss": "loss",
}


@dataclass(frozen=True)
class RunLog:
    """A run's records: `summary` is its run.json, and `metrics` has the rows of its metrics.jsonl."""

    name: str
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]

    def pairs(self, x: str, y: str) -> list[tuple[float, float]]:
        """The values of two metrics, from each row that has both."""
        return [(row[x], row[y]) for row in self.metrics if row.get(x) is not None and row.get(y) is not None]

    def held_out(self, key: str) -> list[tuple[int, float, float]]:
        """Each evaluation's update, value and standard error, which is 0 where none is known."""
        points = []
        for row in self.metrics:
            for prefix in ("start_eval", "eval"):
                value = row.get(f"{prefix}_{key}")
                if value is None:
                    continue
                update = 0 if prefix == "start_eval" else row["step"]
                error = row.get(f"{prefix}_{key}_se") or 0.0
                points.append((update, value, error))
        return points

    def training_values(self, key: str) -> list[float]:
        return [value for _, value in self.pairs("step", key)]

    def values(self, key: str) -> list[float]:
        """A metric's values in training, followed by its held-out values."""
        return self.training_values(key) + [value for _, value, _ in self.held_out(key)]

    @property
    def alarm(self) -> str:
        """Why the run as a whole has learned little or nothing from its rewards, if that is so."""
        shares = self.values("flat_groups")
        if not shares or fmean(shares) < MOSTLY_FLAT:
            return ""
        if min(shares) == 1:
            return "All groups were flat: every prompt's answers got equal rewards, so the rewards have taught nothing."
        return f"{fmean(shares):.0%} of the groups were flat: their answers got equal rewards, and so taught nothing."


def _highest_ks(run: RunLog) -> dict[str, int]:
    """The highest k for which the run has measured pass@k, by "/name" of the reward, or by "" if it has only one."""
    highest: dict[str, int] = {}
    for row in run.metrics:
        for key in row:
            match = re.fullmatch(r"eval_pass_at_(\d+)(/.*|)", key)
            if match and f"{key}_se" in row:
                highest[match[2]] = max(highest.get(match[2], 0), int(match[1]))
    return highest


def pass_keys(runs: Sequence[RunLog]) -> list[str]:
    """The keys of pass@1, and of pass@k for the highest k, for each reward of each run.

    A reward model is left out, because a score above 0 means nothing there.
    """
    wanted = set()
    for run in runs:
        has_model = run.values("reward/model")
        for suffix, highest in _highest_ks(run).items():
            if not (has_model and suffix in ("", "/model")):
                wanted |= {(suffix, 1), (suffix, highest)}
    return [f"pass_at_{k}{suffix}" for suffix, k in sorted(wanted)]


def _trend(run: RunLog, key: str) -> str:
    """A metric's mean over the first tenth of the run, and over the last tenth."""
    values = run.training_values(key)
    if not values:
        return ""
    tenth = (len(values) + 9) // 10
    return f"{fmean(values[:tenth]):.3g} → {fmean(values[-tenth:]):.3g}"


def _held_out_trend(run: RunLog, key: str) -> str:
    """A metric's first and last held-out values."""
    points = run.held_out(key)
    if len(points) > 2:
        points = [points[0], points[-1]]
    texts = []
    for _, value, error in points:
        texts.append(f"{value:.3g} ± {error:.2g}" if error else f"{value:.3g}")
    return " → ".join(texts)


def _progress(run: RunLog) -> str:
    done = len(run.metrics)
    planned = run.summary.get("updates")
    return f"{done} of {planned}" if planned else str(done)


def _skipped_updates(run: RunLog) -> str:
    skipped = max(run.values("skipped_updates"), default=0)
    return str(skipped) if skipped else ""


def overview(runs: Sequence[RunLog]) -> dict[str, list[str]]:
    """The overview table: under each heading, a cell for each run. A column whose cells are all empty is left out."""
    columns = {
        "Step": [run.summary.get("command", "") for run in runs],
        "Updates": [_progress(run) for run in runs],
    }
    for heading, key in TRENDS.items():
        columns[heading] = [_trend(run, key) for run in runs]
    for key in ("reward", "scored_prompts", *pass_keys(runs), "loss"):
        columns[held_out_title(key)] = [_held_out_trend(run, key) for run in runs]
    columns["Skipped updates"] = [_skipped_updates(run) for run in runs]
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def held_out_title(key: str) -> str:
    return "Held-out " + key.replace("pass_at_", "pass@").replace("scored_prompts", "prompts scored")


def _flag_text(value: Any) -> str:
    if value in (None, []):
        return "not set"
    if isinstance(value, list):
        return " ".join(map(str, value))
    return str(value)


def differing_flags(runs: Sequence[RunLog]) -> dict[str, list[str]]:
    """Each flag in which the runs differ, with its value in each run.

    A flag that only some of the runs' commands have is compared among those runs.
    """
    flags_by_run = [run.summary.get("flags", {}) for run in runs]
    names = {name for flags in flags_by_run for name in flags}
    differing = {}
    for name in sorted(names - {"output_dir", *NOT_REPEATED}):
        distinct_values = {_flag_text(flags[name]) for flags in flags_by_run if name in flags}
        if len(distinct_values) > 1:
            differing[f"--{name}"] = [_flag_text(flags.get(name, "")) for flags in flags_by_run]
    return differing
