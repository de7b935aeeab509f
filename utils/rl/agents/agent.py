"""--agent: loading the user's function, its arguments, and what it returns."""

import os
from itertools import count
from typing import Any

from dschat.utils import log
from dschat.utils.data.conversation import Conversation
from dschat.utils.data.format import Format
from dschat.utils.data.prompter import Prompter
from dschat.utils.data.tokenizing import Encoded
from dschat.utils.errors import UserError
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job.calls import Returned
from dschat.utils.job.crews import Crew, ThreadCrew, WorkerCrew
from dschat.utils.packages import require
from dschat.utils.rl.rewards.conventions import whole_row
from dschat.utils.rl.rewards.marks import AGENT_ERROR, Mark, as_score
from dschat.utils.serving.chat_model import ChatModel
from dschat.utils.user_code import UserCode, file_and_name

CONNECTION = ("base_url", "api_key")
LONGEST_PATIENCE_S = 10.0  # for a worker to show that it still runs
LEAST_PATIENCE_S = 2.0
WHEN_FROZEN = (
    "The agent holds Python's global lock, as a huge number or a slow regular expression can, so the run is killed and "
    "cannot save. Name it as file.py:name, with --tool_workers, under which only its worker is killed."
)
LENGTH_ADVICE = "That is --max_prompt_seq_len plus --max_answer_seq_len."


def _keep_proxies_off_the_loopback() -> None:
    """An agent's client would otherwise send its calls, with their key, to a proxy that the environment names."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if exempt != "*" and "127.0.0.1" not in exempt.split(","):
        os.environ["no_proxy"] = f"{exempt},127.0.0.1".lstrip(",")


class Agent:
    """A run's agent, and the actor as that sees it."""

    def __init__(self, config: RLConfig, format: Format, model_type: str) -> None:
        assert config.agent
        self.config = config
        self.label = f"--agent {config.agent}"
        _, self.name = file_and_name(config.agent)
        require(["aiohttp>=3.9"], "--agent")
        if not format.tokenizer.chat_template:
            raise UserError(
                "--agent sends chats, but the tokenizer has no chat template. Give one with --chat_template."
            )
        self.model = ChatModel(Prompter(format), model_type, config.response_template, LENGTH_ADVICE)
        self.call_numbers = count()
        self.has_played = False
        log.say("The agent writes its own prompts, so the example below shows only what a row holds.")
        _keep_proxies_off_the_loopback()
        self.crew = self._hire(UserCode([config.agent], "--agent"))
        signature = self.crew.signature
        if not signature.has_kwargs and not set(CONNECTION) <= set(signature.names):
            raise UserError(f"{self.label} must take base_url and api_key, by which it reaches the actor.")

    def _hire(self, code: UserCode) -> Crew:
        config = self.config
        if config.tool_workers:
            patience = min(max(config.agent_timeout, LEAST_PATIENCE_S), LONGEST_PATIENCE_S)
            return WorkerCrew(code, config.tool_workers, patience)
        (function,) = code.load_here()
        return ThreadCrew(function, min(config.agent_timeout, config.stall_timeout), WHEN_FROZEN)

    def arguments(self, prompt: Encoded, seed: int) -> dict[str, Any]:
        """All but the connection: the row's columns, and `prompt` and `seed` if it names those."""
        signature = self.crew.signature
        asked = Conversation.from_json(prompt.asked)
        named = {name: value for name, value in (("prompt", asked.prompt), ("seed", seed)) if name in signature.names}
        offered = named | whole_row(asked, prompt.columns)
        for name in signature.required:
            if name not in offered and name not in CONNECTION:
                raise UserError(f"{self.label} takes {name!r}, but a row has only: {', '.join(offered) or 'nothing'}.")
        return signature.taken_from(offered)

    def mark_of(self, returned: Returned | None) -> Mark:
        """What the agent has returned, as a scorer's dict. None stands for one that has hung."""
        if returned is None:
            return failure(f"did nothing for --agent_timeout {self.config.agent_timeout:g} s")
        if returned.problem:
            return failure(f"{returned.problem} ({returned.place})" if returned.place else returned.problem)
        result = returned.result
        if isinstance(result, str):
            return {"score": None, "answer": result}
        mark = {"score": None} | result if isinstance(result, dict) else {"score": result}
        if not isinstance(mark["score"], int | float | None):
            raise UserError(
                f"{self.label} returned {result!r:.80}. It must return a number, None, its answer as text, or a dict "
                "with a score."
            )
        return mark | {"score": as_score(mark["score"])}


def failure(problem: str) -> Mark:
    return {"score": None, AGENT_ERROR: problem}
