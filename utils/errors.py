"""Failures that end a command with a message and an exit status, and no traceback."""

ERROR_PREFIX = "dschat: error: "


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


def brief(error: BaseException) -> str:
    """The first line of a library's error, for quoting in one of ours."""
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
