"""`dschat compare A B`: two models on the same prompts and draws, and whether their difference is more than noise."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

from dschat.step3_rlhf_finetuning.evaluate import EvalConfig, evaluate
from dschat.step3_rlhf_finetuning.grpo import changed
from dschat.tools.matchups import JUDGE, Answers, Matchup, change_in_rewards, judge_both_ways, pair_up
from dschat.tools.pages import write_page
from dschat.tools.paired import Comparison, Estimate, Scores
from dschat.utils import log
from dschat.utils.engine import zero
from dschat.utils.errors import UserError
from dschat.utils.flags.command_line import Parser, expand_home
from dschat.utils.job import ranks
from dschat.utils.model.files.source import ModelSource
from dschat.utils.plan.workload import Workload
from dschat.utils.rl.judge.judge import JudgeSetup
from dschat.utils.runtime import output_folder
from dschat.utils.runtime.records import as_json, replace_text
from dschat.utils.runtime.sizing import size_run

FIGURES = "compare.json"
PAGE = "compare.html"
PAIRS_SHOWN = 200
USAGE = "dschat compare A B [flags]"
NO_JUDGE = {"judge_model": None, "judge_url": None, "judge_rubric": None}


@dataclass(frozen=True, kw_only=True)
class CompareConfig(EvalConfig):
    """Compares A with B. Each is a model, or the --output_dir of dschat eval. It takes the flags of that command."""

    command = "compare"
    needs_reward = False
    needs_data = False

    actor_model_name_or_path: str = changed("actor_model_name_or_path", "")
    output_dir: str | None = changed(
        "output_dir", None, help="Folder for the answers, the figures and the page. Default: a new one in output/."
    )
    # Each model would drop rows by its own tokens.
    long_rows: Literal["cut", "drop", "drop_few"] = changed("long_rows", "cut", help="What happens to a long prompt.")

    @classmethod
    def lists(cls, name: str) -> bool:
        return super().lists(name) and name not in ("actor_model_name_or_path", "teacher_model_name_or_path")

    @classmethod
    def parser(cls) -> Parser:
        parser = super().parser()
        parser.usage = USAGE
        return parser


@dataclass(frozen=True, kw_only=True)
class SideConfig(EvalConfig):
    """The evaluation of one side, which may leave all scoring to the judge."""

    needs_reward = False


def _model_in(name: str) -> str:
    """The folder of a run of step 3 stands for its actor."""
    actor = Path(name, "actor")
    return str(actor) if actor.is_dir() and not Path(name, "config.json").exists() else name


def _evaluate(model: str, folder: Path, config: CompareConfig) -> Answers:
    values = {field.name: getattr(config, field.name) for field in fields(config)}
    values |= NO_JUDGE | {"actor_model_name_or_path": model, "output_dir": str(folder)}
    values["given"] = config.given.union(["actor_model_name_or_path"]).difference(NO_JUDGE)
    evaluate(SideConfig(**values))
    zero.free_models()
    return Answers.read(folder)


def _answers_of(sides: dict[str, str], folder: Path, config: CompareConfig) -> tuple[list[Answers], list[str]]:
    """Reads or makes each side's evaluation. It also gives the warnings of those that it has made."""
    found = {side: Answers.read(Path(name)) for side, name in sides.items() if Answers.are_in(Path(name))}
    models = {side: _model_in(name) for side, name in sides.items() if side not in found}
    for side, model in models.items():  # so that a mistake in B does not wait for A's answers
        ModelSource(model, f"The model {side},", config.trust_remote_code).config  # noqa: B018
    if models and not config.has_reward:
        raise UserError(
            "dschat compare needs something to score by: give --reward_function, --judge_model or "
            "--critic_model_name_or_path."
        )
    if models and not (config.data_path or config.environment):
        raise UserError("dschat compare needs prompts to put to a model. Name them with --eval_data_path.")
    if not models and (config.reward_function or config.critic_model_name_or_path or config.data_path):
        log.warn("A and B are evaluations, which have their prompts and scores. Of the flags, only a judge's count.")
    warnings = list(log.warnings)
    for side, model in models.items():
        log.say(f"Answering with {side}, {model}.")
        found[side] = _evaluate(model, folder / side.lower(), config)
        warnings += [f"{side}: {warning}" for warning in log.warnings]
    return [found[side] for side in sides], warnings


def _judge_workload(setup: JudgeSetup, config: Any) -> Workload:
    load = setup.load_on_memory(config, group_size=2)
    assert load
    return Workload(setup.specs(config), outputs={}, items=1, sequence_tokens=load.case_tokens, judge=load)


