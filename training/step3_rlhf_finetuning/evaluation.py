"""Reward and KL on prompts that the run does not train on."""

from statistics import fmean

from dschat.utils import log
from dschat.utils.data.rows import Rows
from dschat.utils.overriding import overridden

from .experience import Sample
from .learner import Learner
from .metrics import Stopwatch
from .rollouts import roll_out

FIRST_INDEX = 2**40  # draws of their own, and the same at every evaluation


def answer_held_out(learner: Learner, prompts: Rows) -> list[Sample]:
    chosen = [(FIRST_INDEX + row, prompts[row]) for row in range(min(len(prompts), learner.config.eval_prompts))]
    with overridden(learner, clock=Stopwatch()):  # so that the update's timings leave this out
        samples = roll_out(learner.engine, chosen, 1, learner.clock)
        learner.score(samples)
        if learner.engine.ref:
            learner.remember_old(samples)
    return samples


def evaluate(learner: Learner, prompts: Rows, prefix: str = "eval") -> dict[str, float | None]:
    samples = answer_held_out(learner, prompts)
    reward, kl = fmean(s.score for s in samples), fmean(s.kl for s in samples) if learner.engine.ref else None
    log.say(
        f"Held-out prompts after {learner.updates_done} updates: reward {reward:.4f}"
        + ("" if kl is None else f", KL {kl:.3f}")
    )
    return {f"{prefix}_reward": reward, f"{prefix}_kl": kl}
