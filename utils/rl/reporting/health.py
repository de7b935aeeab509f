"""Signs that a run will end cleanly and have learned nothing. Each is told once, with what to try."""

import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

from dschat.utils import log
from dschat.utils.data.turns import OPEN_TAG, QUESTION
from dschat.utils.errors import UserError
from dschat.utils.flags.rl import RLConfig
from dschat.utils.flags.shared import MOSTLY_FLAT
from dschat.utils.rl.inputs import Inputs
from dschat.utils.rl.reporting.outcomes import Outcome, without_idle_agent
from dschat.utils.rl.samples import Experience, by_prompt
from dschat.utils.rl.tools.toolbox import FAILURES
from dschat.utils.user_code import file_and_name

PATIENCE = 3  # A symptom must show in this many updates in a row, or in the whole of a shorter run.
RUNAWAY_KL = 20.0
RUNAWAY_KL_PER_TOKEN = 0.25
LARGE_GAP = 0.1
MOST_ROLLOUTS_WITH_NO_SCORE = 5
MOST = 0.5
NEARLY_ALL = 0.95


def refuse_cut_answers(samples: Sequence[Experience], config: RLConfig) -> None:
    """Stops a run if the default length cuts most of its first answers, since a checker finds nothing in those.

    A length that the user has given is taken as meant.
    """
    if not config.needs_whole_answers or "max_answer_seq_len" in config.given:
        return
    limit = config.max_answer_seq_len
    cut = [sample for sample in samples if not sample.stopped and len(sample.after_prompt) >= limit]
    if len(cut) > len(samples) / 2:
        raise UserError(
            f"{len(cut)} of the first {len(samples)} answers were cut at the default of {limit} tokens. "
            "Pass a higher --max_answer_seq_len, or that same number to go on with cut answers. A model that never "
            "stops needs --stop_strings or --eos_token."
        )


class Symptom(NamedTuple):
    """Something that is wrong in one update or evaluation."""

    name: str  # the same in every update that shows it
    warning: str
    cause: str = ""  # if it can explain poor rewards: the words that follow "most likely because"


def _share(truths: Iterable[Any]) -> float:
    return fmean(map(bool, truths))


def _of_endings(config: RLConfig, outcomes: Sequence[Outcome]) -> Iterator[Symptom]:
    limit = f"--max_answer_seq_len {config.max_answer_seq_len}"
    cut = _share(outcome.ending == "length" for outcome in outcomes)
    has_checker = config.reward_function or config.environment or config.agent or config.judge_model
    is_intended = config.missing_eos_penalty == 0
    cause = f"most answers are cut at {limit}"
    if_intended = " If cuts are meant, pass --missing_eos_penalty 0." if config.lists("missing_eos_penalty") else ""
    if cut == 1 and not is_intended:
        yield Symptom(
            "cut",
            f"Answers never stop before {limit}. Raise that, or if the actor has never learned its EOS, try "
            f"--stop_strings.{if_intended}",
            cause,
        )
    elif cut > MOST and has_checker and not is_intended:
        yield Symptom(
            "cut",
            f"Most answers ({cut:.0%}) are cut at {limit}, so the reward sees them unfinished. Raise "
            f"--max_answer_seq_len.{if_intended}",
            cause,
        )
    out_of_turns = _share(outcome.ending == "turns" for outcome in outcomes)
    if out_of_turns > MOST:
        yield Symptom(
            "turns",
            f"Most episodes ({out_of_turns:.0%}) still call tools at --max_turns {config.max_turns}. Raise that.",
            f"most episodes end at --max_turns {config.max_turns}",
        )


def _of_tools(outcomes: Sequence[Outcome], are_cut: bool) -> Iterator[Symptom]:
    if outcomes[0].tool_calls is None:
        return
    idle = _share(not outcome.tool_calls for outcome in outcomes)
    if idle >= NEARLY_ALL and not are_cut:
        yield Symptom(
            "no calls",
            f"No tool is called in {idle:.0%} of the episodes. Look at the actor's turns (--print_answers); it may "
            "need fine-tuning on a few episodes first.",
            "no tool is called",
        )
    calls = sum(outcome.tool_calls or 0 for outcome in outcomes)
    failures = Counter(kind for outcome in outcomes for kind in outcome.tool_failures or ())
    if failures.total() > MOST * calls:
        ((commonest, _),) = failures.most_common(1)
        yield Symptom(
            "failed calls",
            f"Most calls of a tool fail ({failures.total() / calls:.0%}), most often because {FAILURES[commonest]}",
            "most calls of a tool fail",
        )


