"""Python imports this at start-up if its folder is on PYTHONPATH, so child processes get the pretend card too."""

import os
import sys

# A run starts these helpers, which never import torch. The card would take seconds to import it for them.
WITHOUT_TORCH = ("cpuinfo.py", "helpers.stand_guard(")

try:
    if not any(name in argument for name in WITHOUT_TORCH for argument in sys.orig_argv[1:3]):
        import pretend_card

        pretend_card.install()
except Exception as error:  # Python would print it, and go on with half a card
    print(f"The pretend card needs what scripts/test.sh installs. {type(error).__name__}: {error}", file=sys.stderr)
    os._exit(2)
