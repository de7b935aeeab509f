"""Says which package is missing or too old, before an import fails somewhere deep."""

import importlib.metadata
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from dschat.utils.errors import UserError


def _problem_with(requirement: Requirement) -> str | None:
    """Says how the installed package fails the requirement, or returns None if it meets it."""
    name = requirement.name
    try:
        installed = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return f"{name} is not installed"
    for limit in requirement.specifier:
        # A pre-release or a local build, such as 2.11.0a0+git1234, counts as its release.
        if not limit.contains(Version(installed).base_version):
            relation = "is older than" if limit.operator == ">=" else "is not older than"
            return f"{name} {installed} {relation} {limit.version}"
    return None


def require(requirements: Iterable[str], needed_by: str = "dschat") -> None:
    """Raises unless all requirements are met. Each is a name, and perhaps `>=version` and `<version`."""
    problems = {}
    for requirement in requirements:
        if problem := _problem_with(Requirement(requirement)):
            problems[requirement] = problem
    if problems:
        command = shlex.join([sys.executable, "-m", "pip", "install", *problems])
        raise UserError(f"{needed_by} cannot run: {'; '.join(problems.values())}. Fix it with:\n  {command}")


def require_dependencies() -> None:
    """Checks what a checkout's requirements.txt lists, or else what the installed dschat requires."""
    file = Path(__file__).resolve().parents[1] / "requirements.txt"
    if file.exists():
        lines = [line for line in file.read_text().splitlines() if line and not line.startswith("#")]
    else:
        lines = importlib.metadata.requires("dschat") or []
    needed = []
    for line in lines:
        requirement = Requirement(line)
        # An extra has a marker. openpyxl is checked when a workbook is read.
        if requirement.marker is None and requirement.name != "openpyxl":
            needed.append(line)
    require(needed)
