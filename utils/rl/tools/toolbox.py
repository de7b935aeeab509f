"""--tools and --environment: loading a user's tools, and calling them so that none can take the run with it."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from dschat.utils.errors import UserError, brief
from dschat.utils.flags.rl import TOOL_TIMEOUT_S, RLConfig
from dschat.utils.job import watchdog
from dschat.utils.job.callers import Caller, InThread, InWorkers
from dschat.utils.job.calls import Call, Returned, Signature, as_text
from dschat.utils.user_code import file_and_name, load_all

NOT_TOOLS = ("reset", "get_reward")  # Every other public method of an environment is a tool.
WHEN_FROZEN = (
    "A tool or an environment holds Python's global lock, as a huge number or a slow regular expression can, so the "
    "run is killed and cannot save. Make it one of --tools, with --tool_workers, under which only that call is killed."
)


def _schema(function: Callable[..., Any], origin: str) -> dict[str, Any]:
    """Returns the JSON schema by which a tool is shown to the model."""
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, AttributeError) as error:
        raise UserError(
            f"{origin} cannot be shown to the model: {brief(error).rstrip('.')}. A tool is a function with a type for "
            "each argument, and a docstring that describes them under `Args:`."
        ) from None


def _unchanged(result: Any) -> Any:
    return result


class Toolbox:
    """A run's tools: the functions of --tools, followed by the methods of its --environment."""

    def __init__(self, config: RLConfig) -> None:
        self.config = config
        self.label = f"--environment {config.environment}"
        self.timeout = config.tool_timeout or min(TOOL_TIMEOUT_S, config.reward_timeout)

        values = list(dict.fromkeys(config.tools))
        self.functions = load_all(values, "--tools")
        self.schemas = []
        for function, value in zip(self.functions, values, strict=True):
            self.schemas.append(_schema(function, f"--tools {value}"))
        self.caller: Caller
        if values and config.tool_workers:
            self.caller = InWorkers(values, "--tools", config.tool_workers)
        else:
            self.caller = self._in_thread(self.functions)

        self.factory: Callable[..., Any] | None = None  # makes an environment
        self.methods: list[str] = []  # the names of the environment's tools
        self.reward_name = ""  # the name of the environment's reward curve, if it has `get_reward`
        if config.environment:
            (self.factory,) = load_all([config.environment], "--environment")
            _, name = file_and_name(config.environment)
            self._inspect_environment(name)

        self.names = [schema["function"]["name"] for schema in self.schemas]
        for name in self.names:
            if self.names.count(name) > 1:
                raise UserError(f"Two tools are called {name}, so the model could not tell them apart. Rename one.")

    @staticmethod
    def of(config: RLConfig) -> "Toolbox | None":
        return Toolbox(config) if config.has_episodes else None

    def _inspect_environment(self, name: str) -> None:
        """Makes a first environment, to find its tools and whether it gives a reward."""
        environment = self._call_or_fail("making one", self.factory)
        if not callable(getattr(environment, "reset", None)):
            raise UserError(f"{self.label} has no method reset(**row).")

        for method, _ in inspect.getmembers(type(environment), inspect.isfunction):
            if method.startswith("_") or method in NOT_TOOLS:
                continue
            self.methods.append(method)
            self.schemas.append(_schema(getattr(environment, method), f"{self.label}: its method {method}"))

        if hasattr(environment, "get_reward"):
            self.reward_name = name
        config = self.config
        other_signal = config.reward_function or config.critic_model_name_or_path or config.teacher_model_name_or_path
        if not self.reward_name and not other_signal:
            raise UserError(f"{self.label} has no method get_reward. Give it one, or add a --reward_function.")

    def _in_thread(self, functions: Sequence[Callable[..., Any]]) -> Caller:
        return InThread(functions, min(self.config.reward_timeout, self.config.stall_timeout), WHEN_FROZEN)

    def _call_or_fail(self, what: str, function: Any, arguments: dict[str, Any] | None = None) -> Any:
        """Runs a step of the environment that is no tool. A failure ends the run, as it leaves no episode."""
        watchdog.beat()
        seconds = self.config.reward_timeout
        call = Call(0, arguments or {}, finish=_unchanged)
        try:
            (returned,) = self._in_thread([function]).call([call], seconds)
        except TimeoutError:
            returned = Returned(problem=f"took longer than --reward_timeout {seconds:g} s")
        if returned.problem:
            raise UserError(f"{self.label}: {what} {returned.problem}.")
        return returned.result

    def new_environment(self, row: dict[str, Any]) -> tuple[Any, str]:
        """Makes and resets the environment of one episode. Returns it, with the text that it adds to the prompt."""
        environment = self._call_or_fail("making one", self.factory)
        what = f"reset, for the row {row!r:.200},"
        arguments = Signature.of(environment.reset).taken_from(row)
        observation = self._call_or_fail(what, environment.reset, arguments)
        if not isinstance(observation, str | None):
            raise UserError(f"{self.label}: reset must return text or None, not {observation!r:.60}.")
        return environment, observation or ""

    def reward(self, environment: Any) -> float | None:
        """Returns the environment's reward for its episode, if it gives one."""
        if not self.reward_name:
            return None
        reward = self._call_or_fail("get_reward", environment.get_reward)
        if hasattr(reward, "item"):  # a tensor or an array
            reward = reward.item()
        if not isinstance(reward, numbers.Real | None):
            raise UserError(f"{self.label}: get_reward returned {reward!r:.60}, which is not a number.")
        return None if reward is None else float(reward)

    def call(self, name: str, arguments: dict[str, Any], environment: Any, max_characters: int) -> Returned:
        """Calls a tool for the actor. Returns its result as text, or a problem for the actor to read."""
        if name not in self.names:
            return Returned(problem=f"there is no such tool; the tools are {', '.join(self.names)}")
        caller, number = self._find(name, environment)
        call = Call(number, arguments, finish=partial(as_text, max_characters))
        try:
            (returned,) = caller.call([call], self.timeout)
        except TimeoutError:
            returned = Returned(problem=f"took longer than {self.timeout:g} s")
        if returned.problem:
            return returned._replace(problem=f"{name} {returned.problem}")
        return returned

    def _find(self, name: str, environment: Any) -> tuple[Caller, int]:
        """Returns the caller that runs a tool, and the tool's index among that caller's functions."""
        number = self.names.index(name)
        if number < len(self.functions):
            return self.caller, number
        method = getattr(environment, self.methods[number - len(self.functions)])
        return self._in_thread([method]), 0
