"""Makes the old spellings in `old_names.py` import. What they stand for is loaded only when a program asks for it."""

import importlib
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

from dschat.compat.old_names import LOST_NAMES, MOVED_MODULES


def _find(place: str) -> Any:
    module, _, name = place.partition(":")
    return attrgetter(name)(importlib.import_module(f"dschat.{module}"))


class _OldMethod:
    def __init__(self, place: str) -> None:
        self.place = place

    def __get__(self, instance: object, owner: type) -> Any:
        return _find(self.place).__get__(instance, owner)


class _MovedModule(Loader):
    def exec_module(self, module: ModuleType) -> None:
        """One module under both names, since some hold state, as the watchdog does."""
        moved = MOVED_MODULES[module.__name__.removeprefix("dschat.")]
        sys.modules[module.__name__] = importlib.import_module(f"dschat.{moved}")


class _WithLostNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        own, lost = vars(module), {}
        for name, place in LOST_NAMES[module.__name__.removeprefix("dschat.")].items():
            owner, _, method = name.rpartition(".")
            if owner:
                setattr(own[owner], method, _OldMethod(place))
            else:
                lost[name] = place

        def find_lost(name: str) -> Any:
            if name == "__all__":  # for `import *`
                return [name for name in own | lost if not name.startswith("_")]
            if name not in lost:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            return _find(lost[name])

        own["__getattr__"] = find_lost


class _Finder(MetaPathFinder):
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, below = name.partition(".")
        if package != "dschat" or not (below in MOVED_MODULES or below in LOST_NAMES):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # a file that a user has put at an old path comes first
            return ModuleSpec(name, _MovedModule()) if below in MOVED_MODULES else None
        if below in LOST_NAMES:
            spec.loader = _WithLostNames(name, spec.origin)
        return spec


def install() -> None:
    sys.meta_path.insert(0, _Finder())
