"""Attributes that change for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager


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
