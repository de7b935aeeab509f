"""Loading a class or function that a flag names as file.py:name."""

import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from dschat.utils.errors import UserError, brief

IN_PYTHON = "<python>"  # stands in place of a file, for an object that `dschat.train` was given
_objects: dict[str, Any] = {}


@contextmanager
def naming_objects() -> Iterator[Callable[[Any], str]]:
    """Gives a function that turns an object into a flag's value, which `load_all` takes until the block ends."""

    def value_for(thing: Any) -> str:
        stem = getattr(getattr(thing, "func", thing), "__name__", type(thing).__name__).strip("<>")
        name = stem
        number = 1
        while name in _objects:
            number += 1
            name = f"{stem}_{number}"
        _objects[name] = thing
        return f"{IN_PYTHON}:{name}"

    try:
        yield value_for
    finally:
        _objects.clear()


def file_and_name(value: str) -> tuple[str, str]:
    file, colon, name = value.rpartition(":")
    return (file, name) if colon else (value, "")


def _import(file: str, flag: str) -> ModuleType:
    path = Path(file).resolve()
    spec = importlib.util.spec_from_file_location(f"dschat_user_{path.stem}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the files beside it
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"{flag}: importing {file} raised {type(error).__name__}: {brief(error)}") from None
    return module


def load_all(values: Sequence[str], flag: str) -> list[Any]:
    """A file is imported once, so its functions share what it loads."""
    modules: dict[Path, ModuleType] = {}
    found = []
    for file, name in map(file_and_name, values):
        if file == IN_PYTHON:
            if name not in _objects:
                raise UserError(
                    f"{flag} {name} was a Python object. Pass it to dschat.train again, or as file.py:name."
                )
            found.append(_objects[name])
            continue
        path = Path(file).resolve()
        if not path.is_file() or not name or path.suffix != ".py":
            raise UserError(f"{flag} takes file.py:name, and {file!r} is no Python file or the name is missing.")
        if path not in modules:
            modules[path] = _import(file, flag)
        module = modules[path]
        if not callable(getattr(module, name, None)):
            raise UserError(f"{flag}: {file} defines no {name}.")
        found.append(getattr(module, name))
    return found


def load_from_file(file: str, name: str, flag: str) -> Any:
    return load_all([f"{file}:{name}"], flag)[0]
