"""The report's charts, drawn by matplotlib as SVG."""

import base64
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dschat.tools.run_log import RunLog, pass_keys

CURVES = {
    "reward": "Reward", "flat_groups": "Share of flat groups", "clip_fraction": "Clip fraction",
    "grad_norm": "Gradient norm, before clipping", "entropy": "Entropy per token", "answer_len": "Answer length",
    "stopped_share": "Share of answers that stop", "kl": "KL per sequence", "teacher_kl": "KL to the teacher",
    "tool_calls": "Tool calls per episode", "tool_failures": "Failed calls per episode", "loss": "Loss",
    "acc": "Pair accuracy", "actor_loss": "Actor loss", "critic_loss": "Critic loss",
    "logprob_gap": "Sampler-trainer log-prob gap", "learning_rate": "Learning rate",
}  # fmt: skip
ROUNDING = 1e-4
# Any other number in metrics.jsonl gets a curve under its own name, so that a recipe's new metric needs no code here.
UNPLOTTED = {
    "step", "epoch", "update_s", "rollout_s", "score_s", "train_s", "samples_per_s", "tokens_per_s", "skipped_updates",
    "peak_gpu_gib", "host_rss_gib", "reward_texts_cut", "reward_std", "clipped_share", "turns", "kl_ctl",
    "unsupervised_loss", "chosen_score", "rejected_score", "tokens", "tokens_computed", "decode_steps",
}  # fmt: skip
PHASES = {"rollout_s": "rollout", "score_s": "scoring", "train_s": "training"}
STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9, "text.parse_math": False}


def _short(name: str) -> str:
    return (name if len(name) <= 24 else f"...{name[-21:]}").lstrip("_")


def _curve(axes: Axes, runs: Sequence[RunLog], key: str) -> None:
    for number, run in enumerate(runs):
        if points := run.pairs("step", key):
            marker = "." if len(points) < 20 else None
            axes.plot(*zip(*points, strict=True), color=f"C{number}", marker=marker, label=_short(run.name))
        if held_out := run.held_out(key):
            steps, values, errors = zip(*held_out, strict=True)
            axes.errorbar(steps, values, errors, fmt="o--", color=f"C{number}", label=f"{_short(run.name)}, held out")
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
    return sorted(key for key in keys - others - UNPLOTTED - CURVES.keys() if not re.search("^pass_at_|_se$", key))


def _curves(runs: Sequence[RunLog]) -> dict[str, str]:
    """Titles by key, less the curves that repeat another or are only noise."""
    others = _other_metrics(runs)
    rewards = [
        k for k in others if k.startswith("reward/") and any(r.values(k) not in ([], r.values("reward")) for r in runs)
    ]
    titles = {"reward": CURVES["reward"]} | {key: f"Held-out {key.replace('_at_', '@')}" for key in pass_keys(runs)}
    titles |= {key: key for key in rewards} | CURVES | {key: key for key in others if not key.startswith("reward/")}
    if not any(run.values("critic_loss") for run in runs):  # a group's advantages add up to 0, whatever is learned
        del titles["actor_loss"]
    for key in ("actor_loss", "logprob_gap"):
        if all(abs(value) < ROUNDING for run in runs for value in run.values(key)):
            titles.pop(key, None)
    return titles


def constants(runs: Sequence[RunLog]) -> dict[str, float]:
    """By title, the metrics that never change, which take a line in place of a chart."""
    values = {title: [value for run in runs for value in run.values(key)] for key, title in _curves(runs).items()}
    return {title: own[0] for title, own in values.items() if len(own) > 1 and len(set(own)) == 1}


def charts(runs: Sequence[RunLog]) -> Iterator[tuple[str, str]]:
    """Each chart that says something: its title, and its picture as a data URL."""
    unchanging = constants(runs)
    painters: dict[str, Any] = {title: (_curve, key) for key, title in _curves(runs).items() if title not in unchanging}
    painters |= {"Reward against KL": (_reward_against_kl,)} if "Reward" in painters else {}
    painters |= {"Time by phase": (_time_by_phase,), "Planned and measured memory": (_memory,)}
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