def _of_missing_scores(outcomes: Sequence[Outcome]) -> Iterator[Symptom]:
    unscored = _share(outcome.score is None for outcome in outcomes)
    if unscored > MOST:
        yield Symptom(
            "unscored",
            f"Most answers have no score ({unscored:.0%}), and count for nothing: the rewards return None or NaN for "
            "them, or hang.",
            "most answers have no score",
        )
        return
    for name in outcomes[0].scores:
        missing = _share(outcome.scores[name] is None for outcome in outcomes)
        if missing >= NEARLY_ALL:
            yield Symptom(f"unscored/{name}", f"The reward {name} gives no score for {missing:.0%} of the answers.")


def _hint_on_thinking(inputs: Inputs) -> str:
    """Why a reward that looks for thinking tags would find none."""
    if inputs.response_reader and inputs.format.turns.thinking_tags:
        return " If it looks for thinking tags: a message has its thinking apart from its content, without them."
    if inputs.tokenizer.chat_template:
        with suppress(UserError):
            opened = OPEN_TAG.search(inputs.format.template.probe([QUESTION], as_prompt=True))
            if opened and re.fullmatch(r"<[^/]*(think|thought|reason).*>", opened[0]):
                return f" The chat template opens {opened[0]} itself, so no answer starts with that."
    return ""


def _of_dead_rewards(outcomes: Sequence[Outcome], inputs: Inputs, causes: Sequence[str]) -> Iterator[Symptom]:
    """One reward of several that hardly any answer earns. One that all earn has only been learned."""
    names = outcomes[0].scores
    for name in names if len(names) > 1 else ():
        scores = Counter(outcome.scores[name] for outcome in outcomes if outcome.scores[name] is not None)
        if scores.total() < 2:
            continue
        ((usual, count),) = scores.most_common(1)
        if usual is not None and usual <= 0 and count >= NEARLY_ALL * scores.total():
            how_often = "always" if len(scores) == 1 else "nearly always"
            advice = _advice(causes, f"Check it on a few answers (--print_answers).{_hint_on_thinking(inputs)}")
            yield Symptom(f"dead/{name}", f"The reward {name} is {how_often} {usual:g}. {advice}")


def _advice(causes: Sequence[str], otherwise: str) -> str:
    return f"That is most likely because {causes[0]}." if causes else otherwise


def symptoms_of_answers(config: RLConfig, inputs: Inputs, outcomes: Sequence[Outcome]) -> list[Symptom]:
    """What a rollout or an evaluation shows, with the likeliest causes first."""
    found = list(_of_endings(config, outcomes))
    if not config.agent:  # which need have no tools
        found += _of_tools(outcomes, are_cut=any(symptom.name == "cut" for symptom in found))
    found += _of_missing_scores(outcomes)
    return [*found, *_of_dead_rewards(outcomes, inputs, _causes(found))]


def _causes(symptoms: Iterable[Symptom]) -> list[str]:
    return [symptom.cause for symptom in symptoms if symptom.cause]


def symptoms_of_update(
    config: RLConfig, samples: Sequence[Experience], metrics: dict[str, Any], causes: Sequence[str]
) -> Iterator[Symptom]:
    """`causes` are what the answers have shown. Where there is one, it takes the place of other advice."""
    if config.has_reward and len(samples) > 1 and metrics["reward_std"] < 1e-7:
        advice = _advice(causes, "Check the reward on a few answers (--print_answers), or raise --temperature.")
        yield Symptom(
            "constant",
            f"The reward is constant: all answers get the same score, so there is nothing to learn. {advice}",
        )

    if (metrics.get("flat_groups") or 0) >= MOSTLY_FLAT:
        advice = _advice(
            causes, "The prompts may be too easy or too hard; or raise --samples_per_prompt or --temperature."
        )
        yield Symptom(
            "flat",
            "Nearly all groups are flat: a prompt's answers get equal rewards, so there is nothing to compare. "
            + advice,
        )

    if metrics["clipped_share"] > MOST:
        yield Symptom(
            "clipped",
            "Most scores are clipped, which erases their differences. The actor may be exploiting the reward model; "
            "if its answers are good, pass a higher --clip_reward_value.",
        )

    answer_counts = Counter(tuple(sample.answer) for sample in samples)
    if len(samples) > 3 and max(answer_counts.values()) >= 0.9 * len(samples):
        advice = "Pass --no_greedy." if config.greedy else _advice(causes, "Raise --kl_ctl or --temperature.")
        yield Symptom(
            "identical", f"Nearly all answers are identical: the actor has collapsed, or does not sample. {advice}"
        )

    kl_limit = max(RUNAWAY_KL, RUNAWAY_KL_PER_TOKEN * metrics["answer_len"], 3 * (config.target_kl or 0))
    if (metrics["kl"] or 0) > kl_limit:
        yield Symptom(
            "kl",
            "The KL is running away, so the actor may be exploiting the reward. "
            "Raise --kl_ctl, set --target_kl, or lower the actor's learning rate.",
        )

    # Older weights drew the tokens that were carried over, so those have a gap for a good reason.
    if metrics["logprob_gap"] > LARGE_GAP and not metrics.get("carried_share"):
        yield Symptom(
            "gap",
            "There is a large gap between the sampler's and the trainer's log-probs (logprob_gap), probably from "
            "rounding in 16 bits. A run keeps its type, so try --dtype fp16 or fp32 in a new one.",
        )


