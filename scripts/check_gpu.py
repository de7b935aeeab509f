"""Checks and times dschat on a card. Each part has a process and a time limit of its own, and is saved as it ends."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CACHES = ROOT / "build/check_gpu"  # of compiled code, for every part and every later call
CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")
# By part, the tests that compare a fast path with its twin, as pytest's -k chooses them. Each part compiles its own
# kernels, which takes most of its time. The runs of the other parts check theirs at start-up, at the real shapes.
TWINS = {
    "attention": ["test_graphs and llama", "over_packs and llama", "test_logits", "thousand_captures"],
    "rounding": ["test_rounding_kernels", "training_pass_keeps and bias", "fused_weights and llama", "auto_is_fp16"],
    "experts": ["todays_families and gpt_oss", "adapted_experts and qwen3_moe"],
    "recurrence": ["test_delta_", "todays_families and qwen3_5 and not moe"],
}
DEFAULT = [*TWINS, "main", "G", "P"]


@dataclass(frozen=True)
class Part:
    name: str
    share: float  # of the time, beside the other parts'; what one leaves unused goes to those after it
    arguments: list[str]  # of Python
    needs_whole_card: bool = True  # neighbours that do not, because they are small and time nothing, run at once


def parts(scratch: str, tiny: bool) -> list[Part]:
    """The most important first."""
    tests = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-p", "no:cacheprovider"]
    twin_files = ["tests/test_gpu.py", "tests/test_rounding.py", "tests/test_sixteen_bits.py"]
    workers = min(8, (os.cpu_count() or 1) // 2) if importlib.util.find_spec("xdist") else 0
    together = ["-n", str(workers), "--dist", "loadgroup"] if workers > 1 else []
    sizes = ["--tiny"] if tiny else []
    benchmark = ["scripts/benchmark/run.py", "--folder", scratch, *sizes]
    ours = [*benchmark, "--contenders", "dschat", "--updates", "1", "--only"]
    twins = []
    for name, expressions in TWINS.items():
        selection = " or ".join(f"({expression})" for expression in expressions)
        twins.append(Part(name, 190, [*tests, *twin_files, "-k", selection], needs_whole_card=False))
    return [
        *twins,
        Part("main", 190, ["scripts/check_main_job.py", *sizes], needs_whole_card=False),
        Part("G", 190, [*ours, "G"]),
        Part("P", 145, [*ours, "P"]),
        Part("D", 90, [*ours, "D"]),
        Part("Q", 250, [*ours, "Q"]),
        Part("R", 525, [*ours, "R"]),
        Part("L", 100, [*ours, "L"]),
        Part("M", 120, [*ours, "M"]),
        Part("plan", 150, ["scripts/check_plan.py", "--folder", scratch, *sizes, "--only", "^Polyglot$"]),
        Part("long-row", 200, ["scripts/check_plan.py", "--folder", scratch, *sizes, "--only", "^Long row$"]),
        Part("shards", 90, [*ours, "shards"]),
        Part("peers", 400, [*benchmark, "--contenders", "peers", "--only", "P", "L", "steps"]),
        Part("tests", 525, [*tests, *together]),
    ]


def _environment() -> dict[str, str]:
    paths = [str(ROOT / "build/peers"), *filter(None, [os.environ.get("PYTHONPATH")])]
    caches = {name: str(CACHES / name.lower()) for name in CACHE_VARIABLES}
    fixed = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONPATH": os.pathsep.join(paths)}
    return caches | dict(os.environ) | fixed


def run_part(part: Part, seconds: float, folder: Path) -> bool:
    """What it logs goes to log.txt. What it prints goes to the terminal and results.md: line by line if it has the card
    to itself, and otherwise when it ends."""
    started = time.monotonic()
    unreported = [f"\n## {part.name}\n\n"]

    def report() -> None:
        text = "".join(unreported)
        unreported.clear()
        print(text, end="", flush=True)
        with (folder / "results.md").open("a") as file:
            file.write(text)

    def read(lines: Iterable[str]) -> None:
        for line in lines:
            unreported.append(line)
            if part.needs_whole_card:
                report()

    with (folder / "log.txt").open("a") as log:
        options = {"stdout": subprocess.PIPE, "stderr": log, "text": True, "errors": "replace", "env": _environment()}
        process = subprocess.Popen([sys.executable, *part.arguments], cwd=ROOT, start_new_session=True, **options)
    reader = threading.Thread(target=read, args=[process.stdout])
    reader.start()
    try:
        status = process.wait(seconds)
        verdict = f"FAILED with status {status} (see {folder / 'log.txt'})" if status else "passed"
    except subprocess.TimeoutExpired:
        verdict = f"STOPPED at its time limit (--only {part.name} gives it all the time)"
    finally:
        with suppress(ProcessLookupError):  # with its children, which would keep their share of the card
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        reader.join()
    unreported.append(f"\n{part.name}: {verdict}, after {time.monotonic() - started:.0f} s.\n")
    report()
    return verdict == "passed"


def run_parts(chosen: list[Part], deadline: float, folder: Path) -> list[str]:
    """The names of those that did not pass."""
    turns = [list(turn) for _, turn in groupby(chosen, lambda part: part.needs_whole_card and part.name)]
    shares = [max(part.share for part in turn) for turn in turns]
    failed = []
    for number, turn in enumerate(turns):
        seconds = (deadline - time.monotonic()) * shares[number] / sum(shares[number:])
        with ThreadPoolExecutor(len(turn)) as threads:
            passed = list(threads.map(partial(run_part, seconds=seconds, folder=folder), turn))
        failed += [part.name for part, has_passed in zip(turn, passed, strict=True) if not has_passed]
    return failed


def main() -> int:
    started = time.monotonic()
    names = [part.name for part in parts("", False)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=DEFAULT, help=f"Default: {' '.join(DEFAULT)}.")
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