def _judge(setup: JudgeSetup, matchups: list[Matchup], config: CompareConfig) -> dict[str, int]:
    """Gives the judge's counts."""
    rulings = judge_both_ways(setup.build(config, setup.load_on_memory(config, group_size=2)), matchups)
    counts = {
        "judge_prompt_tokens": sum(ruling.prompt_tokens for ruling in rulings),
        "judge_completion_tokens": sum(ruling.completion_tokens for ruling in rulings),
        "judge_failures": sum(bool(ruling.problem) for ruling in rulings),
    }
    log.say("The judge read {:,} tokens and wrote {:,}. It gave no verdict {:,} time(s).".format(*counts.values()))
    if not any(matchup.verdicts for matchup in matchups):
        raise UserError(f"The judge has ruled on no pair. It {next(filter(None, (r.problem for r in rulings)))}")
    return counts


def _comparisons(matchups: Sequence[Matchup], with_rewards: bool) -> dict[str, Comparison]:
    """By measure. The one that decides comes first."""
    scores: defaultdict[str, list[Scores]] = defaultdict(list)
    for matchup in matchups:
        for measure, looks in matchup.scores(with_rewards).items():
            scores[measure] += looks
    if not scores:
        raise UserError("No prompt has a score for both A and B, so there is nothing to compare.")
    measures = sorted(scores, key=lambda measure: (measure != JUDGE, measure))
    return {measure: Comparison.of(scores[measure]) for measure in measures}


def _as_record(comparison: Comparison) -> dict[str, Any]:
    record = {
        name: value._asdict() if isinstance(value, Estimate) else value for name, value in asdict(comparison).items()
    }
    return record | {"winner": comparison.winner}


def _write(
    folder: Path, summary: dict[str, Any], comparisons: dict[str, Comparison], matchups: Sequence[Matchup]
) -> None:
    measure, deciding = next(iter(comparisons.items()))
    output_folder.set_aside(folder, [folder / FIGURES, folder / PAGE])
    measures = {name: _as_record(comparison) for name, comparison in comparisons.items()}
    replace_text(folder / FIGURES, as_json({"winner": deciding.winner, "measures": measures, **summary}, indent=1))
    most_unlike = sorted(matchups, key=lambda matchup: matchup.distance(measure), reverse=True)
    write_page(
        "compare.html",
        folder / PAGE,
        "--output_dir",
        summary=summary,
        comparisons=comparisons,
        measure=measure,
        shown=most_unlike[:PAIRS_SHOWN],
        pairs=len(matchups),
    )


def compare(a: str, b: str, config: CompareConfig) -> None:
    ranks.require_on_node(config.gpus, "gpus" in config.given)
    zero.join_job(config.stall_timeout)
    judge = JudgeSetup.of(config)
    if judge and judge.source:
        size_run(config, lambda flags: _judge_workload(judge, flags))
    folder = output_folder.shared_folder(config)
    (answers_a, answers_b), warnings = _answers_of({"A": a, "B": b}, folder, config)
    log.warnings[:] = warnings

    matchups = pair_up(answers_a, answers_b)
    change = change_in_rewards(answers_a, answers_b)
    if change and not judge:
        raise UserError(f"Their scores cannot be compared: {change}. Score both alike, or add a --judge_model.")
    if change and (answers_a.has_scores or answers_b.has_scores):
        log.warn(f"Only the judge compares them, since {change}.")
    counts = _judge(judge, matchups, config) if judge else {}
    comparisons = _comparisons(matchups, with_rewards=not change)
    if ranks.rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        _write(folder, {"a": a, "b": b, **counts, "warnings": log.warnings}, comparisons, matchups)

    log.say(f"\nA is {a}\nB is {b}")
    for measure, comparison in comparisons.items():
        figures = ", ".join(f"{heading}: {text}" for heading, text in comparison.figures.items())
        log.say(f"By {measure}: {comparison.verdict}\n  {figures}")
    log.say(f"In brackets are 95% intervals. The answers are side by side in {folder / PAGE}.")
    ranks.barrier()


def main(argv: Sequence[str]) -> None:
    names = [name for name in argv[:2] if not name.startswith("-")]
    if len(names) < 2:
        if {"-h", "--help"} & set(argv):
            CompareConfig.parse(["--help"])
        raise UserError(f"Name the two models or evaluations before any flag: {USAGE}")
    log.start_afresh()
    a, b = expand_home(names)
    compare(a, b, CompareConfig.parse(argv[2:]))
