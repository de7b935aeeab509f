"""--tools and --environment: loading a user's tools, and calling them so that none can take the run with it."""

import copy
import inspect
from collections.abc import Callable
from contextlib import chdir
from functools import partial
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from dschat.utils.data.responses import ToolCall
from dschat.utils.errors import UserError, brief
from dschat.utils.flags.rl import TOOL_TIMEOUT_S, RLConfig
from dschat.utils.job import watchdog
from dschat.utils.job.background import Lane
from dschat.utils.job.callers import InThread, InWorkers
from dschat.utils.job.calls import Call, Signature, as_tool_result, is_text_part
from dschat.utils.rl.rewards.marks import as_score
from dschat.utils.user_code import UserCode, file_and_name

NOT_TOOLS = ("reset", "get_reward")  # Every other public method of an environment is a tool.
# The ways in which a call can fail, with what to try if most do.
FAILURES = {
    "malformed": "they are malformed. The actor may need fine-tuning on a few episodes first.",
    "unknown": "they name no known tool. The actor may need fine-tuning on a few episodes first.",
    "raised": "the tool raises or exits. Its errors are in the episodes that --save_rollouts writes.",
    "slow": "they take too long. Raise --tool_timeout.",
    "cut": "their results are cut. Raise --max_answer_seq_len, or let the tool say less.",
}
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


class Result(NamedTuple):
    """What came of a call of a tool."""

    text: str  # what the actor reads
    content: Any  # what TRL would put into the tool's message
    failure: str = ""  # a key of `FAILURES`

    @staticmethod
    def failed(failure: str, problem: str, raised: str | None = None) -> "Result":
        return Result(f"Error: {problem}", str({"error": problem if raised is None else raised}), failure)


class Desk:
    """Where an episode's work is done, beside the rollout. Episodes share a desk when there are more of them.

    All calls on one environment run in the same thread, since a database's connection may refuse any other.
    """

    def __init__(self, caller: InThread) -> None:
        self.lane = Lane()  # This waits for the user's code, and so can give up on it.
        self.caller = caller


