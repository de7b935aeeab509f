"""The report's charts, drawn by matplotlib as SVG."""

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from dschat.tools.run_log import RunLog, held_out_title, pass_keys

# The title of each known metric's chart, in the order of the page.
CURVES = {
    "reward": "Reward",
    "flat_groups": "Share of flat groups",
    "clip_fraction": "Clip fraction",
    "grad_norm": "Gradient norm, before clipping",
    "entropy": "Entropy per token",
    "answer_len": "Answer length",
    "stopped_share": "Share of answers that stop",
    "unscored_share": "Share of answers with no score",
    "kl": "KL per sequence",
    "teacher_kl": "KL to the teacher",
    "judge_prompt_tokens": "Tokens that the judge read",
    "judge_completion_tokens": "Tokens that the judge wrote",
    "judge_failures": "Groups with no verdict",
    "tool_calls": "Tool calls per episode",
    "tool_failures": "Failed calls per episode",
    "loss": "Loss",
    "acc": "Pair accuracy",
    "actor_loss": "Actor loss",
    "critic_loss": "Critic loss",
    "logprob_gap": "Sampler-trainer log-prob gap",
    "learning_rate": "Learning rate",
    "decode_steps": "Decode steps",
    "tokens_per_step": "Tokens that a row draws in a step",
    "carried_share": "Share of tokens that are carried over",
}
ROUNDING = 1e-4  # A value below this is taken for a rounding error.
# These metrics get no curve. Any other number in metrics.jsonl gets a curve with its key as the title, so that a
# recipe's new metric needs no code here.
UNPLOTTED = {
    "step",
    "epoch",
    "update_s",
    "rollout_s",
    "score_s",
    "train_s",
    "samples_per_s",
    "tokens_per_s",
    "skipped_updates",
    "peak_gpu_gib",
    "host_rss_gib",
    "reward_texts_cut",
    "reward_std",
    "clipped_share",
    "turns",
    "kl_ctl",
    "unsupervised_loss",
    "chosen_score",
    "rejected_score",
    "tokens",
    "tokens_computed",
}
# Each phase of an update: the key of its seconds, its label and its colour.
PHASES = [
    ("rollout_s", "rollout", "#264653"),
    ("score_s", "scoring", "#2a9d8f"),
    ("train_s", "training", "#e9c46a"),
]
STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "font.size": 9, "text.parse_math": False}

Painter = Callable[[Axes, Sequence[RunLog]], None]


def _label(run: RunLog) -> str:
    """The run's name, cut to fit a legend. matplotlib would hide a label that starts with an underscore."""
    name = run.name if len(run.name) <= 24 else f"...{run.name[-21:]}"
    return name.lstrip("_")


def _paint_curve(axes: Axes, runs: Sequence[RunLog], key: str) -> None:
    for number, run in enumerate(runs):
        color = f"C{number}"
        if points := run.pairs("step", key):
            steps, values = zip(*points, strict=True)
            marker = "." if len(points) < 20 else None
            axes.plot(steps, values, color=color, marker=marker, label=_label(run))
        if held_out := run.held_out(key):
            steps, values, errors = zip(*held_out, strict=True)
            axes.errorbar(steps, values, errors, fmt="o--", color=color, label=f"{_label(run)}, held out")
    axes.set_xlabel("update")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _paint_reward_against_kl(axes: Axes, runs: Sequence[RunLog]) -> None:
    for number, run in enumerate(runs):
        if points := run.pairs("kl", "reward"):
            kls, rewards = zip(*points, strict=True)
            axes.plot(kls, rewards, ".", color=f"C{number}", label=_label(run))
    axes.set(xlabel="KL per sequence", ylabel="reward")


def _paint_time_by_phase(axes: Axes, runs: Sequence[RunLog]) -> None:
    left = [0.0] * len(runs)
    for key, label, color in PHASES:
        means = [sum(run.training_values(key)) / max(1, len(run.metrics)) for run in runs]
        if any(means):
            axes.barh(range(len(runs)), means, height=0.5, left=left, label=label, color=color)
            left = [before + mean for before, mean in zip(left, means, strict=True)]
    _name_bars(axes, runs, "mean seconds per update")


