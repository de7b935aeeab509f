"""The arguments of a reward function, by the convention that its signature shows: ours, TRL's or verl's."""

import json
from collections.abc import Sequence
from typing import Any

from dschat.utils.data.conversation import Conversation, message, structured
from dschat.utils.errors import UserError
from dschat.utils.job.calls import Call, Signature

from .samples import Sample

RECORDERS = ("log_metric", "log_extra")
TRL_NAMES = {"completions", "completion_ids", "environments", "trainer_state", *RECORDERS}
VERL_NAME = "solution_str"


def _asked(sample: Sample) -> Conversation:
    return Conversation.from_json(sample.asked) if sample.asked else Conversation(sample.prompt_text)


def whole_row(asked: Conversation, columns: str) -> dict[str, Any]:
    return asked.row | json.loads(columns)


def _as_lists(rows: Sequence[dict[str, Any]], taken: set[str]) -> dict[str, Any]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {f"data_{name}" if name in taken else name: [row.get(name) for row in rows] for name in names}


def _trl_texts(sample: Sample, asked: Conversation) -> tuple[Any, Any]:
    """A prompt and its completion: messages for a chat, and otherwise the row's own text."""
    if sample.episode and sample.episode.messages:
        return asked.prompt if asked.is_chat else [message("user", str(asked.prompt))], sample.episode.messages
    text = sample.completion or sample.answer_text
    return (asked.prompt, [message("assistant", text)]) if asked.is_chat else (asked.prompt or sample.prompt_text, text)


class Convention:
    """`is_local` if the function runs in the rank's own process, where the environments are."""

    def __init__(self, number: int, label: str, signature: Signature, is_local: bool) -> None:
        self.number, self.label, self.signature, self.is_local = number, label, signature, is_local

    def takes_one_answer(self, samples: Sequence[Sample]) -> bool:
        return VERL_NAME in self.signature.names and VERL_NAME not in json.loads(samples[0].columns)

    def calls(self, samples: Sequence[Sample], trainer_state: Any) -> list[Call]:
        """One for all the samples, or under verl's convention one for each."""
        if self.takes_one_answer(samples):
            return [self._call(self._verl_arguments(sample), "values") for sample in samples]
        return [self._call(self._lists(samples, trainer_state), "lists")]

    def _call(self, offered: dict[str, Any], kind: str) -> Call:
        if missing := [name for name in self.signature.required if name not in offered]:
            if missing[0] == "environments":
                raise UserError(f"{self.label} takes 'environments', which needs --environment and --reward_workers 0.")
            raise UserError(f"{self.label} takes {missing[0]!r}, but the {kind} on offer are: {', '.join(offered)}.")
        arguments = self.signature.taken_from(offered)
        recorders = [name for name in RECORDERS if name in arguments and arguments[name] is None]
        return Call(self.number, {name: arguments[name] for name in arguments if name not in recorders}, recorders)

    def _verl_arguments(self, sample: Sample) -> dict[str, Any]:
        row = whole_row(_asked(sample), sample.columns)
        truth = structured(f"The row of {sample.prompt_text!r:.80}", "reward_model", row.get("reward_model") or {})
        found = truth if isinstance(truth, dict) and "ground_truth" in truth else row
        own = {name: row[name] for name in self.signature.names if name in row}
        own |= {"ground_truth": found["ground_truth"]} if "ground_truth" in found else {}
        if "ground_truth" in self.signature.required and "ground_truth" not in own:
            raise UserError(
                f"{self.label} takes 'ground_truth', but the data has no column ground_truth, and none in a column "
                f"reward_model. It has: {', '.join(row)}."
            )
        extra = {"data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}
        return own | extra | {VERL_NAME: sample.completion or sample.answer_text}

    def _lists(self, samples: Sequence[Sample], trainer_state: Any) -> dict[str, Any]:
        names, columns = set(self.signature.names), [json.loads(sample.columns) for sample in samples]
        answers = {"answers": [sample.answer_text for sample in samples]}
        if names & TRL_NAMES - {name for row in columns for name in row}:
            asked = list(map(_asked, samples))
            rows = [own.row | more for own, more in zip(asked, columns, strict=True)]
            ours = answers if "answers" in names else {}  # unless the data has such a column
            return ours | _as_lists(rows, {"prompts", *TRL_NAMES}) | self._trl_lists(samples, asked, trainer_state)
        lists = _as_lists(columns, {"prompts", "answers"}) | answers | {"prompts": [s.prompt_text for s in samples]}
        if "answers" in names:
            return lists
        # A function that names neither `answers` nor any of TRL's lists may be looking for either in its **kwargs.
        return self._trl_lists(samples, list(map(_asked, samples)), trainer_state) | lists

    def _trl_lists(self, samples: Sequence[Sample], asked: list[Conversation], trainer_state: Any) -> dict[str, Any]:
        prompts, completions = map(list, zip(*map(_trl_texts, samples, asked), strict=True))
        lists = {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [sample.tokens[sample.chosen[0] :] for sample in samples],
            "trainer_state": trainer_state,
            **dict.fromkeys(RECORDERS),
        }
        if self.is_local and samples[0].environment is not None:
            lists["environments"] = [sample.environment for sample in samples]
        return lists
