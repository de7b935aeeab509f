"""Attributes that change for the length of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def overridden(target: object, **attributes: object) -> Iterator[None]:
    """Shadows attributes on one instance, past any `__setattr__`, and puts back what was there."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def overridden_in_thread(target: object, **functions: Callable[..., Any]) -> AbstractContextManager[None]:
    """Other threads keep the stock functions: a reward function may be running a model of the same family in one."""
    thread = threading.get_ident()

    def by_thread(own: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (own if threading.get_ident() == thread else stock)(*args, **kwargs)

    return overridden(target, **{name: by_thread(own, getattr(target, name)) for name, own in functions.items()})
