"""Calls of a user's functions, and what came of them. Workers import this, so it needs no other package."""

import asyncio
import ctypes
import inspect
import json
import math
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from functools import cache, partial
from typing import Any, NamedTuple

from dschat.utils.errors import brief

Logged = tuple[str, str, Any]  # a recorder's name, and the key and the value that it was given
MOST_CHARACTERS_SHOWN = 200
MOST_CHARACTERS_RAISED = 10_000
_starting_a_loop = threading.Lock()


class Signature(NamedTuple):
    """The arguments that a user's function takes, in a form that can be sent between processes."""

    names: list[str]
    required: list[str]
    has_kwargs: bool  # whether it has `**kwargs`
    is_coroutine: bool

    @staticmethod
    def of(function: Callable[..., Any]) -> "Signature":
        parameters = inspect.signature(function).parameters.values()
        variadic = (inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL)
        named = [parameter for parameter in parameters if parameter.kind not in variadic]
        call_method = type(function).__call__
        return Signature(
            names=[parameter.name for parameter in named],
            required=[parameter.name for parameter in named if parameter.default is parameter.empty],
            has_kwargs=any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in parameters),
            is_coroutine=inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call_method),
        )

    def taken_from(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Without `**kwargs`, a function gets only what it names."""
        if self.has_kwargs:
            return offered
        return {name: offered[name] for name in self.names if name in offered}


class Unsendable(NamedTuple):
    """Stands for an object of the user's own type, which the rank could not unpickle."""

    text: str
    is_callable: bool

    def __repr__(self) -> str:
        return self.text


def as_plain(result: Any) -> Any:
    """A reward function's result as plain lists, dicts and numbers. A number too large for a float is infinite."""
    if isinstance(result, Mapping):
        return {str(key): as_plain(value) for key, value in result.items()}
    if isinstance(result, list | tuple | Iterator):
        return [as_plain(value) for value in result]
    if hasattr(result, "tolist"):
        return as_plain(result.tolist())
    if result is None or type(result) in (bool, float):
        return result
    if isinstance(result, str):
        return str(result)
    if not hasattr(result, "__float__"):
        return Unsendable(repr(result)[:MOST_CHARACTERS_SHOWN], callable(result))
    try:
        number = float(result)
    except OverflowError:
        return math.inf if result > 0 else -math.inf
    return result if type(result) is int else number


def _builtin(value: Any) -> Any:
    """A tool's result in built-in types alone. Tuples stay, since rewards look for a database's rows as those."""
    if isinstance(value, dict):
        return {_builtin(key): _builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_builtin(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if value is None or type(value) in (bool, int, float, str):
        return value
    return _builtin(value.tolist()) if hasattr(value, "tolist") else str(value)


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def as_tool_result(most_characters: int, result: Any) -> tuple[str, Any]:
    """The text that the actor reads, and the content that TRL's reward functions get: a list as it is, or else text."""
    if not isinstance(result, dict | list):
        text = str(result)[:most_characters]
        return text, text
    value = _builtin(result)
    if value and all(is_text_part(part) for part in value):
        text = "".join(part["text"] for part in value)
    else:
        text = json.dumps(value, ensure_ascii=False, skipkeys=True)
    if len(text) > most_characters:
        return text[:most_characters], None
    return text, value if isinstance(value, list) else str(result)


class Call(NamedTuple):
    """A request to call one of the user's functions."""

    function: int  # the function's index among the caller's functions
    arguments: dict[str, Any]
    # The function may also take `log_metric` or `log_extra`. Its calls of those come back as notes.
    recorders: Sequence[str] = ()
    finish: Callable[[Any], Any] = as_plain  # This converts the result before it travels.
    seed: int | None = None  # for the global generators of a worker, which the run's own seeding does not reach


class Returned(NamedTuple):
    """What came of a call: a result with any notes, or a problem."""

    result: Any = None
    problem: str = ""  # what went wrong, as the end of a sentence about the function
    notes: Sequence[Logged] = ()
    raised: str | None = None  # the text of the exception, if that is the problem
    place: str = ""  # and the last line that it passed in the function's own file


def _failed(error: BaseException) -> Returned:
    if isinstance(error, SystemExit):
        code = "" if error.code is None else repr(error.code)
        return Returned(problem=f"called exit({code})")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    in_its_file = [f"{frame.filename}, line {frame.lineno}" for frame in frames if frame.filename == frames[0].filename]
    return Returned(
        problem=f"raised {type(error).__name__}: {brief(error)}",
        raised=str(error)[:MOST_CHARACTERS_RAISED],
        place=in_its_file[-1] if in_its_file else "",
    )


def _begin(function: Callable[..., Any], call: Call) -> Returned | Coroutine[Any, Any, Returned]:
    """Calls the function. If it is a coroutine, the outcome has yet to be awaited."""
    notes: list[Logged] = []

    def record(recorder: str, key: str, value: Any) -> None:
        notes.append((recorder, str(key), as_plain(value)))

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
        if inspect.isawaitable(result):
            return awaited(result)
        return Returned(call.finish(result), notes=notes)
    except BaseException as error:
        return _failed(error)


def select_ranks_card() -> None:
    """Makes "cuda" mean the rank's own card in this thread, if torch is in use. Each thread starts on the first."""
    torch = sys.modules.get("torch")
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    if torch and local_rank and torch.cuda.is_available():
        torch.cuda.set_device(local_rank)


@cache
def _loop(in_main_thread: bool) -> asyncio.AbstractEventLoop:
    """Returns an event loop that lasts, since clients and semaphores stay bound to the loop that first used them."""
    loop = asyncio.new_event_loop()
    if not in_main_thread:
        loop.call_soon(select_ranks_card)
        threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def _await_all(awaitables: Sequence[Awaitable[Returned]]) -> list[Returned]:
    async def together() -> list[Returned]:
        return await asyncio.gather(*awaitables)

    in_main_thread = threading.current_thread() is threading.main_thread()
    with _starting_a_loop:
        loop = _loop(in_main_thread)
    if in_main_thread:
        return loop.run_until_complete(together())
    return asyncio.run_coroutine_threadsafe(together(), loop).result()


class SideBySide:
    """Runs calls that each take long, all at once. A function has a thread, and coroutines share the lasting loop."""

    def __init__(self, functions: Sequence[Callable[..., Any]], prepare: Callable[[], Any] = select_ranks_card) -> None:
        """`prepare` runs first in each call's thread."""
        self._functions = functions
        self._prepare = prepare
        self._stoppers: dict[int, Callable[[], Any]] = {}  # by the number of each call that runs
        with _starting_a_loop:
            self._loop = _loop(False)

    def start(self, number: int, call: Call, deliver: Callable[[Returned], Any]) -> None:
        def work() -> None:
            self._prepare()
            outcome = _begin(self._functions[call.function], call)
            if not isinstance(outcome, Returned):
                awaited = asyncio.run_coroutine_threadsafe(outcome, self._loop)
                if number in self._stoppers:
                    self._stoppers[number] = awaited.cancel
                try:
                    outcome = awaited.result()
                except CancelledError:
                    return
            if self._stoppers.pop(number, None):
                deliver(outcome)

        thread = threading.Thread(target=work, daemon=True)
        self._stoppers[number] = partial(interrupt, thread)
        thread.start()

    def abandon(self, number: int, acknowledge: Callable[[], Any]) -> None:
        """Stops a call as far as that can be done. `acknowledge` is called only if other calls can still run."""
        stop = self._stoppers.pop(number, None)
        if stop:
            stop()
        self._loop.call_soon_threadsafe(acknowledge)


def interrupt(thread: threading.Thread) -> None:
    """Raises SystemExit in the thread as soon as it runs Python again, which ends an endless loop."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(SystemExit))


def make_calls(functions: Sequence[Callable[..., Any]], calls: Iterable[Call]) -> list[Returned]:
    """Ordinary functions run in turn, and then all coroutines together."""
    outcomes = [_begin(functions[call.function], call) for call in calls]
    pending = [outcome for outcome in outcomes if not isinstance(outcome, Returned)]
    awaited = iter(_await_all(pending) if pending else [])
    return [outcome if isinstance(outcome, Returned) else next(awaited) for outcome in outcomes]
