"""Attributes that change for the length of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def overridden(target: object, **attributes: object) -> Iterator[None]:
    """Shadows attributes on one instance, past any `__setattr__`, and puts back what was there."""
    namespace = vars(target)
    before = {name: namespace[name] for name in attributes if name in namespace}
    namespace.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del namespace[name]
        namespace.update(before)


def overridden_in_thread(target: object, **functions: Callable[..., Any]) -> AbstractContextManager[None]:
    """Overrides functions for the calling thread only.

    Other threads keep the stock functions: a reward function may be running a model of the same family in one.
    """
    thread = threading.get_ident()

    def by_thread(override: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            function = override if threading.get_ident() == thread else stock
            return function(*args, **kwargs)

        return call

    wrappers = {name: by_thread(override, getattr(target, name)) for name, override in functions.items()}
    return overridden(target, **wrappers)
