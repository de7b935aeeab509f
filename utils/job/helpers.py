"""Small processes beside a rank. They import no other package, so they start at once and take little memory."""

import faulthandler
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from dschat.utils.errors import ERROR_PREFIX, UserError
from dschat.utils.job import ending
from dschat.utils.job.calls import Signature, make_calls
from dschat.utils.user_code import load_all

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
TICK_S = 0.25
MARGIN_S = 5.0
STDIN = 0


def start(helper: Callable[..., None], *arguments: Any, **options: Any) -> subprocess.Popen[bytes]:
    """Runs a function of this module in a new process. `options` go to `Popen`.

    `multiprocessing` would import the recipe's main.py again, and torch with it.
    """
    code = (
        "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
        f"import {__name__} as helpers; helpers.{helper.__name__}(*arguments)"
    )
    search_path = [str(entry) for entry in sys.path]
    payload = json.dumps([search_path, arguments])
    return subprocess.Popen([sys.executable, "-c", code, payload], **options)


def serve_calls(descriptor: int, names: list[str], flag: str) -> None:
    """Runs a worker, which answers its rank's calls over a pipe and ends when the rank does."""
    # A job queue sends SIGTERM to every process, when the rank has yet to save.
    signal.signal(signal.SIGTERM, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as rank, open(os.devnull, "w") as nowhere, suppress(EOFError, OSError):
        try:
            functions = load_all(names, flag)
        except UserError as error:
            return rank.send((None, str(error)))
        rank.send(([Signature.of(function) for function in functions], ""))
        while True:
            calls, seconds = rank.recv()
            # This timer ends a call that hangs after the rank has been killed.
            faulthandler.dump_traceback_later(seconds + MARGIN_S, exit=True, file=nowhere)
            returned = make_calls(functions, calls)
            faulthandler.cancel_dump_traceback_later()
            try:
                rank.send((returned, ""))
            except Exception:
                rank.send((None, f"returned {returned[0].result!r:.60}, which is not a list of numbers"))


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
