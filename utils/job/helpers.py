"""Small processes beside a rank. They start with no other package, so they start at once and take little memory."""

import ctypes
import json
import os
import random
import resource
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from multiprocessing.connection import Connection
from typing import Any

from dschat.utils.errors import ERROR_PREFIX, UserError
from dschat.utils.job import ending
from dschat.utils.job.calls import Call, Returned, SideBySide, Signature, make_calls, select_ranks_card
from dschat.utils.user_code import UserCode

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
TICK_S = 0.25
MARGIN_S = 5.0
STDIN = 0
PR_SET_CHILD_SUBREAPER = 36  # With this, an orphan below a process becomes its child.


def start(helper: Callable[..., None], *arguments: Any, **options: Any) -> subprocess.Popen[bytes]:
    """Runs a function of this module in a new process. `options` go to `Popen`.

    `multiprocessing` would import the recipe's main.py again, and torch with it. Under -P, no file in the current
    folder can hide a library.
    """
    code = (
        "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
        f"import {__name__} as helpers; helpers.{helper.__name__}(*arguments)"
    )
    search_path = [str(entry) for entry in sys.path]
    payload = json.dumps([search_path, arguments])
    return subprocess.Popen([sys.executable, "-P", "-c", code, payload], **options)


def _seed(seed: int) -> None:
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
    if "torch" in sys.modules:
        sys.modules["torch"].manual_seed(seed)


class _TorchFinder:
    """Selects the rank's card as soon as the user's code imports torch. Most rewards never do."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec and spec.loader:
            run_module = spec.loader.exec_module

            def run_and_select(module: Any) -> None:
                run_module(module)
                select_ranks_card()

            vars(spec.loader)["exec_module"] = run_and_select
        return spec


def _serve_side_by_side(rank: Connection, functions: list[Any], order: tuple[int, Call | None]) -> None:
    """Each order has a number, and a call to start or None to abandon that one. Each gets an answer with its number."""
    calls = SideBySide(functions)
    sending = threading.Lock()

    def answer(number: int, returned: Returned | None) -> None:
        with sending, suppress(OSError):
            sys.stdout.flush()
            rank.send((number, returned))

    while True:
        number, call = order
        if call:
            calls.start(number, call, partial(answer, number))
        else:
            calls.abandon(number, partial(answer, number, None))
        order = rank.recv()


def _serve_calls(descriptor: int) -> None:
    """Answers a rank's calls over a pipe. The first message is the code to load."""
    select_ranks_card()
    sys.meta_path.insert(0, _TorchFinder)
    with Connection(descriptor) as rank, suppress(EOFError, OSError):
        code: UserCode = rank.recv()
        try:
            functions = code.load()
        except UserError as error:
            return rank.send((None, str(error)))
        rank.send(([Signature.of(function) for function in functions], ""))
        while True:
            calls = rank.recv()
            if isinstance(calls, tuple):
                return _serve_side_by_side(rank, functions, calls)
            if calls[0].seed is not None:
                _seed(calls[0].seed)
            returned = make_calls(functions, calls)
            sys.stdout.flush()
            rank.send((returned, ""))


def _wait_for_worker(worker: int, rank: int) -> int | None:
    """Gives the worker's exit status, or None as soon as the rank has gone or has written to our input."""
    while os.getppid() == rank and not select.select([STDIN], [], [], TICK_S)[0]:
        ended, status = os.waitpid(-1, os.WNOHANG)
        while ended not in (0, worker):  # an orphan that has come to this process
            ended, status = os.waitpid(-1, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)
    return None


def _kill_descendants(worker: int) -> None:
    with suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    import psutil

    # The children of each process that is killed come to this one, so the loop also finds those that are new.
    while children := psutil.Process().children():
        for child in children:
            with suppress(OSError):
                os.kill(child.pid, signal.SIGKILL)
                os.waitpid(child.pid, 0)


def keep_worker(descriptor: int, rank: int) -> None:
    """Runs a worker as its child, and kills that with all that it has started when the rank ends, however it ends.

    The worker could not do that itself, since a call may hold Python's global lock for ever.
    """
    # A job queue sends SIGTERM to every process, when the rank has yet to save.
    signal.signal(signal.SIGTERM, lambda *_: None)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(descriptor, False)
    worker = os.fork()
    if not worker:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), STDIN)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
        return _serve_calls(descriptor)
    os.close(descriptor)
    status = _wait_for_worker(worker, rank)
    _kill_descendants(worker)
    if status and status < 0:  # The rank then sees the signal that has ended the worker.
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), -status)
    os._exit(status or 0)


def _without_signals(received: bytes) -> bytes:
    """Drops the signals' bytes, which are control characters, and keeps the text with its newlines."""
    return bytes(byte for byte in received if byte >= ord(" ") or byte == ord("\n"))


def _kill_frozen(rank: int, order: dict[str, Any]) -> None:
    ending.report_to(order["status_file"])
    ending.report("failed", order["message"])
    with suppress(OSError):
        print(ERROR_PREFIX + order["message"], file=sys.stderr, flush=True)
    os.kill(rank, signal.SIGKILL)


def stand_guard(rank: int) -> None:
    """Kills a rank whose interpreter is frozen, which nothing inside it could do.

    While a call runs, the rank repeats an order as a line of JSON, and then sends null. Signals arrive as single bytes.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    order = None
    silent_seconds = 0.0
    is_signalled = False
    partial_line = b""
    while os.getppid() == rank:
        readable, _, _ = select.select([STDIN], [], [], TICK_S)
        if readable:
            received = os.read(STDIN, 2**16)
            if not received:
                return
            if any(number in received for number in STOP_SIGNALS):
                is_signalled = True
            *lines, partial_line = (partial_line + _without_signals(received)).split(b"\n")
            for line in lines:
                if line:
                    order = json.loads(line)
                    silent_seconds = 0.0
                    if order is None:
                        is_signalled = False
        else:
            # Ticks are counted, since the clock would go on while the whole job is suspended.
            silent_seconds += TICK_S
        if order:
            patience = 0 if is_signalled else order["seconds"]
            if silent_seconds > MARGIN_S + patience:
                return _kill_frozen(rank, order)
