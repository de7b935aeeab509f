"""The arguments of a reward function, by the convention that its signature shows: ours, TRL's or verl's."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from dschat.utils import log
from dschat.utils.data.conversation import Conversation, as_messages, message, structured
from dschat.utils.errors import UserError
from dschat.utils.job.calls import Call, Signature
from dschat.utils.rl.samples import Sample

RECORDERS = ("log_metric", "log_extra")  # These arguments are callbacks, through which a function logs.
# A function shows its convention by naming one of these arguments, unless the data has a column of that name.
TRL_NAMES = {"completions", "completion_ids", "environments", "trainer_state", *RECORDERS}
VERL_NAME = "solution_str"
VERL_BATCH_NAME = "solution_strs"
NOT_PASSED_BY_TRL = ("prompt", "completion")  # A function gets these columns only if it names them.
FACTORY_HINT = (
    "If it makes the reward function, call it in a file of yours, as in `reward = {name}(...)`, and name that."
)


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
    """Returns a prompt and its completion: messages if the model has read a chat, and otherwise text."""
    if not sample.messages:
        return asked.prompt or sample.prompt_text, sample.completion or sample.answer_text
    prompt = as_messages(asked.prompt)
    if asked.prefill:
        prompt = [*prompt, message("assistant", asked.prefill)]
    return prompt, sample.messages


def _verl_turns(sample: Sample) -> int:
    """verl counts the prompt, each turn of the actor, and the results after one as a turn."""
    roles = [turn["role"] for turn in sample.messages] or ["assistant"]
    return 1 + len(list(groupby(roles)))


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
        if VERL_BATCH_NAME in self.signature.names:
            return [self._call(self._verl_lists(samples), "lists")]
        return [self._call(self._lists(samples, trainer_state), "lists")]

    @property
    def factory_hint(self) -> str:
        return FACTORY_HINT.format(name=self.label.rpartition(":")[2])

    def _call(self, available: dict[str, Any], kind: str) -> Call:
        """Picks the arguments that the function takes. `kind` is what an error calls the available ones."""
        for name in self.signature.required:
            if name in available:
                continue
            if name == "environments":
                raise UserError(f"{self.label} takes 'environments', which needs --environment and --reward_workers 0.")
            takes_answers = {"answers", "completions", "completion_ids", VERL_NAME} & set(self.signature.names)
            hint = "" if takes_answers else f" {self.factory_hint}"
            raise UserError(f"{self.label} takes {name!r}, but the {kind} on offer are: {', '.join(available)}.{hint}")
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
        elif {"ground_truth", "ground_truths"} & set(self.signature.required):
            raise UserError(
                f"{self.label} takes 'ground_truth', but the data has no column ground_truth, and none in a column "
                f"reward_model. It has: {', '.join(row)}."
            )

        arguments["data_source"] = row.get("data_source")
        extra_info = row.get("extra_info") or {}
        if isinstance(extra_info, dict):
            extra_info = extra_info | {"num_turns": _verl_turns(sample), "rollout_reward_scores": {}}
        arguments["extra_info"] = extra_info
        arguments[VERL_NAME] = sample.completion or sample.answer_text
        return arguments

    def _verl_lists(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """Returns the arguments of verl's batch manager, whose names are those above in the plural."""
        rows = [self._verl_arguments(sample) for sample in samples]
        names = ("data_source", VERL_NAME, "ground_truth", "extra_info")
        return {f"{name}s": [row.get(name) for row in rows] for name in names}

    def _lists(self, samples: Sequence[Sample], trainer_state: Any) -> dict[str, Any]:
        """Returns the arguments under our convention or TRL's, whose lists have an entry for each sample."""
        names = set(self.signature.names)
        rows = [json.loads(sample.columns) for sample in samples]
        column_names = {name for row in rows for name in row}
        answers = [sample.answer_text for sample in samples]

        follows_trl = bool(names & (TRL_NAMES - column_names))
        if follows_trl:
            conversations = [_asked(sample) for sample in samples]
            if "completions" in names and samples[0].messages and not conversations[0].is_chat:
                log.say_once(f"The model reads these rows as chats, so {self.label} gets messages, and not text.")
            whole_rows = [asked.row | row for asked, row in zip(conversations, rows, strict=True)]
            lists = _as_lists(whole_rows, reserved={"prompts", *TRL_NAMES})
            lists = {name: column for name, column in lists.items() if name in names or name not in NOT_PASSED_BY_TRL}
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
