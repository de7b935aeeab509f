"""Writes one HTML page about one or more runs, finished or still going. It needs no network."""

import json
from collections.abc import Sequence
from pathlib import Path

import jinja2

from dschat.tools.charts import charts, constants
from dschat.tools.run_log import RunLog, differing_flags, overview
from dschat.utils.command_line import Parser
from dschat.utils.errors import UserError


def read_run(folder: Path, name: str) -> RunLog:
    metrics, summary = folder / "metrics.jsonl", folder / "run.json"
    if not metrics.exists() and not summary.exists():
        raise UserError(f"{folder} has no metrics.jsonl. Give the --output_dir of a run.")
    lines, rows = metrics.read_bytes().split(b"\n") if metrics.exists() else [], []
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            if number < len(lines):  # a run that is still going may be half-way through its last line
                raise UserError(f"{metrics}, line {number} is not valid JSON.") from None
    try:
        return RunLog(name, json.loads(summary.read_bytes()) if summary.exists() else {}, rows)
    except ValueError:
        raise UserError(f"{summary} is empty or damaged. Remove it to get a report of the metrics alone.") from None


def write_report(folders: Sequence[Path], file: Path) -> None:
    names = [folder.resolve().name for folder in folders]
    runs = [
        read_run(folder, name if names.count(name) == 1 else str(folder))
        for folder, name in zip(folders, names, strict=True)
    ]
    template = jinja2.Template(Path(__file__).with_name("report.html").read_text(encoding="utf-8"), autoescape=True)
    tables = {"overview": overview(runs), "flags": differing_flags(runs), "constants": constants(runs)}
    page = template.render(runs=runs, charts=list(charts(runs)), **tables)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UserError(f"{file} cannot be written: {error.strerror}. Choose another place with --output.") from None


def main(argv: Sequence[str]) -> None:
    parser = Parser(prog="dschat report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="The --output_dir of a run.")
    parser.add_argument("--output", "-o", type=Path, help="The page to write. Default: report.html in the first run.")
    args = parser.parse_args(argv)
    file = args.output or args.runs[0] / "report.html"
    write_report(args.runs, file)
    print(file)
