"""Episodes: after each turn of the actor, its calls are made, and their results are appended for the next turn."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dschat.utils import log
from dschat.utils.data.conversation import Conversation, Message, message
from dschat.utils.data.format import Format
from dschat.utils.data.tokenizing import Encoded, Note, RowEncoder
from dschat.utils.data.tool_turns import CUT_NOTE, ToolCall, ToolTurns
from dschat.utils.errors import UserError
from dschat.utils.job.background import in_background
from dschat.utils.rollout.sampler import Answer, Sampling

from .conventions import whole_row
from .samples import Transcript
from .toolbox import Toolbox

RESULTS_SHARE = 0.75  # of the tokens that an episode has left, so that the actor can still answer after a flood
MOST_CHARACTERS_A_TOKEN = 64


@dataclass(frozen=True)
class ToolUse:
    toolbox: Toolbox
    turns: ToolTurns | None  # None for an environment that has no tools
    format: Format
    encoder: RowEncoder
    max_turns: int | None

    def with_observation(self, prompt: Encoded, asked: Conversation, observation: str) -> Encoded:
        """What `reset` has returned joins the end of the prompt."""
        if isinstance(asked.prompt, str):
            asked = replace(asked, prompt=asked.prompt + observation)
        else:
            *earlier, last = asked.prompt
            asked = replace(asked, prompt=[*earlier, last | {"content": last["content"] + observation}])
        (encoded,) = self.encoder.encode([self.format.render(asked, answers=0)])
        limit = f"--max_prompt_seq_len {self.encoder.max_tokens}"
        if not encoded.tokens:
            raise UserError(f"With what the environment's reset returned, a prompt cannot be made to fit {limit}.")
        if encoded.tokens == prompt.tokens and observation.strip():
            raise UserError("What the environment's reset returns is lost, since --prompt_template has no {prompt}.")
        if encoded.notes & (Note.CUT | Note.LOST_TURNS):
            log.warn(f"With what the environment's reset returns, some prompts exceed {limit}, and lose their start.")
        return replace(encoded, columns=prompt.columns)


class Play:
    """One episode. Its tokens are only ever appended to, so training sees what the sampler saw."""

    def __init__(self, use: ToolUse, prompt: Encoded, sampling: Sampling) -> None:
        self.use, self.prompt, self.sampling, self.environment = use, prompt, sampling, None
        self.asked = asked = Conversation.from_json(prompt.asked)
        if use.toolbox.factory:
            row = {"prompt": asked.prompt} | whole_row(asked, prompt.columns)
            self.environment, observation = use.toolbox.new_environment(row)
            self.prompt = use.with_observation(prompt, asked, observation) if observation else prompt
        self.tokens = list(self.prompt.tokens)
        self.messages: list[Message] = []
        self.between: list[list[int]] = []  # after each turn that another follows
        self.calls = self.failures = 0
        self.is_waiting = False  # for results that never came, as the turns or the tokens ran out

    def reply(self, answer: Answer) -> Future[list[int] | None]:
        """To a turn that has stopped. Tools run in the background, while other rows decode."""
        calls = self._take(answer)
        self.is_waiting = bool(calls)
        if calls and len(self.between) + 1 != self.use.max_turns:
            return in_background(partial(self._results, calls))
        ended: Future[list[int] | None] = Future()
        ended.set_result(None)
        return ended

    def _take(self, answer: Answer) -> list[ToolCall]:
        assert self.use.turns
        said, calls = self.use.turns.read(self.tokens, answer.tokens, self.sampling.stop_ids)
        self.tokens += answer.tokens
        self.messages.append(said)
        return calls

    def _results(self, calls: list[ToolCall]) -> list[int] | None:
        turns, room = self.use.turns, len(self.prompt.tokens) + self.sampling.max_tokens - len(self.tokens)
        assert turns
        is_closed = self.tokens[-1] in self.sampling.stop_ids
        laid_out = partial(turns.after_turn, calls, template_kwargs=self.asked.template_kwargs, is_closed=is_closed)
        spare, results = int(RESULTS_SHARE * (room - len(laid_out([""] * len(calls))))), []
        if (each := spare // len(calls)) < 1:
            return None
        for call in calls:
            text, problem = "", call.problem
            if not problem:
                most = MOST_CHARACTERS_A_TOKEN * (each + 1)
                text, problem, _ = self.use.toolbox.call(call.name, call.arguments, self.environment, most)
            results.append(turns.fitted(f"Error: {problem}" if problem else text, each))
            self.calls += 1
            self.failures += bool(problem) or results[-1].endswith(CUT_NOTE)
        if len(more := laid_out(results)) >= room:
            return None
        self.tokens += more
        self.between.append(more)
        self.messages += [message("tool", text) | {"name": c.name} for c, text in zip(calls, results, strict=True)]
        return more

    def finish(self, turns: Sequence[Answer]) -> dict[str, Any]:
        """The fields that its sample has beside its tokens."""
        if self.use.turns and not turns[-1].stopped:
            self._take(turns[-1])
        reward = self.use.toolbox.reward(self.environment)
        episode = Transcript(self.messages, self.calls, self.failures, reward)
        return {"episode": episode, "stopped": turns[-1].stopped and not self.is_waiting}
