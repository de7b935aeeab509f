"""Checks and times dschat on a card. Each part has a process and a time limit of its own, and is saved as it ends."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TWINS = "kernel or graphs or flash or logits or unfusing or shards"
CAPTURES = "thousand_captures"


@dataclass(frozen=True)
class Part:
    name: str
    share: float  # of the time, beside the other parts'; what one leaves unused goes to those after it
    arguments: list[str]  # of Python


def parts(scratch: str, tiny: bool) -> list[Part]:
    """The most important first."""
    tests = ["-m", "pytest", "-m", "gpu", "tests/test_gpu.py", "-q", "--tb=short", "-p", "no:cacheprovider"]
    workers = min(8, (os.cpu_count() or 1) // 2) if importlib.util.find_spec("xdist") else 0
    together = ["-n", str(workers), "--dist", "loadgroup"] if workers > 1 else []
    sizes = ["--folder", scratch, *["--tiny"] * tiny]
    timing = ["scripts/benchmark/run.py", "--contenders", "dschat", "--updates", "2"]
    ours = [*timing, *sizes, "--only"]
    once = [*timing, *sizes[2:], "--only"]  # no later part needs these models, so they do not stay on disk
    return [
        Part("kernels", 70, [*tests, *together, "-k", TWINS]),
        Part("P", 105, [*ours, "P"]),
        Part("plan", 65, ["scripts/check_plan.py", *sizes, "--only", "^Polyglot$"]),
        Part("captures", 20, [*tests, "-k", CAPTURES]),
        Part("D", 60, [*once, "D"]),
        Part("G", 110, [*once, "G"]),
        Part("Q", 110, [*once, "Q"]),
        Part("L", 55, [*ours, "L"]),
        Part("M", 70, [*ours, "M"]),
        Part("shards", 20, [*once, "shards"]),
        Part("peers", 75, ["scripts/benchmark/run.py", *sizes, "--contenders", "peers", "--only", "P", "L", "steps"]),
        Part("tests", 60, [*tests, *together, "-k", f"not ({TWINS} or {CAPTURES})"]),
    ]


def run_part(part: Part, seconds: float, folder: Path) -> bool:
    """What it prints goes to the terminal and results.md line by line, and what it logs to log.txt."""
    results, started = folder / "results.md", time.monotonic()

    def report(line: str) -> None:
        print(line, flush=True)
        with results.open("a") as file:
            print(line, file=file)

    report(f"\n## {part.name}\n")
    paths = [str(ROOT / "build/peers"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(paths)}
    with (folder / "log.txt").open("a") as log:
        options = {"stdout": subprocess.PIPE, "stderr": log, "env": environment, "start_new_session": True}
        process = subprocess.Popen([sys.executable, *part.arguments], cwd=ROOT, **options)
    copier = subprocess.Popen(["tee", "-a", results], stdin=process.stdout)
    try:
        status = process.wait(seconds)
        verdict = f"FAILED with status {status} (see {folder / 'log.txt'})" if status else "passed"
    except subprocess.TimeoutExpired:
        verdict = f"STOPPED at its time limit (--only {part.name} gives it all the time)"
    finally:
        with suppress(ProcessLookupError):  # with its children, which would keep their share of the card
            os.killpg(process.pid, signal.SIGKILL)
        process.wait(), copier.wait()
    report(f"\n{part.name}: {verdict}, after {time.monotonic() - started:.0f} s.")
    return verdict == "passed"


def run_parts(chosen: list[Part], deadline: float, folder: Path) -> list[str]:
    """The names of those that did not pass."""
    failed = []
    for number, part in enumerate(chosen):
        seconds = (deadline - time.monotonic()) * part.share / sum(later.share for later in chosen[number:])
        if not run_part(part, seconds, folder):
            failed.append(part.name)
    return failed


def main() -> int:
    started, names = time.monotonic(), [part.name for part in parts("", False)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--output", type=Path, default=ROOT / "output/check_gpu", help="For results.md and log.txt.")
    parser.add_argument("--seconds", type=float, default=525, help="For all the parts together. Default: 525.")
    parser.add_argument("--tiny", action="store_true", help="A rehearsal at tiny sizes, whose times mean nothing.")
    args = parser.parse_args()
    code = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"
    probe = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=args.seconds)
    if probe.returncode:
        print(f"{sys.executable} finds no CUDA card: {probe.stderr.strip().splitlines()[-1]}", file=sys.stderr)
        return 2
    args.output.mkdir(parents=True, exist_ok=True)
    print(title := f"# {probe.stdout.strip()}", flush=True)
    with (args.output / "results.md").open("a") as file:
        print(title, file=file)
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [part for part in parts(scratch, args.tiny) if part.name in args.only]
        failed = run_parts(chosen, started + args.seconds, args.output)
    print(f"\nNot passed: {', '.join(failed)}." if failed else "\nAll parts passed.", f"Results: {args.output}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
