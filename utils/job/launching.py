"""--gpus: a command that starts its own ranks, through DeepSpeed's launcher."""

import base64
import json
import os
import sys
from typing import NoReturn

from dschat.utils.errors import UserError

LAUNCHER = "deepspeed.launcher.launch"
OWN_LAUNCH = "DSCHAT_OWN_LAUNCH"  # a variable that tells ranks that --gpus has started them


class NeedsRanks(UserError):
    """A command answers this by starting so many ranks. From Python, it is an error."""

    def __init__(self, count: int, port: int) -> None:
        super().__init__("gpus starts ranks only for a command. Start this program with deepspeed or torchrun.")
        self.count = count
        self.port = port

    def start(self) -> NoReturn:
        """The launcher takes this process's place, and so gets its signals. Each rank runs the same command."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cards = visible.split(",") if visible else []
        if len(cards) < self.count:
            cards = [str(index) for index in range(self.count)]
        world = base64.urlsafe_b64encode(json.dumps({"localhost": cards[: self.count]}).encode()).decode()
        options = [f"--world_info={world}", f"--master_port={self.port}", "--no_python", "--no_local_rank", "--quiet"]
        os.environ |= {OWN_LAUNCH: "1", "PYTHONUNBUFFERED": "1"}
        sys.stdout.flush()
        os.execv(sys.executable, [sys.executable, "-m", LAUNCHER, *options, sys.executable, *sys.orig_argv[1:]])
