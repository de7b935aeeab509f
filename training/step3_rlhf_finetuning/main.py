"""Step 3: PPO, or RLOO or GRPO. Sample answers, score them, and move the actor towards the better ones.

To make it your own, copy this folder. Flags are in flags.py, generation in rollouts.py, the reward in rewards.py, and
the loss in learner.py.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

if __name__ == "__main__":  # run as part of this checkout, installed or not
    sys.path.insert(0, str(Path(__file__, "../../..").resolve()))
    from dschat.entry import run_script

    run_script(__file__)

from dschat.utils import log
from dschat.utils.job import ranks
from dschat.utils.runtime.run import Run, started

from .evaluation import evaluate
from .flags import RLHFConfig
from .health import Health
from .inputs import Inputs
from .learner import Learner
from .logs import Logs
from .prompts import Prompts
from .reward_function import RewardFunction
from .rlhf_engine import DeepSpeedRLHFEngine
from .rollouts import roll_out
from .schedule import Schedule


def prepare(run: Run, config: RLHFConfig) -> tuple[Learner, Prompts, Schedule]:
    """Everything that can be refused comes before the weights load."""
    function = RewardFunction(config.reward_function, config.reward_timeout) if config.reward_function else None
    inputs = Inputs(config)
    chunks = run.admit(inputs.workload(config), inputs.workload)
    prompts = Prompts(run, config, inputs)
    schedule = Schedule(config, len(prompts), ranks.count())
    log.say(f"The run has {schedule.updates} updates.")
    paths = config.actor_model_name_or_path, config.critic_model_name_or_path
    engine = DeepSpeedRLHFEngine(*paths, inputs.tokenizer, config, schedule.updates, inputs=inputs, chunks=chunks)
    return Learner(engine, config, function), prompts, schedule


def train(run: Run, config: RLHFConfig, learner: Learner, prompts: Prompts, schedule: Schedule) -> None:
    engine, total = learner.engine, schedule.updates
    logs, health = Logs(run, config, engine, len(prompts)), Health(config, total)
    for step in run.updates(total, engine.resumable, {"schedule": schedule, "learner": learner, "logs": logs}):
        metrics = evaluate(learner, prompts.held_out, "start_eval") if config.eval_steps and step == 1 else {}

        if due := schedule.prompts_due():
            samples = roll_out(engine, prompts.at(due), config.samples_per_prompt, learner.clock)
            learner.score(samples)
            learner.calibrate_value_head(samples)
            learner.compare_answers(samples)
            schedule.add(samples)
            logs.rollout(samples)

        batches, rounds = schedule.take_update()
        trained = [sample for batch in batches for sample in batch]
        text = prompts.blocks(step, len(trained))
        outcome, results = learner.update(batches, schedule.waiting, text, config.unsup_coef)

        metrics |= results | learner.clock.take(len(trained))
        logs.update(metrics, len(trained), rounds, is_last=step == total)
        health.check(trained, metrics)
        if config.eval_steps and (step % config.eval_steps == 0 or step == total):
            metrics |= evaluate(learner, prompts.held_out)
        run.record(outcome, metrics)
    engine.save(run)


def main(argv: Sequence[str] | None = None) -> None:
    config = RLHFConfig.parse(argv)
    with started(config) as run:
        train(run, config, *prepare(run, config))
