"""Rewrites what is generated: the flag reference, the family and launcher tables, and each tuned launcher's header."""

import argparse
import re
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from family_table import family_table
from launchers import HEADER, ROOT, plan_arguments, tuned_launchers

from dschat.recipes import RECIPES
from dschat.tools.plan import plan_for
from dschat.utils.flags.parser import Topic
from dschat.utils.plan.machine import GIB
from dschat.utils.plan.planner import Plan


def _flag_row(action: argparse.Action) -> str:
    choices = f" One of: {', '.join(map(str, action.choices))}." if action.choices else ""
    required = "Required. " if action.required else ""
    text = f"{required}{(action.help or '').replace('%%', '%')}{choices}"
    text = text.replace("|", "\\|").replace("<", "&lt;")
    return f"| {', '.join(f'`{name}`' for name in action.option_strings)} | {text} |"


def flag_reference() -> str:
    """By topic. A flag that several steps share, with the same meaning and default, has one row."""
    steps_by_row: dict[str, dict[str, list[str]]] = {topic.value: {} for topic in Topic}
    for step, recipe in RECIPES.items():
        for group in recipe.flags.parser()._action_groups:
            listed = [action for action in group._group_actions if action.help != argparse.SUPPRESS]
            for action in listed if group.title in steps_by_row else []:
                steps_by_row[group.title].setdefault(_flag_row(action), []).append(step)
    page = ["# Flags\n\nGenerated from the parsers by `python scripts/update_docs.py`."]
    for topic, rows in steps_by_row.items():
        lines = [f"{row} {'all' if len(steps) == len(RECIPES) else ', '.join(steps)} |" for row, steps in rows.items()]
        if lines:
            page.append("\n".join([f"## {topic}\n", "| Flag | Meaning | Steps |", "|---|---|---|", *lines]))
    return "\n\n".join(page) + "\n"


def header(plan: Plan) -> str:
    return (
        f"{HEADER} {plan.gpu_peak / GIB:.0f} of 79 GiB per GPU, and {plan.host_peak / GIB:.0f} GiB "
        "of host RAM per node (estimates)."
    )


def _launcher_row(launcher: Path, plan: Plan) -> str:
    workload = plan.estimator.workload
    chunks = plan.chunks
    way = "" if chunks.gather_actor else ", on shards" if chunks.on_shards else ", gathering"
    cells = [
        f"[{'/'.join(launcher.parts[-3:])}](../{launcher.relative_to(ROOT)})",
        plan_arguments(launcher)[0],
        f"{'LoRA' if plan.estimator.main.adapters else 'full'}, ZeRO-{workload.main.zero_stage}",
        workload.sequence_tokens,
        workload.items * plan.machine.ranks,
        f"{plan.gpu_peak / GIB:.0f}",
        f"{plan.host_peak / GIB:.0f}",
        chunks.micro_batch_tokens,
        sum(chunks.recompute_layers.values()),
        f"{chunks.rollout_rows}{way}" if workload.rollouts else "",
        chunks.cache_tokens or "",
    ]
    return f"| {' | '.join(map(str, cells))} |"


def _write_table(name: str, rows: list[str]) -> None:
    page = ROOT / f"docs/{name}.md"
    marks = (f"<!-- {name} -->", f"<!-- /{name} -->")
    table = "\n\n".join([marks[0], "\n".join(rows), marks[1]])
    page.write_text(re.sub(".*".join(marks), table, page.read_text(), flags=re.DOTALL))


def main() -> None:
    (ROOT / "docs/flags.md").write_text(flag_reference())
    rows = [
        "| Launcher | Step | Training | Tokens | Batch | GPU GiB | Host GiB | Micro-batch | Recomputed | Slots | "
        "Cache |",
        "|---" * 11 + "|",
    ]
    for launcher in sorted(tuned_launchers(), key=lambda path: path.parts[-3:]):
        plan = plan_for(plan_arguments(launcher))
        launcher.write_text(re.sub(f"{HEADER}.*", header(plan), launcher.read_text()))
        rows.append(_launcher_row(launcher, plan))
    _write_table("launchers", rows)
    _write_table("families", family_table())


if __name__ == "__main__":
    main()
