"""A rollout of an agent's episodes: this thread decodes, while the server answers and the crew runs the agent."""

import secrets
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.job import ranks, watchdog
from dschat.utils.job.calls import Call
from dschat.utils.job.crews import Ended
from dschat.utils.job.seeding import seed_from
from dschat.utils.rl.agents.agent import Agent, failure
from dschat.utils.rl.agents.session import Session
from dschat.utils.rl.answered import Asked, sample_of, sample_of_answer
from dschat.utils.rl.models import Models
from dschat.utils.rl.rewards.marks import AGENT_ERROR
from dschat.utils.rl.samples import Sample, Transcript
from dschat.utils.rollout.sampling import Opening, Request
from dschat.utils.serving.dispatcher import Dispatcher
from dschat.utils.serving.protocol import WRONG_KEY

if TYPE_CHECKING:
    from dschat.utils.serving.server import ChatServer

IDLE_S = 0.01
FIRST_CALLS_S = 1.0  # that a rollout waits for its episodes' first calls, so that those share one prefill
MODEL_NAME = "actor"
NO_ANSWER = "returned, though its own key has had no answer from the actor"


class Ending(NamedTuple):
    """What every rank learns of each episode."""

    problem: str
    was_answered: bool
    has_score: bool

    @property
    def may_have_used_another_key(self) -> bool:
        return not self.was_answered and (self.problem == NO_ANSWER or WRONG_KEY in self.problem)


@dataclass(eq=False)
class AgentPlay:
    """One episode, which may be played a second time."""

    asked: Asked
    arguments: dict[str, Any]
    runs_alone: bool = False
    key: str = ""
    is_abandoned: bool = False
    session: Session | None = None
    transcript: Transcript | None = None

    @property
    def ending(self) -> Ending:
        assert self.transcript and self.transcript.agent
        record = self.transcript.agent
        return Ending(record.mark.get(AGENT_ERROR, ""), bool(record.calls), record.mark["score"] is not None)


class Stage:
    """Keeps up to --episode_threads episodes running, until all have ended."""

    def __init__(self, models: Models, agent: Agent, server: "ChatServer", dispatcher: Dispatcher) -> None:
        self._models = models
        self._agent = agent
        self._server = server
        self._dispatcher = dispatcher
        self._waiting = deque[AgentPlay]()
        self._running: dict[int, AgentPlay] = {}  # by the number of its call

    def run(self, plays: Sequence[AgentPlay]) -> None:
        self._waiting.extend(plays)
        sampler = self._models.actor.sampler
        try:
            self._start_more()
            self._dispatcher.wait_for(min(len(self._running), sampler.chunks.rollout_rows), FIRST_CALLS_S)
            while True:
                self._start_more()
                self._dispatcher.step(IDLE_S)  # even with no episode, since other ranks may need this one's shards
                for ended in self._agent.crew.collect():
                    if ended.number in self._running:  # and not left over from a rollout that has failed
                        self._end(ended)
                self._abandon_idle()
                has_work = bool(self._waiting or self._running)
                if not (ranks.maximum(has_work) if sampler.access.lockstep else has_work):
                    return
        finally:
            for number in self._running:
                self._agent.crew.abandon(number)
            self._agent.crew.collect()

    def _start_more(self) -> None:
        agent = self._agent
        while self._waiting and len(self._running) < agent.config.episode_threads:
            play = self._waiting[0]
            index, _, answer_number = play.asked
            play.key = f"episode-{secrets.token_hex(16)}"
            play.is_abandoned = False
            play.session = Session(agent, self._models.sampling, index, answer_number)
            self._server.admit(play.key, play.session)
            number = next(agent.call_numbers)
            call = Call(0, play.arguments | {"base_url": self._server.base_url, "api_key": play.key})
            if not agent.crew.start(number, call, play.runs_alone):
                self._server.expire(play.key)
                return
            play.session.note_activity()  # A new worker may have taken long to start.
            self._running[number] = self._waiting.popleft()

    def _abandon_idle(self) -> None:
        for number, play in self._running.items():
            assert play.session
            if not play.is_abandoned and play.session.idle_seconds > self._agent.config.agent_timeout:
                play.is_abandoned = True
                self._agent.crew.abandon(number)

    def _end(self, ended: Ended) -> None:
        play = self._running.pop(ended.number)
        session = play.session
        assert session
        self._server.expire(play.key)
        for call in session.calls:
            self._dispatcher.drop(call.job)
        if ended.may_be_innocent:
            log.say_once("A worker of the agent has died or frozen, so its episodes are played again, each alone.")
            play.runs_alone = True
            self._waiting.append(play)
            return
        mark = self._agent.mark_of(ended.returned)
        if not session.calls and AGENT_ERROR not in mark:
            mark = failure(NO_ANSWER)
        if AGENT_ERROR in mark and session.last_refusal and session.last_refusal not in mark[AGENT_ERROR]:
            mark = failure(f"{mark[AGENT_ERROR]}. The server had told it: {session.last_refusal}")
        play.transcript = session.transcript(mark)


