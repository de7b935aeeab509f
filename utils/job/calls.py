"""Calls of a user's functions, and what came of them. Workers import this, so it needs no other package."""

import asyncio
import inspect
import json
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from dschat.utils.errors import brief

Logged = tuple[str, str, Any]  # a recorder's name, and the key and the value that it was given
_starting_a_loop = threading.Lock()


class Signature(NamedTuple):
    names: list[str]
    required: list[str]
    takes_all: bool
    is_coroutine: bool

    @staticmethod
    def of(function: Callable[..., Any]) -> "Signature":
        every = inspect.signature(function).parameters.values()
        named = [one for one in every if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        required = [one.name for one in named if one.default is one.empty]
        is_coroutine = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        return Signature([one.name for one in named], required, len(named) < len(every), is_coroutine)

    def taken_from(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Without `**kwargs`, a function gets only what it names."""
        return offered if self.takes_all else {name: offered[name] for name in self.names if name in offered}


def without_arrays(result: Any) -> Any:
    if isinstance(result, dict):
        return {key: without_arrays(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return list(map(without_arrays, result))
    return result.tolist() if hasattr(result, "tolist") else result


def as_text(most_characters: int, result: Any) -> str:
    is_json = isinstance(result, dict | list)
    text = json.dumps(without_arrays(result), ensure_ascii=False, default=str) if is_json else str(result)
    return text[:most_characters]


class Call(NamedTuple):
    function: int  # its place among those that the caller has
    arguments: dict[str, Any]
    recorders: Sequence[str] = ()  # log_metric or log_extra: more arguments, whose calls come back as notes
    finish: Callable[[Any], Any] = without_arrays  # applied to the result before it travels


class Returned(NamedTuple):
    result: Any = None
    problem: str = ""  # what went wrong, as the end of a sentence about the function
    notes: Sequence[Logged] = ()


def _failed(error: BaseException) -> Returned:
    if isinstance(error, SystemExit):
        return Returned(problem=f"called exit({'' if error.code is None else repr(error.code)})")
    return Returned(problem=f"raised {type(error).__name__}: {brief(error)}")


def _begin(function: Callable[..., Any], call: Call) -> Returned | Awaitable[Returned]:
    notes: list[Logged] = []

    def record(recorder: str, key: str, value: Any) -> None:
        notes.append((recorder, str(key), without_arrays(value)))

    async def awaited(result: Awaitable[Any]) -> Returned:
        try:
            return Returned(call.finish(await result), notes=notes)
        except BaseException as error:
            return _failed(error)

    recorders = {
        "log_metric": lambda name, value: record("log_metric", name, value),
        "log_extra": lambda column, values: record("log_extra", column, values),
    }
    try:
        result = function(**call.arguments, **{name: recorders[name] for name in call.recorders})
        return awaited(result) if inspect.isawaitable(result) else Returned(call.finish(result), notes=notes)
    except BaseException as error:
        return _failed(error)


@cache
def _loop(in_main_thread: bool) -> asyncio.AbstractEventLoop:
    """It lasts, since clients and semaphores stay bound to the loop that first used them."""
    loop = asyncio.new_event_loop()
    if not in_main_thread:
        threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def make_calls(functions: Sequence[Callable[..., Any]], calls: Sequence[Call]) -> list[Returned]:
    """Ordinary functions run in turn, and then all coroutines together."""
    begun: list[Any] = [_begin(functions[call.function], call) for call in calls]
    if not (waiting := [one for one in begun if not isinstance(one, Returned)]):
        return begun

    async def together() -> list[Returned]:
        return await asyncio.gather(*waiting)

    with _starting_a_loop:
        loop = _loop(is_main := threading.current_thread() is threading.main_thread())
    ended = iter(
        loop.run_until_complete(together()) if is_main else asyncio.run_coroutine_threadsafe(together(), loop).result()
    )
    return [one if isinstance(one, Returned) else next(ended) for one in begun]
