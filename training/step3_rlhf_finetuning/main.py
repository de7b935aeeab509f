"""Step 3: PPO, or RLOO or GRPO. Sample answers, score them, and move the actor towards the better ones.

To make it your own, copy this folder: flags are in flags.py, the reward in scorers.py, and the losses in losses.py.
docs/editing.md has an example of each.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.utils import log
from dschat.utils.engine.trained import Outcome
from dschat.utils.job import ranks
from dschat.utils.runtime.run import Progress, Run, started

from .advantages import Whitened, estimate_advantages, whitened_advantages
from .evaluation import answer_rows, held_out_metrics, sample_held_out
from .flags import RLHFConfig
from .flat_groups import flat_share, idle_samples
from .health import Health
from .inputs import Inputs
from .logs import RoundLog
from .losses import Loss, compute_losses
from .metrics import Stopwatch, episode_metrics, scorer_metrics, update_metrics
from .models import Models, build_models
from .prompts import Prompts
from .reward_function import RewardFunction
from .rollouts import roll_out_groups
from .samples import Experience
from .schedule import LearningState, Schedule
from .scorers import Scorer, make_scorers, score
from .toolbox import Toolbox
from .update import UnsupervisedText, training_pass, update

RECIPE = RLHFConfig, Inputs  # what --plan needs: the flags, and what turns them into a workload


class Setup(NamedTuple):
    models: Models
    scorers: list[Scorer]
    prompts: Prompts
    schedule: Schedule
    state: LearningState


def set_up(run: Run, config: RLHFConfig) -> Setup:
    """Everything that can be refused comes before the weights load."""
    function, toolbox = RewardFunction.of(config), Toolbox.of(config)
    inputs = Inputs(config, tools=toolbox.schemas if toolbox else None)
    chunks = run.admit(inputs.workload(config), inputs.workload)
    prompts = Prompts(run, config, inputs)
    schedule, state = Schedule(config, len(prompts), ranks.count()), LearningState(config)
    log.say(f"The run has {schedule.updates} updates.")
    run.expect(schedule.updates)
    schedule.warn_of_odd_sizes(len(prompts))
    models = build_models(config, inputs, chunks, schedule.updates, toolbox)
    return Setup(models, make_scorers(config, inputs, models, function, state, schedule), prompts, schedule, state)


def gather_experience(setup: Setup, config: RLHFConfig, due: range, clock: Stopwatch) -> list[Experience]:
    """Roll out, score, and estimate advantages."""
    models, scorers, prompts, schedule, state = setup
    with clock.timing("rollout_s"):
        groups = roll_out_groups(models, prompts.at(due), config.samples_per_prompt)
    with clock.timing("score_s"):
        scored = score(groups, scorers, models, config)
        idle_among = partial(idle_samples, models, partial(losses_of, setup, config, None))
        return estimate_advantages(scored, schedule.outliving(len(due)), models, config, state.kl_ctl, idle_among)


def losses_of(
    setup: Setup, config: RLHFConfig, whitened: Whitened | None, micro_batch: list[Experience]
) -> dict[str, Loss]:
    return compute_losses(training_pass(setup.models, micro_batch, config, setup.state.kl_ctl, whitened), config)


def learn_from(batches: list[list[Experience]], setup: Setup, config: RLHFConfig) -> tuple[Outcome, dict[str, Any]]:
    """Compute the losses, and update."""
    models, state, samples = setup.models, setup.state, [sample for batch in batches for sample in batch]
    losses = partial(losses_of, setup, config, whitened_advantages(samples, models, config, state.kl_ctl))
    text = UnsupervisedText(setup.prompts.blocks(state.updates_done + 1, len(samples)), config.unsup_coef)
    outcome, means = update(models, batches, losses, text, state.actor_learns, idle_samples(models, losses, samples))
    return outcome, update_metrics(samples, means, models, state)


def run_updates(run: Run, config: RLHFConfig, setup: Setup) -> None:
    models, scorers, prompts, schedule, state = setup
    total, clock = schedule.updates, Stopwatch()
    logs, health = RoundLog(run, config, models, len(prompts)), Health(config, total)

    def evaluate(prefix: str = "eval") -> dict[str, Any]:
        samples = sample_held_out(models, scorers, prompts.held_out, config)
        run.records.append("eval_answers.jsonl", ({"step": state.updates_done} | row for row in answer_rows(samples)))
        return held_out_metrics(samples, state.updates_done, prefix)

    progress: dict[str, Progress] = {"schedule": schedule, "learner": state, "logs": logs}
    for step in run.updates(total, models.resumable, progress, evaluate if config.eval_steps else None):
        metrics = evaluate("start_eval") if config.eval_steps and step == 1 else {}

        if due := schedule.prompts_due():
            fresh = gather_experience(setup, config, due, clock)
            schedule.add(fresh)
            logs.rollout(fresh)
            metrics |= scorer_metrics(fresh) | episode_metrics(fresh, models) | {"decode_steps": models.answerer.steps}

        batches, rounds = schedule.take_update()
        with clock.timing("train_s"):
            outcome, results = learn_from(batches, setup, config)
        state.advance(results["kl"])

        trained = [sample for batch in batches for sample in batch]
        metrics |= results | {"flat_groups": flat_share(rounds, config)} | clock.take(len(trained))
        logs.update(metrics, len(trained), rounds, is_last=step == total)
        health.check(trained, metrics)
        run.record(schedule.bad_scores or outcome, metrics)
    models.save(run)


def train_with(config: RLHFConfig) -> None:
    with started(config) as run:
        for name in ("eval_data_path", "eval_samples"):
            if name in config.chosen_values() and not config.eval_steps:
                log.warn(f"--{name} is not used without --eval_steps.")
        run_updates(run, config, set_up(run, config))


def main(argv: Sequence[str] | None = None) -> None:
    train_with(RLHFConfig.parse(argv))
