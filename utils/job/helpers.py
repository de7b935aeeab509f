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


def start(helper: Callable[..., None], *arguments: Any, **options: Any) -> subprocess.Popen[bytes]:
    """`multiprocessing` would import the recipe's main.py again, and torch with it."""
    code = (
        "import json, sys; sys.path[:], arguments = json.loads(sys.argv[1]); "
        f"import {__name__} as helpers; helpers.{helper.__name__}(*arguments)"
    )
    return subprocess.Popen([sys.executable, "-c", code, json.dumps([list(map(str, sys.path)), arguments])], **options)


def serve_calls(descriptor: int, names: list[str], flag: str) -> None:
    """A worker. It ends when its rank does."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # a queue sends it to every process, and the rank has yet to save
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    os.set_inheritable(descriptor, False)
    with Connection(descriptor) as rank, open(os.devnull, "w") as nowhere, suppress(EOFError, OSError):
        try:
            functions = load_all(names, flag)
        except UserError as error:
            return rank.send((None, str(error)))
        rank.send((list(map(Signature.of, functions)), ""))
        while True:
            calls, seconds = rank.recv()
            faulthandler.dump_traceback_later(seconds + MARGIN_S, exit=True, file=nowhere)  # if the rank is killed
            returned = make_calls(functions, calls)
            faulthandler.cancel_dump_traceback_later()
            try:
                rank.send((returned, ""))
            except Exception:
                rank.send((None, f"returned {returned[0].result!r:.60}, which is not a list of numbers"))


def stand_guard(rank: int) -> None:
    """Kills a rank whose interpreter is frozen, which nothing inside it could do.

    While a call runs, the rank repeats an order as a line of JSON, and then sends null. Signals arrive as single bytes.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    order, silence, is_signalled, rest = None, 0.0, False, b""
    while os.getppid() == rank:
        if not select.select([0], [], [], TICK_S)[0]:
            silence += TICK_S  # counted, since the clock would go on while the whole job is suspended
        elif received := os.read(0, 2**16):
            is_signalled |= any(number in received for number in STOP_SIGNALS)
            *lines, rest = (rest + bytes(byte for byte in received if byte >= 32 or byte == 10)).split(b"\n")
            for line in filter(None, lines):
                order, silence = json.loads(line), 0.0
                is_signalled &= order is not None
        else:
            return
        if order and silence > MARGIN_S + (0 if is_signalled else order["seconds"]):
            ending.report_to(order["status_file"])
            ending.report("failed", order["message"])
            with suppress(OSError):
                print(ERROR_PREFIX + order["message"], file=sys.stderr, flush=True)
            return os.kill(rank, signal.SIGKILL)
