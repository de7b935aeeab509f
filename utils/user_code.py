"""Loading a class or function that a flag names as file.py:name."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

from dschat.utils.errors import UserError, brief


def load_from_file(file: str, name: str, flag: str) -> Any:
    path = Path(file).resolve()
    if not path.is_file() or not name or path.suffix != ".py":
        raise UserError(f"{flag} takes file.py:name, and {file!r} is no Python file or the name is missing.")
    spec = importlib.util.spec_from_file_location(f"dschat_user_{path.stem}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"{flag}: importing {file} raised {type(error).__name__}: {brief(error)}") from None
    if not callable(getattr(module, name, None)):
        raise UserError(f"{flag}: {file} defines no {name}.")
    return getattr(module, name)
