"""Planning a run from its flags, and refusing one that does not fit."""

import shutil
from pathlib import Path

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.errors import DoesNotFit
from dschat.utils.flags.shared import RunConfig
from dschat.utils.plan.describing import crawling, describe_plan, verdict
from dschat.utils.plan.machine import GIB, detect
from dschat.utils.plan.measuring import with_measured_rates
from dschat.utils.plan.planner import Plan, make_plan
from dschat.utils.plan.workload import Describe
from dschat.utils.runtime.advice import with_advice
from dschat.utils.runtime.placement import place


def place_run(config: RunConfig, describe: Describe) -> None:
    """Sets the stages and offloads that are open, and says why."""
    reason = place(config, describe, detect(config.compute))
    if reason:
        log.say(reason)


def size_run(config: RunConfig, describe: Describe, earlier: Chunks | None = None) -> Plan:
    """Logs the plan. It raises `DoesNotFit` unless the run fits, or is to start all the same."""
    machine = detect(config.compute)
    plan = make_plan(config.compute, describe(config), machine, earlier)
    plan = with_advice(config, describe, with_measured_rates(plan))
    log.say(describe_plan(plan))
    if plan.slowdown > 1:
        log.warn(crawling(plan))
    if not plan.fits and not config.skip_memory_check:
        raise DoesNotFit(f"{verdict(plan)}\n--skip_memory_check starts it all the same.")
    if not plan.fits:
        log.warn("The plan says that this run does not fit; starting it because of --skip_memory_check.")
    _warn_of_little_disk(config, plan)
    return plan


def _warn_of_little_disk(config: RunConfig, plan: Plan) -> None:
    if not config.output_dir or not Path(config.output_dir).exists():
        return
    model_bytes, checkpoint_bytes = plan.estimator.disk_bytes()
    checkpoints = config.save_total_limit if config.save_steps else 0
    if config.keep_best:
        checkpoints += 1
    if checkpoints:  # a new one is written before the oldest is removed
        checkpoints += 1
    needed = model_bytes + checkpoints * checkpoint_bytes
    free = shutil.disk_usage(config.output_dir).free
    if needed > free:
        log.warn(f"Saves need about {needed / GIB:.3g} GiB of disk, and --output_dir has {free / GIB:.3g} GiB free.")
