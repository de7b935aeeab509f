"""A judge on our own decoder. It is handed the frame of each verdict, so even a small model gives one."""

import json
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

from dschat.utils.data.conversation import Conversation, message
from dschat.utils.data.format import Format
from dschat.utils.engine.predictor import Predictor
from dschat.utils.model.files.tokenizer import decode, encode
from dschat.utils.rl.judge.cases import Case, Ruling
from dschat.utils.rollout.episodes import Episode
from dschat.utils.rollout.sampling import Answer, Request, Sampling

REASON_TOKENS = 48
SCORE_TOKENS = 5
VERDICT_TOKENS = REASON_TOKENS + SCORE_TOKENS + 32  # with the frame
SCORE_OPENING = '", "score":'
END_OF_REASON = re.compile(r'["\n]')
END_OF_SCORE = re.compile(r"\d[^\d.]")
SCORE = re.compile(r'\s*"?(\d+(\.\d+)?)')
GREEDY = Sampling(max_tokens=1, stop_ids=(), greedy=True)


class LocalJudge:
    """Each case is one episode, whose turns are a reason and a score for one answer after another."""

    def __init__(self, predictor: Predictor, format: Format, rubric: str, positions: int) -> None:
        self._predictor = predictor
        self._format = format
        self._rubric = rubric
        self._positions = positions
        self._score_opening = self._tokens(SCORE_OPENING)

    def _tokens(self, text: str) -> list[int]:
        return encode(self._format.tokenizer, text, add_special_tokens=False)

    def _text(self, tokens: Sequence[int]) -> str:
        return decode(self._format.tokenizer, tokens)

    def _reason_opening(self, case: Case, place: int) -> list[int]:
        end_of_last = "}\n" if place else ""
        return self._tokens(f'{end_of_last}{{"id": "{case.ids[place]}", "reason": "')

    def _prompt(self, case: Case) -> list[int]:
        """It is one message, since not every chat template takes a system's."""
        chat = [message("user", "\n\n".join(case.instructions_and_material(self._rubric)))]
        return self._tokens(self._format.template.prompt(chat, Conversation(chat))) + self._reason_opening(case, 0)

    def _find_end(self, prompt: list[int], drawn: list[int], _: int) -> int | None:
        """A turn ends before the token that would close it, or at its limit."""
        is_score = prompt[-len(self._score_opening) :] == self._score_opening
        end, limit = (END_OF_SCORE, SCORE_TOKENS) if is_score else (END_OF_REASON, REASON_TOKENS)
        for length in range(1, min(len(drawn), limit) + 1):
            if end.search(self._text(drawn[:length])):
                return max(1, length - 1)
        return limit if len(drawn) >= limit else None

    def _begin(self, case: Case, prompt: list[int], sampling: Sampling, index: int) -> Episode:
        frames = [self._score_opening]
        for place in range(1, len(case.answers)):
            frames += [self._reason_opening(case, place), self._score_opening]

        def next_frame(_: Answer) -> Future[list[int] | None] | None:
            if not frames:
                return None
            frame: Future[list[int] | None] = Future()
            frame.set_result(frames.pop(0))
            return frame

        return self._predictor.sampler.add(Request(prompt, sampling, index), next_frame)

    def _ruling(self, case: Case, prompt: list[int], episode: Episode) -> Ruling:
        texts = [self._text(turn.tokens) for turn in episode.turns]
        lines = []
        for name, reason, score in zip(case.ids, texts[::2], texts[1::2], strict=False):
            number = SCORE.match(score)
            lines.append(json.dumps({"id": name, "reason": reason.strip(), "score": number[1] if number else score}))
        return case.ruling(
            "\n".join(lines),
            prompt_tokens=len(prompt),
            completion_tokens=sum(len(turn.tokens) for turn in episode.turns),
        )

    def _rule(self, cases: Sequence[Case]) -> list[Ruling]:
        prompts = [self._prompt(case) for case in cases]
        episodes = {}
        for index, (case, prompt) in enumerate(zip(cases, prompts, strict=True)):
            room = VERDICT_TOKENS * len(case.answers)
            if len(prompt) + room <= self._positions:
                sampling = replace(GREEDY, max_tokens=room, find_stop=self._find_end)
                episodes[index] = self._begin(case, prompt, sampling, index)
        self._predictor.sampler.finish()
        too_long = Ruling(problem=f"has {self._positions:,} positions, which are too few for a group of answers.")
        return [
            self._ruling(case, prompt, episodes[index]) if index in episodes else too_long
            for index, (case, prompt) in enumerate(zip(cases, prompts, strict=True))
        ]

    def start(self, cases: Sequence[Case]) -> Callable[[], list[Ruling]]:
        """The work is put off, so that all that can run in the background has been started."""
        return partial(self._rule, cases)
