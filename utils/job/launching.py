"""--gpus: a command that starts its own ranks, through DeepSpeed's launcher."""

import base64
import json
import os
import signal
import subprocess
import sys
from typing import NoReturn

from dschat.utils.errors import UserError

LAUNCHER = "deepspeed.launcher.launch"


class NeedsRanks(UserError):
    """A command answers this by starting so many ranks. From Python, it is an error."""

    def __init__(self, count: int, port: int) -> None:
        super().__init__("gpus starts ranks only for a command. Start this program with deepspeed or torchrun.")
        self.count = count
        self.port = port

    def start(self) -> NoReturn:
        """Each rank runs the same command, and this process ends when they have."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",") if visible else []
        if len(cards) < self.count:
            cards = [str(index) for index in range(self.count)]
        world = base64.urlsafe_b64encode(json.dumps({"localhost": cards[: self.count]}).encode()).decode()
        options = [f"--world_info={world}", f"--master_port={self.port}", "--no_python", "--no_local_rank", "--quiet"]
        sys.stdout.flush()
        sys.exit(_run_launcher([*options, sys.executable, *sys.orig_argv[1:]]))


def _run_launcher(arguments: list[str]) -> int:
    """Passes stop signals on, and returns the exit status. After a signal, the launcher's own is always 1."""
    command = [sys.executable, "-m", LAUNCHER, *arguments]
    launcher = subprocess.Popen(command, env=os.environ | {"PYTHONUNBUFFERED": "1"})
    received = hand_signals_to(launcher)
    status = launcher.wait()
    return 128 + received[0] if received else status


def hand_signals_to(process: subprocess.Popen[bytes]) -> list[int]:
    """From now on, SIGTERM and Ctrl-C go to that process. The list that is returned collects their numbers."""
    received = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        process.send_signal(number)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGINT, pass_on)
    return received
