"""Loading the classes and functions that a flag names as file.py:name or module:name.

A run reads the user's files once, so that an edit changes nothing until the next run. Workers import this module, so
it needs no other package.
"""

import ast
import importlib
import importlib.util
import itertools
import os
import site
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from dschat.utils.errors import UserError, brief

IN_PYTHON = "<python>"  # stands in place of a file, for an object that `dschat.train` was given
MOST_FILES_KEPT = 5000
_objects: dict[str, Any] = {}
_kept_sources: dict[str, bytes] = {}  # by path
_package_numbers = itertools.count(1)


@contextmanager
def naming_objects() -> Iterator[Callable[[Any], str]]:
    """Gives a function that turns an object into a flag's value, which `UserCode` takes until the block ends."""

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
        _kept_sources.clear()  # the caller's own imports see the files as they are


def file_and_name(value: str) -> tuple[str, str]:
    file, colon, name = value.rpartition(":")
    return (file, name) if colon else (value, "")


def _is_module_name(place: str) -> bool:
    return not place.endswith(".py") and all(part.isidentifier() for part in place.split("."))


class _KeptLoader(SourceFileLoader):
    """Compiles a file as it was when the run began."""

    def get_code(self, fullname: str) -> CodeType | None:
        if self.path not in _kept_sources:
            return super().get_code(fullname)
        return self.source_to_code(_kept_sources[self.path], self.path)


class _KeptFinder:
    """Gives the kept files their loader, even those that have since been moved or deleted."""

    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        stem = name.rpartition(".")[2]
        files = [os.path.join(folder, stem) + end for folder in path or sys.path for end in ("/__init__.py", ".py")]
        kept = next((file for file in files if file in _kept_sources), None)
        if kept is None:
            return None
        on_disk = PathFinder.find_spec(name, path)
        if on_disk and on_disk.origin not in (None, kept):  # another module of that name comes first
            return None
        return importlib.util.spec_from_file_location(name, kept, loader=_KeptLoader(name, kept))


def _package_root(file: Path) -> Path:
    """The folder that holds the file's outermost package, or else the file."""
    return next((folder for folder in file.parents if not (folder / "__init__.py").exists()), file.parent)


def _files_near(file: Path) -> Iterator[Path]:
    """A file, and the modules and packages beside it and its package. Other installed packages are left out."""
    yield file
    root = _package_root(file)
    if str(root) in (*site.getsitepackages(), site.getusersitepackages()):
        yield from (root / file.relative_to(root).parts[0]).rglob("*.py")
        return
    yield from root.glob("*.py")
    for marker in root.glob("*/__init__.py"):
        yield from marker.parent.rglob("*.py")


def _add_to_search_path(folder: Path) -> None:
    """At its end, so that a user's file cannot hide a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _origin_of(module: str) -> Path | None:
    """The file of a module or a package, found without importing anything."""
    parts = module.split(".")
    spec = PathFinder.find_spec(parts[0])
    if spec is None and parts[0] not in sys.modules:
        spec = importlib.util.find_spec(parts[0])  # an editable install has a finder of its own
    for part in parts[1:]:
        folders = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(part, list(folders)) if folders else None
    return Path(spec.origin).resolve() if spec and spec.origin and spec.has_location else None


def file_of(value: str) -> Path | None:
    """The file that a flag's value names, if there is one."""
    place, _ = file_and_name(value)
    if _is_module_name(place):
        return _origin_of(place)
    return Path(place).resolve() if place.endswith(".py") and Path(place).is_file() else None


