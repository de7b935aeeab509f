"""A judge behind an OpenAI-compatible URL. The `openai` package waits out rate limits and outages."""

import os
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from dschat.utils.errors import UserError, brief
from dschat.utils.flags.rl import RLConfig
from dschat.utils.job import watchdog
from dschat.utils.job.background import in_background, wait_for_all
from dschat.utils.packages import require
from dschat.utils.rl.judge.cases import Case, Ruling

KEY_VARIABLE = "OPENAI_API_KEY"
NO_KEY = "no-key-was-set"  # The package insists on one, and many local servers want none.
PROBE = Case.of("What is 1 + 1?", ["2"])
PROBE_RETRIES = 2
REFUSALS = (401, 403)  # whose text may quote a part of the key
ENOUGH_FAILURES = 16  # After so many calls in a row that have used up their retries, the rest are not made.


class RemoteJudge:
    """Makes a call for each case, up to --judge_concurrency at once."""

    def __init__(self, config: RLConfig, rubric: str) -> None:
        require(["openai"], "--judge_url")
        import openai

        self._config = config
        self._rubric = rubric
        self._key = os.environ.get(KEY_VARIABLE, "").strip() or NO_KEY
        if not (self._key.isascii() and self._key.isprintable()):
            raise UserError(f"{KEY_VARIABLE} holds a character that no key has.")
        self._client = openai.OpenAI(
            base_url=config.judge_url, api_key=self._key, timeout=config.judge_timeout, max_retries=config.judge_retries
        )
        self._options: dict[str, Any] = {"temperature": 0}
        self._failures_in_a_row = 0
        self._probe()

    def _probe(self) -> None:
        """Refuses a wrong URL, key or model before any weight loads. A busy server is no reason to."""
        import openai

        client = self._client.with_options(max_retries=min(PROBE_RETRIES, self._config.judge_retries))
        try:
            completion = self._ask(client, PROBE)
        except (openai.APITimeoutError, openai.RateLimitError, openai.InternalServerError, ValueError):
            return
        except openai.APIError as error:
            if self._options and isinstance(error, openai.BadRequestError) and "temperature" in str(error):
                self._options = {}  # Some models that think take none.
                return self._probe()
            raise UserError(f"The judge at --judge_url {self._config.judge_url} {self._describe(error)}") from None
        if isinstance(completion, str) and "<html" in completion.lower():
            raise UserError(f"--judge_url {self._config.judge_url} gives a web page. An API's URL often ends in /v1.")

    def _ask(self, client: Any, case: Case) -> Any:
        instructions, material = case.instructions_and_material(self._rubric)
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": material}]
        return client.chat.completions.create(model=self._config.judge_model, messages=messages, **self._options)

    def _without_key(self, text: str) -> str:
        return text.replace(self._key, "<the key>")

    def _describe(self, error: Exception) -> str:
        """The end of a sentence about the judge."""
        import openai

        status = getattr(error, "status_code", None)
        if status in REFUSALS:
            return f"refuses the key, with status {status}. Put a valid one in {KEY_VARIABLE}."
        if isinstance(error, openai.APITimeoutError):
            return f"took longer than --judge_timeout {self._config.judge_timeout:g} s."
        if isinstance(error, openai.APIConnectionError):
            return "cannot be reached."
        advice = " Check --judge_model, and whether the URL should end in /v1." if status == 404 else ""
        return f"fails: {brief(Exception(self._without_key(str(error)))).rstrip('.')}.{advice}"

    def _rule(self, case: Case) -> Ruling:
        import openai

        try:
            completion = self._ask(self._client, case)
        except (openai.APIError, ValueError) as error:
            self._failures_in_a_row += not isinstance(error, openai.BadRequestError)
            return Ruling(problem=self._describe(error))
        self._failures_in_a_row = 0
        try:
            reply = self._without_key(completion.choices[0].message.content)
        except (AttributeError, IndexError, TypeError):
            reply = ""
        usage = getattr(completion, "usage", None)
        return case.ruling(
            reply,
            prompt_tokens=getattr(usage, "prompt_tokens", None) or 0,
            completion_tokens=getattr(usage, "completion_tokens", None) or 0,
        )

    def start(self, cases: Sequence[Case]) -> Callable[[], list[Ruling]]:
        """Makes the calls in the background. The returned function waits for them."""
        callers = min(self._config.judge_concurrency, len(cases))
        rulings = [Ruling()] * len(cases)
        waiting = SimpleQueue[int | None]()
        for index in [*range(len(cases)), *[None] * callers]:
            waiting.put(index)
        self._failures_in_a_row = 0

        def work() -> None:
            for index in iter(waiting.get, None):
                if self._failures_in_a_row < ENOUGH_FAILURES:
                    rulings[index] = self._rule(cases[index])
                else:
                    rulings[index] = Ruling(problem=f"has failed {ENOUGH_FAILURES} calls in a row.")

        futures = [in_background(work) for _ in range(callers)]

        def wait() -> list[Ruling]:
            with watchdog.patient():  # Each call has a time-out of its own.
                wait_for_all(futures)
            return rulings

        return wait
