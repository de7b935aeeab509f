"""The way into every command and script: set-up before the heavy imports, and a clean end."""

import gc
import importlib
import io
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn, TextIO

import dschat
from dschat.utils.errors import ERROR_PREFIX, RunError, Stopped, UserError, printable
from dschat.utils.flags import command_line
from dschat.utils.flags.command_line import Parser
from dschat.utils.job import ending
from dschat.utils.job.launching import NeedsRanks
from dschat.utils.packages import require_dependencies

HUGE_PAGES = "THP_MEM_ALLOC_ENABLE"  # torch reads it when it makes its first tensor


class ClosablePipe:
    """A stream that outlives its reader, so that a run can still save after `tee` or the terminal has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def _attempt(self, method: str, *args: str) -> None:
        try:
            getattr(self._stream, method)(*args)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())

    def write(self, text: str) -> int:
        self._attempt("write", text)
        return len(text)

    def flush(self) -> None:
        self._attempt("flush")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _status_file(argv: Sequence[str]) -> str | None:
    """Read ahead of the other flags, so that a mistake in them is reported too."""
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--status_file")
    return parser.parse_known_args(argv)[0].status_file


def configure_allocators() -> None:
    """Rollouts and training take turns with most of the card, and would fragment it without expandable segments.

    On the host, a large tensor's first write is several times as fast in huge pages.
    """
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault(HUGE_PAGES, "1")
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def _described(error: BaseException) -> tuple[int, str]:
    """The exit status and the message. A run adds how to go on as a note."""
    notes = vars(error).pop("__notes__", [])
    if isinstance(error, RunError):
        return error.exit_status, " ".join([f"{ERROR_PREFIX}{error}", *notes])
    if isinstance(error, KeyboardInterrupt):
        return 130, " ".join(["Interrupted.", *notes])
    return 1, "\n".join([f"{traceback.format_exc()}{ERROR_PREFIX}{type(error).__name__}: {error}", *notes])


def import_command(name: str) -> ModuleType:
    """A copy of a recipe may import a name of ours that is not public, and that has since changed."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        if not (error.name or "").startswith("dschat."):
            raise
        raise UserError(
            f"This script imports something that this dschat lacks: {error}. Only the names in dschat.api last. "
            "CHANGELOG.md says how to upgrade a copy of a recipe."
        ) from None


def run_module(name: str, argv: Sequence[str], **options: Any) -> NoReturn:
    """Runs a module's `main(argv)`, and exits with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the log quotes the data, whatever the locale
    sys.stdout = ClosablePipe(sys.stdout)
    sys.stderr = ClosablePipe(sys.stderr)
    configure_allocators()
    try:
        ending.report_to(_status_file(argv))
        require_dependencies()
        gc.disable()  # collecting while the libraries load would add a third to their time
        module = import_command(name)
        gc.enable()
        status = module.main(argv, **options)
        ranks = sys.modules.get("dschat.utils.job.ranks")  # importing it would load torch
        if ranks:
            ranks.leave_job()
        ending.report("failed" if status else "finished")
        ending.leave(status)
    except NeedsRanks as request:
        request.start()
    except Stopped as stop:
        if os.environ.get("RANK", "0") == "0":
            print(stop, flush=True)
        ending.report("stopped", str(stop))
        ending.leave(stop.exit_status)
    except (Exception, KeyboardInterrupt) as error:
        status, message = _described(error)
    watchdog = sys.modules.get("dschat.utils.job.watchdog")
    if watchdog:
        watchdog.end_job_if_shared(message, status)
    ending.report("failed", message)
    sys.stdout.flush()
    print(printable(message), file=sys.stderr)
    ending.leave(status)


def run_script(file: str) -> NoReturn:
    """Runs a recipe's script as a module of its own folder, so that a copied folder uses its own files.

    With --plan as its first argument, it prints the plan for the flags that follow, and trains nothing.
    """
    command_line.is_script = True
    script = Path(file).resolve()
    if script.parent.parent == Path(dschat.__path__[0]).resolve() and script.parent.name.isidentifier():
        package = f"dschat.{script.parent.name}"
    else:
        package = "dschat_recipe"
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(script.parent)]
    if sys.argv[1:2] == ["--plan"]:
        run_module("dschat.tools.plan", sys.argv[2:], script=f"{package}.{script.stem}")
    run_module(f"{package}.{script.stem}", sys.argv[1:])
