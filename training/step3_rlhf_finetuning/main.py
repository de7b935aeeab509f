"""Step 3: PPO, RLOO or GRPO. Sample answers, score them, and move the actor towards the better ones.

`update` and `learn` tell one whole update. To make it your own, copy this folder: flags are in flags.py, the reward in
scorers.py, the estimators in advantages.py and the losses in losses.py. docs/editing.md has an example of each.
"""

import math
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.api import Experience, Inputs, Models, Recipe, RLRun, Run, ScoreSamples, StepResult, log, roll_out, started

from . import ppo_math
from .advantages import Estimator, make_estimator
from .flags import RLHFConfig
from .losses import text_losses
from .models import build_models
from .objective import Objective
from .scorers import make_scorers, score_samples


class Setup(NamedTuple):
    """All that an update works with."""

    job: RLRun
    models: Models
    score: ScoreSamples
    estimator: Estimator


def set_up(run: Run, config: RLHFConfig) -> Setup:
    job = RLRun(run, config)
    say_if_no_clip_can_act(job, config)
    models = build_models(job.loader, config)
    scorers = make_scorers(job.reward_sources(models), models, config)
    score = partial(score_samples, scorers=scorers, models=models, config=config)
    return Setup(job, models, score, make_estimator(config, models, job.state))


def update(setup: Setup, config: RLHFConfig) -> None:
    job, models, score, estimator = setup

    # An update has no new prompts while an earlier round still has batches to train on.
    prompts = job.prompts_due()
    if prompts:
        # 1. The actor answers each prompt, on its training weights. With carry-over, as many groups come back, but
        # they are the first to have ended.
        with job.timing("rollout_s"):
            if job.carry_over.is_in_use:
                answered = job.carry_over.take(models, len(prompts))
            else:
                answered = roll_out(models, prompts, config.samples_per_prompt)

        with job.timing("score_s"):
            # 2. The scorers give each answer its reward, and the reference gives its log-probs.
            samples = score(answered)

            # 3. The estimator compares the rewards, as far as it can before the training pass.
            outliving = job.schedule.outliving(len(prompts))
            samples = estimator.estimate(samples, outliving)

            # 4. Most samples get their old log-probs from the training pass. The others need a pass of their own.
            needy = estimator.needing_old_pass(samples, outliving)
            if not config.whiten_advantages:  # which would give a flat group an advantage
                needy, _ = Objective(estimator).split_off_idle(needy)
            samples = models.with_old_policy(samples, needy)
        job.add_samples(samples)

    batches = job.take_batches()
    with job.timing("train_s"):
        objective = Objective.for_update(estimator, batches)
        means, step = learn(objective, batches, job.text_blocks())
    job.record(means, step)


def learn(
    objective: Objective, batches: Sequence[Sequence[Experience]], text_blocks: Sequence[list[int]]
) -> tuple[dict[str, float], StepResult]:
    """One optimizer step. It gives the mean of each loss and metric, and what came of the step."""
    estimator = objective.estimator
    config = estimator.config
    models = estimator.models
    state = estimator.state
    trainer = models.trainer
    text = [models.text_datum(block) for block in text_blocks] if state.actor_learns else []

    # 5. Samples from which no loss can learn, as in a group of equal rewards, get no pass.
    active, idle = objective.split_off_idle([sample for batch in batches for sample in batch])

    # 6. The trainer runs actor and critic on each micro-batch, and adds up the gradients of the losses.
    means = trainer.forward_backward(
        [models.datum(samples) for samples in estimator.inseparable(active)],
        objective.losses,
        idle=[models.datum([sample]) for sample in idle],
        with_entropy=True,
        accumulate=bool(text),
    )
    if text:
        text_means = trainer.forward_backward(text, partial(text_losses, config=config))
        means["unsupervised_loss"] = text_means["unsupervised_loss"]

    # 7. All models take the step, or all skip it if anything is not finite.
    step = trainer.optim_step(only_critic=not state.actor_learns)

    if state.actor_learns and models.actor_ema and step.outcome == "applied":
        models.actor_ema.update(len(batches))
    if state.actor_learns and config.target_kl and math.isfinite(means["kl"]):
        state.kl_ctl = ppo_math.adapted_kl_ctl(state.kl_ctl, means["kl"], config.target_kl)
    state.updates_done += 1
    return means, step


def say_if_no_clip_can_act(job: RLRun, config: RLHFConfig) -> None:
    if config.policy_loss == "cispo" and "cliprange" in config.given:
        log.warn("--cliprange has no effect under cispo, whose only clip is at 1 plus --cliprange_high.")
    if job.schedule.trains_on_stale_samples or config.actor_dropout:
        return
    has_chosen_a_clip = config.given & {"cliprange", "cliprange_high"} or config.policy_loss != "ppo"
    tell = log.warn if has_chosen_a_clip else log.say
    tell(
        "Each answer is trained on once, in the update that scores it, so its ratio is 1, and no clip can act. A clip "
        "needs --ppo_epochs 2, or a smaller --per_device_training_batch_size."
    )


def run_updates(setup: Setup, config: RLHFConfig) -> None:
    for _ in setup.job.updates(setup.models, setup.score):
        update(setup, config)
    setup.job.save()


def train(config: RLHFConfig) -> None:
    with started(config) as run:
        run_updates(set_up(run, config), config)


RECIPE = Recipe(RLHFConfig, Inputs, train)


def main(argv: Sequence[str] | None = None) -> None:
    train(RLHFConfig.parse(argv))
