"""The parser of every command. It needs no other package, so it works before those have been checked."""

import argparse
import os
import re
from pathlib import Path
from typing import Any, NoReturn

from dschat.utils.errors import UserError

# This matches the names of the flags whose values may be paths.
PATH_FLAG = re.compile(
    r"path|_(dir|file|function|model|rubric|dataset_name)$|^((chat|response)_template|checkpoint|output|runs|config|tools|environment|agent)$"
)
is_script = False  # whether a step's main.py has been started, and not a dschat command


def expand_home(value: Any) -> Any:
    """Expands ~ in a flag's value. A shell leaves it as it is inside quotes, and after the = of a flag."""
    if isinstance(value, list):
        return [expand_home(item) for item in value]
    if isinstance(value, str | Path):
        return type(value)(os.path.expanduser(value))
    return value


class Parser(argparse.ArgumentParser):
    """An argument parser that expands ~ in paths, and raises a `UserError` where argparse would exit."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        values, unknown = super().parse_known_args(args, namespace)
        for name, value in list(vars(values).items()):
            if PATH_FLAG.search(name):
                setattr(values, name, expand_home(value))
        return values, unknown

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")
