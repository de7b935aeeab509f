"""Says which package is missing or too old, before an import fails somewhere deep."""

import importlib.metadata
import re
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from dschat.utils.errors import UserError


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def require(requirements: Iterable[str], needed_by: str = "dschat") -> None:
    """Each requirement is `name` or `name>=version`."""
    problems = {}
    for requirement in requirements:
        name, _, oldest = requirement.partition(">=")
        try:
            found = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            problems[requirement] = f"{name} is not installed"
        else:
            if _release(found) < _release(oldest):
                problems[requirement] = f"{name} {found} is older than {oldest}"
    if problems:
        command = shlex.join([sys.executable, "-m", "pip", "install", *problems])
        raise UserError(f"{needed_by} cannot run: {'; '.join(problems.values())}. Fix it with:\n  {command}")


def require_dependencies() -> None:
    root = Path(__file__).resolve().parents[1]
    if (root / "requirements.txt").exists():
        lines = (root / "requirements.txt").read_text().splitlines()
    else:
        lines = importlib.metadata.requires("dschat") or []
    lines = [line for line in lines if not line.startswith("openpyxl")]  # checked when a workbook is read
    require(line for line in lines if line and not line.startswith("#") and "extra" not in line)
