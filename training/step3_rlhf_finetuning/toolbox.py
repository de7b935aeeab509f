"""--tools and --environment: loading a user's tools, and calling them so that none can take the run with it."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from dschat.utils.errors import UserError, brief
from dschat.utils.job import watchdog
from dschat.utils.job.callers import Caller, InThread, InWorkers
from dschat.utils.job.calls import Call, Returned, Signature, as_text
from dschat.utils.user_code import file_and_name, load_all

from .flags import TOOL_TIMEOUT_S, RLHFConfig

NOT_TOOLS = ("reset", "get_reward")
WHEN_FROZEN = (
    "A tool or an environment holds Python's global lock, as a huge number or a slow regular expression can, so the "
    "run is killed and cannot save. Make it one of --tools, with --tool_workers, under which only that call is killed."
)


def _schema(function: Callable[..., Any], origin: str) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, AttributeError) as error:
        raise UserError(
            f"{origin} cannot be shown to the model: {brief(error).rstrip('.')}. A tool is a function with a type for "
            "each argument, and a docstring that describes them under `Args:`."
        ) from None


def _as_it_is(result: Any) -> Any:
    return result


class Toolbox:
    def __init__(self, config: RLHFConfig) -> None:
        self.config, self.label = config, f"--environment {config.environment}"
        self.timeout = config.tool_timeout or min(TOOL_TIMEOUT_S, config.reward_timeout)
        values = list(dict.fromkeys(config.tools))
        functions = load_all(values, "--tools")
        self.schemas = [
            _schema(function, f"--tools {value}") for function, value in zip(functions, values, strict=True)
        ]
        workers = config.tool_workers if values else 0
        self.caller = InWorkers(values, "--tools", workers) if workers else self._in_thread(functions)
        self.functions, self.methods, self.reward_name = functions, list[str](), ""
        self.factory = load_all([config.environment], "--environment")[0] if config.environment else None
        if config.environment:
            self._read_environment(file_and_name(config.environment)[1])
        self.names = [schema["function"]["name"] for schema in self.schemas]
        if twice := [name for name in self.names if self.names.count(name) > 1]:
            raise UserError(f"Two tools are called {twice[0]}, so the model could not tell them apart. Rename one.")

    @staticmethod
    def of(config: RLHFConfig) -> "Toolbox | None":
        return Toolbox(config) if config.has_episodes else None

    def _read_environment(self, name: str) -> None:
        config, first = self.config, self._required("making one", self.factory)
        if not callable(getattr(first, "reset", None)):
            raise UserError(f"{self.label} has no method reset(**row).")
        methods = [own for own, _ in inspect.getmembers(type(first), inspect.isfunction)]
        self.methods = [own for own in methods if not own.startswith("_") and own not in NOT_TOOLS]
        self.schemas += [_schema(getattr(first, own), f"{self.label}: its method {own}") for own in self.methods]
        self.reward_name = name * hasattr(first, "get_reward")
        others = config.reward_function, config.critic_model_name_or_path, config.teacher_model_name_or_path
        if not self.reward_name and not any(others):
            raise UserError(f"{self.label} has no method get_reward. Give it one, or add a --reward_function.")

    def _in_thread(self, functions: Sequence[Callable[..., Any]]) -> Caller:
        return InThread(functions, min(self.config.reward_timeout, self.config.stall_timeout), WHEN_FROZEN)

    def _required(self, what: str, function: Any, arguments: dict[str, Any] | None = None) -> Any:
        """A step of the environment's own, without which there is no episode to learn from."""
        watchdog.beat()
        seconds = self.config.reward_timeout
        try:
            (returned,) = self._in_thread([function]).call([Call(0, arguments or {}, finish=_as_it_is)], seconds)
        except TimeoutError:
            returned = Returned(problem=f"took longer than --reward_timeout {seconds:g} s")
        if returned.problem:
            raise UserError(f"{self.label}: {what} {returned.problem}.")
        return returned.result

    def new_environment(self, row: dict[str, Any]) -> tuple[Any, str]:
        """For one episode, with what it adds to the prompt."""
        environment, what = self._required("making one", self.factory), f"reset, for the row {row!r:.200},"
        observation = self._required(what, environment.reset, Signature.of(environment.reset).taken_from(row))
        if not isinstance(observation, str | None):
            raise UserError(f"{self.label}: reset must return text or None, not {observation!r:.60}.")
        return environment, observation or ""

    def reward(self, environment: Any) -> float | None:
        if not self.reward_name:
            return None
        reward = self._required("get_reward", environment.get_reward)
        reward = reward.item() if hasattr(reward, "item") else reward
        if not isinstance(reward, numbers.Real | None):
            raise UserError(f"{self.label}: get_reward returned {reward!r:.60}, which is not a number.")
        return None if reward is None else float(reward)

    def call(self, name: str, arguments: dict[str, Any], environment: Any, most_characters: int) -> Returned:
        """Its result is text."""
        if name not in self.names:
            return Returned(problem=f"there is no such tool; the tools are {', '.join(self.names)}")
        number, caller = self.names.index(name), self.caller
        if number >= len(self.functions):
            number, caller = 0, self._in_thread([getattr(environment, self.methods[number - len(self.functions)])])
        try:
            (returned,) = caller.call([Call(number, arguments, finish=partial(as_text, most_characters))], self.timeout)
        except TimeoutError:
            returned = Returned(problem=f"took longer than {self.timeout:g} s")
        return returned._replace(problem=returned.problem and f"{name} {returned.problem}")
