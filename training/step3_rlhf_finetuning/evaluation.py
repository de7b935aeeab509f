"""Reward and KL on prompts that the run does not train on."""

from collections.abc import Sequence
from statistics import fmean

from dschat.utils import log
from dschat.utils.data.rows import Rows
from dschat.utils.data.tokenizing import Encoded

from .advantages import with_old_policy
from .flags import RLHFConfig
from .models import Models
from .rollouts import roll_out_groups
from .samples import Experience, members
from .scorers import Scorer, score

FIRST_INDEX = 2**40  # draws of their own, and the same at every evaluation


def numbered(prompts: Rows, most: int) -> list[tuple[int, Encoded]]:
    return [(FIRST_INDEX + row, prompts[row]) for row in range(min(len(prompts), most))]


def sample_held_out(models: Models, scorers: Sequence[Scorer], prompts: Rows, config: RLHFConfig) -> list[Experience]:
    groups = roll_out_groups(models, numbered(prompts, config.eval_prompts), size=1)
    samples = members(score(groups, scorers, models, config))
    return with_old_policy(models, samples, [models.reference is not None] * len(samples))  # for the KL


def held_out_metrics(samples: Sequence[Experience], updates_done: int, prefix: str = "eval") -> dict[str, float | None]:
    reward = fmean(sample.score for sample in samples)
    kl = None if samples[0].ref_logprobs is None else fmean(sample.kl for sample in samples)
    log.say(
        f"Held-out prompts after {updates_done} updates: reward {reward:.4f}" + ("" if kl is None else f", KL {kl:.3f}")
    )
    return {f"{prefix}_reward": reward, f"{prefix}_kl": kl}