def _warn_of_mixed_groups(samples: Sequence[Experience]) -> None:
    if any(sample.prompt != group[0].prompt for group in by_prompt(samples) for sample in group):
        log.warn(
            "The environment gives the answers of one group different tasks, so an easy task passes for a good answer. "
            "Let a column of --data_path, such as a seed, decide the task in reset."
        )


class Health:
    """Warns once of each symptom that persists."""

    def __init__(self, config: RLConfig, inputs: Inputs, updates: int = 1) -> None:
        self.config = config
        self.inputs = inputs
        self.agent_name = file_and_name(config.agent)[1] if config.agent else None
        self.recent: deque[set[str]] = deque(maxlen=min(PATIENCE, updates))  # the names of the last updates' symptoms
        self._of_last_rollout: list[Symptom] = []
        self._told: set[str] = set()
        self._rollouts = 0
        self._rollouts_with_no_score = 0  # in a row

    def see_rollout(self, samples: Sequence[Experience], outcomes: Sequence[Outcome]) -> None:
        """Its symptoms count for every update until the next rollout."""
        outcomes = without_idle_agent(outcomes, self.agent_name)
        self._of_last_rollout = symptoms_of_answers(self.config, self.inputs, outcomes)
        if not self._rollouts and self.config.environment and not self.config.has_critic:
            _warn_of_mixed_groups(samples)
        self._rollouts += 1
        self._rollouts_with_no_score += 1
        has_a_score = any(sample.is_scored for sample in samples)
        if has_a_score or self.config.teacher_model_name_or_path:
            self._rollouts_with_no_score = 0

    def refuse_a_run_with_no_scores(self, is_last: bool) -> None:
        """Such a run would end as a success, having learned nothing."""
        count = self._rollouts_with_no_score
        if count >= MOST_ROLLOUTS_WITH_NO_SCORE or (is_last and 0 < count == self._rollouts):
            fails = "the agent fails, as the log shows, or " if self.config.agent else ""
            raise UserError(
                f"No answer has had a score in {count} rollout(s) in a row: {fails}the rewards return None or NaN for "
                "all, or hang. So the run stops, and saves no model."
            )

    def check_update(self, samples: Sequence[Experience], metrics: dict[str, Any]) -> None:
        distinct_samples = list(dict.fromkeys(samples))
        of_update = symptoms_of_update(self.config, distinct_samples, metrics, _causes(self._of_last_rollout))
        latest = [*self._of_last_rollout, *of_update]
        self.recent.append({symptom.name for symptom in latest})
        if len(self.recent) == self.recent.maxlen:
            self._tell(symptom for symptom in latest if all(symptom.name in names for names in self.recent))

    def check_evaluation(self, outcomes: Sequence[Outcome]) -> None:
        """One evaluation is evidence enough."""
        symptoms = symptoms_of_answers(self.config, self.inputs, outcomes)
        where = "On the held-out prompts: " if self.config.lists("eval_data_path") else ""
        self._tell(Symptom(f"eval/{name}", where + warning) for name, warning, _ in symptoms)

    def _tell(self, symptoms: Iterable[Symptom]) -> None:
        for symptom in symptoms:
            if symptom.name not in self._told:
                self._told.add(symptom.name)
                log.warn(symptom.warning)
