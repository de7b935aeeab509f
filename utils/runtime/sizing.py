"""Planning a run from its flags, and refusing one that does not fit."""

import shutil
from dataclasses import replace
from pathlib import Path

from dschat.utils import log
from dschat.utils.chunks import Chunks
from dschat.utils.errors import DoesNotFit
from dschat.utils.flags.shared import RunConfig
from dschat.utils.plan.describing import describe_plan, verdict
from dschat.utils.plan.machine import GIB, Machine, detect
from dschat.utils.plan.planner import Plan, make_plan
from dschat.utils.plan.workload import Describe, Workload
from dschat.utils.runtime.advice import advise


def advised_plan(
    config: RunConfig, workload: Workload, describe: Describe, machine: Machine, earlier: Chunks | None = None
) -> Plan:
    plan = make_plan(config.compute, workload, machine, earlier)
    return plan if plan.fits or config.skip_memory_check else replace(plan, advice=advise(config, describe, machine))


def size_run(config: RunConfig, workload: Workload, describe: Describe, earlier: Chunks | None = None) -> Plan:
    plan = advised_plan(config, workload, describe, detect(config.compute), earlier)
    log.say(describe_plan(plan))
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
