"""Episodes: after each turn of the actor, its calls are made, and their results are appended for the next turn."""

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
from dschat.utils.model.files.tokenizer import BREAK
from dschat.utils.rl.rewards.conventions import whole_row
from dschat.utils.rl.samples import Sample, Transcript
from dschat.utils.rl.tools.toolbox import Toolbox
from dschat.utils.rollout.sampling import Answer, Sampling

# Results may take this share of the tokens that an episode has left, so that the actor can still answer after a flood.
RESULTS_SHARE = 0.75
MAX_CHARACTERS_PER_TOKEN = 64  # With this bound, a huge result is cut before it is tokenized.


@dataclass(frozen=True)
class ToolUse:
    """What all of a run's episodes share: the tools, and how their calls and results are written."""

    toolbox: Toolbox
    turns: ToolTurns | None  # None for an environment that has no tools
    format: Format
    encoder: RowEncoder
    max_turns: int | None

    def with_observation(self, prompt: Encoded, asked: Conversation, observation: str) -> Encoded:
        """Returns the prompt with the text that the environment's `reset` has returned at its end."""
        if isinstance(asked.prompt, str):
            asked = replace(asked, prompt=asked.prompt + observation)
        else:
            *earlier, last = asked.prompt
            last = last | {"content": last["content"] + observation}
            asked = replace(asked, prompt=[*earlier, last])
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

    def __init__(self, tool_use: ToolUse, prompt: Encoded, sampling: Sampling) -> None:
        self.tool_use = tool_use
        self.prompt = prompt
        self.sampling = sampling
        self.asked = Conversation.from_json(prompt.asked)
        self.environment: Any = None
        if tool_use.toolbox.factory:
            row = {"prompt": self.asked.prompt} | whole_row(self.asked, prompt.columns)
            self.environment, observation = tool_use.toolbox.new_environment(row)
            if observation:
                self.prompt = tool_use.with_observation(prompt, self.asked, observation)
        self.tokens = list(self.prompt.tokens)
        self.messages: list[Message] = []
        self.replies: list[list[int]] = []  # the tokens that stand between one turn and the next
        self.calls = 0
        self.failures = 0
        # If the last turn has calls, their results never came, as the turns or the tokens ran out.
        self.last_turn_has_calls = False

    def reply(self, answer: Answer) -> Future[list[int] | None] | None:
        """Starts the reply to a turn that has stopped, or returns None if that turn is the last.

        Tools run in the background, while other rows decode.
        """
        calls = self._append_turn(answer)
        self.last_turn_has_calls = bool(calls)
        turns_taken = len(self.replies) + 1
        if not calls or turns_taken == self.tool_use.max_turns:
            return None
        return in_background(partial(self._append_results, calls))

    def _append_turn(self, answer: Answer) -> list[ToolCall]:
        """Appends a turn of the actor to the episode, and returns the calls in it."""
        assert self.tool_use.turns
        turn, calls = self.tool_use.turns.read(self.tokens, answer.tokens, self.sampling.stop_ids)
        self.tokens += answer.tokens
        self.messages.append(turn)
        return calls

    def _append_results(self, calls: list[ToolCall]) -> list[int] | None:
        """Makes the calls and appends their results. Returns the new tokens, or None if they do not fit."""
        tokens_left = len(self.prompt.tokens) + self.sampling.max_tokens - len(self.tokens)
        empty_reply = self._reply_tokens(calls, [""] * len(calls))
        tokens_for_results = int(RESULTS_SHARE * (tokens_left - len(empty_reply)))
        tokens_per_result = tokens_for_results // len(calls)
        if tokens_per_result < 1:
            return None

        results = [self._make_call(call, tokens_per_result) for call in calls]
        reply = self._reply_tokens(calls, results)
        if len(reply) >= tokens_left:
            return None
        self.tokens += reply
        self.replies.append(reply)
        for call, text in zip(calls, results, strict=True):
            self.messages.append(message("tool", text.replace(BREAK, "")) | {"name": call.name})
        return reply

    def _reply_tokens(self, calls: list[ToolCall], results: list[str]) -> list[int]:
        """Returns the tokens that would follow the actor's last turn, if its calls had these results."""
        assert self.tool_use.turns
        is_closed = self.tokens[-1] in self.sampling.stop_ids
        return self.tool_use.turns.after_turn(
            calls, results, template_kwargs=self.asked.template_kwargs, is_closed=is_closed
        )

    def _make_call(self, call: ToolCall, max_tokens: int) -> str:
        """Makes and counts one call. Returns its result or its error, cut to `max_tokens`."""
        assert self.tool_use.turns
        text = ""
        problem = call.problem
        if not problem:
            max_characters = MAX_CHARACTERS_PER_TOKEN * (max_tokens + 1)
            returned = self.tool_use.toolbox.call(call.name, call.arguments, self.environment, max_characters)
            text = returned.result
            problem = returned.problem
        if problem:
            text = f"Error: {problem}"
        result = self.tool_use.turns.fitted(text, max_tokens)
        self.calls += 1
        if problem or result.endswith(CUT_NOTE):
            self.failures += 1
        return result

    def completed(self, sample: Sample, last_turn: Answer) -> Sample:
        """Returns the episode's sample, with its transcript and the environment's reward."""
        if self.tool_use.turns and not last_turn.stopped:  # `reply` has seen only the turns that stopped
            self._append_turn(last_turn)
        reward = self.tool_use.toolbox.reward(self.environment)
        return replace(
            sample,
            episode=Transcript(self.messages, calls=self.calls, failures=self.failures, reward=reward),
            stopped=last_turn.stopped and not self.last_turn_has_calls,
            environment=self.environment,
        )
