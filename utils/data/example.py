"""One row as text, whatever it came from."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Example:
    """`chosen` and `rejected` are whole texts: the prompt, then that answer. None where the row gives nothing."""

    prompt: str | None
    chosen: str | None = None
    rejected: str | None = None
    is_chat: bool = False  # a chat template has put in the special tokens already
    columns: dict[str, Any] = field(default_factory=dict)  # for a reward function
