"""Runs steps 1, 2 and 3 through their launchers; see --help."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent))
    from dschat.entry import run_module

    run_module("dschat.tools.pipeline", sys.argv[1:])