def _sample(models: Models, play: AgentPlay) -> Sample:
    index, prompt, _ = play.asked
    transcript = play.transcript
    assert play.session and transcript and transcript.agent
    sample = sample_of(models, index, prompt, play.session.account)
    answer = transcript.agent.mark.get("answer")
    answer_text = answer if isinstance(answer, str) else transcript.messages[-1]["content"]
    return replace(
        sample,
        episode=transcript,
        messages=transcript.messages,
        answer_text=answer_text,
        stopped=not play.session.has_met_a_limit,
    )


def _stand_ins(models: Models, failed: Sequence[AgentPlay]) -> dict[AgentPlay, Sample]:
    """How far a failed episode came may depend on the clock. One sampled token holds its place in its group."""
    sampler = models.actor.sampler
    sampling = replace(models.sampling, max_tokens=1)
    episodes = {}
    for play in failed:
        index, prompt, number = play.asked
        episodes[play] = sampler.add(Request(prompt.tokens or [sampling.stop_ids[0]], sampling, index, number))
    if ranks.maximum(len(failed)):
        sampler.finish()
    samples = {}
    for play, episode in episodes.items():
        index, prompt, _ = play.asked
        sample = sample_of_answer(models, index, replace(prompt, tokens=episode.request.prompt), episode.turns[0])
        empty = [{"role": "assistant", "content": ""}]
        samples[play] = replace(
            sample, episode=play.transcript, stopped=True, answer_text="", completion="", messages=empty
        )
    return samples


def _refuse_a_mistaken_agent(agent: Agent, endings: Sequence[Ending]) -> None:
    """Training could mend none of these."""
    if not agent.has_played and not any(ending.was_answered for ending in endings):
        problem = endings[0].problem.rstrip(".")
        raise UserError(f"{agent.label} got no answer from the actor in any episode. It {problem}.")
    strays = sum(ending.may_have_used_another_key for ending in endings)
    if strays >= max(2, len(endings) / 2):
        raise UserError(
            f"In {strays} of {len(endings)} episodes, {agent.label} made no call with that episode's key. Calls "
            "through a shared client would be trained as another episode's, so make a new client in each."
        )
    is_only_reward = agent.config.needs_episode_reward
    has_returned = any(not ending.problem for ending in endings)
    if is_only_reward and has_returned and not agent.has_played and not any(ending.has_score for ending in endings):
        raise UserError(
            f"{agent.label} returns no reward. Let it return a number, or a dict with a score, or add a "
            "--reward_function or a --judge_model."
        )


def _report_failures(agent: Agent, plays: Sequence[AgentPlay]) -> None:
    with watchdog.patient():  # Another rank's agents may still be at work.
        endings = ranks.concatenate([play.ending for play in plays])
    _refuse_a_mistaken_agent(agent, endings)
    agent.has_played = True
    problems = [ending.problem for ending in endings if ending.problem]
    if problems:
        log.warn(f"{agent.label} fails in some episodes, which go unscored. The log says how.")
        log.say(f"{len(problems)} of {len(endings)} episodes have failed. In the first, the agent {problems[0]}")


def play_agent(models: Models, agent: Agent, share: Sequence[Asked]) -> list[Sample]:
    from dschat.utils.serving.server import ChatServer  # which needs an optional package

    plays = []
    for index, prompt, number in share:
        seed = seed_from(models.sampling.seed, index, number) % 2**32
        plays.append(AgentPlay((index, prompt, number), agent.arguments(prompt, seed)))
    sampler = models.actor.sampler
    dispatcher = Dispatcher(sampler)
    opening = Opening(models.sampling, agent.config.sequence_tokens)
    with sampler.kept_open(opening), ChatServer(agent.model, MODEL_NAME, dispatcher) as server:
        Stage(models, agent, server, dispatcher).run(plays)
    _report_failures(agent, plays)
    stand_ins = _stand_ins(models, [play for play in plays if play.ending.problem])
    return [stand_ins[play] if play.ending.problem else _sample(models, play) for play in plays]
