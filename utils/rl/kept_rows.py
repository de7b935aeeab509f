"""What `dschat sample` keeps of its answers, as rows that `sft`, `reward` and `dpo` read as they are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from dschat.utils.data.columns import CHAT_NAMES, ENDING_NAME, RATING_NAMES, column_key, template_columns, usual_names
from dschat.utils.data.conversation import Conversation, Messages, as_messages, message
from dschat.utils.data.format import Format
from dschat.utils.data.text_lines import Row
from dschat.utils.rl.reporting.outcomes import Outcome
from dschat.utils.rl.rewards.conventions import whole_row
from dschat.utils.rl.rewards.marks import AGENT_ERROR
from dschat.utils.rl.samples import Experience

Keep = Literal["all", "best", "pairs"]
# A row's own column of such a name would take the place of ours, or change what a step makes of it.
TAKEN_NAMES = {"prompt", "chosen", "score", "rejected_score", "history", ENDING_NAME, *CHAT_NAMES, *RATING_NAMES}
TAKEN_NAMES.update(usual_names("rejected"))
# Why a prompt may give no row.
REASONS = {
    "failed": "the agent has failed in every episode",
    "cut": "every answer is empty, or was cut at --max_answer_seq_len or another limit",
    "unscored": "no finished answer has a score",
    "zero": "the best answer scores 0; --min_score 0 keeps those",
    "low": "the best answer is below --min_score",
    "flat": "no answer scores lower than the best",
}


def _score(sample: Experience) -> float | None:
    return Outcome.of(sample, sample.index).score


def _has_failed(sample: Experience) -> bool:
    return bool(sample.episode and sample.episode.agent and AGENT_ERROR in sample.episode.agent.mark)


def _is_whole(sample: Experience) -> bool:
    agent = sample.episode.agent if sample.episode else None
    return not agent.has_cut_reply if agent else sample.stopped


def _opening(sample: Experience) -> Any:
    """What an agent's last conversation began with, which may differ from episode to episode."""
    return sample.episode.agent.prompt if sample.episode and sample.episode.agent else None


def _has_said_something(sample: Experience) -> bool:
    return bool(sample.answer_text.strip() or sample.episode and sample.episode.calls)


@dataclass(frozen=True)
class Selection:
    """Chooses among each prompt's answers. One that was cut is never held up as an example."""

    keep: Keep
    min_score: float | None
    format: Format

    def rows(self, group: Sequence[Experience], left_out: Counter[str]) -> list[Row]:
        """The rows of one prompt. If there are none, it adds a key of `REASONS` to `left_out`."""
        group = [sample for sample in group if not _has_failed(sample)]
        if not group:
            left_out["failed"] += 1
            return []
        if self.keep == "all":
            if self.min_score is not None:
                group = [sample for sample in group if _score(sample) is not None]
                left_out["unscored"] += not group
            return [self._row(sample) | self._marks(sample) for sample in group]
        scores = {sample: _score(sample) for sample in group if _has_said_something(sample)}
        scored = {sample: score for sample, score in scores.items() if score is not None}
        finished = [sample for sample in scored if _is_whole(sample)]
        if not finished:
            left_out["unscored" if any(_is_whole(sample) for sample in scores) else "cut"] += 1
            return []
        best = max(finished, key=scored.__getitem__)
        rivals = [sample for sample in scored if self.keep == "best" or _opening(sample) == _opening(best)]
        worst = min(rivals, key=lambda sample: (scored[sample], not _is_whole(sample)))
        reason = self._reason_against(scored[best], scored[worst])
        if reason:
            left_out[reason] += 1
            return []
        if self.keep == "best":
            return [self._row(best)]
        return [self._row(best) | {"rejected": _answer(worst), "rejected_score": scored[worst]}]

    def _marks(self, sample: Experience) -> Row:
        """How an answer has ended, and given a least score its thumb."""
        marks: Row = {ENDING_NAME: "stop" if _is_whole(sample) else "length"}
        if self.min_score is not None:
            marks["label"] = _is_whole(sample) and sample.score >= self.min_score
        return marks

    def _reason_against(self, best: float, worst: float) -> str:
        if self.min_score is not None and best < self.min_score:
            return "low"
        if self.keep == "pairs" and best == worst:
            return "flat"
        has_earned_nothing = best == worst == 0
        return "zero" if has_earned_nothing and self.min_score is None else ""

    def _row(self, sample: Experience) -> Row:
        asked = Conversation.from_json(sample.asked)
        row: Row = {"prompt": _opening(sample) or self._prompt(asked), "chosen": _answer(sample)}
        if any(score is not None for score in sample.scores.values()):
            row["score"] = _score(sample)
        for name, value in (asked.row or whole_row(asked, sample.columns)).items():
            if column_key(name) not in TAKEN_NAMES:
                row[name] = value
            elif value != row["prompt"]:
                row[f"data_{name}"] = value
        tools = sample.episode.agent.tools if sample.episode and sample.episode.agent else self.format.tools
        return row | {"tools": tools} if tools else row

    def _prompt(self, asked: Conversation) -> str | Messages:
        """All that the row asks, in one column. A prompt template is left for the next step to apply."""
        in_template = {name.lower() for name in template_columns(self.format.prompt_template)}
        context = "".join(f"\n{text}" for name, text in asked.context.items() if column_key(name) not in in_template)
        if isinstance(asked.prompt, str):
            return asked.prompt + context
        chat = list(as_messages(asked.prompt))
        questions = [place for place, turn in enumerate(chat) if turn["role"] == "user"]
        for place in questions[-1:]:
            chat[place] = chat[place] | {"content": chat[place]["content"] + context}
        return [*chat, message("assistant", asked.prefill)] if asked.prefill else chat


def _answer(sample: Experience) -> Any:
    """Text, unless it takes messages to hold the answer's thinking or its calls."""
    messages = sample.episode.messages if sample.episode and sample.episode.messages else sample.messages
    if not messages:
        return sample.completion
    is_plain = len(messages) == 1 and messages[0].keys() == {"role", "content"}
    return messages[0]["content"] if is_plain else list(messages)
