"""Reads what a launcher would run, without running it."""

import subprocess
from pathlib import Path

from dschat.cli import COMMANDS

ROOT = Path(__file__).resolve().parents[1]
HEADER = "# Planned peak:"
# A launcher ends in the `exec` of launch.sh. These functions make it print that command instead, and write no file.
STAND_INS = r"""
exec() { printf "%s\0" "$@" >&3; exit; }
mkdir() { :; }
tee() { :; }
"""


def command_of(launcher: Path, *arguments: str, dry_run: bool = False) -> list[str]:
    """The command that the launcher would run with these arguments."""
    dry_run_value = "1" if dry_run else ""
    script = f'{STAND_INS} DRY_RUN={dry_run_value}; source "$0" 3>&1'
    command = ["bash", "-c", script, str(launcher), *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return result.stdout.split("\0")[:-1]


def tuned_launchers() -> list[Path]:
    """The launchers whose header states their planned memory."""
    launchers = (ROOT / "training").glob("*/training_scripts/*/*/run_*.sh")
    return sorted({path.resolve() for path in launchers if HEADER in path.read_text()})


def plan_arguments(launcher: Path) -> list[str]:
    """The arguments with which `dschat plan` makes the same plan as the launcher's dry run."""
    _python, script, _plan_flag, *flags = command_of(launcher, dry_run=True)
    step_folder = launcher.relative_to(ROOT).parts[1]
    script_module = f"{step_folder}.{Path(script).stem}"
    command = next(name for name, (module, _) in COMMANDS.items() if module == script_module)
    return [command, *flags]