def _imported_names(file: Path) -> Iterator[tuple[int, str]]:
    """Each dotted name that may be a module which the file imports, with the count of dots before it."""
    with suppress(OSError, SyntaxError, ValueError):  # loading the file says what is wrong with it
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from ((0, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from ((node.level, f"{node.module or ''}.{alias.name}".lstrip(".")) for alias in node.names)


def imported_files(file: Path) -> list[Path]:
    """The user's own files that this one imports, directly or through others. Installed packages are left out."""
    root = _package_root(file)
    if str(root) in (*site.getsitepackages(), site.getusersitepackages()):
        return []
    near = set(itertools.islice(_files_near(file), MOST_FILES_KEPT))
    found = [file]
    for importer in found:
        for level, name in _imported_names(importer):
            folders = importer.parents[level - 1 : level] if level else (file.parent, root)
            for folder, module in itertools.product(folders, itertools.accumulate(name.split("."), os.path.join)):
                candidates = (folder / f"{module}.py", folder / module / "__init__.py")
                found += [path for path in candidates if path in near and path not in found]
    return found[1:]


def _import_file(file: Path) -> ModuleType:
    """A file with relative imports is imported within its package. Any other needs none of that package's code."""
    root = _package_root(file)
    _add_to_search_path(file.parent)
    _add_to_search_path(root)
    tree = ast.parse(_kept_sources[str(file)], file)
    if not any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(tree)):
        root = file.parent
    packages = list(file.parent.relative_to(root).parts)
    if not packages or packages[0] in sys.modules or _origin_of(packages[0]) != root / packages[0] / "__init__.py":
        # A package of ours around it gives it a name that nothing else has.
        holder = ModuleType(f"dschat_user_{next(_package_numbers)}")
        holder.__path__ = [str(root)]
        sys.modules[holder.__name__] = holder
        packages.insert(0, holder.__name__)
    package = importlib.import_module(".".join(packages))

    name = f"{package.__name__}.{file.stem.replace('.', '_')}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file, loader=_KeptLoader(name, str(file)))
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


class UserCode:
    """The functions or classes that one flag names, with their files as they are now. It can be sent to a worker."""

    def __init__(self, values: Sequence[str], flag: str) -> None:
        self.values = list(values)
        self.flag = flag
        self.folder = os.getcwd()
        self._files: dict[str, Path] = {}  # by what stands before a value's colon
        self._sources: dict[str, bytes] = {}
        for value in values:
            self._find(value)

    def _find(self, value: str) -> None:
        place, name = file_and_name(value)
        if place == IN_PYTHON:
            if name not in _objects:
                raise UserError(
                    f"{self.flag} {name} was a Python object. Pass it to dschat.train again, or as file.py:name."
                )
            return
        if _is_module_name(place):
            _add_to_search_path(Path(self.folder))
        file = file_of(value)
        if not name:
            raise UserError(f"{self.flag} takes file.py:name or module:name, and in {place!r} the name is missing.")
        if not (file or _is_module_name(place)):
            raise UserError(f"{self.flag} takes file.py:name or module:name, and {place!r} is no Python file.")
        if file and place not in self._files:
            self._files[place] = file
            for near in itertools.islice(_files_near(file), MOST_FILES_KEPT):
                with suppress(OSError):
                    self._sources[str(near)] = near.read_bytes()

    def load(self) -> list[Any]:
        """Imports them. A file is imported once, so its functions share what it loads."""
        _kept_sources.update(self._sources)
        if _KeptFinder not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), _KeptFinder)
        modules: dict[Path | str, ModuleType] = {}
        found = []
        for place, name in map(file_and_name, self.values):
            if place == IN_PYTHON:
                found.append(_objects[name])
                continue
            key = self._files.get(place, place)
            if key not in modules:
                modules[key] = self._import(place)
            try:
                thing = attrgetter(name)(modules[key])
            except AttributeError:
                thing = None
            if not callable(thing):
                raise UserError(f"{self.flag}: {place} defines no {name}.")
            found.append(thing)
        return found

    def load_here(self) -> list[Any]:
        """As `load`, in a process whose own paths must still hold afterwards."""
        with chdir(self.folder):
            return self.load()

    def _import(self, place: str) -> ModuleType:
        try:
            return importlib.import_module(place) if _is_module_name(place) else _import_file(self._files[place])
        except (Exception, SystemExit) as error:
            raise UserError(f"{self.flag}: importing {place} raised {type(error).__name__}: {brief(error)}") from None


def load_from_file(file: str, name: str, flag: str) -> Any:
    return UserCode([f"{file}:{name}"], flag).load_here()[0]
