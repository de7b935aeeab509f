"""Failures that end a command with a message and an exit status, and no traceback."""

import os
import re

ERROR_PREFIX = "dschat: error: "
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class RunError(Exception):
    """The run cannot go on, for a reason that the message gives in full."""

    exit_status = 1


class UserError(RunError, ValueError):
    """A mistake in flags, data or model folders."""

    exit_status = 2


class Diverged(RunError):
    """The weights are no longer worth saving."""


class DoesNotFit(RunError):
    """The memory plan refuses the run."""

    exit_status = 3


class Stopped(Exception):
    """A signal or --max_runtime has stopped the run, and its checkpoint has been saved."""

    def __init__(self, message: str, exit_status: int) -> None:
        super().__init__(message)
        self.exit_status = exit_status


def brief(error: BaseException) -> str:
    """The first line of a library's error, for quoting in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]


def printable(text: str) -> str:
    """With its control characters written out, so that users' text cannot steer a terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def port_error(port: int, error: OSError) -> UserError:
    return UserError(f"Port {port} cannot be used: {os.strerror(error.errno or 0)}. Pass another --port.")
