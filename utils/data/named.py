"""The data sets that DeepSpeed-Chat knows by name, giving the very strings that it gives."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from dschat.utils.data.format import Example
from dschat.utils.data.raw_datasets import PromptRawDataset
from dschat.utils.data.text_lines import Row

Text = str | None


@dataclass(frozen=True)
class NamedSet:
    """How DeepSpeed-Chat reads a data set that it knows by name."""

    example: Callable[[Row], Example]
    eval_split: str | None = None  # if the set has no such split, a tenth of its rows is held back
    hub_id: str | None = None  # only where it differs from the set's name


def _joined(prompt: Text, chosen: Text, rejected: Text = None, *, gap: str = "") -> Example:
    """An example whose texts are the prompt, the gap and then each answer."""
    if prompt is None:
        return Example(None)

    def after_prompt(answer: Text) -> Text:
        return None if answer is None else prompt + gap + answer

    return Example(prompt, after_prompt(chosen), after_prompt(rejected))


def _dialogue(question: Text, chosen: Text, rejected: Text = None) -> Example:
    prompt = None if question is None else f" Human: {question} Assistant:"
    return _joined(prompt, chosen, rejected, gap=" ")


def _first(items: list[Any], key: str | None = None) -> Text:
    """The first item, or its field `key`. None if there are no items."""
    if not items:
        return None
    return items[0][key] if key else items[0]


def _verbatim(row: Row) -> Example:
    return _joined(row["prompt"], row["chosen"], row["rejected"])


def _cue_in_answers(row: Row) -> Example:
    return Example(row["prompt"] + "Assistant:", row["prompt"] + row["chosen"], row["prompt"] + row["rejected"])


def _webgpt(row: Row) -> Example:
    answers = [row["answer_0"], row["answer_1"]]
    if float(row["score_0"]) < float(row["score_1"]):
        answers.reverse()
    for citation in (r" [(\[].*?[)\]]", r"[(\[].*?[)\]]"):
        answers = [re.sub(citation, "", answer) for answer in answers]
    return _dialogue(row["question"]["full_text"], *answers)


def _shp(row: Row) -> Example:
    better, worse = "AB" if int(row["labels"]) == 1 else "BA"
    return _dialogue(row["history"], row[f"human_ref_{better}"], row[f"human_ref_{worse}"])


def _sharegpt(row: Row) -> Example:
    prompt = (row["prompt"] or "").replace("USER", "Human").replace("ASSISTANT", "Assistant")
    return _joined(prompt or None, row["label"] or None, gap=" ")


def _miracl(row: Row) -> Example:
    return _dialogue(row["query"], _first(row["positive_passages"], "text"), _first(row["negative_passages"], "text"))


def _mkqa(language: str, row: Row) -> Example:
    return _dialogue(row["queries"][language], _first(row["answers"][language], "text"))


def _json_file(row: Row) -> Example:
    prompt = None if row["prompt"] is None else f" {row['prompt']}"
    return _joined(prompt, row.get("chosen"), row.get("rejected"), gap=" ")


LOCAL_JSON = "local/jsonfile"


def named_set(data_path: str) -> "NamedSet | type[PromptRawDataset] | None":
    """The entry of `NAMED_SETS` that a --data_path value names, if it names any."""
    return next((entry for name, entry in NAMED_SETS.items() if name in data_path), None)


# A --data_path value takes the first entry whose name it contains. Add your own PromptRawDataset subclass here.
NAMED_SETS: dict[str, NamedSet | type[PromptRawDataset]] = {
    "Dahoas/rm-static": NamedSet(_verbatim, "test"),
    "Dahoas/full-hh-rlhf": NamedSet(_verbatim, "test"),
    "Dahoas/synthetic-instruct-gptj-pairwise": NamedSet(
        lambda row: _dialogue(row["prompt"], row["chosen"], row["rejected"])
    ),
    "yitingxie/rlhf-reward-datasets": NamedSet(_cue_in_answers, "test"),
    "openai/webgpt_comparisons": NamedSet(_webgpt),
    "stanfordnlp/SHP": NamedSet(_shp, "validation"),
    "pvduy/sharegpt_alpaca_oa_vicuna_format": NamedSet(_sharegpt, "test"),
    "wangrui6/Zhihu-KOL": NamedSet(lambda row: _dialogue(row["INSTRUCTION"], row["RESPONSE"])),
    "Cohere/miracl-zh-queries-22-12": NamedSet(_miracl, "dev"),
    "Hello-SimpleAI/HC3-Chinese": NamedSet(lambda row: _dialogue(row["question"], _first(row["human_answers"]))),
    "mkqa-Chinese": NamedSet(partial(_mkqa, "zh_cn"), hub_id="mkqa"),
    "mkqa-Japanese": NamedSet(partial(_mkqa, "ja"), hub_id="mkqa"),
    "Cohere/miracl-ja-queries-22-12": NamedSet(_miracl, "dev"),
    "lmqg/qg_jaquad": NamedSet(lambda row: _dialogue(row["question"], row["sentence"]), "validation"),
    "lmqg/qag_jaquad": NamedSet(lambda row: _dialogue(_first(row["questions"]), row["paragraph"]), "validation"),
    LOCAL_JSON: NamedSet(_json_file, "eval"),
}
