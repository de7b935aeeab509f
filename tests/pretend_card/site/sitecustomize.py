"""Python imports this at start-up if its folder is on PYTHONPATH, so child processes get the pretend card too."""

import pretend_card

pretend_card.install()
