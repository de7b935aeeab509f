"""Two evaluations' answers, paired by prompt and draw, and what rewards and a judge make of each pair."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import Path
from statistics import fmean
from typing import Any

from dschat.tools.paired import Scores
from dschat.utils import log
from dschat.utils.errors import UserError
from dschat.utils.flags.resumed import EVAL_STATE
from dschat.utils.rl.eval_run import ANSWERS, FIGURES
from dschat.utils.rl.evaluation import SETTINGS
from dschat.utils.rl.judge.cases import Case, Ruling, Verdict, quoted
from dschat.utils.rl.judge.judge import Judge

JUDGE = "judge"
# Scores mean something else where two evaluations differ in any of these.
REWARD_CONDITIONS = (
    "the rewards or their code",
    "the judge or its rubric",
    "the model in --critic_model_name_or_path",
    "--reward_weights",
    "--reward_label",
)
CASES_AT_ONCE = 512
COMPARED_CHARACTERS = 1000  # of two answers, to tell how unlike they are


@dataclass(frozen=True)
class Answers:
    """A finished evaluation."""

    folder: Path
    conditions: dict[str, str]
    rows: list[dict[str, Any]]

    @staticmethod
    def are_in(folder: Path) -> bool:
        return (folder / ANSWERS).is_file()

    @staticmethod
    def read(folder: Path) -> "Answers":
        if not (folder / FIGURES).exists():
            raise UserError(f"The evaluation in {folder} has not finished. Run it again with --resume.")
        try:
            rows = [json.loads(line) for line in (folder / ANSWERS).read_bytes().splitlines()]
            summary = json.loads((folder / FIGURES).read_bytes())
            is_whole = len([row["row"] for row in rows]) == summary["prompts"] * summary["samples"]
            state = folder / EVAL_STATE
            conditions = json.loads(state.read_bytes())["identity"] if state.exists() else {}
        except (OSError, ValueError, KeyError, TypeError):
            is_whole = False
        if not is_whole:
            raise UserError(f"The evaluation in {folder} is damaged. Run dschat eval again.")
        return Answers(folder, conditions, rows)

    @property
    def has_scores(self) -> bool:
        return any(row["score"] is not None for row in self.rows)

    def by_prompt(self) -> dict[int, list[dict[str, Any]]]:
        groups = defaultdict(list)
        for row in self.rows:
            groups[row["row"]].append(row)
        return groups


@dataclass
class Matchup:
    """Two answers to one prompt, from the same draws. Each is its row of answers.jsonl."""

    a: dict[str, Any]
    b: dict[str, Any]
    verdicts: list[tuple[Verdict, Verdict]] = field(default_factory=list)  # on A and on B, for each order

    @property
    def question(self) -> Any:
        return self.a.get("question", self.a["prompt"])

    @property
    def said(self) -> tuple[Any, Any]:
        return self.a.get("messages") or self.a["answer"], self.b.get("messages") or self.b["answer"]

    @property
    def flips_with_order(self) -> bool:
        gaps = [on_b.score - on_a.score for on_a, on_b in self.verdicts]
        return min(gaps, default=0) < 0 < max(gaps, default=0)

    def scores(self, with_rewards: bool) -> dict[str, list[Scores]]:
        """By measure, for those that have scored both answers. The one that decides comes first."""
        row = self.a["row"]
        found = {}
        if self.verdicts:
            found[JUDGE] = [Scores(row, on_a.score, on_b.score) for on_a, on_b in self.verdicts]
        if not with_rewards:
            return found
        pairs = {"reward": (self.a["score"], self.b["score"])}
        parts = self.a.get("scores", {})
        if len(parts) > 1:
            pairs |= {f"reward/{name}": (score, self.b.get("scores", {}).get(name)) for name, score in parts.items()}
        return found | {name: [Scores(row, *pair)] for name, pair in pairs.items() if None not in pair}

    def means(self, measure: str) -> tuple[float, float] | None:
        """A's score and B's."""
        looks = self.scores(with_rewards=True).get(measure)
        return (fmean(look.a for look in looks), fmean(look.b for look in looks)) if looks else None

    def distance(self, measure: str) -> tuple[float, float]:
        """How far apart the two answers are: in their scores, and then in their words."""
        a, b = self.means(measure) or (0.0, 0.0)
        words_a, words_b = (str(said)[:COMPARED_CHARACTERS].split() for said in self.said)
        return abs(a - b), 1 - SequenceMatcher(None, words_a, words_b).quick_ratio()


def pair_up(a: Answers, b: Answers) -> list[Matchup]:
    """Refuses evaluations of different prompts. Where one has more prompts or draws, those are left out."""
    groups_a = a.by_prompt()
    groups_b = b.by_prompt()
    matchups = []
    for row in sorted(groups_a.keys() & groups_b.keys()):
        first_a, first_b = groups_a[row][0], groups_b[row][0]
        key = "asked" if "asked" in first_a and "asked" in first_b else "prompt"
        if first_a[key] != first_b[key]:
            raise UserError(
                f"{a.folder} and {b.folder} have not answered the same prompts: row {row} is "
                f"{first_a['prompt'][-80:]!r} in one and {first_b['prompt'][-80:]!r} in the other. Evaluate both on "
                "the same data, with --long_rows cut if either has dropped some."
            )
        matchups += [Matchup(*rows) for rows in zip(groups_a[row], groups_b[row], strict=False)]
    if len(a.rows) != len(b.rows):
        log.warn(f"A has {len(a.rows):,} answers and B {len(b.rows):,}. Only the {len(matchups):,} pairs count.")
    for name in (f"--{name}" for name in SETTINGS):
        if name not in REWARD_CONDITIONS and a.conditions.get(name) != b.conditions.get(name):
            log.warn(f"{name} is {a.conditions.get(name)} for A and {b.conditions.get(name)} for B.")
    return matchups


def change_in_rewards(a: Answers, b: Answers) -> str:
    """Why the scores of the two cannot be compared, or "" if they can."""
    if not (a.has_scores and b.has_scores):
        return f"{b.folder if a.has_scores else a.folder} has no scores"
    if not (a.conditions and b.conditions):
        log.warn("It is not on record whether both were scored by the same rewards.")
        return ""
    changed = [name for name in REWARD_CONDITIONS if a.conditions.get(name) != b.conditions.get(name)]
    return f"the two evaluations differ in {changed[0]}" if changed else ""


def judge_both_ways(judge: Judge, matchups: Sequence[Matchup]) -> list[Ruling]:
    """Fills in the verdicts of each matchup on which the judge has ruled in both orders."""
    orders = [(Case.of(pair.question, pair.said), Case.of(pair.question, pair.said[::-1])) for pair in matchups]
    cases = list(dict.fromkeys(case for both in orders for case in both))
    rulings: dict[Case, Ruling] = {}
    for first in range(0, len(cases), CASES_AT_ONCE):
        some = cases[first : first + CASES_AT_ONCE]
        rulings.update(zip(some, judge.start(some)(), strict=True))
        log.say(f"The judge has made {len(rulings):,} of {len(cases):,} readings.")
    for matchup, both in zip(matchups, orders, strict=True):
        said_a, said_b = map(quoted, matchup.said)
        verdicts = [rulings[case].verdicts for case in both]
        if all(verdicts):
            matchup.verdicts = [(by_answer[said_a], by_answer[said_b]) for by_answer in verdicts]
    flips = sum(matchup.flips_with_order for matchup in matchups)
    judged = sum(bool(matchup.verdicts) for matchup in matchups)
    if flips > judged / 4:
        log.warn(f"On {flips:,} of {judged:,} pairs, the judge prefers a place and not an answer. Those count as ties.")
    return list(rulings.values())
