"""The same as `dschat chat`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    from dschat.entry import run_module

    run_module("dschat.tools.chat", sys.argv[1:])
