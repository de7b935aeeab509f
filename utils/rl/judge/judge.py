"""--judge_model: setting a judge up, sharing its cases among the ranks, and stopping when it mostly fails."""

import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.data.format import Format
from dschat.utils.engine.building import Builder
from dschat.utils.engine.predictor import Predictor
from dschat.utils.errors import UserError, brief
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import ranks, watchdog
from dschat.utils.model.families import position_limit
from dschat.utils.model.files.source import ModelSource
from dschat.utils.model.files.tokenizer import find_unless_planning, vocabulary_size
from dschat.utils.model.spec import ModelSpec
from dschat.utils.plan.workload import JudgeLoad
from dschat.utils.rl.judge.cases import DEFAULT_RUBRIC, INSTRUCTIONS, Case, Ruling
from dschat.utils.rl.judge.local import GREEDY, REASON_TOKENS, VERDICT_TOKENS, LocalJudge
from dschat.utils.rl.judge.remote import RemoteJudge

RECENT_CASES = 20  # A judge is measured by its last round, or by so many last cases if those are more.
LEAST_FAILURES = 8  # that show a judge to fail, and not to have had bad luck
LEAST_ANSWERS_ALIKE = 6
QUOTED_GROWTH = 1.25  # of a text's tokens, by its quoting and by another tokenizer
CHARACTERS_PER_TOKEN = 3


def _read_rubric(file: str | None) -> str:
    if not file:
        return DEFAULT_RUBRIC
    try:
        rubric = Path(file).read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UserError(f"--judge_rubric takes a file of text in UTF-8: {brief(error)}") from None
    if not rubric:
        raise UserError(f"--judge_rubric {file} is empty.")
    return rubric


def _warn_of_one_score(rulings: Sequence[Ruling]) -> None:
    scores = [verdict.score for ruling in rulings for verdict in ruling.verdicts.values()]
    if len(scores) >= LEAST_ANSWERS_ALIKE and len(set(scores)) == 1:
        log.warn(f"The judge gives all of its first {len(scores)} answers the same score. Read its reasons.")


class Judge:
    """Rules on cases. Every rank passes all of them, and gets all the rulings."""

    def __init__(self, label: str, model: RemoteJudge | LocalJudge) -> None:
        self._label = label
        self._model = model
        self._recent = deque[str](maxlen=RECENT_CASES)  # the problem of each, or ""

    def start(self, cases: Sequence[Case]) -> Callable[[], list[Ruling]]:
        """The returned function waits for the rulings."""
        wait_for_share = self._model.start(ranks.share_of(cases))

        def wait() -> list[Ruling]:
            watchdog.enter("judge")
            share = wait_for_share()
            with watchdog.patient():  # Another rank may be waiting out a rate limit.
                rulings = ranks.concatenate(share)
            if not self._recent:
                _warn_of_one_score(rulings)
            self._check([ruling.problem for ruling in rulings])
            return rulings

        return wait

    def _check(self, problems: list[str]) -> None:
        self._recent.extend(problems)
        recent = problems if len(problems) > RECENT_CASES else self._recent
        failures = Counter(filter(None, recent))
        if failures.total() > len(recent) / 2 and failures.total() >= LEAST_FAILURES:
            raise UserError(
                f"{self._label} gave no verdict on {failures.total()} of its last {len(recent)} groups. "
                f"It {next(iter(failures))}"
            )
        if any(problems):
            log.warn("The judge gives no verdict on some groups, which go unscored. judge_failures counts them.")
            first = next(filter(None, problems))
            log.say(f"{sum(map(bool, problems))} of {len(problems)} groups have no verdict. The judge {first}")


class JudgeSetup:
    """A judge before any weight loads: its rubric, and its server or else its folder and tokenizer."""

    def __init__(self, config: RLConfig) -> None:
        assert config.judge_model
        self.rubric = _read_rubric(config.judge_rubric)
        self.label = f"The judge {config.judge_model}"
        self.source: ModelSource | None = None
        self._remote: RemoteJudge | None = None
        if not config.judge_url:
            self._read_local_model(config.judge_model, config)
        elif not config.is_planning:
            self._remote = RemoteJudge(config, self.rubric)

    @staticmethod
    def of(config: RLConfig) -> "JudgeSetup | None":
        return JudgeSetup(config) if config.judge_model else None

    def _read_local_model(self, name: str, config: RLConfig) -> None:
        try:
            self.source = ModelSource(name, "--judge_model", config.trust_remote_code, config.is_planning)
            self._positions = position_limit(self.source.config) or sys.maxsize
        except UserError as error:
            raise UserError(f"{error} A judge behind an API needs --judge_url too.") from None
        self._tokenizer = find_unless_planning(self.source, None)
        if self._tokenizer is not None and not self._tokenizer.chat_template:
            raise UserError(f"{self.source.label} has no chat template. A judge must be a chat model.")

    def specs(self, config: RLConfig) -> dict[str, ModelSpec]:
        """By role, the model that the plan must count, if the judge is a local one. Each rank has all of it."""
        if not self.source:
            return {}
        vocabulary = vocabulary_size(self._tokenizer)
        offload = config.offload_reward_model
        return {
            "judge": ModelSpec("judge", self.source, "language", vocabulary, offload=offload, only_real_tokens=True)
        }

    def load_on_memory(self, config: RLConfig, group_size: int) -> JudgeLoad | None:
        if not self.source:
            return None
        texts = QUOTED_GROWTH * (config.max_prompt_seq_len + group_size * config.max_answer_seq_len)
        frame = len(INSTRUCTIONS + self.rubric) / CHARACTERS_PER_TOKEN + group_size * VERDICT_TOKENS
        return JudgeLoad(min(self._positions, int(texts + frame)), REASON_TOKENS)

    def build(self, config: RLConfig, load: JudgeLoad | None) -> Judge:
        if self._remote:
            return Judge(self.label, self._remote)
        assert load
        chunks = Chunks(
            rollout_rows=load.slots, cache_tokens=load.cache_tokens, prefill_tokens=load.prefill_tokens, draft_tokens=0
        )
        model = Builder(config.compute, chunks).frozen(self.specs(config)["judge"], GREEDY)
        format = Format(self._tokenizer)
        if "enable_thinking" in str(self._tokenizer.chat_template):  # Its reasons are its thinking.
            format = replace(format, chat_template_kwargs={"enable_thinking": False})
        predictor = Predictor(model, chunks, self._tokenizer)
        return Judge(self.label, LocalJudge(predictor, format, self.rubric, self._positions))