def _paint_memory(axes: Axes, runs: Sequence[RunLog]) -> None:
    runs = [run for run in runs if "memory" in run.summary]
    if not runs:
        return
    memories = [run.summary["memory"] for run in runs]
    for offset, kind, color in ((-0.15, "planned", "#adb5bd"), (0.15, "measured", "#264653")):
        centres = [row + offset for row in range(len(runs))]
        sizes = [memory[f"{kind}_gib"] for memory in memories]
        axes.barh(centres, sizes, height=0.3, label=kind, color=color)
    places = {memory["where"] for memory in memories}
    _name_bars(axes, runs, "peak GiB of " + " or ".join(places))


def _name_bars(axes: Axes, runs: Sequence[RunLog], unit: str) -> None:
    axes.set_yticks(range(len(runs)), [_label(run) for run in runs])
    axes.set(xlabel=unit, ylim=(len(runs) - 0.5, -1.1))


def _other_metrics(runs: Sequence[RunLog]) -> list[str]:
    """The keys of the numeric metrics that this module does not name, without pass@k and standard errors."""
    keys = set()
    not_numbers = set()
    for run in runs:
        for row in run.metrics:
            for key, value in row.items():
                keys.add(key.removeprefix("start_").removeprefix("eval_"))
                if not isinstance(value, int | float | None):
                    not_numbers.add(key)
    unknown = keys - not_numbers - UNPLOTTED - CURVES.keys()
    return sorted(
        key
        for key in unknown
        if not key.startswith(("pass_at_", "pass_score", "scored_prompts")) and not key.endswith("_se")
    )


def _differs_from_reward(runs: Sequence[RunLog], key: str) -> bool:
    """Whether a term of the reward is anything but the whole reward, in any run that has that term."""
    for run in runs:
        values = run.values(key)
        if values and values != run.values("reward"):
            return True
    return False


def _all_values(runs: Sequence[RunLog], key: str) -> list[float]:
    return [value for run in runs for value in run.values(key)]


def _curve_titles(runs: Sequence[RunLog]) -> dict[str, str]:
    """The title of each metric's curve, in the page's order. Curves that repeat another or are noise are left out."""
    others = _other_metrics(runs)
    reward_terms = [key for key in others if key.startswith("reward/")]

    titles = {"reward": CURVES["reward"]}
    titles |= {key: held_out_title(key) for key in pass_keys(runs)}
    titles |= {key: key for key in reward_terms if _differs_from_reward(runs, key)}
    titles |= CURVES
    titles |= {key: key for key in others if key not in reward_terms}

    # Without a critic, the actor's loss says nothing: a group's advantages add up to 0, whatever is learned.
    if not _all_values(runs, "critic_loss"):
        del titles["actor_loss"]
    for key in ("actor_loss", "logprob_gap"):
        if all(abs(value) < ROUNDING for value in _all_values(runs, key)):
            titles.pop(key, None)
    return titles


def constants(runs: Sequence[RunLog]) -> dict[str, float]:
    """The title and value of each metric that never changes. Such a metric gets a line in place of a chart."""
    values_by_title = {title: _all_values(runs, key) for key, title in _curve_titles(runs).items()}
    unchanging = {}
    for title, values in values_by_title.items():
        if len(values) > 1 and len(set(values)) == 1:
            unchanging[title] = values[0]
    return unchanging


def _painters(runs: Sequence[RunLog]) -> dict[str, Painter]:
    """The title of each chart, with the function that draws it."""
    unchanging = constants(runs)
    painters: dict[str, Painter] = {}
    for key, title in _curve_titles(runs).items():
        if title not in unchanging:
            painters[title] = partial(_paint_curve, key=key)
    if "Reward" in painters:
        painters["Reward against KL"] = _paint_reward_against_kl
    painters["Time by phase"] = _paint_time_by_phase
    painters["Planned and measured memory"] = _paint_memory
    return painters


def _picture(paint: Painter, runs: Sequence[RunLog]) -> str | None:
    """A chart as a data URL, or None if the runs give it nothing to show."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.4, 2.7), layout="constrained")
        axes = figure.subplots()
        paint(axes, runs)
        _, labels = axes.get_legend_handles_labels()
        if not labels:
            return None
        if len(labels) > 1 or len(runs) > 1:
            has_bars = bool(axes.patches)
            if has_bars:
                axes.legend(frameon=False, ncols=3, loc="upper left")
            else:
                axes.legend(frameon=False, ncols=1, loc="best")
        svg = io.BytesIO()
        figure.savefig(svg, format="svg")
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def charts(runs: Sequence[RunLog]) -> Iterator[tuple[str, str]]:
    """Each chart that says something: its title, and its picture as a data URL."""
    for title, paint in _painters(runs).items():
        if picture := _picture(paint, runs):
            yield title, picture
