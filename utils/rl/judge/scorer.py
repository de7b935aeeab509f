"""A judge as one term of the reward."""

import random
from collections.abc import Callable, Sequence
from typing import Any

from dschat.utils.rl.judge.cases import Case, Ruling, quoted
from dschat.utils.rl.judge.judge import Judge
from dschat.utils.rl.rewards.marks import NO_VERDICT, Mark
from dschat.utils.rl.rewards.scoring import Scorer
from dschat.utils.rl.samples import Sample, by_prompt

NAME = "judge"


def _said(sample: Sample) -> Any:
    """An episode's messages, or else the answer."""
    return sample.episode.messages if sample.episode and sample.episode.messages else sample.answer_text


def _marks(group: Sequence[Sample], ruling: Ruling) -> list[Mark]:
    """The group's first answer also has the counts of its case."""
    marks: list[Mark] = []
    for sample in group:
        verdict = ruling.verdicts.get(quoted(_said(sample)))
        marks.append(verdict._asdict() if verdict else {"score": None, NO_VERDICT: ruling.problem})
    marks[0] |= {
        "prompt_tokens": ruling.prompt_tokens,
        "completion_tokens": ruling.completion_tokens,
        "failures": int(bool(ruling.problem)),
    }
    return marks


def judge_scorer(judge: Judge, seed: int) -> Scorer:
    """The judge reads each prompt's answers together, in an order that follows from the prompt's place in the run."""

    def scores(samples: Sequence[Sample]) -> Callable[[], list[Mark]]:
        groups = by_prompt(samples)
        cases = []
        for group in groups:
            shuffled = random.Random(f"{seed} {group[0].index}").sample(group, len(group))
            cases.append(Case.of(group[0].question, [_said(sample) for sample in shuffled]))
        wait_for_rulings = judge.start(cases)

        def marks() -> list[Mark]:
            rulings = wait_for_rulings()
            return [mark for group, ruling in zip(groups, rulings, strict=True) for mark in _marks(group, ruling)]

        return marks

    return Scorer(NAME, 1.0, scores)
