"""Writes one HTML page about one or more runs, finished or still going. It needs no network."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dschat.tools.charts import charts, constants
from dschat.tools.pages import write_page
from dschat.tools.run_log import RunLog, differing_flags, overview
from dschat.utils.errors import UserError
from dschat.utils.flags.command_line import Parser


def _read_metrics(file: Path) -> list[dict[str, Any]]:
    if not file.exists():
        return []
    lines = file.read_bytes().split(b"\n")
    rows = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            rows.append(json.loads(line))
        except ValueError:
            # A run that is still going may be half-way through its last line.
            if number < len(lines):
                raise UserError(f"{file}, line {number} is not valid JSON.") from None
    return rows


def _read_summary(file: Path) -> dict[str, Any]:
    if not file.exists():
        return {}
    try:
        return json.loads(file.read_bytes())
    except ValueError:
        raise UserError(f"{file} is empty or damaged. Remove it to get a report of the metrics alone.") from None


def read_run(folder: Path, name: str) -> RunLog:
    metrics_file = folder / "metrics.jsonl"
    summary_file = folder / "run.json"
    if not metrics_file.exists() and not summary_file.exists():
        raise UserError(f"{folder} has no metrics.jsonl. Give the --output_dir of a run.")
    return RunLog(name, metrics=_read_metrics(metrics_file), summary=_read_summary(summary_file))


def _read_runs(folders: Sequence[Path]) -> list[RunLog]:
    """Each run is named after its folder, or by its whole path if another folder has the same name."""
    names = [folder.resolve().name for folder in folders]
    runs = []
    for folder, name in zip(folders, names, strict=True):
        is_unique = names.count(name) == 1
        runs.append(read_run(folder, name if is_unique else str(folder)))
    return runs


def write_report(folders: Sequence[Path], file: Path) -> None:
    runs = _read_runs(folders)
    write_page(
        "report.html",
        file,
        "--output",
        runs=runs,
        overview=overview(runs),
        flags=differing_flags(runs),
        constants=constants(runs),
        charts=list(charts(runs)),
    )


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="dschat report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="The --output_dir of a run.")
    parser.add_argument("--output", "-o", type=Path, help="The page to write. Default: report.html in the first run.")
    args = parser.parse_args(argv)
    file = args.output or args.runs[0] / "report.html"
    write_report(args.runs, file)
    print(file)
