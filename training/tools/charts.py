"""The report's charts, drawn by matplotlib as SVG."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

CURVES = {
    "reward": "Reward", "kl": "KL per sequence", "entropy": "Entropy per token", "answer_len": "Answer length",
    "actor_loss": "Actor loss", "critic_loss": "Critic loss", "loss": "Loss", "acc": "Pair accuracy",
    "logprob_gap": "Sampler-trainer log-prob gap", "learning_rate": "Learning rate",
    "grad_norm": "Gradient norm, before clipping", "flat_groups": "Share of flat groups",
}  # fmt: skip
# Any other number in metrics.jsonl gets a curve under its own name, so that a recipe's new metric needs no code here.
UNPLOTTED = {
    "step", "epoch", "update_s", "rollout_s", "score_s", "train_s", "samples_per_s", "tokens_per_s", "skipped_updates",
    "peak_gpu_gib", "host_rss_gib", "reward_texts_cut", "reward_std", "clipped_share", "stopped_share", "kl_ctl",
    "unsupervised_loss", "chosen_score", "rejected_score", "tokens", "tokens_computed", "decode_steps",
}  # fmt: skip
PHASES = {"rollout_s": "rollout", "score_s": "scoring", "train_s": "training"}
STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9, "text.parse_math": False}


@dataclass(frozen=True)
class RunLog:
    name: str
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]

    def pairs(self, x: str, y: str) -> list[tuple[float, float]]:
        return [(row[x], row[y]) for row in self.metrics if row.get(x) is not None and row.get(y) is not None]


def _short(name: str) -> str:
    return (name if len(name) <= 24 else f"...{name[-21:]}").lstrip("_")


def _curve(axes: Axes, runs: Sequence[RunLog], key: str) -> None:
    for number, run in enumerate(runs):
        if points := run.pairs("step", key):
            marker = "." if len(points) < 20 else None
            axes.plot(*zip(*points, strict=True), color=f"C{number}", marker=marker, label=_short(run.name))
        start = [(0, value) for _, value in run.pairs("step", f"start_eval_{key}")]
        if held_out := start + run.pairs("step", f"eval_{key}"):
            axes.plot(*zip(*held_out, strict=True), "o--", color=f"C{number}", label=f"{_short(run.name)}, held out")
    axes.set_xlabel("update")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _reward_against_kl(axes: Axes, runs: Sequence[RunLog]) -> None:
    for number, run in enumerate(runs):
        if points := run.pairs("kl", "reward"):
            axes.plot(*zip(*points, strict=True), ".", color=f"C{number}", label=_short(run.name))
    axes.set(xlabel="KL per sequence", ylabel="reward")


def _time_by_phase(axes: Axes, runs: Sequence[RunLog]) -> None:
    left = [0.0] * len(runs)
    for shade, (key, label) in zip(("#264653", "#2a9d8f", "#e9c46a"), PHASES.items(), strict=True):
        means = [sum(s for _, s in run.pairs("step", key)) / max(1, len(run.metrics)) for run in runs]
        if any(means):
            axes.barh(range(len(runs)), means, 0.5, left, label=label, color=shade)
            left = [before + mean for before, mean in zip(left, means, strict=True)]
    _name_bars(axes, runs, "mean seconds per update")


def _memory(axes: Axes, runs: Sequence[RunLog]) -> None:
    if runs := [run for run in runs if "memory" in run.summary]:
        for offset, kind, shade in ((-0.15, "planned", "#adb5bd"), (0.15, "measured", "#264653")):
            sizes = [run.summary["memory"][f"{kind}_gib"] for run in runs]
            axes.barh([row + offset for row in range(len(runs))], sizes, 0.3, label=kind, color=shade)
        _name_bars(axes, runs, "peak GiB of " + " or ".join({run.summary["memory"]["where"] for run in runs}))


def _name_bars(axes: Axes, runs: Sequence[RunLog], unit: str) -> None:
    axes.set_yticks(range(len(runs)), [_short(run.name) for run in runs])
    axes.set(xlabel=unit, ylim=(len(runs) - 0.5, -1.1))


def _other_metrics(runs: Sequence[RunLog]) -> list[str]:
    rows = [row for run in runs for row in run.metrics]
    keys = {key.removeprefix("start_").removeprefix("eval_") for row in rows for key in row}
    others = {key for row in rows for key, value in row.items() if not isinstance(value, int | float | None)}
    return sorted(keys - others - UNPLOTTED - CURVES.keys())


def charts(runs: Sequence[RunLog]) -> Iterator[tuple[str, str]]:
    """Each chart that has data: its title, and its picture as a data URL."""
    painters: dict[str, Any] = {title: (_curve, key) for key, title in CURVES.items()}
    painters |= {key: (_curve, key) for key in _other_metrics(runs)}
    painters |= {"Reward against KL": (_reward_against_kl,), "Time by phase": (_time_by_phase,)}
    painters |= {"Planned and measured memory": (_memory,)}
    for title, (paint, *arguments) in painters.items():
        with matplotlib.rc_context(STYLE):
            figure = Figure(figsize=(4.4, 2.7), layout="constrained")
            paint(axes := figure.subplots(), runs, *arguments)
            if labels := axes.get_legend_handles_labels()[1]:
                if len(labels) > 1 or len(runs) > 1:
                    axes.legend(
                        frameon=False, ncols=3 if axes.patches else 1, loc="upper left" if axes.patches else "best"
                    )
                figure.savefig(svg := io.BytesIO(), format="svg")
                yield title, "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