class Toolbox:
    """A run's tools: the functions of --tools, followed by the methods of its --environment."""

    def __init__(self, config: RLConfig) -> None:
        self.config = config
        self.label = f"--environment {config.environment}"
        self.timeout = config.tool_timeout or min(TOOL_TIMEOUT_S, config.reward_timeout)

        values = list(dict.fromkeys(config.tools))
        code = UserCode(values, "--tools")
        self.functions = code.load_here()
        self.schemas = []
        for function, value in zip(self.functions, values, strict=True):
            self.schemas.append(_schema(function, f"--tools {value}"))
        self.workers = InWorkers(code, config.tool_workers) if values and config.tool_workers else None
        patience = min(config.reward_timeout, config.stall_timeout)
        self.desks = [Desk(InThread((), patience, WHEN_FROZEN)) for _ in range(config.episode_threads)]

        self.factory: Callable[..., Any] | None = None  # makes an environment
        self.methods: list[str] = []  # the names of the environment's tools
        self.reward_name = ""  # the name of the environment's reward curve, if it has `get_reward`
        if config.environment:
            (self.factory,) = UserCode([config.environment], "--environment").load_here()
            _, name = file_and_name(config.environment)
            with chdir(code.folder):
                self._inspect_environment(name)

        self.names = [schema["function"]["name"] for schema in self.schemas]
        for name in self.names:
            if self.names.count(name) > 1:
                raise UserError(f"Two tools are called {name}, so the model could not tell them apart. Rename one.")

    @staticmethod
    def of(config: RLConfig) -> "Toolbox | None":
        return Toolbox(config) if config.tools or config.environment else None

    def _inspect_environment(self, name: str) -> None:
        """Makes a first environment, to find its tools and whether it gives a reward."""
        environment = self._step(self.desks[0], "making one", self.factory)
        if not callable(getattr(environment, "reset", None)):
            raise UserError(f"{self.label} has no method reset(**row).")

        for method, _ in inspect.getmembers(type(environment), inspect.isfunction):
            if method.startswith("_") or method in NOT_TOOLS:
                continue
            self.methods.append(method)
            self.schemas.append(_schema(getattr(environment, method), f"{self.label}: its method {method}"))

        if hasattr(environment, "get_reward"):
            self.reward_name = name
        if self.config.needs_episode_reward and not self.reward_name:
            raise UserError(f"{self.label} has no method get_reward. Give it one, or add a --reward_function.")

    def _step(self, desk: Desk, what: str, function: Any, arguments: dict[str, Any] | None = None) -> Any:
        """Makes or resets an environment. A failure ends the run, as it leaves no episode."""
        try:
            return self._result_of(desk, what, function, Call(0, arguments or {}, finish=_unchanged))
        except TimeoutError:
            seconds = self.config.reward_timeout
            raise UserError(f"{self.label}: {what} took longer than --reward_timeout {seconds:g} s.") from None

    def _result_of(self, desk: Desk, what: str, function: Any, call: Call) -> Any:
        watchdog.beat()
        (returned,) = desk.caller.call_among([function], [call], self.config.reward_timeout)
        if returned.problem:
            raise UserError(f"{self.label}: {what} {returned.problem}.")
        return returned.result

    def new_environment(self, desk: Desk, row: dict[str, Any], prompt: Any) -> tuple[Any, str]:
        """Makes and resets the environment of one episode. Returns it, with the text that it adds to the prompt."""
        environment = self._step(desk, "making one", self.factory)
        signature = Signature.of(environment.reset)
        if "prompt" in signature.names:  # whatever its column is called
            row = {"prompt": prompt} | row
        observation = self._step(
            desk, f"reset, for the row {row!r:.200},", environment.reset, signature.taken_from(row)
        )
        if isinstance(observation, list) and all(is_text_part(part) for part in observation):
            observation = "".join(part["text"] for part in observation)
        if not isinstance(observation, str | None):
            raise UserError(f"{self.label}: reset must return text or None, not {observation!r:.60}.")
        return environment, observation or ""

    def reward(self, desk: Desk, environment: Any) -> float | None:
        """Returns the environment's reward for its episode, if it gives one. It raises TimeoutError if that hangs."""
        if not self.reward_name:
            return None
        reward = self._result_of(desk, "get_reward", environment.get_reward, Call(0, {}))
        if isinstance(reward, list) and len(reward) == 1:  # from a tensor or an array
            (reward,) = reward
        if not isinstance(reward, int | float | None):
            raise UserError(f"{self.label}: get_reward returned {reward!r:.60}, which is not a number.")
        return as_score(reward)

    def call(self, desk: Desk, written: ToolCall, environment: Any, max_characters: int, seed: int) -> Result:
        """Calls a tool for the actor. Whatever goes wrong becomes the result."""
        name = written.name
        if written.problem:
            return Result.failed("malformed", written.problem)
        if name not in self.names:
            problem = f"there is no such tool; the tools are {', '.join(self.names)}"
            return Result.failed("unknown", problem, raised=f"Tool {name} not found.")

        number = self.names.index(name)
        arguments = copy.deepcopy(written.arguments)  # or a tool could change what the rewards see of its call
        call = Call(number, arguments, finish=partial(as_tool_result, max_characters), seed=seed)
        try:
            if self.workers and number < len(self.functions):
                (returned,) = self.workers.call([call], self.timeout)
            else:
                methods = [getattr(environment, method) for method in self.methods]
                (returned,) = desk.caller.call_among([*self.functions, *methods], [call], self.timeout)
        except TimeoutError:
            return Result.failed("slow", f"{name} took longer than {self.timeout:g} s")
        if returned.problem:
            return Result.failed("raised", f"{name} {returned.problem}", returned.raised)
        return Result(*returned.result)
