"""Reads what a launcher would run, without running it."""

import subprocess
from pathlib import Path

from dschat.cli import COMMANDS

ROOT = Path(__file__).resolve().parents[1]
HEADER = "# Planned peak:"


def command_of(launcher: Path, *arguments: str, dry_run: bool = False) -> list[str]:
    """Every launcher ends in `exec`, which a shell function can stand in for."""
    script = f'exec() {{ printf "%s\\0" "$@" >&3; exit; }}; mkdir() {{ :; }}; tee() {{ :; }}; DRY_RUN={"1" * dry_run}'
    command = ["bash", "-c", f'{script}; source "$0" 3>&1', str(launcher), *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split("\0")[:-1]


def tuned_launchers() -> list[Path]:
    launchers = (ROOT / "training").glob("*/training_scripts/*/*/run_*.sh")
    return sorted({path.resolve() for path in launchers if HEADER in path.read_text()})


def plan_arguments(launcher: Path) -> list[str]:
    """Of `dschat plan`."""
    command, folder = command_of(launcher, dry_run=True), launcher.relative_to(ROOT).parts[1]
    script = Path(command[command.index("--plan") - 1]).stem
    step = next(name for name, (module, _) in COMMANDS.items() if module == f"{folder}.{script}")
    return [step, *command[command.index("--plan") + 1 :]]
