"""What came of each answer, as the files of answers hold it. Evaluations and health checks need nothing else."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from dschat.utils.rl.samples import Experience


def _finite(score: float | None) -> float | None:
    return score if score is not None and math.isfinite(score) else None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One answer, without its tokens. A score that is missing or not finite is None."""

    row: int  # of its prompt
    score: float | None
    scores: Mapping[str, float | None]  # by scorer
    details: Mapping[str, Any]
    tokens: int  # that the actor chose
    ending: str  # "stop", or else the limit that has ended it: "length" or "turns"
    kl: float | None = None
    teacher_kl: float | None = None
    turns: int | None = None  # None unless the run has tools
    tool_calls: int | None = None
    tool_failures: Sequence[str] | None = None

    @staticmethod
    def of(sample: Experience, row: int) -> "Outcome":
        episode = sample.episode
        ending = "stop"
        if not sample.stopped:
            ending = "turns" if episode and episode.is_out_of_turns else "length"
        of_tools: dict[str, Any] = {}
        if episode and (episode.messages or episode.agent):
            turns = sum(message["role"] == "assistant" for message in episode.messages)
            if episode.agent:
                turns = len(episode.agent.calls)
            of_tools = {"turns": turns, "tool_calls": episode.calls, "tool_failures": episode.failures}
        has_logprobs = sample.old_logprobs is not None
        return Outcome(
            row=row,
            score=_finite(sample.score) if sample.is_scored else None,
            scores={name: _finite(score) for name, score in sample.scores.items()},
            details=sample.details,
            tokens=sample.action_count,
            ending=ending,
            kl=sample.kl if has_logprobs and sample.ref_logprobs is not None else None,
            teacher_kl=sample.teacher_kl if has_logprobs and sample.teacher_logprobs is not None else None,
            **of_tools,
        )

    def as_row(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None or name == "score"}

    @staticmethod
    def from_row(row: Mapping[str, Any]) -> "Outcome":
        return Outcome(**{field.name: row[field.name] for field in fields(Outcome) if field.name in row})


def without_idle_agent(outcomes: Sequence[Outcome], name: str | None) -> Sequence[Outcome]:
    """An agent that leaves all scoring to the other rewards is not one of them."""
    if not name or any(outcome.scores.get(name) is not None for outcome in outcomes):
        return outcomes
    return [
        replace(outcome, scores={key: value for key, value in outcome.scores.items() if key != name})
        for outcome in outcomes
    ]
