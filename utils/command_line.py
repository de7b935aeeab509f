"""The parser of every command. It needs no other package, so it works before those have been checked."""

import argparse
import os
import re
from pathlib import Path
from typing import Any, NoReturn

from dschat.utils.errors import UserError

PATH_FLAG = re.compile(
    r"path|_(dir|file|function|model|dataset_name)$|^(chat_template|checkpoint|output|runs|config|tools|environment)$"
)


def at_home(value: Any) -> Any:
    """A shell leaves ~ as it is inside quotes, and after the = of a flag."""
    if isinstance(value, list):
        return list(map(at_home, value))
    return type(value)(os.path.expanduser(value)) if isinstance(value, str | Path) else value


class Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        values, unknown = super().parse_known_args(args, namespace)
        vars(values).update({name: at_home(value) for name, value in vars(values).items() if PATH_FLAG.search(name)})
        return values, unknown

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")
