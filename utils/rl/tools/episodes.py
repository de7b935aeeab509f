"""Episodes: after each turn of the actor, its calls are made, and their results are appended for the next turn."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from dschat.utils import log
from dschat.utils.data.conversation import Conversation, Message, message
from dschat.utils.data.format import Format
from dschat.utils.data.responses import ResponseReader, ToolCall
from dschat.utils.data.tokenizing import Encoded, Note, RowEncoder
from dschat.utils.data.tool_turns import CUT_NOTE, ToolTurns
from dschat.utils.errors import UserError
from dschat.utils.job.background import wait_for_all
from dschat.utils.model.files.tokenizer import BREAK
from dschat.utils.rl.rewards.conventions import whole_row
from dschat.utils.rl.rewards.marks import mostly_hangs
from dschat.utils.rl.samples import Sample, Transcript
from dschat.utils.rl.token_account import TokenAccount, Turn
from dschat.utils.rl.tools.toolbox import Desk, Result, Toolbox
from dschat.utils.rollout.sampling import Answer, Sampling

# Results may take this share of the tokens that an episode has left, so that the actor can still answer after a flood.
RESULTS_SHARE = 0.75
MAX_CHARACTERS_PER_TOKEN = 64  # With this bound, a huge result is cut before it is tokenized.
Done = TypeVar("Done")


@dataclass(frozen=True)
class ToolUse:
    """What all of a run's episodes share: the tools, and how their calls and results are written."""

    toolbox: Toolbox
    turns: ToolTurns | None  # None for an environment that has no tools
    reader: ResponseReader | None
    format: Format
    encoder: RowEncoder
    max_turns: int | None

    def with_observation(self, prompt: Encoded, asked: Conversation, observation: str) -> Encoded:
        """Returns the prompt with the text that the environment's `reset` has returned at its end."""
        if not observation:
            if not self.format.has_prompt(asked):
                raise UserError(f"A row has no prompt, and the environment's reset gave none for {asked.row!r:.200}.")
            return prompt
        if isinstance(asked.prompt, str):
            asked = replace(asked, prompt=asked.prompt + observation)
        else:
            *earlier, last = asked.prompt or [message("user", "")]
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

    def __init__(self, tool_use: ToolUse, prompt: Encoded, sampling: Sampling, desk: Desk, seed: int = 0) -> None:
        self.tool_use = tool_use
        self.prompt = prompt
        self.sampling = sampling
        self.desk = desk
        self.seed = seed  # of the generators in the tools' workers
        self.asked = Conversation.from_json(prompt.asked)
        self.environment: Any = None
        self.account = TokenAccount()
        self.last_turn: Turn | None = None
        self._context = prompt.tokens  # what the actor reads between its last turn and its next
        self.messages: list[Message] = []  # as the actor has read them
        self.trl_messages: list[Message] = []  # the same, with the results as TRL gives them to reward functions
        self.calls = 0
        self.failures: list[str] = []
        # If the last turn has calls, their results never came, as the turns or the tokens ran out.
        self.last_turn_has_calls = False
        self.reward: float | None = None
        self.reward_hung = False

    @property
    def tokens(self) -> list[int]:
        """All so far."""
        return (self.last_turn.tokens if self.last_turn else []) + self._context

    def reset(self) -> str:
        """Makes the episode's environment, and gives the text that it adds to the prompt."""
        row = whole_row(self.asked, self.prompt.columns)
        self.environment, observation = self.tool_use.toolbox.new_environment(self.desk, row, self.asked.prompt)
        return observation

    def observe(self, observation: str) -> None:
        self.prompt = self.tool_use.with_observation(self.prompt, self.asked, observation)
        self._context = self.prompt.tokens

    def score(self) -> None:
        try:
            self.reward = self.tool_use.toolbox.reward(self.desk, self.environment)
        except TimeoutError:
            self.reward_hung = True

    def reply(self, answer: Answer) -> Future[list[int] | None] | None:
        """Starts the reply to a turn that has stopped, or returns None if that turn is the last.

        Tools run in the background, while other rows decode.
        """
        calls = self._append_turn(answer)
        self.last_turn_has_calls = bool(calls)
        if not calls or len(self.account.turns) == self.tool_use.max_turns:
            return None
        return self.desk.lane.submit(partial(self._append_results, calls))

    def _record(self, answer: Answer) -> None:
        self.last_turn = self.account.add(self.last_turn, self._context, answer)
        self._context = []

    def _append_turn(self, answer: Answer) -> list[ToolCall]:
        """Appends a turn of the actor to the episode, and returns the calls in it."""
        assert self.tool_use.reader
        turn, calls = self.tool_use.reader.read(self.tokens, answer.tokens)
        self._record(answer)
        self.messages.append(turn)
        self.trl_messages.append(turn)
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
        reply = self._reply_tokens(calls, [result.text for result in results])
        if len(reply) >= tokens_left:
            return None
        self._context = reply
        for call, result in zip(calls, results, strict=True):
            self.messages.append(message("tool", result.text.replace(BREAK, "")) | {"name": call.name})
            self.trl_messages.append(message("tool", result.content) | {"name": call.name})
        return reply

    def _reply_tokens(self, calls: list[ToolCall], results: list[str]) -> list[int]:
        """Returns the tokens that would follow the actor's last turn, if its calls had these results."""
        assert self.tool_use.turns
        is_closed = self.tokens[-1] in self.sampling.stop_ids
        called = [call.name for call in calls]
        return self.tool_use.turns.after_turn(called, results, self.asked.template_kwargs, is_closed=is_closed)

    def _make_call(self, call: ToolCall, max_tokens: int) -> Result:
        """Makes and counts one call. Returns its result or its error, cut to `max_tokens`."""
        assert self.tool_use.turns
        max_characters = MAX_CHARACTERS_PER_TOKEN * (max_tokens + 1)
        seed = (self.seed + self.calls) % 2**32
        result = self.tool_use.toolbox.call(self.desk, call, self.environment, max_characters, seed)
        text = self.tool_use.turns.fitted(result.text, max_tokens)
        is_cut = text.endswith(CUT_NOTE) and not result.text.endswith(CUT_NOTE)
        if not result.failure and (is_cut or result.content is None):
            result = Result(text, text.replace(BREAK, ""), "cut")
        self.calls += 1
        if result.failure:
            self.failures.append(result.failure)
        return result._replace(text=text)

    def end_with(self, answer: Answer) -> None:
        """Takes the last turn, unless `reply` has seen it, as it has any that stopped in a run with tools."""
        if not self.tool_use.turns:
            self._record(answer)
        elif not answer.stopped:
            self._append_turn(answer)

    def completed(self, sample: Sample) -> Sample:
        """Returns the episode's sample, with its transcript and the environment's reward."""
        transcript = Transcript(
            self.messages,
            calls=self.calls,
            failures=self.failures,
            is_out_of_turns=self.last_turn_has_calls and len(self.account.turns) == self.tool_use.max_turns,
            reward=self.reward,
            reward_hung=self.reward_hung,
        )
        return replace(
            sample,
            episode=transcript,
            messages=self.trl_messages or sample.messages,
            stopped=sample.stopped and not self.last_turn_has_calls,
            environment=self.environment,
        )


def _side_by_side(plays: Sequence[Play], work: Callable[[Play], Done]) -> list[Done]:
    return wait_for_all([play.desk.lane.submit(partial(work, play)) for play in plays])


def start_environments(plays: Sequence[Play]) -> None:
    for play, observation in zip(plays, _side_by_side(plays, Play.reset), strict=True):
        play.observe(observation)


def score_environments(plays: Sequence[Play]) -> None:
    _side_by_side(plays, Play.score)
    hung = [play for play in plays if play.reward_hung]
    if mostly_hangs(len(hung), len(plays), len(plays)):
        toolbox = hung[0].tool_use.toolbox
        raise UserError(
            f"{toolbox.label}: get_reward took longer than --reward_timeout {toolbox.config.reward_timeout:g} s on "
            f"{len(hung)} of {len(plays)} episodes."
        )
