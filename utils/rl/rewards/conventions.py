"""The arguments of a reward function, by the convention that its signature shows: ours, TRL's or verl's."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dschat.utils.data.conversation import Conversation, message, structured
from dschat.utils.errors import UserError
from dschat.utils.job.calls import Call, Signature
from dschat.utils.rl.samples import Sample

RECORDERS = ("log_metric", "log_extra")  # These arguments are callbacks, through which a function logs.
# A function shows its convention by naming one of these arguments, unless the data has a column of that name.
TRL_NAMES = {"completions", "completion_ids", "environments", "trainer_state", *RECORDERS}
VERL_NAME = "solution_str"


def _asked(sample: Sample) -> Conversation:
    """Returns the sample's prompt as its row gave it, before any template."""
    if sample.asked:
        return Conversation.from_json(sample.asked)
    return Conversation(sample.prompt_text)


def whole_row(asked: Conversation, columns: str) -> dict[str, Any]:
    """Returns all columns of a prompt's row. `columns` has, as JSON, those that the conversation lacks."""
    return asked.row | json.loads(columns)


def _as_lists(rows: Sequence[dict[str, Any]], reserved: set[str]) -> dict[str, Any]:
    """Turns rows into a list for each column. A column with a reserved name gets the prefix `data_`."""
    names = dict.fromkeys(name for row in rows for name in row)
    lists = {}
    for name in names:
        argument = f"data_{name}" if name in reserved else name
        lists[argument] = [row.get(name) for row in rows]
    return lists


def _trl_texts(sample: Sample, asked: Conversation) -> tuple[Any, Any]:
    """Returns a prompt and its completion: messages for a chat or an episode, and otherwise the row's own text."""
    if asked.prefill:
        asked = replace(asked, prompt=[*asked.prompt, message("assistant", asked.prefill)])
    if sample.episode and sample.episode.messages:
        prompt = asked.prompt if asked.is_chat else [message("user", str(asked.prompt))]
        return prompt, sample.episode.messages
    text = sample.completion or sample.answer_text
    if asked.is_chat:
        return asked.prompt, [message("assistant", text)]
    return asked.prompt or sample.prompt_text, text


class Convention:
    """Builds the calls of one reward function, with the arguments that its signature asks for."""

    def __init__(self, number: int, label: str, signature: Signature, is_local: bool) -> None:
        self.number = number  # the function's index among the run's reward functions
        self.label = label
        self.signature = signature
        self.is_local = is_local  # whether it runs in the rank's own process, where the environments are

    def takes_one_answer(self, samples: Sequence[Sample]) -> bool:
        """Says whether the function follows verl's convention, and so is called once for each answer."""
        return VERL_NAME in self.signature.names and VERL_NAME not in json.loads(samples[0].columns)

    def calls(self, samples: Sequence[Sample], trainer_state: Any) -> list[Call]:
        """Returns one call for all the samples, or under verl's convention a call for each."""
        if self.takes_one_answer(samples):
            return [self._call(self._verl_arguments(sample), "values") for sample in samples]
        return [self._call(self._lists(samples, trainer_state), "lists")]

    def _call(self, available: dict[str, Any], kind: str) -> Call:
        """Picks the arguments that the function takes. `kind` is what an error calls the available ones."""
        for name in self.signature.required:
            if name in available:
                continue
            if name == "environments":
                raise UserError(f"{self.label} takes 'environments', which needs --environment and --reward_workers 0.")
            raise UserError(f"{self.label} takes {name!r}, but the {kind} on offer are: {', '.join(available)}.")
        taken = self.signature.taken_from(available)
        # None stands in for a recorder, which is made in the process that runs the function.
        recorders = [name for name in RECORDERS if name in taken and taken[name] is None]
        arguments = {name: value for name, value in taken.items() if name not in recorders}
        return Call(self.number, arguments, recorders)

    def _verl_arguments(self, sample: Sample) -> dict[str, Any]:
        """Returns verl's arguments for one answer, and any columns that the function names."""
        row = whole_row(_asked(sample), sample.columns)
        arguments = {name: row[name] for name in self.signature.names if name in row}

        place = f"The row of {sample.prompt_text!r:.80}"
        reward_model = structured(place, "reward_model", row.get("reward_model") or {})
        if isinstance(reward_model, dict) and "ground_truth" in reward_model:
            arguments["ground_truth"] = reward_model["ground_truth"]
        elif "ground_truth" in row:
            arguments["ground_truth"] = row["ground_truth"]
        elif "ground_truth" in self.signature.required:
            raise UserError(
                f"{self.label} takes 'ground_truth', but the data has no column ground_truth, and none in a column "
                f"reward_model. It has: {', '.join(row)}."
            )

        arguments["data_source"] = row.get("data_source")
        arguments["extra_info"] = row.get("extra_info") or {}
        arguments[VERL_NAME] = sample.completion or sample.answer_text
        return arguments

    def _lists(self, samples: Sequence[Sample], trainer_state: Any) -> dict[str, Any]:
        """Returns the arguments under our convention or TRL's, whose lists have an entry for each sample."""
        names = set(self.signature.names)
        rows = [json.loads(sample.columns) for sample in samples]
        column_names = {name for row in rows for name in row}
        answers = [sample.answer_text for sample in samples]

        follows_trl = bool(names & (TRL_NAMES - column_names))
        if follows_trl:
            conversations = [_asked(sample) for sample in samples]
            whole_rows = [asked.row | row for asked, row in zip(conversations, rows, strict=True)]
            lists = _as_lists(whole_rows, reserved={"prompts", *TRL_NAMES})
            if "answers" in names:
                lists = {"answers": answers} | lists  # A column of that name prevails.
            return lists | self._trl_lists(samples, conversations, trainer_state)

        lists = _as_lists(rows, reserved={"prompts", "answers"})
        lists["answers"] = answers
        lists["prompts"] = [sample.prompt_text for sample in samples]
        if "answers" in names:
            return lists
        # A function that names neither `answers` nor any of TRL's lists may be looking for either in its **kwargs.
        conversations = [_asked(sample) for sample in samples]
        return self._trl_lists(samples, conversations, trainer_state) | lists

    def _trl_lists(
        self, samples: Sequence[Sample], conversations: list[Conversation], trainer_state: Any
    ) -> dict[str, Any]:
        """Returns the arguments that TRL passes beside the data's columns."""
        prompts = []
        completions = []
        for sample, asked in zip(samples, conversations, strict=True):
            prompt, completion = _trl_texts(sample, asked)
            prompts.append(prompt)
            completions.append(completion)
        lists = {
            "prompts": prompts,
            "completions": completions,
            "completion_ids": [sample.after_prompt for sample in samples],
            "trainer_state": trainer_state,
            **dict.fromkeys(RECORDERS),
        }
        if self.is_local and samples[0].environment is not None:
            lists["environments"] = [sample.environment for sample in samples]
        return lists
